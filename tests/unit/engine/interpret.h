/* Evaluates a graph node by node in double precision, from what each node means. It looks at no
 * strides and fuses nothing, so it is an oracle for the builders' views and for the compiler. */
#ifndef TESTS_UNIT_ENGINE_INTERPRET_H
#define TESTS_UNIT_ENGINE_INTERPRET_H

#include <string.h>

#include "engine/graph/node.h"
#include "tests/reference/reference.h"

typedef struct {
    Arena arena;
    double **values;    /* dense, by value; only those that are computed */
    double **variables; /* by variable; the caller's, and written in place */
} Interpreter;

static int64_t count_of(const Value *value) {
    return shape_elements(value_shape(value));
}

static Shape unravel(Shape shape, int64_t flat) {
    Shape at = {.rank = shape.rank};
    for (int i = shape.rank - 1; i >= 0; flat /= shape.dims[i--]) at.dims[i] = flat % shape.dims[i];
    return at;
}

static int64_t ravel(Shape shape, Shape at) {
    int64_t flat = 0;
    for (int i = 0; i < shape.rank; i++) flat = flat * shape.dims[i] + at.dims[i];
    return flat;
}

static double from_lane(const Value *value, const Lane *lane) {
    return value_dtype(value) == DTYPE_I32 ? (double)lane->i : lane->f;
}

static double element(const Interpreter *in, const Value *value, int64_t flat) {
    const Node *node = value->node;
    const Value *x = node->input_count ? node->inputs[0] : value; /* a source reads no x */
    const Shape at = unravel(value_shape(value), flat), shape = value_shape(x);
    const Region *region = node->attributes;
    Shape from = at;
    switch (node->kind) {
    case NODE_VARIABLE: return in->variables[value->variable->number][flat];
    case NODE_SCALAR:
    case NODE_CONSTANT: return from_lane(value, (const Lane *)node->attributes + flat);
    case NODE_INDEX: {
        int64_t index = 0;
        for (int i = 0; i < at.rank; i++) index += at.dims[i] * value->layout.strides[i];
        return (double)index;
    }
    case NODE_RESHAPE:
    case NODE_DETACH: return element(in, x, flat);
    case NODE_TRANSPOSE:
        for (int i = 0; i < at.rank; i++)
            from.dims[((const int *)node->attributes)[i]] = at.dims[i];
        return element(in, x, ravel(shape, from));
    case NODE_BROADCAST:
        for (int i = 0; i < shape.rank; i++)
            from.dims[i] = at.dims[at.rank - shape.rank + i] % shape.dims[i];
        return element(in, x, ravel(shape, from));
    case NODE_SLICE:
        for (int i = 0; i < at.rank; i++)
            from.dims[i] = region->start[i] + at.dims[i] * region->step[i];
        return element(in, x, ravel(shape, from));
    default: return in->values[value->number][flat];
    }
}

static double *elements(Interpreter *in, const Value *value) {
    double *all = ARENA_NEW(&in->arena, double, count_of(value));
    for (int64_t i = 0; i < count_of(value); i++) all[i] = element(in, value, i);
    return all;
}

static void interpret_compose(const Node *node, double *const *parts, double *y) {
    const Region *regions = node->attributes;
    for (int k = 0; k < node->input_count; k++) {
        for (int64_t flat = 0; flat < count_of(node->inputs[k]); flat++) {
            Shape at = unravel(value_shape(node->inputs[k]), flat);
            for (int i = 0; i < at.rank; i++)
                at.dims[i] = regions[k].start[i] + at.dims[i] * regions[k].step[i];
            y[ravel(value_shape(node->outputs), at)] = parts[k][flat];
        }
    }
}

static void interpret_node(Interpreter *in, const Node *node) {
    int inputs = node->input_count, count = inputs + node->output_count;
    double **data = ARENA_NEW(&in->arena, double *, count);
    Layout *layouts = ARENA_NEW(&in->arena, Layout, count);
    for (int i = 0; i < count; i++) {
        const Value *value = i < inputs ? node->inputs[i] : &node->outputs[i - inputs];
        const Variable *variable = value->base->variable;
        layouts[i] = layout_dense(value_dtype(value), value_shape(value));
        if (i < inputs)
            data[i] = elements(in, value);
        else
            data[i] = in->values[value->number] =
                variable ? in->variables[variable->number]
                         : ARENA_NEW(&in->arena, double, count_of(value));
    }
    if (node->kind == NODE_COMPOSE) {
        interpret_compose(node, data, data[inputs]);
    } else if (node->kind == NODE_POINTWISE) {
        for (int64_t i = 0; i < count_of(node->outputs); i++)
            data[inputs][i] = node->fn == FN_LOAD
                                  ? data[0][i]
                                  : reference_function(node->fn, data[0][i], data[1 % inputs][i],
                                                       data[2 % inputs][i]);
    } else {
        OpSpec spec = {node->op, node->attributes, inputs, count - inputs,
                       layouts,  layouts + inputs, false,  false};
        ReduceAttributes reduce;
        if (node->op == OP_REDUCE) {
            reduce = *(const ReduceAttributes *)node->attributes;
            reduce.program = (Program){1, {{.fn = FN_LOAD}}};
            spec.attributes = &reduce;
        }
        reference_run(&spec, data, data + inputs);
    }
}

/* Runs the first `node_count` nodes. */
static Interpreter interpret(const Graph *g, int node_count, double **variables) {
    Interpreter in = {.variables = variables};
    in.values = ARENA_NEW(&in.arena, double *, g->value_count);
    for (int n = 0; n < node_count; n++)
        if (g->nodes[n]->kind >= NODE_COMPOSE) interpret_node(&in, g->nodes[n]);
    return in;
}

#endif
