/* What a running job tells whoever runs it, and what it asks of them. */
#ifndef ENGINE_TRAIN_LISTENER_H
#define ENGINE_TRAIN_LISTENER_H

#include "common/log.h"
#include "engine/train/callbacks/summary.h"
#include "engine/train/options.h"
#include "kernels/device.h"

typedef struct Job Job;

typedef struct {
    const char *name;
    double value;
} LogEntry;

/* All that a callback remembers, but for EarlyStopping's best weights. The names are Keras's. */
typedef struct {
    double best;
    int64_t wait, best_epoch, stopped_epoch, cooldown_counter;
    int64_t batches; /* since the last checkpoint */
    bool has_best;
    bool has_weights;
    bool warned;
    bool dismissed; /* its client has gone */
} CallbackState;

typedef struct {
    int64_t epoch, epochs;  /* `epoch` counts from 0 */
    int64_t batch, batches; /* `batch` is the last finished one, from 0 */
    double seconds, validation_seconds;
    const LogEntry *logs;
    int log_count;
    const CallbackState *callbacks; /* at an epoch's end */
    int callback_count;
} Progress;

/* Checkpoints hold these numbers. */
typedef enum {
    HOOK_EPOCH_BEGIN = 0,
    HOOK_BATCH_END = 1,
    HOOK_EPOCH_END = 2,
    HOOK_TRAIN_END = 3,
    HOOK_COUNT = 4
} Hook;

/* What a callback has for the listener. */
typedef struct {
    int callback; /* its place among the job's */
    Hook hook;
    const Progress *progress;
    const Archive *model; /* or NULL */
    bool overwrites;      /* the model that this callback gave before is no longer wanted */
    /* For a question: */
    bool stop_training, has_learning_rate;
    double learning_rate, timeout;
} Notice;

/* A zeroed one changes nothing. */
typedef struct {
    double wait; /* if above 0 there is no answer yet: ask again after that many seconds at most */
    bool gone;   /* none will ever come */
    bool sets_stop_training, stop_training;
    bool sets_learning_rate;
    double learning_rate;
    const LogEntry *logs; /* to add or replace */
    int log_count;
} Answer;

/* Called by the thread that advances the job, which waits for them: `batch` and the counters
 * must be quick. What
 * they are passed lasts for the call. Any may be NULL, unless a callback needs it. An evaluation
 * reports as one epoch. */
typedef struct {
    void *context;
    /* Before the first step, with all defaults filled in. These options give the same bits again.
     */
    void (*started)(void *context, const JobOptions *options, const Device *device);
    void (*batch)(void *context,
                  const Progress *progress); /* at each yield that follows training */
    void (*epoch)(void *context, const Progress *progress);
    /* For counters: an execution has ended, and a yield has taken so long. */
    void (*executed)(void *context, int64_t steps, double seconds);
    void (*yielded)(void *context, double seconds);
    Logger logger;
    Status (*checkpoint)(void *context, const Notice *notice);
    /* Puts a question to the client. `hear` follows until it gives the answer, which lasts until
     * the next question. */
    Status (*ask)(void *context, const Notice *notice);
    Answer (*hear)(void *context);
    /* Keeps what `checkpoint_write` gives: every `save_seconds`, or with 0 as the job sees fit. */
    void (*save)(void *context, Job *job);
    double save_seconds;
    /* Without it, a TensorBoard callback only keeps count. */
    void (*summarize)(void *context, const Summaries *summaries);
    Peers *peers; /* if the job is one of several ranks */
} JobListener;

#endif
