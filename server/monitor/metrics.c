/* Each metric has a list of series, one for each value of its label. A list only grows, at its
 * head, so readers need no lock. */
#include "server/monitor/metrics.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/checked.h"

typedef enum { COUNTER, GAUGE, HISTOGRAM } MetricType;

#define METRIC_ROW(id, ...) {__VA_ARGS__},
static const struct {
    MetricType type;
    const char *name, *label, *help;
} table[] = {METRICS(METRIC_ROW)};

static const double bounds[] = {25e-6, 1e-4, 25e-5, 5e-4, 1e-3, 25e-4, 5e-3, 0.01, 0.025, 0.05,
                                0.1,   0.25, 0.5,   1,    2.5,  10,    60,   600,  3600,  INFINITY};

typedef struct Series {
    struct Series *next;
    _Atomic double value; /* a histogram's sum */
    _Atomic int64_t buckets[COUNT_OF(bounds)];
    char label[];
} Series;

struct Metrics {
    Series *_Atomic series[METRIC_COUNT];
};

/* NULL if memory runs out, and then only a measurement is lost. */
static Series *find(Metrics *metrics, MetricId id, const char *label) {
    if (!metrics) return NULL;
    if (!label) label = "";
    for (Series *head = metrics->series[id];;) {
        for (Series *series = head; series; series = series->next)
            if (strcmp(series->label, label) == 0) return series;
        Series *added = calloc(1, sizeof *added + strlen(label) + 1);
        if (!added) return NULL;
        memcpy(added->label, label, strlen(label) + 1);
        added->next = head;
        if (atomic_compare_exchange_strong(&metrics->series[id], &head, added)) return added;
        free(added);
    }
}

static void add(Series *series, double amount) {
    double old = series->value;
    while (!atomic_compare_exchange_weak(&series->value, &old, old + amount)) continue;
}

void metrics_add(Metrics *metrics, MetricId id, const char *label, double amount) {
    Series *series = find(metrics, id, label);
    if (series) add(series, amount);
}

void metrics_set(Metrics *metrics, MetricId id, const char *label, double value) {
    Series *series = find(metrics, id, label);
    if (series) series->value = value;
}

void metrics_observe(Metrics *metrics, MetricId id, const char *label, double seconds) {
    Series *series = find(metrics, id, label);
    if (!series) return;
    int bucket = 0;
    while (seconds > bounds[bucket]) bucket++;
    series->buckets[bucket]++;
    add(series, seconds);
}

double metrics_get(Metrics *metrics, MetricId id, const char *label) {
    const Series *series = find(metrics, id, label);
    return series ? series->value : 0;
}

Status metrics_create(Metrics **created) {
    Metrics *metrics = *created = calloc(1, sizeof *metrics);
    for (int id = 0; id < METRIC_COUNT; id++)
        if (!table[id].label) find(metrics, (MetricId)id, NULL);
    metrics_set(metrics, METRIC_START_TIME, NULL, (double)time(NULL));
    return allocated(metrics);
}

void metrics_destroy(Metrics *metrics) {
    for (int id = 0; metrics && id < METRIC_COUNT; id++) {
        for (Series *series = metrics->series[id], *next; series; series = next) {
            next = series->next;
            free(series);
        }
    }
    free(metrics);
}

/* Reading */

static void measure_process(Metrics *metrics) {
    struct timespec used;
    if (clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used) == 0)
        metrics_set(metrics, METRIC_CPU_TIME, NULL,
                    (double)used.tv_sec + (double)used.tv_nsec * 1e-9);
    char line[128];
    FILE *file = fopen("/proc/self/statm", "re");
    const char *pages = file && fgets(line, sizeof line, file) ? strchr(line, ' ') : NULL;
    if (pages) metrics_set(metrics, METRIC_RESIDENT, NULL, strtod(pages, NULL) * getpagesize());
    if (file) fclose(file);
}

typedef struct {
    Arena *arena;
    Sample *items;
    int count;
    bool failed;
} Samples;

/* `bound` is a bucket's, or else 0. */
static void push(Samples *samples, MetricId id, const Series *series, const char *suffix,
                 double bound, double value) {
    char labels[256] = "";
    int used = 0;
    if (table[id].label)
        used = snprintf(labels, sizeof labels, ",%s=\"%.128s\"", table[id].label, series->label);
    if (bound > 0)
        used += snprintf(labels + used, sizeof labels - (size_t)used,
                         isinf(bound) ? ",le=\"+Inf\"" : ",le=\"%g\"", bound);
    if (used) labels[0] = '{';
    const char *name =
        arena_printf(samples->arena, "%s%s%s%s", table[id].name, suffix, labels, used ? "}" : "");
    Sample *sample = name ? ARENA_PUSH(samples->arena, samples->items, samples->count) : NULL;
    if (sample) *sample = (Sample){id, name, value};
    if (!sample) samples->failed = true;
}

static void push_histogram(Samples *samples, MetricId id, const Series *series) {
    double count = 0;
    for (int i = 0; i < COUNT_OF(bounds); i++) {
        count += (double)series->buckets[i];
        push(samples, id, series, "_bucket", bounds[i], count);
    }
    push(samples, id, series, "_sum", 0, series->value);
    push(samples, id, series, "_count", 0, count);
}

Status metrics_sample(Metrics *metrics, Arena *arena, Sample **items, int *count) {
    Samples samples = {.arena = arena};
    measure_process(metrics);
    for (int id = 0; id < METRIC_COUNT; id++) {
        for (const Series *series = metrics->series[id]; series; series = series->next) {
            if (table[id].type == HISTOGRAM)
                push_histogram(&samples, (MetricId)id, series);
            else
                push(&samples, (MetricId)id, series, "", 0, series->value);
        }
    }
    *items = samples.items;
    *count = samples.count;
    return samples.failed ? status_out_of_memory() : OK;
}

Status metrics_print(Metrics *metrics, FILE *out) {
    static const char *const types[] = {"counter", "gauge", "histogram"};
    Arena arena = {0};
    Sample *samples;
    int count;
    Status status = metrics_sample(metrics, &arena, &samples, &count);
    for (int i = 0; !status && i < count; i++) {
        const MetricId id = samples[i].id;
        if (i == 0 || id != samples[i - 1].id)
            fprintf(out, "# HELP %s %s\n# TYPE %s %s\n", table[id].name, table[id].help,
                    table[id].name, types[table[id].type]);
        fprintf(out, "%s %.16g\n", samples[i].name, samples[i].value);
    }
    arena_clear(&arena);
    return status;
}
