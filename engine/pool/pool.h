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

/* A kind of work: a fit, a prediction, a model that serves. Workers call these one at a time, with
 * no lock held, and they may wait for the disk. */
typedef struct {
    /* Gets ready to run there, on one core, and tells what that will take. */
    Status (*open)(void *context, const Site *site, JobNeeds *needs);
    /* Works, with all that it needs, as `job_advance` does. */
    Status (*advance)(void *context, Turn *turn);
    /* Called exactly once, even if `open` never was, and owns the outcome: OK, a failure, CANCELLED
     * after `pool_cancel`, or UNAVAILABLE if the pool or the device stopped before the task's end
     * through no fault of the task. Its memory counts as free afterwards. */
    void (*close)(void *context, Status outcome);
} PoolTask;

/* A task that waits in the queue is only this, so a long queue is cheap. */
typedef struct {
    const PoolTask *task;
    void *context;
    bool urgent;
} PoolRequest;

MUST_CHECK Status pool_create(const PoolOptions *options, Pool **pool);
/* Stops and closes every job, and waits for the workers. */
void pool_destroy(Pool *pool);

/* Never waits. `ticket` is set before a worker sees the request. After a failure, nothing of the
 * request is called. */
MUST_CHECK Status pool_submit(Pool *pool, const PoolRequest *request, uint64_t *ticket);
/* Never waits, and does nothing for a job that has ended. */
void pool_cancel(Pool *pool, uint64_t ticket);

/* Likewise. Ends the task's wait, or the one that its present turn leads to; see `Turn`. */
void pool_wake(Pool *pool, uint64_t ticket);

/* Counts memory that is kept outside any task, whether or not there is room. Negative sizes give it
 * back. Never waits. */
void pool_hold(Pool *pool, const Device *device, int64_t host_bytes, int64_t device_bytes);
/* While a task lacks memory and some is held, a worker calls `reclaim`, with no lock. It gives back
 * something that is not in use, and tells whether it could. For before the first `pool_hold`. */
void pool_set_reclaim(Pool *pool, bool (*reclaim)(void *context), void *context);

typedef struct {
    int cores, workers;
    int64_t memory_limit, memory_used;
    int64_t compiles; /* plans compiled since the start */
} PoolStats;
PoolStats pool_stats(Pool *pool);

/* 80% of the machine's memory, or of the cgroup's if that is less. */
int64_t pool_default_memory(void);

#endif
