/* Every job is an entry in one of three queues, and stays there while it runs. Under the one lock,
 * a worker finds an entry that can take its next stage, and takes that stage without the lock:
 *
 *     open and compile (one core) -> advance (its threads and memory), until it ends -> close
 *
 * Whatever needs a worker or cores quickly interrupts the ordinary jobs. They return between two
 * ops, everything is decided afresh, and those that still fit go straight on. */
#include "engine/pool/pool.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "common/clock.h"
#include "engine/compile/cache.h"
#include "engine/pool/machine.h"

enum { CACHED_PLANS = 64, PASSABLE_URGENT_JOBS = 8 };

typedef struct {
    Device *device;
    int jobs;
    int64_t used_bytes;
    bool lost; /* and a job has been blamed for it */
} Seat;

typedef struct Entry {
    TAILQ_ENTRY(Entry) link;
    PoolRequest request;
    uint64_t ticket;
    bool open;
    Seat *seat;
    JobNeeds needs;
    bool busy;     /* a worker has it */
    bool admitted; /* its memory is counted */
    bool cancelled;
    bool woken;       /* since a worker last took it */
    double wake_time; /* until which it waits for an answer, or 0 */
    Turn turn;
} Entry;

TAILQ_HEAD(Queue, Entry);

enum { ENDING, URGENT, ORDINARY, QUEUE_COUNT }; /* in the order in which they are served */

struct Pool {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct Queue queues[QUEUE_COUNT];
    uint64_t last_ticket;
    bool stopping;
    int cores, free_cores;
    int64_t memory_limit, used_bytes;
    Seat *seats;
    int seat_count;
    pthread_t *workers;
    int worker_count;
    PlanCache *cache;
    bool (*reclaim)(void *context);
    void *reclaim_context;
    bool may_reclaim;
};

static struct Queue *queue_of(Pool *pool, const Entry *entry) {
    return &pool->queues[entry->request.urgent ? URGENT : ORDINARY];
}

/* Entries are opened in order, so none after a waiting, unopened one has started. */
static bool is_unopened(const Entry *entry) {
    return !entry->busy && !entry->open;
}

static void interrupt_from(Entry *first) {
    for (Entry *e = first; e && !is_unopened(e); e = TAILQ_NEXT(e, link))
        if (e->busy) atomic_store(&e->turn.interrupt, true);
}

static void interrupt_all(const struct Queue *queue) {
    interrupt_from(TAILQ_FIRST(queue));
}

/* Ordinary jobs leave a tenth for predictions, unless one needs it all for itself. */
static bool has_room(int64_t wanted, int64_t used, int64_t limit, bool urgent) {
    return used == 0 || wanted <= (urgent ? limit : limit - limit / 10) - used;
}

static bool memory_is_free(const Pool *pool, const Entry *e) {
    bool urgent = e->request.urgent;
    return has_room(e->needs.host_bytes, pool->used_bytes, pool->memory_limit, urgent) &&
           has_room(e->needs.device_bytes, e->seat->used_bytes, e->seat->device->memory_bytes,
                    urgent);
}

static void set_admitted(Pool *pool, Entry *entry, bool admitted) {
    if (entry->admitted == admitted) return;
    entry->admitted = admitted;
    pool->used_bytes += admitted ? entry->needs.host_bytes : -entry->needs.host_bytes;
    entry->seat->used_bytes += admitted ? entry->needs.device_bytes : -entry->needs.device_bytes;
}

static int cores_wanted(const Entry *entry) {
    return entry->open ? entry->needs.threads : 1;
}

/* The queue's first entry that only lacks a worker, and perhaps cores. No ordinary entry starts
 * ahead of one that waits for memory, and an urgent one only of a few, since each keeps its model
 * open. Entries that hold their memory always go on, or it would never come free. */
static Entry *next_in(const Pool *pool, const struct Queue *queue) {
    int ahead = 0;
    for (Entry *e = TAILQ_FIRST(queue); e; e = TAILQ_NEXT(e, link)) {
        bool blocked = ahead > (e->request.urgent ? PASSABLE_URGENT_JOBS : 0);
        if (is_unopened(e)) return blocked ? NULL : e;
        if (e->wake_time > 0) continue;
        if (!e->busy && (e->admitted || (!blocked && memory_is_free(pool, e)))) return e;
        ahead += !e->admitted;
    }
    return NULL;
}

static Entry *next_to_run(Pool *pool) {
    for (int q = URGENT; q <= ORDINARY; q++) {
        Entry *entry = next_in(pool, &pool->queues[q]);
        if (!entry) continue;
        if (cores_wanted(entry) <= pool->free_cores) return entry;
        interrupt_from(q == URGENT ? TAILQ_FIRST(&pool->queues[ORDINARY]) : entry);
        return NULL;
    }
    return NULL;
}

static Status check_fits(int64_t wanted, int64_t limit, const char *where) {
    if (wanted <= limit) return OK;
    return status_new(STATUS_RESOURCE_EXHAUSTED,
                      "the job needs %" PRId64 " bytes of %s memory, and the limit is %" PRId64,
                      wanted, where, limit);
}

static Status open_task(Pool *pool, const Entry *entry, JobNeeds *needs) {
    Status status = OK;
    Device *device = entry->seat->device;
    JobNeeds budget = {pool->cores, pool->memory_limit / 2,
                       device->memory_bytes - device->memory_bytes / 10};
    const Site site = {device, pool->cache, budget};
    TRY(entry->request.task->open(entry->request.context, &site, needs));
    TRY(check_fits(needs->host_bytes, pool->memory_limit, "host"));
    TRY(check_fits(needs->device_bytes, device->memory_bytes, device->name));
done:
    return status;
}

static Seat *emptiest_seat(Pool *pool) {
    Seat *best = pool->seats;
    for (Seat *seat = pool->seats; seat < pool->seats + pool->seat_count; seat++)
        if (seat->jobs < best->jobs) best = seat;
    return best;
}

static Status stopped_outcome(const Entry *entry) {
    return entry->cancelled ? status_new(STATUS_CANCELLED, "the job was cancelled")
                            : status_new(STATUS_UNAVAILABLE, "the server is stopping");
}

/* The entry is in no queue. Lets go of the lock meanwhile. */
static void close_entry(Pool *pool, Entry *entry, Status outcome) {
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    entry->request.task->close(entry->request.context, outcome);
    pthread_mutex_lock(&pool->lock);
    set_admitted(pool, entry, false);
    if (entry->seat) entry->seat->jobs--;
    free(entry);
}

static void move_to_ending(Pool *pool, Entry *entry) {
    TAILQ_REMOVE(queue_of(pool, entry), entry, link);
    TAILQ_INSERT_TAIL(&pool->queues[ENDING], entry, link);
}

static void stop(Pool *pool) {
    pool->stopping = true;
    for (int q = URGENT; q <= ORDINARY; q++) {
        interrupt_all(&pool->queues[q]);
        for (Entry *entry = TAILQ_FIRST(&pool->queues[q]), *next; entry; entry = next) {
            next = TAILQ_NEXT(entry, link);
            if (!entry->busy) move_to_ending(pool, entry);
        }
    }
    pthread_cond_broadcast(&pool->changed);
}

/* After a sticky error every job on the device fails. Only the first to notice is blamed. */
static Status judge_failure(Pool *pool, const Entry *entry, Status failure) {
    Device *device = entry->seat->device;
    Status health = device->ops->health ? device->ops->health(device) : OK;
    if (!health) return failure;
    status_free(health);
    if (!entry->seat->lost) {
        entry->seat->lost = true;
        stop(pool);
        return failure;
    }
    status_free(failure);
    return stopped_outcome(entry);
}

/* Lets go of the lock meanwhile. */
static void run_stage(Pool *pool, Entry *entry) {
    int cores = cores_wanted(entry);
    JobNeeds needs = entry->needs;
    if (entry->open) {
        set_admitted(pool, entry, true);
    } else {
        entry->seat = emptiest_seat(pool);
        entry->seat->jobs++;
    }
    entry->busy = true;
    entry->woken = false;
    entry->turn = (Turn){0};
    pool->free_cores -= cores;
    pthread_cond_signal(&pool->changed); /* the next entry may fit beside this one */
    pthread_mutex_unlock(&pool->lock);

    Status status = entry->open ? entry->request.task->advance(entry->request.context, &entry->turn)
                                : open_task(pool, entry, &needs);

    pthread_mutex_lock(&pool->lock);
    pool->free_cores += cores;
    pool->may_reclaim = pool->reclaim;
    const bool finished = entry->turn.finished;
    entry->open = true;
    entry->needs = needs;
    if (status) status = judge_failure(pool, entry, status);
    if (!status && !finished && (entry->cancelled || pool->stopping))
        status = stopped_outcome(entry);
    entry->busy = false;
    if (!status && !entry->woken && entry->turn.wait > 0)
        entry->wake_time = clock_seconds() + entry->turn.wait;
    if (!status && !finished) return;
    TAILQ_REMOVE(queue_of(pool, entry), entry, link);
    close_entry(pool, entry, status);
}

/* Ends the waits that are over, and gives the time at which the next one is, or 0. */
static double end_waits(Pool *pool) {
    const double now = clock_seconds();
    double next = 0;
    for (int q = URGENT; q <= ORDINARY; q++) {
        for (Entry *e = TAILQ_FIRST(&pool->queues[q]); e && !is_unopened(e);
             e = TAILQ_NEXT(e, link)) {
            if (e->wake_time <= now) e->wake_time = 0;
            if (e->wake_time > 0 && (next == 0 || e->wake_time < next)) next = e->wake_time;
        }
    }
    return isinf(next) ? 0 : next;
}

static bool lacks_memory(const Pool *pool) {
    for (int q = URGENT; q <= ORDINARY; q++)
        for (Entry *e = TAILQ_FIRST(&pool->queues[q]); e && !is_unopened(e);
             e = TAILQ_NEXT(e, link))
            if (!e->busy && !e->admitted && !memory_is_free(pool, e)) return true;
    return false;
}

static void *work(void *argument) {
    Pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    for (;;) {
        const double wake_time = end_waits(pool);
        Entry *entry = TAILQ_FIRST(&pool->queues[ENDING]);
        if (entry) {
            TAILQ_REMOVE(&pool->queues[ENDING], entry, link);
            close_entry(pool, entry, stopped_outcome(entry));
        } else if (pool->stopping) {
            break;
        } else if (pool->may_reclaim && lacks_memory(pool)) {
            pool->may_reclaim = false;
            pthread_mutex_unlock(&pool->lock);
            const bool gave = pool->reclaim(pool->reclaim_context);
            pthread_mutex_lock(&pool->lock);
            pool->may_reclaim |= gave;
        } else if ((entry = next_to_run(pool))) {
            run_stage(pool, entry);
        } else if (wake_time > 0) {
            const struct timespec time = {(time_t)wake_time, (long)(fmod(wake_time, 1) * 1e9)};
            pthread_cond_timedwait(&pool->changed, &pool->lock, &time);
        } else {
            pthread_cond_wait(&pool->changed, &pool->lock);
        }
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

Status pool_create(const PoolOptions *options, Pool **pool) {
    Status status = OK;
    Pool *p = calloc(1, sizeof *p);
    TRY(allocated(p));
    *p = (Pool){.lock = PTHREAD_MUTEX_INITIALIZER};
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&p->changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    for (int q = 0; q < QUEUE_COUNT; q++) TAILQ_INIT(&p->queues[q]);
    p->cores = p->free_cores = options->cores ? options->cores : machine_cores("");
    p->memory_limit = options->memory_limit ? options->memory_limit : pool_default_memory();
    int workers = options->workers ? options->workers : p->cores;
    TRY(allocated(p->workers = calloc((size_t)workers, sizeof *p->workers)));
    TRY(allocated(p->seats = calloc((size_t)options->device_count, sizeof *p->seats)));
    for (; p->seat_count < options->device_count; p->seat_count++)
        p->seats[p->seat_count].device = options->devices[p->seat_count];
    TRY(plan_cache_create(CACHED_PLANS, &p->cache));
    for (; p->worker_count < workers; p->worker_count++)
        if (pthread_create(&p->workers[p->worker_count], NULL, work, p) != 0)
            TRY(status_new(STATUS_RESOURCE_EXHAUSTED, "cannot start %d workers", workers));
    *pool = p;
    p = NULL;
done:
    pool_destroy(p);
    return status;
}

void pool_destroy(Pool *pool) {
    if (!pool) return;
    pthread_mutex_lock(&pool->lock);
    stop(pool);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->worker_count; i++) pthread_join(pool->workers[i], NULL);
    plan_cache_destroy(pool->cache);
    free(pool->seats);
    free(pool->workers);
    free(pool);
}

/* Whether there is a worker for everything that should not wait, beside the jobs that run. */
static bool has_spare_worker(const Pool *pool) {
    int wanted = 0;
    for (int q = 0; q < QUEUE_COUNT; q++) {
        for (Entry *e = TAILQ_FIRST(&pool->queues[q]); e; e = TAILQ_NEXT(e, link)) {
            if (q == ORDINARY && is_unopened(e)) break;
            wanted += q != ORDINARY ? e->wake_time == 0 : e->busy || e->woken;
            if (wanted > pool->worker_count) return false;
        }
    }
    return true;
}

static void call_a_worker(Pool *pool) {
    if (!has_spare_worker(pool)) interrupt_all(&pool->queues[ORDINARY]);
    pthread_cond_signal(&pool->changed);
}

Status pool_submit(Pool *pool, const PoolRequest *request, uint64_t *ticket) {
    Entry *entry = calloc(1, sizeof *entry);
    if (!entry) return status_out_of_memory();
    pthread_mutex_lock(&pool->lock);
    Status status = pool->stopping ? stopped_outcome(entry) : OK;
    if (status) {
        free(entry);
    } else {
        entry->request = *request;
        *ticket = entry->ticket = ++pool->last_ticket;
        TAILQ_INSERT_TAIL(queue_of(pool, entry), entry, link);
        if (request->urgent)
            call_a_worker(pool);
        else
            pthread_cond_signal(&pool->changed);
    }
    pthread_mutex_unlock(&pool->lock);
    return status;
}

static Entry *find_entry(const Pool *pool, uint64_t ticket) {
    for (int q = URGENT; q <= ORDINARY; q++)
        for (Entry *e = TAILQ_FIRST(&pool->queues[q]); e; e = TAILQ_NEXT(e, link))
            if (e->ticket == ticket) return e;
    return NULL;
}

void pool_cancel(Pool *pool, uint64_t ticket) {
    pthread_mutex_lock(&pool->lock);
    Entry *entry = find_entry(pool, ticket);
    if (entry) {
        entry->cancelled = true;
        atomic_store(&entry->turn.interrupt, true);
    }
    if (entry && !entry->busy) {
        move_to_ending(pool, entry);
        call_a_worker(pool);
    }
    pthread_mutex_unlock(&pool->lock);
}

void pool_wake(Pool *pool, uint64_t ticket) {
    pthread_mutex_lock(&pool->lock);
    Entry *entry = find_entry(pool, ticket);
    if (entry) entry->woken = true;
    if (entry && entry->wake_time > 0) {
        entry->wake_time = 0;
        call_a_worker(pool);
    }
    pthread_mutex_unlock(&pool->lock);
}

void pool_hold(Pool *pool, const Device *device, int64_t host_bytes, int64_t device_bytes) {
    pthread_mutex_lock(&pool->lock);
    pool->used_bytes += host_bytes;
    for (Seat *seat = pool->seats; seat < pool->seats + pool->seat_count; seat++)
        if (seat->device == device) seat->used_bytes += device_bytes;
    pthread_cond_signal(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

void pool_set_reclaim(Pool *pool, bool (*reclaim)(void *context), void *context) {
    pthread_mutex_lock(&pool->lock);
    pool->reclaim = reclaim;
    pool->reclaim_context = context;
    pthread_mutex_unlock(&pool->lock);
}

PoolStats pool_stats(Pool *pool) {
    pthread_mutex_lock(&pool->lock);
    const int64_t used = pool->used_bytes;
    pthread_mutex_unlock(&pool->lock);
    return (PoolStats){pool->cores, pool->worker_count, pool->memory_limit, used,
                       plan_cache_compiles(pool->cache)};
}

int64_t pool_default_memory(void) {
    return machine_memory("") / 5 * 4;
}
