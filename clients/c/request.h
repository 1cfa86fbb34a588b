/* From the structs of fitd.h to messages. The messages point into the caller's structs. */
#ifndef CLIENTS_C_REQUEST_H
#define CLIENTS_C_REQUEST_H

#include "clients/c/results.h"

enum { CHUNK_BYTES = 1 << 20 };

typedef enum { FOR_FIT = 1, FOR_EVALUATE = 2, FOR_PREDICT = 4, FOR_CHECK = 8 } Purpose;

/* Every call's message is made of parts of a FitRequest, so that is what a request becomes. */
typedef struct {
    Fitd__V1__FitRequest fit;
    Fitd__V1__ModelSource model;
    Fitd__V1__CompileOptions compile;
    Fitd__V1__ExecutionOptions execution;
    Arena arena;
} Request;

/* Uploads the model's file, and data that is too large for the message. Whether or not this
 * succeeds, the caller clears the arena. */
MUST_CHECK Status request_prepare(fitd_client *client, const fitd_request *given, Purpose purpose,
                                  Request *request);

/* Checks a caller's data, copies it to `data`, and counts its bytes. */
MUST_CHECK Status data_check(const fitd_data *given, bool needs_elements, fitd_data *data,
                             int64_t *bytes);

/* Counts through x and then y. */
static inline const fitd_tensor *data_tensor(const fitd_data *data, size_t index) {
    return index < data->x_count ? &data->x[index] : &data->y[index - data->x_count];
}

#endif
