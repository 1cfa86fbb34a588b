/* inference.GRPCInferenceService: the Open Inference Protocol, for published models. */
#include <inference/inference.pb-c.h>
#include <inttypes.h>
#include <string.h>

#include "common/checked.h"
#include "server/services/prediction.h"
#include "server/services/tensors.h"

typedef Inference__ModelInferRequest__InferInputTensor Input;
typedef Inference__ModelInferResponse__InferOutputTensor Output;
typedef Inference__ModelMetadataResponse__TensorMetadata Metadata;

static char platform[] = "keras";

/* Types */

/* The protocol's name, its config's, the API's, and the field of `contents` that has such elements.
 */
#define TYPE(name, config, api, field)                                                             \
    {#name, INFERENCE__DATA_TYPE__TYPE_##config, FITD__V1__DATA_TYPE__DATA_TYPE_##api, field}
static const struct Type {
    char *name;
    Inference__DataType config;
    Fitd__V1__DataType api;
    const char *field;
} types[] = {
    TYPE(FP32, FP32, FLOAT32, "fp32_contents"),
    TYPE(FP64, FP64, FLOAT64, "fp64_contents"),
    TYPE(FP16, FP16, FLOAT16, "raw_input_contents"),
    TYPE(BOOL, BOOL, BOOL, "bool_contents"),
    TYPE(INT8, INT8, INT8, "int_contents"),
    TYPE(INT16, INT16, INT16, "int_contents"),
    TYPE(INT32, INT32, INT32, "int_contents"),
    TYPE(INT64, INT64, INT64, "int64_contents"),
    TYPE(UINT8, UINT8, UINT8, "uint_contents"),
    TYPE(UINT16, UINT16, UINT16, "uint_contents"),
    TYPE(UINT32, UINT32, UINT32, "uint_contents"),
    TYPE(UINT64, UINT64, UINT64, "uint64_contents"),
    TYPE(BYTES, STRING, STRING, "bytes_contents"),
};

static const struct Type *type_of(Fitd__V1__DataType api) {
    for (int i = 0; i < COUNT_OF(types); i++)
        if (types[i].api == api) return &types[i];
    return &types[0];
}

/* The server and its models */

static Status server_live(RpcCall *call, const void *message) {
    (void)message;
    Inference__ServerLiveResponse response = INFERENCE__SERVER_LIVE_RESPONSE__INIT;
    response.live = true;
    return rpc_send(call, &response.base);
}

static Status server_ready(RpcCall *call, const void *message) {
    (void)message;
    Inference__ServerReadyResponse response = INFERENCE__SERVER_READY_RESPONSE__INIT;
    response.ready = health_is_serving(services_of(call)->health);
    return rpc_send(call, &response.base);
}

static Status server_metadata(RpcCall *call, const void *message) {
    (void)message;
    Inference__ServerMetadataResponse response = INFERENCE__SERVER_METADATA_RESPONSE__INIT;
    response.name = "fitd";
    response.version = FITD_VERSION;
    response.extensions = (char *[]){"model_configuration"};
    response.n_extensions = 1;
    return rpc_send(call, &response.base);
}

/* Clients poll this while they wait for a model, so one that is missing is no error. */
static Status model_ready(RpcCall *call, const void *message) {
    const Inference__ModelReadyRequest *request = message;
    Inference__ModelReadyResponse response = INFERENCE__MODEL_READY_RESPONSE__INIT;
    Served served;
    Status status =
        registry_find(services_of(call)->registry, request->name, request->version, &served);
    if (status && status_code(status) != STATUS_NOT_FOUND) return status;
    response.ready = !status && health_is_serving(services_of(call)->health);
    status_free(status);
    return rpc_send(call, &response.base);
}

static Status find_version(RpcCall *call, const char *name, const char *number,
                           Fitd__V1__PublishedModel **model, Fitd__V1__ModelVersion **version) {
    Registry *registry = services_of(call)->registry;
    Served served;
    Status status = registry_find(registry, name, number, &served);
    if (!status) status = registry_get(registry, name, rpc_scratch(call), model);
    if (status || (*version = published_version(*model, served.version))) return status;
    return status_new(STATUS_NOT_FOUND, "that version of \"%s\" has been unpublished", name);
}

static Status describe(Fitd__V1__TensorSpec *const *specs, size_t count, Arena *arena,
                       Metadata ***tensors) {
    *tensors = message_array(&inference__model_metadata_response__tensor_metadata__descriptor,
                             count, arena);
    for (size_t i = 0; *tensors && i < count; i++) {
        Metadata *tensor = (*tensors)[i];
        tensor->name = specs[i]->name;
        tensor->datatype = type_of(specs[i]->dtype)->name;
        tensor->shape = specs[i]->shape;
        tensor->n_shape = specs[i]->n_shape;
    }
    return allocated((void *)*tensors);
}

static Status model_metadata(RpcCall *call, const void *message) {
    Status status = OK;
    const Inference__ModelMetadataRequest *request = message;
    Inference__ModelMetadataResponse response = INFERENCE__MODEL_METADATA_RESPONSE__INIT;
    Arena *arena = rpc_scratch(call);
    Fitd__V1__PublishedModel *model = NULL;
    Fitd__V1__ModelVersion *version = NULL;
    TRY(find_version(call, request->name, request->version, &model, &version));
    response.name = model->name;
    response.platform = platform;
    response.n_versions = model->n_versions;
    TRY(allocated((void *)(response.versions = ARENA_NEW(arena, char *, model->n_versions))));
    for (size_t i = 0; i < model->n_versions; i++)
        TRY(allocated(response.versions[model->n_versions - 1 - i] =
                          arena_printf(arena, "%" PRId64, model->versions[i]->version)));
    TRY(describe(version->inputs, response.n_inputs = version->n_inputs, arena, &response.inputs));
    TRY(describe(version->outputs, response.n_outputs = version->n_outputs, arena,
                 &response.outputs));
    TRY(rpc_send(call, &response.base));
done:
    return status;
}

/* ModelInput and ModelOutput differ only in their field numbers. */
#define CONFIGURE(to, from)                                                                        \
    ((to)->name = (from)->name, (to)->data_type = type_of((from)->dtype)->config,                  \
     (to)->dims = (from)->shape, (to)->n_dims = (from)->n_shape)

static Status model_config(RpcCall *call, const void *message) {
    Status status = OK;
    const Inference__ModelConfigRequest *request = message;
    Inference__ModelConfigResponse response = INFERENCE__MODEL_CONFIG_RESPONSE__INIT;
    Inference__ModelConfig config = INFERENCE__MODEL_CONFIG__INIT;
    Arena *arena = rpc_scratch(call);
    Fitd__V1__PublishedModel *model = NULL;
    Fitd__V1__ModelVersion *version = NULL;
    TRY(find_version(call, request->name, request->version, &model, &version));
    config.name = model->name;
    config.platform = platform;
    config.n_input = version->n_inputs;
    config.n_output = version->n_outputs;
    config.input = message_array(&inference__model_input__descriptor, config.n_input, arena);
    config.output = message_array(&inference__model_output__descriptor, config.n_output, arena);
    if (!config.input || !config.output) return status_out_of_memory();
    for (size_t i = 0; i < config.n_input; i++) CONFIGURE(config.input[i], version->inputs[i]);
    for (size_t i = 0; i < config.n_output; i++) CONFIGURE(config.output[i], version->outputs[i]);
    response.config = &config;
    TRY(rpc_send(call, &response.base));
done:
    return status;
}

/* Inputs, as the API's own tensors */

static Status pack_strings(const ProtobufCBinaryData *strings, size_t count, Arena *arena,
                           ProtobufCBinaryData *packed) {
    for (size_t i = 0; i < count; i++) packed->len += sizeof(uint32_t) + strings[i].len;
    uint8_t *end = packed->data = arena_alloc(arena, 1, packed->len);
    for (size_t i = 0; end && i < count; i++) {
        end = mempcpy(end, &(uint32_t){(uint32_t)strings[i].len}, sizeof(uint32_t));
        if (strings[i].len) end = mempcpy(end, strings[i].data, strings[i].len);
    }
    return allocated(packed->data);
}

/* Elements of 32 bits or less go as values, whose range is then checked. */
static Status take_contents(const Inference__InferTensorContents *c, const struct Type *type,
                            Arena *arena, Fitd__V1__Tensor *tensor) {
    const ProtobufCMessageDescriptor *kind = c->base.descriptor;
    for (const ProtobufCFieldDescriptor *f = kind->fields; f < kind->fields + kind->n_fields; f++)
        if (*(const size_t *)((const char *)c + f->quantifier_offset) &&
            strcmp(f->name, type->field) != 0)
            return INVALID("%s goes in %s, not in %s", type->name, type->field, f->name);
    if (c->n_bytes_contents)
        return pack_strings(c->bytes_contents, c->n_bytes_contents, arena, &tensor->data);
#define AS_DATA(field)                                                                             \
    if (c->n_##field)                                                                              \
    tensor->data = (ProtobufCBinaryData){c->n_##field * sizeof *c->field, (uint8_t *)c->field}
    AS_DATA(fp32_contents);
    AS_DATA(fp64_contents);
    AS_DATA(int64_contents);
    AS_DATA(uint64_contents);
    tensor->n_values = c->n_bool_contents + c->n_int_contents + c->n_uint_contents;
    tensor->values = ARENA_NEW(arena, double, tensor->n_values);
    for (size_t i = 0; tensor->values && i < tensor->n_values; i++)
        tensor->values[i] = c->n_bool_contents  ? (double)c->bool_contents[i]
                            : c->n_int_contents ? (double)c->int_contents[i]
                                                : (double)c->uint_contents[i];
    return allocated(tensor->values);
}

#define REFUSE_PARAMETERS(message)                                                                 \
    ((message)->n_parameters                                                                       \
         ? status_new(STATUS_UNIMPLEMENTED, "parameter \"%s\" is not supported",                   \
                      (message)->parameters[0]->key)                                               \
         : OK)

static Status take_input(const Input *input, const ProtobufCBinaryData *raw, Arena *arena,
                         Fitd__V1__Tensor *tensor) {
    const struct Type *type = types;
    while (type < types + COUNT_OF(types) && strcmp(type->name, input->datatype) != 0) type++;
    if (type == types + COUNT_OF(types))
        return INVALID("datatype \"%s\" is not supported", input->datatype);
    Status status = REFUSE_PARAMETERS(input);
    if (status) return status;
    tensor->name = input->name;
    tensor->dtype = type->api;
    tensor->shape = input->shape;
    tensor->n_shape = input->n_shape;
    if (raw) tensor->data = *raw;
    if (!input->contents || !protobuf_c_message_get_packed_size(&input->contents->base)) return OK;
    if (raw) return INVALID("it has contents, and the request has raw_input_contents");
    return take_contents(input->contents, type, arena, tensor);
}

static Status take_inputs(const Inference__ModelInferRequest *request, Arena *arena,
                          const Dataset **dataset) {
    Status status = OK;
    Fitd__V1__Tensors tensors = FITD__V1__TENSORS__INIT;
    const size_t raw_count = request->n_raw_input_contents;
    if (raw_count && raw_count != request->n_inputs)
        return INVALID("the request has %zu inputs and %zu raw_input_contents", request->n_inputs,
                       raw_count);
    tensors.n_x = request->n_inputs;
    tensors.x = message_array(&fitd__v1__tensor__descriptor, tensors.n_x, arena);
    TRY(allocated((void *)tensors.x));
    for (size_t i = 0; i < tensors.n_x; i++) {
        const ProtobufCBinaryData *raw = raw_count ? &request->raw_input_contents[i] : NULL;
        TRY(status_context(take_input(request->inputs[i], raw, arena, tensors.x[i]), "input \"%s\"",
                           request->inputs[i]->name));
    }
    TRY(dataset_from_tensors(&tensors, arena, dataset));
done:
    return status;
}

/* ModelInfer */

typedef struct {
    Prediction *prediction;
    const Inference__ModelInferRequest *request; /* the prediction keeps it */
    int64_t version;
} InferCall;

static Status choose_outputs(const Inference__ModelInferRequest *request, Arena *arena,
                             Columns *outputs) {
    if (!request->n_outputs) return OK;
    HostTensor *chosen = ARENA_NEW(arena, HostTensor, request->n_outputs);
    if (!chosen) return status_out_of_memory();
    for (size_t i = 0; i < request->n_outputs; i++) {
        const char *name = request->outputs[i]->name;
        int found = 0;
        while (found < outputs->count && strcmp(outputs->tensors[found].name, name) != 0) found++;
        if (found == outputs->count)
            return INVALID("the model has no output \"%s\"; its first is \"%s\"", name,
                           outputs->tensors->name);
        chosen[i] = outputs->tensors[found];
    }
    *outputs = (Columns){chosen, (int)request->n_outputs};
    return OK;
}

static Status send_outputs(RpcCall *call) {
    Status status = OK;
    const InferCall *state = rpc_state(call);
    Arena *arena = rpc_scratch(call);
    Inference__ModelInferResponse response = INFERENCE__MODEL_INFER_RESPONSE__INIT;
    const Predicted *result = NULL;
    Fitd__V1__Tensor **tensors = NULL;
    size_t count = 0;
    TRY(prediction_poll(state->prediction, &result));
    if (!result) return OK;
    Columns outputs = result->outputs;
    TRY(choose_outputs(state->request, arena, &outputs));
    TRY(prediction_check_size(call, outputs, 0));
    TRY(columns_to_tensors(outputs, false, arena, &tensors, &count));
    response.model_name = state->request->model_name;
    response.id = state->request->id;
    response.model_version = arena_printf(arena, "%" PRId64, state->version);
    response.n_outputs = response.n_raw_output_contents = count;
    response.outputs = message_array(
        &inference__model_infer_response__infer_output_tensor__descriptor, count, arena);
    response.raw_output_contents = ARENA_NEW(arena, ProtobufCBinaryData, count);
    if (!response.model_version || !response.outputs || !response.raw_output_contents)
        return status_out_of_memory();
    for (size_t i = 0; i < count; i++) {
        Output *output = response.outputs[i];
        output->name = tensors[i]->name;
        output->datatype = type_of(tensors[i]->dtype)->name;
        output->shape = tensors[i]->shape;
        output->n_shape = tensors[i]->n_shape;
        response.raw_output_contents[i] = tensors[i]->data;
    }
    TRY(rpc_send(call, &response.base));
done:
    return status;
}

static Status model_infer(RpcCall *call, const void *message) {
    Status status = OK;
    const Inference__ModelInferRequest *request = message;
    InferCall *state = rpc_state(call);
    Arena *arena = rpc_scratch(call);
    Recipe recipe = {.options.use = USE_PREDICT};
    Served *served = ARENA_NEW(arena, Served, 1);
    TRY(allocated(served));
    TRY(REFUSE_PARAMETERS(request));
    for (size_t i = 0; i < request->n_outputs; i++) TRY(REFUSE_PARAMETERS(request->outputs[i]));
    TRY(registry_find(services_of(call)->registry, request->model_name, request->model_version,
                      served));
    recipe.model = (ModelSource){.file = served->file.text, .version = served->version};
    TRY(take_inputs(request, arena, &recipe.data[DATA_MAIN].tensors));
    state->request = request;
    state->version = served->version;
    TRY(prediction_start(call, &recipe, &state->prediction));
    TRY(send_outputs(call));
done:
    return status;
}

static bool always(const void *request) {
    (void)request;
    return true;
}

static void release_inference(RpcCall *call) {
    prediction_release(((const InferCall *)rpc_state(call))->prediction);
}

const RpcHandler rpc_inference_server_live = {.receive = server_live, .immediate = true};
const RpcHandler rpc_inference_server_ready = {.receive = server_ready, .immediate = true};
const RpcHandler rpc_inference_model_ready = {.receive = model_ready};
const RpcHandler rpc_inference_server_metadata = {.receive = server_metadata};
const RpcHandler rpc_inference_model_metadata = {.receive = model_metadata};
const RpcHandler rpc_inference_model_config = {.receive = model_config};
const RpcHandler rpc_inference_model_infer = {
    .receive = model_infer,
    .is_quick = always,
    .resume = send_outputs,
    .release = release_inference,
    .state_bytes = sizeof(InferCall),
};
