/* The gradient of each pointwise function. At a kink it is what JAX gives. */
#include "engine/graph/node.h"

/* Asks for the gradient of argument `i`, where y = fn(x...) has the gradient dy. */
typedef struct {
    Graph *g;
    Value *const *x;
    Value *y, *dy;
    int i;
} Site;

typedef Value *Derivative(Site s);

static Value *times(Site s, Value *slope) {
    return graph_multiply(s.g, s.dy, slope);
}

static Value *one_minus(Site s, Value *x) {
    return graph_subtract(s.g, graph_scalar(s.g, 1), x);
}

static Value *d_copy(Site s) {
    return s.dy;
}

static Value *d_negate(Site s) {
    return graph_map1(s.g, FN_NEGATE, s.dy);
}

static Value *d_abs(Site s) {
    Value *negative = graph_map2(s.g, FN_LESS, s.x[0], graph_scalar(s.g, 0));
    return graph_map3(s.g, FN_WHERE, negative, d_negate(s), s.dy);
}

static Value *d_sqrt(Site s) {
    return graph_divide(s.g, graph_scale(s.g, s.dy, 0.5), s.y);
}

static Value *d_exp(Site s) {
    return times(s, s.y);
}

static Value *d_expm1(Site s) {
    return times(s, graph_shift(s.g, s.y, 1));
}

static Value *d_log(Site s) {
    return graph_divide(s.g, s.dy, s.x[0]);
}

static Value *d_log1p(Site s) {
    return graph_divide(s.g, s.dy, graph_shift(s.g, s.x[0], 1));
}

static Value *d_tanh(Site s) {
    return times(s, graph_multiply(s.g, graph_shift(s.g, s.y, 1), one_minus(s, s.y)));
}

static Value *d_sigmoid(Site s) {
    return times(s, graph_multiply(s.g, s.y, one_minus(s, s.y)));
}

static Value *d_softplus(Site s) {
    return times(s, graph_map1(s.g, FN_SIGMOID, s.x[0]));
}

static Value *d_erf(Site s) {
    Value *exponent = graph_map1(s.g, FN_NEGATE, graph_multiply(s.g, s.x[0], s.x[0]));
    return times(s, graph_scale(s.g, graph_map1(s.g, FN_EXP, exponent), M_2_SQRTPI));
}

static Value *square(Site s, Value *x) {
    return graph_multiply(s.g, x, x);
}

/* 1 - x * x, without the cancellation near 1. */
static Value *one_minus_square(Site s) {
    return graph_multiply(s.g, one_minus(s, s.x[0]), graph_shift(s.g, s.x[0], 1));
}

static Value *over_root(Site s, Value *x) {
    return graph_divide(s.g, s.dy, graph_map1(s.g, FN_SQRT, x));
}

static Value *d_sin(Site s) {
    return times(s, graph_map1(s.g, FN_COS, s.x[0]));
}

static Value *d_cos(Site s) {
    return graph_multiply(s.g, d_negate(s), graph_map1(s.g, FN_SIN, s.x[0]));
}

static Value *d_tan(Site s) {
    return times(s, graph_shift(s.g, square(s, s.y), 1));
}

static Value *d_asin(Site s) {
    return over_root(s, one_minus_square(s));
}

static Value *d_acos(Site s) {
    return graph_map1(s.g, FN_NEGATE, d_asin(s));
}

static Value *d_atan(Site s) {
    return graph_divide(s.g, s.dy, graph_shift(s.g, square(s, s.x[0]), 1));
}

static Value *d_sinh(Site s) {
    return times(s, graph_map1(s.g, FN_COSH, s.x[0]));
}

static Value *d_cosh(Site s) {
    return times(s, graph_map1(s.g, FN_SINH, s.x[0]));
}

static Value *d_asinh(Site s) {
    return over_root(s, graph_shift(s.g, square(s, s.x[0]), 1));
}

static Value *d_acosh(Site s) {
    return over_root(s, graph_map1(s.g, FN_NEGATE, one_minus_square(s)));
}

static Value *d_atanh(Site s) {
    return graph_divide(s.g, s.dy, one_minus_square(s));
}

static Value *d_atan2(Site s) {
    Value *dy = graph_multiply(s.g, s.i ? d_negate(s) : s.dy, s.x[1 - s.i]);
    return graph_divide(s.g, dy, graph_add(s.g, square(s, s.x[0]), square(s, s.x[1])));
}

static Value *d_power(Site s) {
    Value *base = s.x[0], *exponent = s.x[1];
    if (s.i == 0) {
        Value *lower = graph_map2(s.g, FN_POWER, base, graph_shift(s.g, exponent, -1));
        return times(s, graph_multiply(s.g, exponent, lower));
    }
    base = graph_map3(s.g, FN_WHERE, base, base, graph_scalar(s.g, 1));
    return times(s, graph_multiply(s.g, s.y, graph_map1(s.g, FN_LOG, base)));
}

static Value *d_remainder(Site s) {
    if (s.i == 0) return s.dy;
    Value *quotient = graph_divide(s.g, graph_subtract(s.g, s.y, s.x[0]), s.x[1]);
    return times(s, graph_map1(s.g, FN_ROUND, quotient));
}

static Value *d_subtract(Site s) {
    return s.i ? d_negate(s) : s.dy;
}

static Value *d_multiply(Site s) {
    return times(s, s.x[1 - s.i]);
}

static Value *d_divide(Site s) {
    Value *dy = s.i ? graph_multiply(s.g, d_negate(s), s.y) : s.dy;
    return graph_divide(s.g, dy, s.x[1]);
}

/* Of a maximum or a minimum: all goes to the chosen argument, and half to each of a tie. */
static Value *d_extreme(Site s) {
    Value *chosen = graph_map2(s.g, FN_EQUAL, s.x[s.i], s.y);
    Value *tie = graph_map2(s.g, FN_EQUAL, s.x[0], s.x[1]);
    return times(s, graph_subtract(s.g, chosen, graph_scale(s.g, tie, 0.5)));
}

static Value *d_where(Site s) {
    if (s.i == 0) return NULL;
    Value *zero = graph_scalar(s.g, 0);
    return graph_map3(s.g, FN_WHERE, s.x[0], s.i == 1 ? s.dy : zero, s.i == 1 ? zero : s.dy);
}

/* From the output, so that the input need not be kept and the ReLU can go into its producer. */
static Value *d_relu(Site s) {
    return s.i ? NULL : graph_map3(s.g, FN_RELU_GRAD, s.dy, s.y, s.x[1]);
}

/* A function that is not here is constant almost everywhere, or works on integers. */
static Derivative *const derivatives[FN_COUNT] = {
    [FN_LOAD] = d_copy,         [FN_NEGATE] = d_negate,
    [FN_ABS] = d_abs,           [FN_SQRT] = d_sqrt,
    [FN_EXP] = d_exp,           [FN_EXPM1] = d_expm1,
    [FN_LOG] = d_log,           [FN_LOG1P] = d_log1p,
    [FN_TANH] = d_tanh,         [FN_SIGMOID] = d_sigmoid,
    [FN_SOFTPLUS] = d_softplus, [FN_ERF] = d_erf,
    [FN_ADD] = d_copy,          [FN_SUBTRACT] = d_subtract,
    [FN_MULTIPLY] = d_multiply, [FN_DIVIDE] = d_divide,
    [FN_MAXIMUM] = d_extreme,   [FN_MINIMUM] = d_extreme,
    [FN_WHERE] = d_where,       [FN_RELU] = d_relu,
    [FN_SIN] = d_sin,           [FN_COS] = d_cos,
    [FN_TAN] = d_tan,           [FN_ASIN] = d_asin,
    [FN_ACOS] = d_acos,         [FN_ATAN] = d_atan,
    [FN_SINH] = d_sinh,         [FN_COSH] = d_cosh,
    [FN_ASINH] = d_asinh,       [FN_ACOSH] = d_acosh,
    [FN_ATANH] = d_atanh,       [FN_ATAN2] = d_atan2,
    [FN_POWER] = d_power,       [FN_REMAINDER] = d_remainder,
};

Value *pointwise_gradient(Graph *g, const Node *node, int i, Value *dy) {
    Derivative *derivative = derivatives[node->fn];
    return derivative ? derivative((Site){g, node->inputs, node->outputs, dy, i}) : NULL;
}
