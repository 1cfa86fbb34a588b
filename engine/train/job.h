/* A fit, an evaluation or a prediction, as an object that can stop between any two ops and go on
 * in another thread. It belongs to one thread at a time. The pool runs it; see engine/pool/pool.h.
 */
#ifndef ENGINE_TRAIN_JOB_H
#define ENGINE_TRAIN_JOB_H

#include <stdatomic.h>

#include "common/log.h"
#include "engine/compile/cache.h"
#include "engine/train/options.h"
#include "kernels/device.h"

typedef struct Job Job;

typedef struct {
    const char *name;
    double value;
} LogEntry;

typedef struct {
    int64_t epoch, epochs;  /* `epoch` counts from 0 */
    int64_t batch, batches; /* `batch` is the last finished one, from 0 */
    double seconds, validation_seconds;
    const LogEntry *logs;
    int log_count;
} Progress;

/* Called by the thread that advances the job, which waits for them: `batch` must be quick. What
 * they are passed lasts for the call. Any may be NULL. An evaluation reports as one epoch. */
typedef struct {
    void *context;
    /* Before the first step, with all defaults filled in. These options give the same bits again.
     */
    void (*started)(void *context, const JobOptions *options, const Device *device);
    void (*batch)(void *context, const Progress *progress); /* after each execution */
    void (*epoch)(void *context, const Progress *progress);
    Logger logger;
} JobListener;

/* Checks that options, model and data suit each other, and builds the graphs. It computes nothing
 * and takes no memory for tensors, so it also serves to validate a request. It takes `model` over,
 * whatever the outcome. The datasets outlive the job; `validation` and `listener` may be NULL. */
MUST_CHECK Status job_create(const JobOptions *options, Model *model, const Dataset *data,
                             const Dataset *validation, const JobListener *listener, Job **job);
void job_destroy(Job *job);

/* What a job needs while it runs. */
typedef struct {
    int threads;
    int64_t host_bytes, device_bytes;
} JobNeeds;

/* Fixes the job's device and threads, and compiles its plans. It keeps frozen layers' outputs, and
 * its data on the device, only if it then stays within `budget`, whose threads are all the cores.
 */
MUST_CHECK Status job_compile(Job *job, Device *device, PlanCache *cache, JobNeeds budget,
                              JobNeeds *needs);

/* Works until the job is finished, or `interrupt` is set. After an error it can only be destroyed.
 */
MUST_CHECK Status job_advance(Job *job, const atomic_bool *interrupt, bool *finished);

/* A finished fit's model. */
MUST_CHECK Status job_export(Job *job, Archive **archive);

/* Its model's, for as long as the job lasts. */
Names job_class_names(const Job *job);

/* A finished prediction's outputs, which the caller now owns, in `arena`. */
Columns job_take_outputs(Job *job, Arena *arena);

#endif
