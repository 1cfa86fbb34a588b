/* The server's counters, gauges and histograms. Any thread may call. Recording takes no lock, and
 * allocates only the first time that a label's value is seen. A NULL Metrics drops everything.
 *
 * A new metric is a line in the table below and one in docs/monitoring.md. */
#ifndef SERVER_MONITOR_METRICS_H
#define SERVER_MONITOR_METRICS_H

#include <stdio.h>

#include "common/arena.h"

/* Its constant, type, name, label or NULL, and meaning. A histogram's unit is seconds. */
#define METRICS(X)                                                                                 \
    X(JOBS, GAUGE, "fitd_jobs", "state", "Unfinished jobs.")                                       \
    X(JOBS_FINISHED, COUNTER, "fitd_jobs_finished_total", "state", "Jobs that have ended.")        \
    X(QUEUE_WAIT, HISTOGRAM, "fitd_queue_wait_seconds", NULL,                                      \
      "Time from a job's submission to its first start.")                                          \
    X(STEPS, COUNTER, "fitd_steps_total", NULL, "Steps of fits and evaluations.")                  \
    X(STEP_TIME, HISTOGRAM, "fitd_step_duration_seconds", NULL,                                    \
      "Mean time of a step, observed once for each execution.")                                    \
    X(CHECKPOINT_TIME, HISTOGRAM, "fitd_checkpoint_duration_seconds", NULL,                        \
      "Time for which a job stood still to write a checkpoint.")                                   \
    X(TRAINING_TIME, COUNTER, "fitd_training_seconds_total", NULL, "Time in those steps.")         \
    X(YIELD_TIME, COUNTER, "fitd_yield_seconds_total", NULL,                                       \
      "Time that jobs took to report progress and to hand over cores.")                            \
    X(COMPILES, COUNTER, "fitd_compiles_total", NULL, "Plans that were not found in the cache.")   \
    X(CALLS, COUNTER, "fitd_calls_total", "code", "Calls that have ended, by their status.")       \
    X(CALL_TIME, HISTOGRAM, "fitd_call_duration_seconds", "method",                                \
      "Time from a call's arrival to its end.")                                                    \
    X(CORES, GAUGE, "fitd_cores", NULL, "Cores for jobs.")                                         \
    X(CORES_USED, GAUGE, "fitd_cores_used", NULL, "Those of them that are granted.")               \
    X(WORKERS, GAUGE, "fitd_workers", NULL, "Jobs that can run at once.")                          \
    X(MEMORY_LIMIT, GAUGE, "fitd_memory_limit_bytes", NULL, "Host memory for all jobs together.")  \
    X(MEMORY_USED, GAUGE, "fitd_memory_used_bytes", NULL, "The part of it that is granted.")       \
    X(SERVING_MEMORY, GAUGE, "fitd_serving_memory_bytes", NULL, "Device memory of loaded models.") \
    X(MODEL_LOADS, COUNTER, "fitd_serving_loads_total", NULL, "Models read in to be served.")      \
    X(SERVED_BATCHES, COUNTER, "fitd_serving_batches_total", NULL, "Batches of loaded models.")    \
    X(SERVED_ROWS, COUNTER, "fitd_serving_rows_total", NULL, "The rows in those batches.")         \
    X(RESIDENT, GAUGE, "process_resident_memory_bytes", NULL, "The process's resident memory.")    \
    X(CPU_TIME, COUNTER, "process_cpu_seconds_total", NULL, "The process's CPU time.")             \
    X(START_TIME, GAUGE, "process_start_time_seconds", NULL, "When it started, since 1970.")

#define METRIC_CONSTANT(id, ...) METRIC_##id,
typedef enum { METRICS(METRIC_CONSTANT) METRIC_COUNT } MetricId;

typedef struct Metrics Metrics;

MUST_CHECK Status metrics_create(Metrics **metrics);
void metrics_destroy(Metrics *metrics);

/* `label` is NULL for a metric without one. Every user sees its values and they are kept for ever,
 * so they are a few words of the server's own, and never a client's text. */
void metrics_add(Metrics *metrics, MetricId id, const char *label, double amount);
void metrics_set(Metrics *metrics, MetricId id, const char *label, double value);
void metrics_observe(Metrics *metrics, MetricId id, const char *label, double seconds);

double metrics_get(Metrics *metrics, MetricId id, const char *label);

/* One line of Prometheus's format. */
typedef struct {
    MetricId id;
    const char *name; /* with its labels: `fitd_jobs{state="queued"}` */
    double value;
} Sample;

MUST_CHECK Status metrics_sample(Metrics *metrics, Arena *arena, Sample **samples, int *count);
/* In Prometheus's text format. */
MUST_CHECK Status metrics_print(Metrics *metrics, FILE *out);

#endif
