#include "clients/cli/json.h"

#include <math.h>
#include <time.h>

#include "clients/cli/terminal.h"
#include "common/checked.h"

#define NAME_OF(value, ...)                                                                        \
    static const char *const names[] = {"unknown", __VA_ARGS__};                                   \
    return names[(unsigned)(value) < COUNT_OF(names) ? (value) : 0]

const char *job_state_name(fitd_job_state state) {
    NAME_OF(state, "queued", "running", "succeeded", "failed", "cancelled", "paused");
}

const char *job_kind_name(fitd_job_kind kind) {
    NAME_OF(kind, "fit", "evaluate", "predict");
}

const char *level_name(fitd_log_level level) {
    NAME_OF(level, "debug", "info", "warning", "error");
}

static const char *event_kind_name(fitd_event_kind kind) {
    NAME_OF(kind, "state", "log", "batch", "epoch", "checkpoint");
}

static json_t *with_member(json_t *object, const char *name, json_t *value) {
    if (json_object_set_new(object, name, value) == 0) return object;
    json_decref(object);
    return NULL;
}

json_t *json_of_text(const char *text) {
    json_t *whole = json_string(text);
    if (whole) return whole;
    Text ascii = {0};
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        text_append(&ascii, *c < 0x80 ? "%c" : "\\x%02x", *c);
    return json_string(ascii.text);
}

json_t *json_of_number(double number) {
    if (isfinite(number)) return json_real(number);
    return json_string(isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
}

json_t *json_of_time(double seconds_since_1970) {
    Text text = {0};
    struct tm parts;
    if (!(seconds_since_1970 > 0 && seconds_since_1970 < 1e15)) return json_null();
    const time_t whole = (time_t)seconds_since_1970;
    strftime(text.text, sizeof text.text, "%FT%T", gmtime_r(&whole, &parts));
    text_append(&text, ".%03dZ", (int)((seconds_since_1970 - (double)whole) * 1e3));
    return json_string(text.text);
}

json_t *json_of_names(fitd_names names) {
    json_t *array = json_array();
    for (size_t i = 0; i < names.count; i++) array = json_with(array, json_of_text(names.items[i]));
    return array;
}

json_t *json_of_metrics(const fitd_metric *metrics, size_t count) {
    json_t *object = json_object();
    for (size_t i = 0; i < count; i++)
        object = with_member(object, metrics[i].name, json_of_number(metrics[i].value));
    return object;
}

json_t *json_of_tensor(const fitd_tensor *tensor) {
    json_t *shape = json_array();
    for (const int64_t *size = tensor->shape; size < tensor->shape + tensor->rank; size++)
        shape = json_with(shape, *size < 0 ? json_null() : json_integer(*size));
    return json_pack("{so ss so}", "name", json_of_text(tensor->name), "dtype",
                     fitd_dtype_name(tensor->dtype), "shape", shape);
}

json_t *json_of_tensors(const fitd_tensor *tensors, size_t count) {
    json_t *array = json_array();
    for (size_t i = 0; i < count; i++) array = json_with(array, json_of_tensor(&tensors[i]));
    return array;
}

json_t *json_of_model(const fitd_model *model) {
    return json_pack("{ss ss so sI so}", "id", model->id, "owner", model->owner, "name",
                     json_of_text(model->name), "size_bytes", (json_int_t)model->size_bytes,
                     "create_time", json_of_time(model->create_time));
}

json_t *json_of_dataset(const fitd_dataset *dataset) {
    json_t *skipped = json_array();
    for (size_t i = 0; i < dataset->skipped_count; i++)
        skipped =
            json_with(skipped, json_pack("{so so}", "name", json_of_text(dataset->skipped[i].name),
                                         "reason", json_of_text(dataset->skipped[i].reason)));
    json_t *object =
        json_pack("{ss ss sI sI sI}", "id", dataset->id, "owner", dataset->owner, "rows",
                  (json_int_t)dataset->rows, "size_bytes", (json_int_t)dataset->size_bytes,
                  "skipped_total", (json_int_t)dataset->skipped_total);
    object = with_member(object, "create_time", json_of_time(dataset->create_time));
    object = with_member(object, "x", json_of_tensors(dataset->x, dataset->x_count));
    object = with_member(object, "y", json_of_tensors(dataset->y, dataset->y_count));
    object = with_member(object, "sample_weight",
                         json_of_tensors(dataset->sample_weight, dataset->sample_weight_count));
    object = with_member(object, "class_names", json_of_names(dataset->class_names));
    object = with_member(object, "features", json_of_names(dataset->features));
    object = with_member(object, "target", json_of_names(dataset->target));
    return with_member(object, "skipped", skipped);
}

static json_t *json_of_progress(const fitd_progress *at) {
    if (!at) return json_null();
    return json_pack("{sI sI sI sI so so so}", "epoch", (json_int_t)at->epoch, "epochs",
                     (json_int_t)at->epochs, "batch", (json_int_t)at->batch, "batches",
                     (json_int_t)at->batches, "seconds", json_of_number(at->seconds),
                     "validation_seconds", json_of_number(at->validation_seconds), "logs",
                     json_of_metrics(at->logs, at->log_count));
}

static json_t *json_of_execution(const fitd_job *job) {
    if (job->start_time == 0) return json_null();
    /* As a string, since a JSON parser may round a large number. */
    return json_pack("{ss so sI sI sI sI}", "device", job->device, "seed",
                     json_sprintf("%llu", (unsigned long long)job->seed), "steps_per_execution",
                     (json_int_t)job->steps_per_execution, "unrolled_steps_per_execution",
                     (json_int_t)job->unrolled_steps_per_execution, "threads",
                     (json_int_t)job->threads, "num_processes", (json_int_t)job->num_processes);
}

json_t *json_of_job(const fitd_job *job) {
    json_t *losses = json_array();
    for (size_t i = 0; i < job->recent_loss_count; i++)
        losses = json_with(losses, json_of_number(job->recent_losses[i]));
    json_t *object = json_pack("{ss ss ss ss so ss?}", "id", job->id, "owner", job->owner, "kind",
                               job_kind_name(job->kind), "state", job_state_name(job->state),
                               "model_name", json_of_text(job->model_name), "result_model_id",
                               *job->result_model_id ? job->result_model_id : NULL);
    object = with_member(object, "error",
                         job->error_code ? json_pack("{ss so}", "code",
                                                     status_code_name((StatusCode)job->error_code),
                                                     "message", json_of_text(job->error_message))
                                         : json_null());
    object = with_member(object, "priority", json_integer(job->priority));
    object = with_member(object, "waiting_reason",
                         *job->waiting_reason ? json_of_text(job->waiting_reason) : json_null());
    object = with_member(object, "progress", json_of_progress(job->progress));
    object = with_member(object, "remaining_seconds",
                         job->remaining_seconds > 0 ? json_of_number(job->remaining_seconds)
                                                    : json_null());
    object = with_member(object, "logs", json_of_metrics(job->logs, job->log_count));
    object = with_member(object, "recent_losses", losses);
    object = with_member(object, "execution", json_of_execution(job));
    object = with_member(object, "create_time", json_of_time(job->create_time));
    object = with_member(object, "start_time", json_of_time(job->start_time));
    return with_member(object, "end_time", json_of_time(job->end_time));
}

json_t *json_of_event(const fitd_event *event) {
    json_t *object =
        json_pack("{ss ss sI so}", "event", event_kind_name(event->kind), "job_id", event->job_id,
                  "sequence", (json_int_t)event->sequence, "time", json_of_time(event->time));
    if (event->kind == FITD_EVENT_LOG) {
        object = with_member(object, "level", json_string(level_name(event->level)));
        object = with_member(object, "message", json_of_text(event->message));
    }
    if (event->job) object = with_member(object, "job", json_of_job(event->job));
    if (event->progress)
        object = with_member(object, "progress", json_of_progress(event->progress));
    if (*event->model_id) object = with_member(object, "model_id", json_string(event->model_id));
    return object;
}
