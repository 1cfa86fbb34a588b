/* NCCL between simulated GPUs, each in a process of its own on this machine. The ranks share a
 * memory file, through which a collective passes in pieces when its stream gets to it. */
#ifdef NCCL_LIBRARY
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "tests/cuda_sim/sim/sim.h"

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

using namespace sim;

namespace {

constexpr int MAX_RANKS = 8;
constexpr size_t PIECE = 4096; /* elements */

struct Collective {
    bool gathers;
    ncclDataType_t type;
    size_t count;
    bool operator==(const Collective &) const = default;
};

struct Shared {
    pthread_barrier_t barrier;
    int ready; /* the barrier is, since rank 0 has joined */
    int gpus[MAX_RANKS];
    Collective calls[MAX_RANKS];
    float pieces[MAX_RANKS][PIECE];
};

} // namespace

struct ncclComm {
    Shared *shared;
    int ranks, rank, gpu;
};

static void run(const ncclComm &comm, Collective call, const float *x, float *y) {
    Shared &shared = *comm.shared;
    shared.calls[comm.rank] = call;
    for (size_t first = 0; first < call.count; first += PIECE) {
        const size_t count = std::min(PIECE, call.count - first);
        memcpy(shared.pieces[comm.rank], x + first, count * sizeof *x);
        pthread_barrier_wait(&shared.barrier);
        for (int rank = 0; rank < comm.ranks; rank++) {
            REQUIRE(shared.calls[rank] == call, "ranks %d and %d make different collectives", rank,
                    comm.rank);
            const float *piece = shared.pieces[rank];
            if (call.gathers || rank == 0)
                memcpy(y + rank * call.count + first, piece, count * sizeof *y);
            else
                for (size_t i = 0; i < count; i++) y[first + i] += piece[i];
        }
        pthread_barrier_wait(&shared.barrier);
    }
}

static ncclResult_t enqueue(ncclComm_t comm, Collective call, const void *x, void *y,
                            cudaStream_t stream) {
    const auto held = lock();
    REQUIRE(comm->gpu == current_gpu(), "a communicator is used on another GPU");
    REQUIRE(call.type == ncclFloat32 || (call.gathers && call.type == ncclInt32),
            "a collective's type is not simulated");
    require_device_memory("a collective's input", x, call.count * 4, 4);
    require_device_memory("a collective's output", y,
                          call.count * 4 * (call.gathers ? comm->ranks : 1), 4);
    const cudaError_t error = enqueue_kernel(stream, [=, comm = *comm] {
        trace("collective");
        run(comm, call, (const float *)x, (float *)y);
    });
    return error ? ncclUnhandledCudaError : ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t) {
    return "simulated error";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    const int file = memfd_create("nccl", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, sizeof(Shared)) != 0) return ncclSystemError;
    snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), file);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank) {
    REQUIRE(0 <= rank && rank < ranks && ranks <= MAX_RANKS, "rank %d of %d", rank, ranks);
    require_no_capture("ncclCommInitRank");
    const int file = open(id.internal, O_RDWR | O_CLOEXEC);
    if (file < 0) return ncclSystemError;
    auto *shared =
        (Shared *)mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (shared == MAP_FAILED) return ncclSystemError;
    if (rank == 0) {
        pthread_barrierattr_t attributes;
        pthread_barrierattr_init(&attributes);
        pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_barrier_init(&shared->barrier, &attributes, ranks);
        __atomic_store_n(&shared->ready, 1, __ATOMIC_RELEASE);
    }
    while (!__atomic_load_n(&shared->ready, __ATOMIC_ACQUIRE)) usleep(1000);
    shared->gpus[rank] = current_gpu();
    pthread_barrier_wait(&shared->barrier);
    REQUIRE(std::count(shared->gpus, shared->gpus + ranks, current_gpu()) == 1,
            "two ranks are on GPU %d", current_gpu());
    *comm = new ncclComm{shared, ranks, rank, current_gpu()};
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    munmap(comm->shared, sizeof(Shared));
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *x, void *y, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    REQUIRE(op == ncclSum, "only sums are simulated");
    return enqueue(comm, {false, type, count}, x, y, stream);
}

ncclResult_t ncclAllGather(const void *x, void *y, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    return enqueue(comm, {true, type, count}, x, y, stream);
}
#endif
