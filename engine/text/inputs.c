#include "engine/text/inputs.h"

#include "engine/keras/forward.h"

bool inputs_are_columns(const Model *model, const Dataset *data) {
    const HostTensor *x = data->x.tensors;
    return data->origin && model_inputs(model).count > 1 && data->x.count == 1 && !*x->name &&
           shape_equal(x->shape, SHAPE(data->rows, data->origin->options.features.count));
}

/* A forgotten target is the usual reason for text that no input takes. */
static Status explain_mismatch(const Problems *problems, Ports ports, const Dataset *data) {
    Status status = problems_status(problems);
    for (int i = 0; i < ports.count; i++)
        if (ports.ports[i].dtype == DTYPE_STRING) return status;
    for (const HostTensor *x = data->x.tensors; x < data->x.tensors + data->x.count; x++)
        if (x->dtype == DTYPE_STRING && data->origin)
            return status_context(status,
                                  "column \"%s\" holds text, which the model does not take; name "
                                  "it as target, or leave it out of features",
                                  x->name);
    return status;
}

Status inputs_match(const Model *model, const Dataset *data, Arena *arena, Input **matched) {
    const Ports ports = {model->root->network->input_ports, model->root->network->input_count};
    const bool columns = inputs_are_columns(model, data);
    const int count = columns ? data->origin->options.features.count : data->x.count;
    const char **names = ARENA_NEW(arena, const char *, count);
    int *places = ARENA_NEW(arena, int, ports.count);
    Input *inputs = *matched = ARENA_NEW(arena, Input, ports.count);
    if (!names || !places || !inputs) return status_out_of_memory();
    for (int i = 0; i < count; i++)
        names[i] = columns ? data->origin->options.features.items[i] : data->x.tensors[i].name;
    Problems problems = {.arena = arena};
    if (!ports_match(&problems, "", "inputs", ports, names, count, places))
        return explain_mismatch(&problems, ports, data);

    for (int i = 0; i < ports.count; i++) {
        HostTensor x = data->x.tensors[columns ? 0 : places[i]];
        x.name = ports.ports[i].name;
        if (columns) x.data = (char *)x.data + places[i] * dtype_size(x.dtype);
        if (columns) x.shape.dims[1] = 1;
        inputs[i] = (Input){x, columns ? count : 1};
        if (x.dtype == DTYPE_STRING && ports.ports[i].dtype != DTYPE_STRING)
            return INVALID("input \"%s\" takes numbers, but was given strings", x.name);
        if (x.dtype != DTYPE_STRING && ports.ports[i].dtype == DTYPE_STRING)
            return INVALID("input \"%s\" takes strings, but was given numbers%s", x.name,
                           data->origin ? "; name its column in text_features" : "");
    }
    return OK;
}
