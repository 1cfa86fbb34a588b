/* PredictionService. */
#include "clients/c/request.h"

fitd_error *fitd_predict(fitd_client *client, const fitd_request *request,
                         fitd_prediction **prediction) {
    Request parts;
    *prediction = NULL;
    Status status = request_prepare(client, request, FOR_PREDICT, &parts);
    Fitd__V1__PredictRequest message = FITD__V1__PREDICT_REQUEST__INIT;
    message.model = parts.fit.model;
    message.data = parts.fit.data;
    message.batch_size = parts.fit.batch_size;
    message.steps = parts.steps;
    if (!status)
        status = result_fetch(client, METHOD(prediction, "Predict"), &message, &prediction_result,
                              (void **)prediction);
    arena_clear(&parts.arena);
    return as_error(status);
}

/* Holds the stream to what its first message announced, so that a receiver can trust a chunk. */
typedef struct {
    fitd_chunk chunk;
    int64_t *sizes, *received; /* bytes of each output */
} Outputs;

static Status outputs_start(Outputs *outputs, Arena *arena,
                            const Fitd__V1__StreamPredictionsResponse *first) {
    Status status = OK;
    size_t count = outputs->chunk.output_count = first->n_outputs;
    outputs->chunk.class_names = NAMES_OF(first, class_names);
    outputs->sizes = ARENA_NEW(arena, int64_t, count);
    outputs->received = ARENA_NEW(arena, int64_t, count);
    if (!outputs->sizes || !outputs->received) TRY(status_out_of_memory());
    TRY(tensors_from_specs(arena, first->outputs, count, &outputs->chunk.outputs));
    for (size_t i = 0; i < count; i++)
        if (!tensor_bytes(&outputs->chunk.outputs[i], &outputs->sizes[i]))
            TRY(bad_reply("an output with an impossible type or shape"));
done:
    return status;
}

static Status outputs_advance(Outputs *outputs, const Fitd__V1__StreamPredictionsResponse *reply) {
    fitd_chunk *chunk = &outputs->chunk;
    size_t index = (size_t)reply->output_index;
    if (index >= chunk->output_count ||
        reply->chunk.len > (size_t)(outputs->sizes[index] - outputs->received[index]))
        return bad_reply("more predictions than it announced");
    chunk->output_index = index;
    chunk->offset = outputs->received[index];
    chunk->bytes = reply->chunk.data;
    chunk->size = reply->chunk.len;
    outputs->received[index] += (int64_t)chunk->size;
    return OK;
}

fitd_error *fitd_stream_predictions(fitd_client *client, const fitd_request *request,
                                    bool (*receive)(void *context, const fitd_chunk *),
                                    void *context) {
    Status status = OK;
    Request parts;
    Arena scratch = {0};
    Call *call = NULL;
    Outputs outputs = {0};
    void *reply;
    TRY(request_prepare(client, request, FOR_PREDICT, &parts));
    Fitd__V1__StreamPredictionsRequest message = FITD__V1__STREAM_PREDICTIONS_REQUEST__INIT;
    message.model = parts.fit.model;
    message.data = parts.fit.data;
    message.batch_size = parts.fit.batch_size;
    message.steps = parts.steps;
    TRY(call_create(client, METHOD(prediction, "StreamPredictions"), &message, &call));
    TRY(call_receive(call, &parts.arena, &reply));
    TRY(reply ? outputs_start(&outputs, &parts.arena, reply) : bad_reply("no predictions"));
    while (reply) {
        TRY(outputs_advance(&outputs, reply));
        if (outputs.chunk.size && !receive(context, &outputs.chunk))
            TRY(status_new(STATUS_CANCELLED, "the receiver cancelled the prediction"));
        arena_clear(&scratch);
        TRY(call_receive(call, &scratch, &reply));
    }
    for (size_t i = 0; i < outputs.chunk.output_count; i++)
        if (outputs.received[i] != outputs.sizes[i])
            TRY(bad_reply("fewer predictions than it announced"));
done:
    call_destroy(call);
    arena_clear(&scratch);
    arena_clear(&parts.arena);
    return as_error(status);
}
