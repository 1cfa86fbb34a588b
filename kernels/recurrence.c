#include "kernels/recurrence.h"

#include "common/checked.h"

static const Round rounds[][MAX_ROUNDS] = {
    [CELL_SIMPLE] = {{0, 1, STAGE_SIMPLE, STAGE_SIMPLE_GRAD}},
    [CELL_LSTM] = {{0, 4, STAGE_LSTM, STAGE_LSTM_GRAD}},
    [CELL_GRU] = {{0, 3, STAGE_GRU, STAGE_GRU_GRAD}},
    [CELL_GRU_RESET_FIRST] = {{0, 2, STAGE_RESET, STAGE_RESET_GRAD},
                              {2, 1, STAGE_GRU, STAGE_GRU_GRAD}},
};

Recurrence recurrence_describe(const OpSpec *spec) {
    const RecurrentAttributes *with = spec->attributes;
    const bool forward = spec->kind == OP_RECURRENT;
    const Layout *y = forward ? spec->outputs : spec->inputs;
    Recurrence r = {.with = *with,
                    .steps = y->shape.dims[0],
                    .rows = y->shape.dims[1],
                    .units = y->shape.dims[2],
                    .gates = cell_sizes(with->cell).gates,
                    .y_step = y->strides[0],
                    .y_row = y->strides[1]};
    for (const Round *round = rounds[with->cell]; r.round_count < MAX_ROUNDS && round->gates;)
        r.rounds[r.round_count++] = *round++;
    if (forward) {
        const bool kept = spec->output_count > 2;
        const bool shared = cell_operand_count(with->cell, spec->input_count > 5) == 1;
        r.operand_row = r.units;
        r.operand_step = kept ? r.rows * r.units : 0;
        r.operand_gate = shared ? 0 : (kept ? r.steps : 1) * r.rows * r.units;
    } else {
        r.operand_gate = r.units;
        r.operand_row = r.gates * r.units;
        r.operand_step = r.rows * r.operand_row;
    }
    return r;
}

/* The products, and then the operands of one step. */
int64_t recurrence_scratch_bytes(const Recurrence *r) {
    const int64_t floats = (r->operand_step ? 1 : 2) * r->gates * r->rows * r->units;
    return round_up(floats * (int64_t)sizeof(float), DEVICE_ALIGNMENT);
}

Recurrence recurrence_bind(const Call *call) {
    const OpSpec *spec = &call->kernel->spec;
    void *const *in = call->inputs, *const *out = call->outputs;
    Recurrence r = recurrence_describe(spec);
    r.initial = in[2];
    r.mask = in[3];
    r.noise = spec->input_count > 5 ? in[5] : NULL;
    r.state = out[1];
    r.products = call->scratch;
    if (spec->kind == OP_RECURRENT) {
        r.x = in[0];
        r.y = out[0];
        r.bias = in[4];
        r.factors = r.operand_step ? out[2] : NULL;
        r.operands = r.operand_step ? out[3] : r.products + r.gates * r.rows * r.units;
    } else {
        r.x = out[0];
        r.y = in[0];
        r.factors = in[4];
        r.operands = r.with.cell == CELL_GRU ? out[2] : out[0];
    }
    return r;
}
