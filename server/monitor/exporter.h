/* Answers Prometheus's GET /metrics over HTTP, on a thread of its own. */
#ifndef SERVER_MONITOR_EXPORTER_H
#define SERVER_MONITOR_EXPORTER_H

#include "common/log.h"
#include "server/monitor/metrics.h"

typedef struct Exporter Exporter;

typedef struct {
    const char *address; /* HOST:PORT, which the caller has checked */
    Metrics *metrics;
    /* Brings the gauges up to date before each answer. */
    void (*measure)(void *context);
    void *context;
    const Logger *logger; /* hears which port it is */
} ExporterOptions;

MUST_CHECK Status exporter_create(const ExporterOptions *options, Exporter **exporter);
void exporter_destroy(Exporter *exporter);

#endif
