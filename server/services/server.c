/* fitd.v1.ServerService */
#include <fitd/v1/server.pb-c.h>

#include "server/services/services.h"

static Status get_status(RpcCall *call, const void *request) {
    (void)request;
    Status status = OK;
    const Services *services = services_of(call);
    Metrics *metrics = services->metrics;
    Arena *arena = rpc_scratch(call);
    Fitd__V1__GetStatusResponse response = FITD__V1__GET_STATUS_RESPONSE__INIT;
    Google__Protobuf__Timestamp start = GOOGLE__PROTOBUF__TIMESTAMP__INIT;
    Sample *samples;
    int count;
    jobs_measure(services->jobs);
    start.seconds = (int64_t)metrics_get(metrics, METRIC_START_TIME, NULL);
    response.version = FITD_VERSION;
    response.start_time = &start;
    response.cores = (int32_t)metrics_get(metrics, METRIC_CORES, NULL);
    response.workers = (int32_t)metrics_get(metrics, METRIC_WORKERS, NULL);
    response.memory_limit_bytes = (int64_t)metrics_get(metrics, METRIC_MEMORY_LIMIT, NULL);
    response.memory_used_bytes = (int64_t)metrics_get(metrics, METRIC_MEMORY_USED, NULL);
    response.queued_jobs = (int64_t)metrics_get(metrics, METRIC_JOBS, "queued");
    response.running_jobs = (int64_t)metrics_get(metrics, METRIC_JOBS, "running");
    response.compiles = (int64_t)metrics_get(metrics, METRIC_COMPILES, NULL);

    response.n_devices = (size_t)services->devices->count;
    TRY(allocated((void *)(response.devices = ARENA_NEW(arena, char *, response.n_devices))));
    for (size_t i = 0; i < response.n_devices; i++)
        response.devices[i] = (char *)services->devices->items[i]->name;

    TRY(metrics_sample(metrics, arena, &samples, &count));
    response.n_metrics = (size_t)count;
    response.metrics = message_array(&fitd__v1__metric__descriptor, response.n_metrics, arena);
    TRY(allocated((void *)response.metrics));
    for (int i = 0; i < count; i++) {
        response.metrics[i]->name = (char *)samples[i].name;
        response.metrics[i]->value = samples[i].value;
    }
    TRY(rpc_send(call, &response.base));
done:
    return status;
}

typedef struct {
    LogReader reader;
    bool follow;
} LogWatch;

static Status send_lines(RpcCall *call) {
    LogWatch *watch = rpc_state(call);
    Arena *arena = rpc_scratch(call);
    LogLine *lines;
    int count;
    bool ended;
    Status status = log_reader_take(&watch->reader, arena, &lines, &count, &ended);
    if (status) return status;
    if (!count && !watch->follow) rpc_finish(call);
    if (!count)
        return watch->follow && ended ? status_new(STATUS_UNAVAILABLE, "the server is stopping")
                                      : OK;

    Fitd__V1__WatchLogResponse response = FITD__V1__WATCH_LOG_RESPONSE__INIT;
    response.n_lines = (size_t)count;
    response.lines = message_array(&fitd__v1__log_line__descriptor, response.n_lines, arena);
    Google__Protobuf__Timestamp **times =
        message_array(&google__protobuf__timestamp__descriptor, response.n_lines, arena);
    if (!response.lines || !times) return status_out_of_memory();
    for (int i = 0; i < count; i++) {
        Fitd__V1__LogLine *line = response.lines[i];
        line->sequence = lines[i].sequence;
        line->time = times[i];
        line->time->seconds = lines[i].time.tv_sec;
        line->time->nanos = (int32_t)lines[i].time.tv_nsec;
        line->level = (Fitd__V1__LogLevel)(FITD__V1__LOG_LEVEL__LOG_LEVEL_DEBUG + lines[i].level);
        line->message = lines[i].message;
    }
    return rpc_send(call, &response.base);
}

static void wake(void *call) {
    rpc_wake(call);
}

static Status watch_log(RpcCall *call, const void *message) {
    const Fitd__V1__WatchLogRequest *request = message;
    if ((unsigned)request->level > FITD__V1__LOG_LEVEL__LOG_LEVEL_ERROR)
        return INVALID("level %d is not a LogLevel", request->level);
    const LogLevel least = request->level
                               ? (LogLevel)(request->level - FITD__V1__LOG_LEVEL__LOG_LEVEL_DEBUG)
                               : LOG_INFO;
    LogWatch *watch = rpc_state(call);
    *watch = (LogWatch){{.least = least, .wake = wake, .context = call}, request->follow};
    log_reader_attach(&watch->reader, services_of(call)->log);
    return send_lines(call);
}

static void release_log(RpcCall *call) {
    log_reader_detach(&((LogWatch *)rpc_state(call))->reader);
}

const RpcHandler rpc_get_status = {.receive = get_status};
const RpcHandler rpc_watch_log = {
    .receive = watch_log,
    .resume = send_lines,
    .release = release_log,
    .state_bytes = sizeof(LogWatch),
};
