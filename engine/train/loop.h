/* The inside of a Job, for job.c, which makes and compiles it, and loop.c, which runs it. */
#ifndef ENGINE_TRAIN_LOOP_H
#define ENGINE_TRAIN_LOOP_H

#include "engine/text/encoding.h"
#include "engine/train/callbacks/callbacks.h"
#include "engine/train/checkpoint.h"
#include "engine/train/pace.h"
#include "engine/train/pass.h"

/* What a job does next. */
typedef enum {
    STAGE_START,
    STAGE_LOAD,
    STAGE_FILL_CACHES,
    STAGE_BEGIN_EPOCH,
    STAGE_EXECUTE,
    STAGE_END_BATCH,
    STAGE_VALIDATE,
    STAGE_END_EPOCH,
    STAGE_END_JOB,
    STAGE_FINISHED,
} Stage;

struct Job {
    JobOptions options;
    JobListener listener;
    Model *model;
    StateTable state;
    /* Those of each epoch: the job's own, and a fit's validation. Then those that run once, before
     * the first epoch, to fill their caches. */
    Pass passes[4];
    int pass_count, filler_count;
    Encoding *encodings[2]; /* of the data, and of the validation data if that is other data */
    Callbacks *callbacks;
    Arena arena, results;

    /* From `job_compile` on: */
    Stream *stream;
    struct Team *team; /* does all the rest, in other processes; or NULL */
    int64_t unrolled;
    Pace pace;
    /* From the first `job_advance` on: */
    Instance *instance;
    LogEntry *logs; /* of both passes */

    Stage stage;
    int filled;        /* caches */
    Progress progress; /* its times leave out those in which the job waited */
    double wait;       /* see `Turn` */
    bool last_turn;
    bool yields; /* once this stage is over */

    Checkpoint *checkpoint; /* to go on from, until it is loaded */
    double save_time;       /* of the next, by `clock_seconds` */
};

#define FOR_ALL_PASSES(pass, job)                                                                  \
    for (__typeof__ (&(job)->passes[0])(pass) = (job)->passes;                                     \
         (pass) < (job)->passes + (job)->pass_count + (job)->filler_count; (pass)++)

static inline Status in_pass(const Job *job, const Pass *pass, Status status) {
    return pass->use == job->options.use ? status : status_context(status, "validation data");
}

/* Before `job_compile`: changes `num_processes`. After a failure, only this can follow. */
MUST_CHECK Status job_split(Job *job, int processes);
int64_t job_work_bytes(const Job *job);
MUST_CHECK Status job_begin_pass(Job *job, Pass *pass, int64_t epoch);

#endif
