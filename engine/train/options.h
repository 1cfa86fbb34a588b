/* A job's options, and their stored form. They only point at memory, which their maker keeps. */
#ifndef ENGINE_TRAIN_OPTIONS_H
#define ENGINE_TRAIN_OPTIONS_H

#include <jansson.h>

#include "engine/keras/model.h"

typedef struct {
    const char *const *items;
    int count;
} Texts;

enum { MAX_NUMBERS = 1 << 20, MAX_CALLBACKS = 64, MAX_CALLBACK_BYTES = 1 << 20 };

typedef enum { YIELD_AUTO, YIELD_BATCH, YIELD_EPOCH, YIELD_NEVER, YIELD_TIMED } YieldMode;

typedef struct {
    YieldMode mode;
    double milliseconds; /* for YIELD_TIMED */
} YieldEvery;

/* A number left at 0 takes its default. */
typedef struct {
    ModelUse use;
    int64_t batch_size, validation_batch_size;
    int64_t epochs, initial_epoch;
    int64_t steps, validation_steps; /* batches in each epoch */
    int64_t validation_freq;
    Numbers validation_epochs; /* counted from 1 */
    Numbers class_weight;      /* a class, its weight, the next class and so on */
    Texts callbacks;           /* each a class's name, or JSON with its config */
    bool shuffle;
    bool cache_frozen;
    bool reset_states; /* of stateful layers, before each epoch and each validation */
    double validation_split;
    uint64_t seed;
    uint64_t split_seed; /* draws the validation rows of a folder */
    int64_t steps_per_execution, unrolled_steps_per_execution;
    bool adapts_steps; /* `steps_per_execution` is only the first estimate */
    int64_t threads;   /* of each process */
    int64_t num_processes;
    bool choose_processes; /* if `num_processes` is 0 */
    YieldEvery yield_every;
} JobOptions;

/* A new object with a member for each field, or NULL if memory runs out. */
json_t *job_options_to_json(const JobOptions *options);
/* Absent members are 0. */
MUST_CHECK Status job_options_from_json(const json_t *json, Arena *arena, JobOptions *options);

/* Names the first option that is out of range. */
MUST_CHECK Status job_options_check(const JobOptions *options);

#endif
