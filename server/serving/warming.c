#include "server/serving/warming.h"

#include "common/checked.h"
#include "server/services/tensors.h"

enum { MAX_PROBE_BYTES = 256 << 20 };

/* Stand-ins for the sizes that a model leaves open. Some models need large ones. */
static const int64_t open_sizes[] = {8, 16, 96, 128};

static void order_clear(Order *order) {
    status_free(order->query.outcome);
    arena_clear(&order->query.arena);
}

static Order order_of(Columns inputs, bool is_encoded) {
    const int64_t rows = inputs.tensors->shape.dims[0];
    return (Order){.query = {{.rows = rows, .x = inputs}, rows, .is_encoded = is_encoded}};
}

void warm_like(Resident *resident, Resident *other) {
    Arena arena = {0};
    Columns *samples = NULL;
    int count = 0;
    Status status = resident_samples(other, &arena, &samples, &count);
    for (int i = 0; !status && i < count; i++) {
        Order order = order_of(samples[i], true);
        resident_run(resident, &order);
        order_clear(&order);
    }
    status_free(status);
    arena_clear(&arena);
}

static Status describe(Ports ports, Arena *arena, Columns *columns) {
    HostTensor *tensors = ARENA_NEW(arena, HostTensor, ports.count);
    Status status = allocated(tensors);
    for (int i = 0; !status && i < ports.count; i++) {
        const Port *port = &ports.ports[i];
        tensors[i] =
            (HostTensor){arena_printf(arena, "%s", port->name), port->dtype, port->shape, NULL};
        status = allocated(tensors[i].name);
    }
    *columns = (Columns){tensors, ports.count};
    return status;
}

/* Gives the declared inputs, and the outputs if those tell their shapes, without elements. */
static Status inspect(const char *file, const ResidentOptions *options, Arena *arena,
                      Columns *inputs, Columns *outputs) {
    Status status = OK;
    Archive *archive = NULL;
    Model *model = NULL;
    ModelCheck check = {0};
    TRY(archive_read(files_path(options->files, file).text, &options->limits, &archive));
    const bool has_weights = archive->has_weights;
    TRY(model_create(archive, NULL, &options->limits, &model));
    if (!has_weights) TRY(INVALID("the model is only JSON, so it has no trained weights"));
    TRY(model_check(model, USE_PREDICT, &check));
    const Problem *first = check.problems;
    if (check.count) status = INVALID("%s", first->message);
    if (status && *first->layer) status = status_context(status, "layer \"%s\"", first->layer);
    if (check.count > 1) status = status_context(status, "the first of %d problems", check.count);
    TRY(status);

    TRY(describe(model_inputs(model), arena, inputs));
    TRY(describe(check.outputs, arena, outputs));
done:
    model_destroy(model);
    return status;
}

static bool has_open_size(Columns inputs) {
    for (const HostTensor *t = inputs.tensors; t < inputs.tensors + inputs.count; t++)
        for (int axis = 1; axis < t->shape.rank; axis++)
            if (t->shape.dims[axis] < 0) return true;
    return false;
}

/* Zeros, which as strings are empty ones. */
static Status make_probe(Columns inputs, int64_t open_size, Arena *arena, Columns *probe) {
    const int64_t rows = max_i64(inputs.tensors->shape.dims[0], 1);
    HostTensor *tensors = ARENA_NEW(arena, HostTensor, inputs.count);
    if (!tensors) return status_out_of_memory();
    for (int i = 0; i < inputs.count; i++) {
        HostTensor *t = &tensors[i];
        int64_t bytes;
        *t = inputs.tensors[i];
        for (int axis = 0; axis < t->shape.rank; axis++)
            if (axis == 0 || t->shape.dims[axis] < 0) t->shape.dims[axis] = axis ? open_size : rows;
        if (!t->shape.rank || !shape_checked_bytes(t->shape, t->dtype, &bytes) || !bytes ||
            bytes > MAX_PROBE_BYTES)
            return INVALID("input \"%s\" cannot be served with shape %s", t->name,
                           shape_text(t->shape).text);
    }
    return columns_make((Columns){tensors, inputs.count}, rows, true, arena, probe);
}

/* Gives the outputs, without elements, if it comes that far. */
static Status try_size(Resident *resident, Columns inputs, int64_t open_size, Arena *arena,
                       Columns *outputs, protobuf_c_boolean *mixes_rows) {
    Arena scratch = {0};
    Columns probe;
    Status status = make_probe(inputs, open_size, &scratch, &probe);
    /* The first run folds and packs, and the second shows how long a run takes. */
    for (int run = 0; !status && run < 2; run++) {
        Order order = order_of(probe, false);
        resident_run(resident, &order);
        Query *query = &order.query;
        /* Zeros need not be valid ids or words. */
        status = query->bad_values ? OK : query->outcome;
        if (status) query->outcome = OK;
        if (query->declined)
            status = status_new(STATUS_RESOURCE_EXHAUSTED,
                                "there is no room to keep the model loaded (--memory-limit)");
        if (!status && run == 1 && query->outputs.count)
            status =
                columns_make(query->outputs, inputs.tensors->shape.dims[0], false, arena, outputs);
        *mixes_rows = *mixes_rows || query->mixes_rows;
        order_clear(&order);
    }
    arena_clear(&scratch);
    return status;
}

/* A size of an output that follows the open ones is open too. */
static void mark_open_sizes(Columns outputs, Columns others) {
    for (int i = 0; i < outputs.count; i++) {
        Shape *shape = (Shape *)&outputs.tensors[i].shape;
        for (int axis = 1; axis < shape->rank; axis++)
            if (!others.count || shape->dims[axis] != others.tensors[i].shape.dims[axis])
                shape->dims[axis] = -1;
    }
}

Status warm_for_inputs(Resident *resident, const ResidentOptions *options, Arena *arena,
                       Fitd__V1__ModelVersion *version) {
    Status status = OK;
    Columns inputs = {0}, declared = {0}, outputs[2] = {0};
    TRY(inspect(resident_file(resident), options, arena, &inputs, &declared));
    if (!inputs.count) return OK;
    const bool open = has_open_size(inputs);
    for (int i = 0, found = 0; i < COUNT_OF(open_sizes) && found < 1 + open; i++) {
        status =
            try_size(resident, inputs, open_sizes[i], arena, &outputs[found], &version->mixes_rows);
        found += !status;
        /* Only a real request can show that no size suits the model. */
        if (!open || (status_code(status) != STATUS_INVALID_ARGUMENT && !found)) TRY(status);
        status_free(status);
        status = OK;
    }
    if (open) mark_open_sizes(outputs[0], outputs[1]);
    TRY(columns_to_specs(inputs, arena, &version->inputs, &version->n_inputs));
    TRY(columns_to_specs(declared.count ? declared : outputs[0], arena, &version->outputs,
                         &version->n_outputs));
done:
    return status;
}
