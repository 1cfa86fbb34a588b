/* A trip through a range of rows, a batch to a step: an epoch's training, its validation, an
 * evaluation, a prediction, or the filling of another pass's cache with the outputs of the frozen
 * layers. A job has a few, and goes through each in these stages:
 *
 *     pass_lower -> pass_compile -> pass_bind -> (pass_begin -> pass_execute...)... -> pass_clear
 *
 * From `pass_compile` on, the caller has entered the job's stream. */
#ifndef ENGINE_TRAIN_PASS_H
#define ENGINE_TRAIN_PASS_H

#include "engine/compile/cache.h"
#include "engine/runtime/feed.h"
#include "engine/runtime/instance.h"
#include "engine/train/job.h"

/* The step for one batch size. */
typedef struct {
    Graph *graph; /* until it is compiled */
    const Plan *plan;
    Routine *routine;
} Variant;

typedef struct Pass {
    /* Set by the job: */
    ModelUse use;
    FeedSpec data;
    Numbers class_weight;
    const char *log_prefix;
    bool fills_cache;
    int rank, ranks;           /* that share each batch; 0 for a pass that takes it whole */
    const struct Pass *filler; /* of this pass's cache, lowered before it; or NULL */

    Arena arena;
    Variant full, last; /* `last` is for a partial batch, unless that is padded */
    bool pads;
    Step step;
    double work;           /* of one full step; see `graph_work` */
    int64_t cut_row_bytes; /* of what its frozen layers hand on */
    HostTensor *outputs;   /* a prediction's or a filler's; the job gives them memory */
    LogEntry *logs;        /* one for each of the step's reports, as of the last execution */
    PlanCache *cache;
    Feed *feed;
    int64_t batches;
    int64_t first, end; /* the batches of this epoch */
    int64_t batch;      /* the next to run */
} Pass;

/* May be called again, with other `data`, before `pass_bind`. */
MUST_CHECK Status pass_lower(Pass *pass, Model *model, StateTable *state);
MUST_CHECK Status pass_compile(Pass *pass, PlanCache *cache, Stream *stream);
int64_t pass_work_bytes(const Pass *pass);
MUST_CHECK Status pass_bind(Pass *pass, Instance *instance, Stream *stream, int64_t unrolled);
void pass_clear(Pass *pass); /* accepts a zeroed one */

/* The epoch takes `steps` batches, or all if that is 0, after those that `earlier` epochs of the
 * job took. It ends early with the data, and the next one then starts over in a new order. */
MUST_CHECK Status pass_begin(Pass *pass, Instance *instance, uint64_t seed, int64_t epoch,
                             int64_t earlier, int64_t steps);

/* After `pass_begin`, for whoever then loads the sums that the pass had at that batch. */
MUST_CHECK Status pass_seek(Pass *pass, Instance *instance, const StateTable *state, int64_t batch);

/* Runs the epoch's batches up to number `until`, or to its end, and then reads the logs. `*ended`
 * is false if `interrupt` came first. A latched fault is an error. */
MUST_CHECK Status pass_execute(Pass *pass, Instance *instance, int64_t until,
                               const atomic_bool *interrupt, bool *ended);

/* What follows a fit's last epoch: the optimizer's moving averages replace their weights. */
MUST_CHECK Status pass_adopt_averages(const Pass *pass, Instance *instance);

#endif
