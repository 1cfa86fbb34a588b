/* A job's options, and their stored form. Plain values, with no owner. */
#ifndef ENGINE_TRAIN_OPTIONS_H
#define ENGINE_TRAIN_OPTIONS_H

#include <jansson.h>

#include "engine/keras/model.h"

/* A number left at 0 takes its default. */
typedef struct {
    ModelUse use;
    int64_t batch_size, validation_batch_size;
    int64_t epochs;
    bool shuffle;
    bool cache_frozen;
    double validation_split;
    uint64_t seed;
    int64_t steps_per_execution, unrolled_steps_per_execution;
    int64_t threads;
} JobOptions;

/* A new object with a member for each field, or NULL if memory runs out. */
json_t *job_options_to_json(const JobOptions *options);
/* Absent members are 0. */
MUST_CHECK Status job_options_from_json(const json_t *json, JobOptions *options);

/* Names the first option that is out of range. */
MUST_CHECK Status job_options_check(const JobOptions *options);

#endif
