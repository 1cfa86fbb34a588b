#include "engine/train/tuning.h"

#include "common/checked.h"

/* Rough speeds. They only size executions, which changes no result. */
static const double core_operations_per_second = 8e10, gpu_operations_per_second = 2e13;
static const double host_launch_seconds = 5e-7, gpu_launch_seconds = 2e-6;

enum {
    DEFAULT_GPU_UNROLLING = 4,
    MAX_RECORDED_LAUNCHES = 1 << 16, /* a CUDA graph takes host and device memory for each */
};

int tune_threads(const Device *device, double work, int cores) {
    /* A barrier costs more with each thread while the share of each shrinks, so the best number
     * grows as the square root of the work. */
    double threads = device->is_host ? sqrt(work / 2e6) : 1;
    return threads >= cores ? cores : threads < 1 ? 1 : (int)threads;
}

void tune_execution(const Device *device, double work, int launches, JobOptions *options) {
    int64_t *steps = &options->steps_per_execution;
    int64_t *unrolled = &options->unrolled_steps_per_execution;
    if (!*steps && options->yield_every.mode == YIELD_BATCH) *steps = 1;
    if (!*unrolled) {
        *unrolled = device->is_host ? 1 : DEFAULT_GPU_UNROLLING;
        if (*steps) *unrolled = min_i64(*unrolled, *steps);
    }
    if (*steps) return;
    options->adapts_steps = true;
    double step_seconds = device->is_host
                              ? work / (core_operations_per_second * (double)options->threads) +
                                    launches * host_launch_seconds
                              : work / gpu_operations_per_second + launches * gpu_launch_seconds;
    int64_t fitting = max_i64((int64_t)(EXECUTION_SECONDS / step_seconds), 1);
    *steps = min_i64(round_up(fitting, *unrolled), INT32_MAX);
}

int64_t tune_unrolling(int launches, const JobOptions *options) {
    int64_t wanted = min_i64(options->unrolled_steps_per_execution, options->steps_per_execution);
    return min_i64(wanted, max_i64(MAX_RECORDED_LAUNCHES / launches, 1));
}

int64_t tune_predict_batch(int64_t rows, int64_t most) {
    int64_t bucket = 1;
    while (bucket < rows) bucket *= 2;
    return min_i64(bucket, most);
}
