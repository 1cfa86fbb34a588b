/* The recurrent op and its gradient. Only what must go step by step is in them: the gradients of
 * the weights are ordinary products and sums over the whole sequence. */
#include "common/checked.h"
#include "engine/graph/node.h"

enum { X, KERNEL, INITIAL, MASK, BIAS, NOISE }; /* the inputs */
enum { Y, STATE, FACTORS, OPERANDS };           /* the outputs */

/* Dense, and `fallback` throughout if there is no `x`. */
static Value *operand(Graph *g, Value *x, double fallback, Shape shape) {
    return graph_dense(g, graph_broadcast(g, x ? x : graph_scalar(g, fallback), shape));
}

Value *graph_recurrent(Graph *g, const RecurrentSpec *spec, Value **state) {
    *state = NULL;
    if (!spec->x || !spec->kernel || !spec->initial) return NULL;
    const CellSizes cell = cell_sizes(spec->with.cell);
    const Shape x = value_shape(spec->x);
    const int64_t steps = x.dims[0], rows = x.dims[1], units = x.dims[2] / cell.gates;
    if (x.rank != 3 || !shape_equal(value_shape(spec->kernel), SHAPE(units, x.dims[2])) ||
        x.dims[2] % cell.gates)
        return graph_fail(g, "a recurrent kernel of shape %s does not suit gates of shape %s",
                          shape_text(value_shape(spec->kernel)).text, shape_text(x).text);

    const Shape shapes[] = {
        [Y] = SHAPE(steps, rows, units),
        [STATE] = SHAPE(cell.states, rows, units),
        [FACTORS] = SHAPE(steps, rows, cell.factors * units),
        [OPERANDS] = SHAPE(cell_operand_count(spec->with.cell, spec->noise), steps, rows, units),
    };
    Value *inputs[] = {
        [X] = graph_dense(g, spec->x),
        [KERNEL] = graph_dense(g, spec->kernel),
        [INITIAL] = operand(g, spec->initial, 0, shapes[STATE]),
        [MASK] = operand(g, spec->mask, 1, SHAPE(steps, rows)),
        [BIAS] = operand(g, spec->bias, 0, SHAPE(units)),
        [NOISE] = spec->noise ? operand(g, spec->noise, 1, SHAPE(cell.gates, rows, units)) : NULL,
    };
    Value *outputs = node_add(g, &(NodeSpec){.kind = NODE_OP,
                                             .op = OP_RECURRENT,
                                             .inputs = inputs,
                                             .input_count = COUNT_OF(inputs) - !spec->noise,
                                             .attributes = &spec->with,
                                             .shapes = shapes,
                                             .output_count = COUNT_OF(shapes)});
    if (outputs) *state = &outputs[STATE];
    return outputs;
}

/* operands (P, T, N, U), and the gradient of their products (T, N, G U) */
static Value *kernel_gradient(Graph *g, Value *operands, Value *dproducts) {
    const Shape left = value_shape(operands);
    const int64_t parts = left.dims[0], rows = left.dims[1] * left.dims[2], units = left.dims[3];
    const int64_t width = value_shape(dproducts).dims[2];
    Value *a = graph_reshape(g, operands, SHAPE(parts, rows, units));
    Value *b = graph_reshape(g, dproducts, SHAPE(rows, parts, width / parts));
    Value *blocks = graph_matmul(g, graph_transpose(g, a, (int[]){0, 2, 1}),
                                 graph_transpose(g, b, (int[]){1, 0, 2}));
    return graph_reshape(g, graph_transpose(g, blocks, (int[]){1, 0, 2}), SHAPE(units, width));
}

void recurrent_gradients(Graph *g, const Node *node, Value *dy, Value *dstate,
                         Value *gradients[RECURRENT_INPUTS]) {
    Value *const *in = node->inputs;
    const Shape y = value_shape(&node->outputs[Y]), state = value_shape(in[INITIAL]);
    const int64_t units = y.dims[2];
    const bool is_gru = ((const RecurrentAttributes *)node->attributes)->cell == CELL_GRU;
    if (!dy) dy = graph_broadcast(g, operand(g, NULL, 0, SHAPE(units)), y);
    if (dy && dy->layout.strides[2] != 1) dy = graph_dense(g, dy);

    Value *inputs[] = {dy,
                       in[KERNEL],
                       operand(g, dstate, 0, state),
                       in[MASK],
                       &node->outputs[FACTORS],
                       node->input_count > NOISE ? in[NOISE] : NULL};
    const Shape shapes[] = {value_shape(in[X]), state, value_shape(in[X])};
    Value *outputs = node_add(g, &(NodeSpec){.kind = NODE_OP,
                                             .op = OP_RECURRENT_GRAD,
                                             .inputs = inputs,
                                             .input_count = node->input_count,
                                             .attributes = node->attributes,
                                             .shapes = shapes,
                                             .output_count = is_gru ? 3 : 2});
    if (!outputs) return;
    Value *dproducts = &outputs[is_gru ? 2 : 0];
    gradients[X] = &outputs[0];
    gradients[INITIAL] = &outputs[1];
    gradients[KERNEL] = kernel_gradient(g, &node->outputs[OPERANDS], dproducts);
    if (is_gru)
        gradients[BIAS] = graph_reduce(g, REDUCE_SUM,
                                       graph_slice(g, dproducts, 2, 2 * units, units, 1), 3, false);
}
