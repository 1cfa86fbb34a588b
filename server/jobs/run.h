/* The inside of Jobs, for jobs.c, events.c and client.c. */
#ifndef SERVER_JOBS_RUN_H
#define SERVER_JOBS_RUN_H

#include <pthread.h>

#include "server/jobs/jobs.h"

/* The client that answers a job's calls. Times are by `clock_seconds`. */
typedef struct {
    int watchers;     /* that answer */
    double left_time; /* when the last of them went, or 0 */
    bool outdated;    /* the job began before the server did */
    bool gone;        /* the job calls no more */

    /* The latest call: */
    int64_t sequence;
    double deadline;
    bool open, takes_learning_rate, takes_logs;
    Answer answer;
    Arena arena;
} Client;

/* What the metrics last heard of a job. */
typedef struct {
    _Atomic Fitd__V1__JobState state;
    int64_t epoch, batches;
    double seconds;
} Measured;

/* An unfinished job. Whoever queues it makes its first events, and the pool's workers the rest. */
typedef struct Run {
    Jobs *jobs;
    Journal *journal;
    Measured measured;
    char id[17];
    int64_t epochs; /* that have their event */

    /* Under the lock of `jobs`: */
    LIST_ENTRY(Run) link;
    uint64_t ticket;
    bool queued, cancelled;
    Client client;

    /* From `open_run` on: */
    Arena arena;
    Recipe recipe;
    OpenData data;
    Job *job;
    JobListener listener;
    Status failure; /* to store an event */

    char owner[];
} Run;

struct Jobs {
    JobsOptions options;
    pthread_mutex_t lock;
    Pool *pool; /* NULL once it has stopped */
    LIST_HEAD(, Run) runs;
    int64_t run_count;
};

/* jobs.c. Both are for whoever holds the lock. */

Run *run_find(Jobs *jobs, const char *id);
void run_cancel(Run *run);

/* events.c */

JobListener run_listener(Run *run);
void run_log(void *run, LogLevel level, const char *line);
MUST_CHECK Status run_load_info(const Run *run, Arena *arena, Fitd__V1__Job **info);
MUST_CHECK Status run_record(Run *run, const Fitd__V1__Event *event, JobChange change);
MUST_CHECK Status run_record_state(Run *run, Fitd__V1__Job *info, JobChange change);
MUST_CHECK Status run_record_log(Run *run, LogLevel level, const char *line);
/* It only reads `outcome`. `result` may be NULL. */
MUST_CHECK Status run_record_end(Run *run, Status outcome, Draft *result);
/* The caller destroys the draft, whatever the outcome. */
MUST_CHECK Status run_draft_model(const Run *run, const Archive *archive, Draft **draft);
/* Makes `change` store the draft as a model. */
MUST_CHECK Status run_add_model(const Run *run, Draft *draft, const char *role, Arena *arena,
                                JobChange *change);

static inline Fitd__V1__Hook hook_to_message(Hook hook) {
    return (Fitd__V1__Hook)(FITD__V1__HOOK__HOOK_EPOCH_BEGIN + hook - HOOK_EPOCH_BEGIN);
}

/* measure.c */

void run_measure_state(Run *run, const Fitd__V1__Job *info);
void run_measure_first_start(const Run *run, const Fitd__V1__Job *info);
void run_measure_batch(Run *run, const Progress *progress);
MUST_CHECK Status job_info_add_epoch(Fitd__V1__Job *info, const Progress *progress, Arena *arena);
/* Sets `remaining_seconds`. */
void job_info_estimate(Fitd__V1__Job *info);

/* client.c: a listener's `ask` and `hear`, whose context is the Run. */

MUST_CHECK Status client_ask(void *context, const Notice *notice);
Answer client_hear(void *context);

#endif
