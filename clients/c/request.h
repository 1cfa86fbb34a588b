/* From the structs of fitd.h to messages. The messages point into the caller's structs. */
#ifndef CLIENTS_C_REQUEST_H
#define CLIENTS_C_REQUEST_H

#include "clients/c/results.h"

enum {
    CHUNK_BYTES = 1 << 20,
    /* Of a prediction's data for a published model, whose callers may not be allowed to upload. */
    PUBLISHED_INLINE_BYTES = 32 << 20,
};

typedef enum {
    FOR_FIT = 1,
    FOR_EVALUATE = 2,
    FOR_PREDICT = 4,
    FOR_CHECK = 8,
    FOR_PUBLISH = 16,
    FOR_PREDICT_JOB = 32,
    FOR_AUGMENT = 64,
    FOR_ADAPT = 256,
} Purpose;

/* Every call's message is made of parts of a FitRequest, so that is what a request becomes. */
typedef struct {
    Fitd__V1__FitRequest fit;
    Fitd__V1__ModelSource model;
    Fitd__V1__CompileOptions compile;
    Fitd__V1__ExecutionOptions execution;
    Arena arena;
    int64_t steps, with_labels, class_count; /* which a fit does not have */
} Request;

/* Uploads the model's file, and data that is too large for the message. Whether or not this
 * succeeds, the caller clears the arena. */
MUST_CHECK Status request_prepare(fitd_client *client, const fitd_request *given, Purpose purpose,
                                  Request *request);

/* Checks a caller's data, copies it to `data`, and counts its bytes. */
MUST_CHECK Status data_check(const fitd_data *given, bool needs_elements, fitd_data *data,
                             int64_t *bytes);

/* Passes a checked tensor's elements to `sink` as the API has them, in pieces. */
typedef Status ElementSink(void *context, const void *bytes, size_t size);
MUST_CHECK Status tensor_send(const fitd_tensor *tensor, ElementSink *sink, void *context);
/* The size of those. False if the tensor is impossible, or has strings and not their data. */
bool tensor_sent_bytes(const fitd_tensor *tensor, int64_t *bytes);

MUST_CHECK Status flags_check(uint32_t flags, uint32_t known);

/* Checks a caller's files and copies them to `files`. The message points into them. */
MUST_CHECK Status files_check(const fitd_files *given, fitd_files *files,
                              Fitd__V1__ReadOptions *options);
/* `like` may be NULL. */
MUST_CHECK Status files_upload(fitd_client *client, const fitd_files *given,
                               const Fitd__V1__ModelSource *like, uint32_t flags,
                               fitd_dataset **dataset);

/* These count through x, y and sample_weight. */
static inline size_t data_tensor_count(const fitd_data *data) {
    return data->x_count + data->y_count + data->sample_weight_count;
}

static inline const fitd_tensor *data_tensor(const fitd_data *data, size_t index) {
    if (index < data->x_count) return &data->x[index];
    index -= data->x_count;
    return index < data->y_count ? &data->y[index] : &data->sample_weight[index - data->y_count];
}

#endif
