/* MPI's own waits spin for as long as they last, which may be days for a paused job. So every call
 * here is a nonblocking one, and a rank that has spun for a moment sleeps between its tests. */
#include "server/worker/world.h"

#include <math.h>
#include <mpi.h>
#include <stdlib.h>
#include <time.h>

#include "common/clock.h"

#define SPIN_SECONDS 5e-3
#define CROWDED_SPIN_SECONDS 5e-5
#define LONGEST_NAP_SECONDS 2e-2
#define PROGRESS_SECONDS 2e-5

typedef struct Exchange {
    const void *y;
    MPI_Request request;
} Exchange;

static Status from_mpi(int error, const char *what) {
    if (error == MPI_SUCCESS) return OK;
    char text[MPI_MAX_ERROR_STRING] = "";
    MPI_Error_string(error, text, &(int){0});
    return status_new(STATUS_UNAVAILABLE, "%s: %s", what, text);
}

#define CALL(function, ...) from_mpi(function(__VA_ARGS__), #function)

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it knows only MPI_Wait to end a request. */

/* Past its `patience`, a rank falls silent. So the server also finds ranks that all wait. */
static Status await(World *w, MPI_Request *request, double patience) {
    const double began = clock_seconds(), spin = w->crowded ? CROWDED_SPIN_SECONDS : SPIN_SECONDS;
    for (double woke = began, burst = spin;;) {
        int done = 0;
        Status status = CALL(MPI_Test, request, &done, MPI_STATUS_IGNORE);
        if (status || done) return status;
        const double now = clock_seconds();
        if (now - woke < burst) continue;
        if (now - began < patience) w->alive(&w->peers);
        const double nap = fmin((now - began) / 16, LONGEST_NAP_SECONDS);
        nanosleep(&(struct timespec){0, (long)(nap * 1e9)}, NULL);
        woke = clock_seconds();
        burst = CROWDED_SPIN_SECONDS / 2; /* a collective takes several rounds */
    }
}

static Status begin(Peers *peers, ExchangeKind kind, const void *x, void *y, int64_t elements) {
    World *w = (World *)peers;
    if (w->exchange_count == w->capacity) { /* only in the first step */
        Exchange *more = reallocarray(w->exchanges, 2 * (size_t)w->capacity + 8, sizeof *more);
        if (!more) return status_out_of_memory();
        w->exchanges = more;
        w->capacity = 2 * w->capacity + 8;
    }
    Exchange *e = &w->exchanges[w->exchange_count++];
    const int count = (int)elements;
    e->y = y;
    if (kind == EXCHANGE_SUM)
        return CALL(MPI_Iallreduce, x, y, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &e->request);
    return CALL(MPI_Iallgather, x, count, MPI_INT32_T, y, count, MPI_INT32_T, MPI_COMM_WORLD,
                &e->request);
}

static Status end(Peers *peers, const void *y) {
    World *w = (World *)peers;
    Exchange *e = w->exchanges;
    while (e->y != y) e++;
    Status status = await(w, &e->request, w->timeout);
    *e = w->exchanges[--w->exchange_count];
    return status;
}

/* A test of one unfinished request moves them all on. */
static Status progress(Peers *peers) {
    World *w = (World *)peers;
    Status status = OK;
    const double now = clock_seconds();
    if (now - w->tested < PROGRESS_SECONDS) return OK;
    w->tested = now;
    w->alive(peers);
    for (int i = 0, done = 1; !status && done && i < w->exchange_count; i++)
        status = CALL(MPI_Test, &w->exchanges[i].request, &done, MPI_STATUS_IGNORE);
    return status;
}

static Status broadcast(Peers *peers, void *bytes, int64_t count) {
    MPI_Request request;
    Status status = CALL(MPI_Ibcast, bytes, (int)count, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
    return status ? status : await((World *)peers, &request, INFINITY);
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

Status world_open(World *w) {
    Status status = OK;
    w->peers.begin = begin;
    w->peers.end = end;
    w->peers.progress = progress;
    w->peers.broadcast = broadcast;
#ifdef __SANITIZE_ADDRESS__ /* Open MPI would write its own code over ASan's munmap. */
    setenv("OMPI_MCA_memory", "^patcher", 1);
#endif
    TRY(CALL(MPI_Init_thread, NULL, NULL, MPI_THREAD_FUNNELED, &(int){0}));
    TRY(CALL(MPI_Comm_set_errhandler, MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    TRY(CALL(MPI_Comm_rank, MPI_COMM_WORLD, &w->peers.rank));
    TRY(CALL(MPI_Comm_size, MPI_COMM_WORLD, &w->peers.count));
done:
    return status;
}

void world_close(World *w) {
    free(w->exchanges);
    MPI_Finalize();
}
