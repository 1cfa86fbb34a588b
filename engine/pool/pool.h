/* Runs jobs on worker threads, and owns the cores and the memory that they use.
 *
 * Jobs start in order, each when all its threads and all its memory are free. An urgent job takes
 * the cores of others, which go on where they were once it is done. A job that waits for an answer
 * keeps only its memory, and then takes its cores back from later jobs. Any thread may call. */
#ifndef ENGINE_POOL_POOL_H
#define ENGINE_POOL_POOL_H

#include "engine/train/job.h"

typedef struct Pool Pool;

typedef struct {
    Device *const *devices; /* the CPU, or GPUs; they outlive the pool */
    int device_count;
    int workers;          /* jobs that can run at once; 0 for one to each core */
    int cores;            /* 0 for what the affinity mask and the cgroup allow */
    int64_t memory_limit; /* on the host, for all jobs together; 0 for `pool_default_memory` */
} PoolOptions;

/* A job that waits in the queue is only this, so a long queue is cheap. Both functions are called
 * by a worker, with no lock held, and may wait for the disk. */
typedef struct {
    void *context;
    bool urgent;
    /* Makes the job, when its turn has come. */
    Status (*open)(void *context, Job **job);
    /* Called exactly once, and owns the job, which is NULL if it was never made, and the outcome:
     * OK, a failure, CANCELLED after `pool_cancel`, or UNAVAILABLE if the pool or the device
     * stopped before the job's end through no fault of the job. It must destroy the job. */
    void (*close)(void *context, Job *job, Status outcome);
} PoolRequest;

MUST_CHECK Status pool_create(const PoolOptions *options, Pool **pool);
/* Stops and closes every job, and waits for the workers. */
void pool_destroy(Pool *pool);

/* Never waits. `ticket` is set before a worker sees the request. After a failure, nothing of the
 * request is called. */
MUST_CHECK Status pool_submit(Pool *pool, const PoolRequest *request, uint64_t *ticket);
/* Never waits, and does nothing for a job that has ended. */
void pool_cancel(Pool *pool, uint64_t ticket);

/* Likewise. The job's answer may have come; see `job_wait_seconds`. */
void pool_wake(Pool *pool, uint64_t ticket);

typedef struct {
    int cores, workers;
    int64_t memory_limit;
    int64_t compiles; /* plans compiled since the start */
} PoolStats;
PoolStats pool_stats(Pool *pool);

/* 80% of the machine's memory, or of the cgroup's if that is less. */
int64_t pool_default_memory(void);

#endif
