/* The optimizer, as one launch over all variables.
 *
 * Variables are cut into chunks, a block to each, and a table of them stays on the device. The rate
 * and the iteration are read there too, so a recording stays valid when they change. */
#include <stdlib.h>

#include "kernels/cuda/kernel.cuh"
#include "kernels/math/rows.h"

constexpr int CHUNK = 8 * BLOCK;

struct Chunk {
    const float *gradient;
    float *weights, *slots[MAX_SLOTS];
    int64_t size;
};

struct Update {
    UpdateAttributes with;
    const float *rate;
    const int32_t *iteration;
    const Chunk *chunks;
};

using Rule = UpdateCell (*)(const UpdateStep *, UpdateCell, float);

/* Updates the quad that is `at` elements into the weights and into each of their slots. */
template <Rule rule, int slot_count>
DEVICE void update_quad(const UpdateStep &step, const Chunk &chunk, int64_t at, int count,
                        const Quad<float> &gradient) {
    Quad<float> weights = load(chunk.weights + at, count), slots[MAX_SLOTS] = {};
    UNROLLED for (int k = 0; k != slot_count; k++) slots[k] = load(chunk.slots[k] + at, count);
    FOR_LANES(i) {
        UpdateCell cell = {weights[i], {}};
        UNROLLED for (int k = 0; k != slot_count; k++) cell.slots[k] = slots[k][i];
        if (step.with.weight_decay != 0) cell.weight = update_decay(&step, cell.weight);
        cell = rule(&step, cell, gradient[i]);
        weights[i] = cell.weight;
        UNROLLED for (int k = 0; k != slot_count; k++) slots[k][i] = cell.slots[k];
    }
    store(chunk.weights + at, weights, count);
    UNROLLED for (int k = 0; k != slot_count; k++) store(chunk.slots[k] + at, slots[k], count);
}

template <Rule rule, int slot_count> KERNEL update_kernel(const __grid_constant__ Update a) {
    if (*a.iteration < 0) return;
    const Chunk chunk = a.chunks[blockIdx.x];
    const UpdateStep step = update_begin(a.with, a.rate, *a.iteration);
    for (int at = 4 * threadIdx.x; at < chunk.size; at += 4 * BLOCK) {
        const int count = quad_count(at, chunk.size);
        update_quad<rule, slot_count>(step, chunk, at, count, load(chunk.gradient + at, count));
    }
}

struct UpdateRows {
    Update update;
    Chunk table; /* with the row list's values for a gradient */
    const int32_t *rows;
    Divisor quads; /* of a row */
    int64_t count, width;
};

/* A thread has a quad of the list if the update is lazy, and otherwise one of the table. */
template <Rule rule, int slot_count> KERNEL rows_kernel(const __grid_constant__ UpdateRows a) {
    if (*a.update.iteration < 0) return;
    const UpdateStep step = update_begin(a.update.with, a.update.rate, *a.update.iteration);
    const bool lazy = step.with.lazy;
    FOR_GRID(index, a.table.size) {
        int64_t i = index;
        const int64_t column = 4 * take_coordinate(i, a.quads);
        if (lazy && !rows_is_first(a.rows, i)) continue;
        const int64_t row = lazy ? a.rows[i] : i, place = lazy ? i : rows_find(a.rows, a.count, i);
        const int count = quad_count(column, a.width);
        Quad<float> gradient = {};
        if (place >= 0) gradient = load(a.table.gradient + place * a.width + column, count);
        update_quad<rule, slot_count>(step, a.table, row * a.width + column, count, gradient);
    }
}

#define X(name, slots, function) {update_kernel<function, slots>, rows_kernel<function, slots>},
static const struct {
    void (*dense)(Update);
    void (*rows)(UpdateRows);
} update_kernels[] = {UPDATE_RULES(X)};
#undef X

struct Table {
    Device *device;
    void *chunks;
    int64_t count;
};

enum { FIRST_GRADIENT = 2 };

static void list_chunks(const Call *call, Chunk *chunk) {
    const OpSpec &spec = call->kernel->spec;
    const int slot_count = update_slot_count(((const UpdateAttributes *)spec.attributes)->rule);
    float *const *variable = (float *const *)call->outputs;
    for (int i = FIRST_GRADIENT; i < spec.input_count; i++, variable += 1 + slot_count) {
        const int64_t size = shape_elements(spec.inputs[i].shape);
        for (int64_t at = 0; at < size; at += CHUNK, chunk++) {
            *chunk = {
                (float *)call->inputs[i] + at, variable[0] + at, {}, min_i64(size - at, CHUNK)};
            for (int k = 0; k < slot_count; k++) chunk->slots[k] = variable[1 + k] + at;
        }
    }
}

static Status update_bind(Stream *stream, Call *call) {
    const OpSpec &spec = call->kernel->spec;
    Table *table = (Table *)(call->bound = calloc(1, sizeof(Table)));
    if (!table) return status_out_of_memory();
    table->device = stream->device;
    for (int i = FIRST_GRADIENT; i < spec.input_count; i++)
        table->count += ceil_div(shape_elements(spec.inputs[i].shape), CHUNK);
    if (table->count == 0) return OK;

    const int64_t bytes = table->count * (int64_t)sizeof(Chunk);
    Chunk *chunks = (Chunk *)malloc(bytes);
    Status status = OK;
    TRY(allocated(chunks));
    list_chunks(call, chunks);
    TRY(gpu_allocate(table->device, MEMORY_DEVICE, bytes, &table->chunks));
    TRY(table->device->ops->upload(stream, table->chunks, chunks, bytes));
    TRY(table->device->ops->synchronize(stream));
done:
    free(chunks);
    return status;
}

static Status update_launch(Stream *stream, const Call *call) {
    const UpdateAttributes &with = *(const UpdateAttributes *)call->kernel->spec.attributes;
    const Table &table = *(const Table *)call->bound;
    if (table.count == 0) return OK;
    return launch(stream, update_kernels[with.rule].dense, (unsigned)table.count,
                  {with, (const float *)call->inputs[0], (const int32_t *)call->inputs[1],
                   (const Chunk *)table.chunks});
}

static void update_unbind(Call *call) {
    Table *table = (Table *)call->bound;
    if (table) gpu_release(table->device, MEMORY_DEVICE, table->chunks);
    free(table);
}

const KernelImpl cuda_update = {
    .name = "CUDA update", .bind = update_bind, .launch = update_launch, .unbind = update_unbind};

static Status rows_launch(Stream *stream, const Call *call) {
    const OpSpec &spec = call->kernel->spec;
    const UpdateAttributes &with = *(const UpdateAttributes *)spec.attributes;
    const int64_t *list = spec.inputs[3].shape.dims, quads = ceil_div(list[1], 4);
    const int64_t work = (with.lazy ? list[0] : spec.outputs->shape.dims[0]) * quads;
    UpdateRows a = {{with, (const float *)call->inputs[0], (const int32_t *)call->inputs[1], {}},
                    {(const float *)call->inputs[3], (float *)call->outputs[0], {}, work},
                    (const int32_t *)call->inputs[2],
                    divisor(quads),
                    list[0],
                    list[1]};
    for (int k = 1; k < spec.output_count; k++) a.table.slots[k - 1] = (float *)call->outputs[k];
    return launch_over(stream, update_kernels[with.rule].rows, work, a);
}

const KernelImpl cuda_update_rows = {.name = "CUDA update_rows", .launch = rows_launch};
