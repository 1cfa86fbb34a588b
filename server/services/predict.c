/* fitd.v1.PredictionService */
#include <fitd/v1/predict.pb-c.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

#include "common/checked.h"
#include "server/services/requests.h"
#include "server/services/tensors.h"

/* The call and the pool share it, and whichever lets go last destroys it. All but `call` and
 * `closed` is the pool's until it has closed, and then the call's. */
typedef struct {
    const Services *services;
    Arena request, results;
    Recipe recipe;
    OpenData data;
    Job *job;
    Columns outputs;
    ReadOptions names; /* has the class names */
    Status outcome;

    pthread_mutex_t lock;
    RpcCall *call; /* NULL once it is released */
    bool closed;
} Prediction;

typedef struct {
    Prediction *prediction;
    uint64_t ticket;
    bool as_values;
    int output; /* how far a stream has come */
    int64_t offset;
} PredictCall;

static void prediction_destroy(Prediction *prediction) {
    status_free(prediction->outcome);
    arena_clear(&prediction->request);
    arena_clear(&prediction->results);
    pthread_mutex_destroy(&prediction->lock);
    free(prediction);
}

static Status open_prediction(void *context, const Site *site, JobNeeds *needs) {
    Prediction *prediction = context;
    const Services *services = prediction->services;
    const Files *files = store_files(services->store);
    Model *model = NULL;
    Status status = recipe_open_model(&prediction->recipe, files, &services->limits, &model);
    if (status) return status;
    status = recipe_make_job(&prediction->recipe, model, files, NULL, &prediction->data,
                             &prediction->job);
    return status ? status : job_compile(prediction->job, site, needs);
}

static Status advance_prediction(void *context, Turn *turn) {
    const Prediction *prediction = context;
    return job_advance(prediction->job, turn);
}

static void close_prediction(void *context, Status outcome) {
    Prediction *prediction = context;
    Job *job = prediction->job;
    if (!outcome)
        outcome = read_options_copy(
            &(ReadOptions){.class_names = model_data_options(job_model(job))->class_names},
            &prediction->results, &prediction->names);
    if (!outcome) prediction->outputs = job_take_outputs(job, &prediction->results);
    prediction->outcome = outcome;
    job_destroy(job);
    open_data_release(&prediction->data);
    arena_clear(&prediction->request);

    pthread_mutex_lock(&prediction->lock);
    prediction->closed = true;
    bool abandoned = !prediction->call;
    if (!abandoned) rpc_wake(prediction->call);
    pthread_mutex_unlock(&prediction->lock);
    if (abandoned) prediction_destroy(prediction);
}

static void release_prediction(RpcCall *call) {
    const PredictCall *state = rpc_state(call);
    Prediction *prediction = state->prediction;
    if (!prediction) return;
    pthread_mutex_lock(&prediction->lock);
    prediction->call = NULL;
    bool closed = prediction->closed;
    pthread_mutex_unlock(&prediction->lock);
    if (closed)
        prediction_destroy(prediction);
    else
        jobs_pool_cancel(services_of(call)->jobs, state->ticket);
}

static Status start_prediction(RpcCall *call, const Fitd__V1__ModelSource *model,
                               const Fitd__V1__DataSource *data, int64_t batch_size,
                               int64_t steps) {
    Status status = OK;
    PredictCall *state = rpc_state(call);
    Recipe recipe = {.options = {.use = USE_PREDICT, .batch_size = batch_size, .steps = steps}};
    TRY(job_options_check(&recipe.options));
    TRY(request_model(call, model, NULL, &recipe));
    TRY(request_data(call, "data", data, &recipe, DATA_MAIN));

    Prediction *prediction = malloc(sizeof *prediction);
    if (!prediction) return status_out_of_memory();
    *prediction =
        (Prediction){services_of(call), *rpc_scratch(call), .recipe = recipe, .call = call};
    *rpc_scratch(call) = (Arena){0};
    pthread_mutex_init(&prediction->lock, NULL);
    static const PoolTask task = {
        .open = open_prediction, .advance = advance_prediction, .close = close_prediction};
    const PoolRequest request = {.task = &task, .context = prediction, .urgent = true};
    status = jobs_pool_submit(services_of(call)->jobs, &request, &state->ticket);
    if (status)
        prediction_destroy(prediction);
    else
        state->prediction = prediction;
done:
    return status;
}

/* For steps that follow the wake from `close_prediction`. */
static Status take_outcome(Prediction *prediction) {
    Status outcome = prediction->outcome;
    prediction->outcome = OK;
    return outcome;
}

static Status predict(RpcCall *call, const void *message) {
    const Fitd__V1__PredictRequest *request = message;
    PredictCall *state = rpc_state(call);
    state->as_values = request->as_values;
    return start_prediction(call, request->model, request->data, request->batch_size,
                            request->steps);
}

static Status send_all(RpcCall *call) {
    Status status = OK;
    const PredictCall *state = rpc_state(call);
    Fitd__V1__PredictResponse response = FITD__V1__PREDICT_RESPONSE__INIT;
    TRY(take_outcome(state->prediction));
    Columns outputs = state->prediction->outputs;
    int64_t bytes = 0, limit = services_of(call)->flags->max_message_size;
    for (const HostTensor *t = outputs.tensors; t < outputs.tensors + outputs.count; t++)
        bytes += shape_elements(t->shape) * dtype_size(state->as_values ? DTYPE_F64 : t->dtype);
    if (bytes > limit)
        return status_new(STATUS_RESOURCE_EXHAUSTED,
                          "the result has %" PRId64 " bytes, and the limit is %" PRId64
                          " (--max-message-size); StreamPredictions has none",
                          bytes, limit);
    TRY(columns_to_tensors(outputs, state->as_values, rpc_scratch(call), &response.outputs,
                           &response.n_outputs));
    response.class_names = (char **)state->prediction->names.class_names.items;
    response.n_class_names = (size_t)state->prediction->names.class_names.count;
    TRY(rpc_send(call, &response.base));
done:
    return status;
}

static Status stream_predictions(RpcCall *call, const void *message) {
    const Fitd__V1__StreamPredictionsRequest *request = message;
    return start_prediction(call, request->model, request->data, request->batch_size,
                            request->steps);
}

static Status send_chunk(RpcCall *call) {
    Status status = OK;
    PredictCall *state = rpc_state(call);
    Fitd__V1__StreamPredictionsResponse response = FITD__V1__STREAM_PREDICTIONS_RESPONSE__INIT;
    TRY(take_outcome(state->prediction));
    Columns outputs = state->prediction->outputs;
    if (state->output == 0 && state->offset == 0) {
        TRY(columns_to_specs(outputs, rpc_scratch(call), &response.outputs, &response.n_outputs));
        response.class_names = (char **)state->prediction->names.class_names.items;
        response.n_class_names = (size_t)state->prediction->names.class_names.count;
    }
    const HostTensor *tensor = &outputs.tensors[state->output];
    int64_t count = min_i64(host_tensor_bytes(tensor) - state->offset, RPC_CHUNK_BYTES);
    response.output_index = state->output;
    response.chunk = (ProtobufCBinaryData){(size_t)count, (uint8_t *)tensor->data + state->offset};
    TRY(rpc_send(call, &response.base));
    state->offset += count;
    if (state->offset == host_tensor_bytes(tensor)) {
        state->offset = 0;
        if (++state->output == outputs.count) rpc_finish(call);
    }
done:
    return status;
}

const RpcHandler rpc_predict = {
    .receive = predict,
    .resume = send_all,
    .release = release_prediction,
    .state_bytes = sizeof(PredictCall),
};
const RpcHandler rpc_stream_predictions = {
    .receive = stream_predictions,
    .resume = send_chunk,
    .release = release_prediction,
    .state_bytes = sizeof(PredictCall),
};
