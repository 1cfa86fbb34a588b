/* What the engine picks where a job's options leave it open. Each is a pure function of the step's
 * size and the device, never of a clock, so a job that starts again picks the same. */
#ifndef ENGINE_TRAIN_TUNING_H
#define ENGINE_TRAIN_TUNING_H

#include "engine/train/options.h"
#include "kernels/device.h"

/* Long enough that reading results costs nothing, and short enough for smooth progress. */
#define EXECUTION_SECONDS 0.016

/* `work` is a step's, as `graph_work` counts it. */
int tune_threads(const Device *device, double work, int cores);

/* Fills in `steps_per_execution` and `unrolled_steps_per_execution`, where they are 0. The first is
 * then an estimate, which pace.h improves on. */
void tune_execution(const Device *device, double work, int launches, JobOptions *options);

/* How many steps go in one launch. Less than the options ask for if the launch would be huge. */
int64_t tune_unrolling(int launches, const JobOptions *options);

/* Prediction rounds up to a few batch sizes, so that requests of any size share a few plans. */
int64_t tune_predict_batch(int64_t rows, int64_t most);

#endif
