/* Builders of pointwise nodes. What can be worked out now, is. */
#include <assert.h>
#include <string.h>

#include "engine/graph/node.h"

static Lane evaluate(Fn fn, Lane a, Lane b, Lane c) {
    Lane y = {0};
    switch (fn) {
#define X(name, arguments, result, expression)                                                     \
    case FN_##name: y.result = (expression); break;
        POINTWISE_FUNCTIONS(X)
#undef X
    default: y = a;
    }
    return y;
}

static bool is_number(const Value *value, float number) {
    Lane lane;
    return value_is_uniform(value, &lane) && lane.f == number;
}

/* The argument that `fn` would return as it is, if there is one. Gradients are full of these. */
static Value *unchanged(Fn fn, Value *const *x) {
    if (fn == FN_ADD || fn == FN_MULTIPLY) {
        float neutral = fn == FN_MULTIPLY;
        return is_number(x[0], neutral) ? x[1] : is_number(x[1], neutral) ? x[0] : NULL;
    }
    if (fn == FN_SUBTRACT || fn == FN_DIVIDE) return is_number(x[1], fn == FN_DIVIDE) ? x[0] : NULL;
    return NULL;
}

static Value *map(Graph *g, Fn fn, Value **x, int count) {
    const char *types = fn_argument_types(fn);
    assert((int)strlen(types) == count);
    Shape shape = SCALAR;
    for (int i = 0; i < count; i++) {
        Shape before = shape;
        x[i] = graph_cast(g, x[i], types[i] == 'i' ? DTYPE_I32 : DTYPE_F32);
        if (!x[i]) return NULL;
        if (!shapes_broadcast(before, value_shape(x[i]), &shape))
            return graph_fail(g, "shapes %s and %s do not match", shape_text(before).text,
                              shape_text(value_shape(x[i])).text);
    }

    Lane known[3] = {0};
    bool all_known = true;
    for (int i = 0; i < count; i++) all_known &= value_is_uniform(x[i], &known[i]);
    if (all_known) {
        Lane y = evaluate(fn, known[0], known[1], known[2]);
        return graph_broadcast(g, graph_constant(g, fn_result_type(fn), SCALAR, &y), shape);
    }
    Value *same = unchanged(fn, x);
    if (same) return graph_broadcast(g, same, shape);

    for (int i = 0; i < count; i++) x[i] = graph_broadcast(g, x[i], shape);
    return node_add(g, &(NodeSpec){.kind = NODE_POINTWISE,
                                   .fn = fn,
                                   .inputs = x,
                                   .input_count = count,
                                   .dtype = fn_result_type(fn),
                                   .shapes = &shape});
}

Value *graph_map1(Graph *g, Fn fn, Value *a) {
    return map(g, fn, (Value *[3]){a}, 1);
}

Value *graph_map2(Graph *g, Fn fn, Value *a, Value *b) {
    return map(g, fn, (Value *[3]){a, b}, 2);
}

Value *graph_map3(Graph *g, Fn fn, Value *a, Value *b, Value *c) {
    return map(g, fn, (Value *[3]){a, b, c}, 3);
}

Value *graph_cast(Graph *g, Value *x, DType dtype) {
    if (!x || value_dtype(x) == dtype) return x;
    if (dtype == DTYPE_I32) return graph_map1(g, FN_TO_INT, x);
    return wide_feed_as_floats(g, x) ?: graph_map1(g, FN_TO_FLOAT, x);
}

Value *graph_copy(Graph *g, Value *x) {
    Shape shape = value_shape(x);
    return node_add(g, &(NodeSpec){.kind = NODE_POINTWISE,
                                   .fn = FN_LOAD,
                                   INPUTS(x),
                                   .dtype = value_dtype(x),
                                   .shapes = &shape});
}

Value *graph_dense(Graph *g, Value *x) {
    x = graph_cast(g, x, DTYPE_F32);
    return x && !layout_is_dense(&x->layout) ? graph_copy(g, x) : x;
}

Value *graph_add(Graph *g, Value *a, Value *b) {
    return graph_map2(g, FN_ADD, a, b);
}

Value *graph_subtract(Graph *g, Value *a, Value *b) {
    return graph_map2(g, FN_SUBTRACT, a, b);
}

Value *graph_multiply(Graph *g, Value *a, Value *b) {
    return graph_map2(g, FN_MULTIPLY, a, b);
}

Value *graph_divide(Graph *g, Value *a, Value *b) {
    return graph_map2(g, FN_DIVIDE, a, b);
}

Value *graph_scale(Graph *g, Value *x, double factor) {
    return graph_multiply(g, x, graph_scalar(g, factor));
}

Value *graph_shift(Graph *g, Value *x, double term) {
    return graph_add(g, x, graph_scalar(g, term));
}

Value *graph_relu(Graph *g, Value *x, double cap) {
    return graph_map2(g, FN_RELU, x, graph_scalar(g, cap));
}
