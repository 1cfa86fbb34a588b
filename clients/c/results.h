/* From replies to the structs of fitd.h. A result owns an arena. The reply is unpacked into it, so
 * the struct points at the reply's own strings and bytes. */
#ifndef CLIENTS_C_RESULTS_H
#define CLIENTS_C_RESULTS_H

#include "clients/c/call.h"
#include "fitd/v1/job.pb-c.h"
#include "fitd/v1/predict.pb-c.h"

/* How one struct of fitd.h is filled from its message. */
typedef struct {
    size_t size;
    Status (*fill)(Arena *arena, const void *message, void *result);
    /* The field of a reply that holds the message, and of a page that holds many. With no `field`,
     * the reply is the message. */
    const char *field, *page_field;
} ResultType;

extern const ResultType model_result, dataset_result, job_result, event_result, report_result,
    prediction_result, preview_result;

#define NAMES_OF(message, field)                                                                   \
    ((fitd_names){(const char *const *)(message)->field, (message)->n_##field})

/* Makes a result from the next reply of `call`. Unless that must be the `only` one, `*result` is
 * NULL after the last. */
MUST_CHECK Status result_receive(Call *call, bool only, const ResultType *type, void **result);

MUST_CHECK Status result_fetch(fitd_client *client, Method method, const void *request,
                               const ResultType *type, void **result);

/* The same for a call that can be made again, while the server is away. */
MUST_CHECK Status result_await(fitd_client *client, Method method, const void *request,
                               const ResultType *type, void **result);

/* Gathers pages into one of the list structs. `request` asks for the first. */
MUST_CHECK Status result_fetch_list(fitd_client *client, Method method, void *request, size_t limit,
                                    const ResultType *type, void **list);

/* For a reply that holds nothing. */
MUST_CHECK Status result_ignore(fitd_client *client, Method method, const void *request);

double seconds_of(const Google__Protobuf__Timestamp *time); /* 0 for NULL */
/* NULL when memory runs out. */
fitd_metric *metrics_of(Arena *arena, Fitd__V1__Metric *const *logs, size_t count);

MUST_CHECK Status tensors_from_specs(Arena *arena, Fitd__V1__TensorSpec *const *specs, size_t count,
                                     const fitd_tensor **tensors);

/* False if the type is unknown, the shape is not a real one, or the size overflows. */
bool tensor_bytes(const fitd_tensor *tensor, int64_t *bytes);

#endif
