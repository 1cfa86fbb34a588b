/* What the files of the CPU back end share. */
#ifndef KERNELS_CPU_BACKEND_H
#define KERNELS_CPU_BACKEND_H

#include <fenv.h>

#include "common/checked.h"
#include "kernels/device.h"

typedef struct {
    Device base;
    DeviceOps ops;
    struct dnnl_engine *engine;
} CpuDevice;

typedef struct {
    Stream base;
    struct dnnl_stream *queue;
    fenv_t callers_mode; /* between `enter` and `leave` */
} CpuStream;

/* For each instruction set, what goes in DeviceOps.kernels. */
typedef const KernelImpl *const *const KernelTable[OP_KIND_COUNT];
extern KernelTable cpu_kernels_baseline, cpu_kernels_avx2, cpu_kernels_avx512;

extern const KernelImpl onednn_matmul, onednn_conv, onednn_conv_grad_input, onednn_conv_grad_filter,
    onednn_bfloat16;
extern const KernelImpl cpu_exchange_begin, cpu_exchange_end;

/* Turns a dnnl_status_t into a Status. */
MUST_CHECK Status onednn_status(int code);

/* From `begin` up to, but not including, `end`. */
typedef struct {
    int64_t begin, end;
} Range;

static inline int64_t range_size(Range range) {
    return range.end - range.begin;
}

static inline bool range_has(Range range, int64_t i) {
    return range.begin <= i && i < range.end;
}

/* One of `count` pieces of some work. */
typedef struct {
    int index, count;
} Part;

/* The part's even share of `items`. */
static inline Range part_range(Part part, int64_t items) {
    if (part.count == 1) return (Range){0, items};
    return (Range){items * part.index / part.count, items * (part.index + 1) / part.count};
}

/* How many parts to make of work that takes about as long as reading and writing `elements` floats
 * in the cache. It is 1 where waking the other threads would cost more than they save. */
int cpu_parts(const Kernel *kernel, int64_t elements);

/* Runs `task` for each of `parts`, which came from `cpu_parts`, on a thread each. A part always has
 * the same thread, so ops that split a tensor alike find their share of it in their own cache.
 * No part may wait for another, since one thread does them all while the team is held up. */
void cpu_parallel(int parts, void (*task)(const void *context, Part part), const void *context);

/* A KernelImpl's `destroy`, where `prepared` is one allocation. */
void cpu_free_prepared(Kernel *kernel);

#endif
