/* Cases for the recurrent ops. */
#include <inttypes.h>

#include "common/checked.h"
#include "kernels/check/build.h"

/* Small enough that `terms` of them in a sum do not make errors grow from step to step. */
static void add_small(CheckOperands *operands, Shape shape, int64_t terms) {
    operands->fills[operands->count].limit = (int32_t)ceil(sqrt((double)terms));
    case_floats(operands, shape, FILL_SMALL);
}

CheckCase *case_recurrent(CaseList *list, OpKind kind, RecurrentCase r) {
    const CellSizes cell = cell_sizes(r.with.cell);
    const Shape y = SHAPE(r.steps, r.rows, r.units), state = SHAPE(cell.states, r.rows, r.units);
    const Shape x = SHAPE(r.steps, r.rows, cell.gates * r.units);
    const Shape factors = SHAPE(r.steps, r.rows, cell.factors * r.units);
    CheckCase *c = case_add(list, kind, "%s, cell %d, activations %d and %d%s", shape_text(y).text,
                            r.with.cell, r.with.activation, r.with.gate_activation,
                            r.noise ? ", with noise" : "");
    c->attributes.recurrent = r.with;
    const bool forward = kind == OP_RECURRENT;
    CheckOperands *in = &c->inputs, *out = &c->outputs;
    /* A lone result has no neighbours to measure its rounding by, so nothing in it may cancel. */
    const FillKind fill = shape_elements(y) == 1 ? FILL_POSITIVE : FILL_SIGNED;
    case_floats(in, forward ? x : y, fill);
    add_small(in, SHAPE(r.units, cell.gates * r.units), 4 * r.units);
    case_floats(in, state, fill);
    case_floats(in, SHAPE(r.steps, r.rows), r.masked ? FILL_BELOW : FILL_POSITIVE);
    in->fills[3].limit = 3;
    add_small(in, forward ? SHAPE(r.units) : factors, 1);
    if (r.noise) case_floats(in, SHAPE(cell.gates, r.rows, r.units), FILL_POSITIVE);

    case_floats(out, forward ? y : x, FILL_JUNK);
    case_floats(out, state, FILL_JUNK);
    if (forward) {
        case_floats(out, factors, FILL_JUNK);
        case_floats(out, SHAPE(cell_operand_count(r.with.cell, r.noise), r.steps, r.rows, r.units),
                    FILL_JUNK);
    } else if (r.with.cell == CELL_GRU) {
        case_floats(out, x, FILL_JUNK);
    }
    return c;
}

void case_add_recurrences(CaseList *list) {
    static const RecurrentCase sizes[] = {
        {.steps = 1, .rows = 1, .units = 1},
        {.steps = 6, .rows = 5, .units = 7, .masked = true, .noise = true},
        {.steps = 4, .rows = 13, .units = 32},
        {.steps = 3, .rows = 3, .units = 141, .masked = true},
        {.steps = 2, .rows = 101, .units = 17, .noise = true},
    };
    for (CellKind cell = 0; cell < CELL_KIND_COUNT; cell++) {
        for (int i = 0; i < COUNT_OF(sizes); i++) {
            RecurrentCase r = sizes[i];
            r.with = (RecurrentAttributes){cell, GATE_TANH, GATE_SIGMOID};
            case_recurrent(list, OP_RECURRENT, r)->misaligned = i % 2;
            case_recurrent(list, OP_RECURRENT, r)->outputs.count = 2;
            CheckCase *c = case_recurrent(list, OP_RECURRENT_GRAD, r);
            int64_t *strides = c->inputs.layouts[0].strides;
            c->misaligned = i % 2;
            if (i == 1) strides[0] = -r.units, strides[1] = r.steps * r.units;
            if (i == 2) strides[0] = strides[1] = 0;
        }
    }
    for (GateFunction function = 0; function < GATE_FUNCTION_COUNT; function++) {
        RecurrentCase r = {{CELL_SIMPLE, function, function}, .steps = 1, .rows = 9, .units = 19};
        case_recurrent(list, OP_RECURRENT, r)->inputs.fills[0] = (Fill){FILL_BELOW, 9};
        case_recurrent(list, OP_RECURRENT, r)->inputs.fills[0].kind = FILL_TIES;
    }
    for (CellKind cell = CELL_LSTM; cell < CELL_KIND_COUNT; cell++)
        case_recurrent(list, OP_RECURRENT,
                       (RecurrentCase){{cell, GATE_ELU, GATE_SOFTSIGN}, 3, 4, 18, .masked = true});
}
