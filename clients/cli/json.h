/* The JSON forms of what the commands show; see `terminal_json`. Each function gives a new value,
 * or NULL if memory runs out, which `json_pack`'s "o" and `terminal_json` pass on. */
#ifndef CLIENTS_CLI_JSON_H
#define CLIENTS_CLI_JSON_H

#include <fitd.h>

#include "common/json.h"

/* A path need not be UTF-8, and `json_pack`'s "s" would fail on it. */
json_t *json_of_text(const char *text);
/* JSON has no such numbers, so they are the strings "NaN", "Infinity" and "-Infinity". */
json_t *json_of_number(double number);
/* Like "2030-01-31T23:59:59.123Z", or null for 0. */
json_t *json_of_time(double seconds_since_1970);
json_t *json_of_names(fitd_names names);
json_t *json_of_metrics(const fitd_metric *metrics, size_t count);
json_t *json_of_tensor(const fitd_tensor *tensor); /* without its data */
json_t *json_of_tensors(const fitd_tensor *tensors, size_t count);
json_t *json_of_model(const fitd_model *model);
json_t *json_of_dataset(const fitd_dataset *dataset);
json_t *json_of_job(const fitd_job *job);
json_t *json_of_event(const fitd_event *event);

/* The words that text and JSON share. */
const char *job_state_name(fitd_job_state state);
const char *job_kind_name(fitd_job_kind kind);
const char *level_name(fitd_log_level level);

#endif
