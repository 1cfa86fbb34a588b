/* Exchanges between the GPUs of a job's ranks, through NCCL.
 *
 * They run on a second stream, which forks from the job's at an exchange's beginning and joins it
 * at the end. So a capture takes them into the CUDA graph, beside the ops that they overlap. NCCL
 * is large and few jobs need it, so it is loaded only here. */
#include <dlfcn.h>
#include <stdlib.h>

#include "kernels/cuda/gpu.h"

#ifdef NCCL_LIBRARY
#include <nccl.h>

#define NCCL_FUNCTIONS(X)                                                                          \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetUniqueId) X(ncclCommInitRank) X(ncclCommAbort) X(ncclAllReduce) X(ncclAllGather)

struct Link {
#define X(name) __typeof__ (&(name))(name);
    NCCL_FUNCTIONS(X)
#undef X
    ncclComm_t ranks;
    cudaStream_t queue;
    cudaEvent_t forked, joined;
};

static Status from_nccl(const Link *link, ncclResult_t error, const char *what) {
    if (error == ncclSuccess) return OK;
    return status_new(STATUS_UNAVAILABLE, "%s: %s", what, link->ncclGetErrorString(error));
}

#define NCCL(link, function, ...) from_nccl(link, (link)->function(__VA_ARGS__), #function)

static Status load(Link *link) {
    void *library = dlopen(NCCL_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    bool found = library;
#define X(name) found = found && (link->name = dlsym(library, #name));
    NCCL_FUNCTIONS(X)
#undef X
    if (found) return OK;
    return status_new(STATUS_FAILED_PRECONDITION, "a job on several GPUs needs NCCL: %s",
                      dlerror());
}

Status gpu_connect(Stream *stream) {
    Status status = OK;
    Peers *peers = stream->peers;
    ncclUniqueId id = {0};
    Link *link = gpu_stream(stream)->link = calloc(1, sizeof *link);
    TRY(allocated(link));
    TRY(load(link));
    if (peers->rank == 0) TRY(NCCL(link, ncclGetUniqueId, &id));
    TRY(peers->broadcast(peers, &id, sizeof id));
    TRY(NCCL(link, ncclCommInitRank, &link->ranks, peers->count, id, peers->rank));
    TRY(CUDA(cudaStreamCreateWithFlags, &link->queue, cudaStreamNonBlocking));
    TRY(CUDA(cudaEventCreateWithFlags, &link->forked, cudaEventDisableTiming));
    TRY(CUDA(cudaEventCreateWithFlags, &link->joined, cudaEventDisableTiming));
done:
    return status;
}

/* The stream is idle. Unlike ncclCommDestroy, an abort does not wait for ranks that have died. */
void gpu_disconnect(GpuStream *stream) {
    Link *link = stream->link;
    if (!link) return;
    if (link->ranks) link->ncclCommAbort(link->ranks);
    if (link->queue) cudaStreamDestroy(link->queue);
    if (link->forked) cudaEventDestroy(link->forked);
    if (link->joined) cudaEventDestroy(link->joined);
    free(link);
    stream->link = NULL;
}

static Status follow(cudaStream_t follower, cudaStream_t leader, cudaEvent_t event) {
    Status status = CUDA(cudaEventRecord, event, leader);
    return status ? status : CUDA(cudaStreamWaitEvent, follower, event, cudaEventWaitDefault);
}

static Status begin(Stream *stream, const Call *call) {
    Status status = OK;
    const Link *link = gpu_stream(stream)->link;
    const OpSpec *spec = &call->kernel->spec;
    const size_t count = (size_t)shape_elements(spec->inputs[0].shape);
    const ncclDataType_t type = spec->inputs[0].dtype == DTYPE_F32 ? ncclFloat32 : ncclInt32;
    void *x = call->inputs[0], *y = call->outputs[0];
    enum cudaStreamCaptureMode mode;
    TRY(follow(link->queue, gpu_stream(stream)->queue, link->forked));
    TRY(library_enter(stream, &mode));
    status = *(const ExchangeKind *)spec->attributes == EXCHANGE_SUM
                 ? NCCL(link, ncclAllReduce, x, y, count, type, ncclSum, link->ranks, link->queue)
                 : NCCL(link, ncclAllGather, x, y, count, type, link->ranks, link->queue);
    status = library_leave(stream, mode, status);
done:
    return status;
}

/* It waits for all that have begun, which take their turns on the one stream anyway. */
static Status end(Stream *stream, const Call *call) {
    (void)call;
    const Link *link = gpu_stream(stream)->link;
    return follow(gpu_stream(stream)->queue, link->queue, link->joined);
}

const KernelImpl cuda_exchange_begin = {"exchange_begin", .launch = begin};
const KernelImpl cuda_exchange_end = {"exchange_end", .launch = end};

#else

Status gpu_connect(Stream *stream) {
    (void)stream;
    return status_new(STATUS_FAILED_PRECONDITION,
                      "a job on several GPUs needs NCCL, and fitd was built without it");
}

void gpu_disconnect(GpuStream *stream) {
    (void)stream;
}

/* No job gets as far as a launch. */
const KernelImpl cuda_exchange_begin = {.name = "exchange_begin"};
const KernelImpl cuda_exchange_end = {.name = "exchange_end"};

#endif
