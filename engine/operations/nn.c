/* The operations of keras.ops.nn. */
#include "engine/operations/operand.h"

/* An activation without parameters, which has the class's name in snake case. */
static Value *named(Call *c) {
    const char *name = snake_case(c->lowering->arena, c->class_name);
    Value *x = operand_real(c);
    return problems_need(c->lowering->problems, (void *)name) ? activation_apply(c, name, x) : NULL;
}

static Value *above(Graph *g, Value *x, double level) {
    return graph_map2(g, FN_LESS, graph_scalar(g, level), x);
}

static Value *leaky_relu(Call *c) {
    Graph *g = c->g;
    Value *x = operand_real(c);
    Value *leak = graph_scale(g, x, config_real(c->config, "negative_slope", 0.2));
    return graph_map3(g, FN_WHERE, graph_map2(g, FN_LESS, x, graph_scalar(g, 0)), leak, x);
}

/* The variant tells CELU, which also divides its input by alpha. */
static Value *elu(Call *c) {
    Graph *g = c->g;
    const double alpha = config_real(c->config, "alpha", 1);
    Value *x = operand_real(c), *positive = above(g, x, 0);
    Value *safe = graph_map3(g, FN_WHERE, positive, graph_scalar(g, 0), x);
    if (c->variant) safe = graph_divide(g, safe, graph_scalar(g, alpha));
    return graph_map3(g, FN_WHERE, positive, x,
                      graph_scale(g, graph_map1(g, FN_EXPM1, safe), alpha));
}

static Value *gelu(Call *c) {
    Graph *g = c->g;
    Value *x = operand_real(c);
    if (!config_bool(c->config, "approximate", true)) return activation_apply(c, "gelu", x);
    Value *cube = graph_multiply(g, graph_multiply(g, x, x), x);
    Value *inner = graph_scale(g, graph_add(g, x, graph_scale(g, cube, 0.044715)), sqrt(M_2_PI));
    Value *share = graph_scale(g, graph_shift(g, graph_map1(g, FN_TANH, inner), 1), 0.5);
    return graph_multiply(g, x, share);
}

/* The variant tells the soft kind, which moves what it keeps toward 0. */
static Value *shrink(Call *c) {
    Graph *g = c->g;
    const double threshold = config_number(c->config, "threshold", 0.5, 0, INFINITY);
    Value *x = operand_real(c), *kept = above(g, graph_map1(g, FN_ABS, x), threshold);
    if (c->variant) x = graph_subtract(g, x, graph_scale(g, graph_map1(g, FN_SIGN, x), threshold));
    return graph_map3(g, FN_WHERE, kept, x, graph_scalar(g, 0));
}

static Value *thresholded(Call *c) {
    Graph *g = c->g;
    Value *x = operand_real(c);
    Value *kept = above(g, x, config_real(c->config, "threshold", (double)REQUIRED));
    return graph_map3(g, FN_WHERE, kept, x,
                      graph_scalar(g, config_real(c->config, "default_value", (double)REQUIRED)));
}

static Value *squareplus(Call *c) {
    Graph *g = c->g;
    Value *x = operand_real(c);
    Value *sum = graph_shift(g, graph_multiply(g, x, x), config_real(c->config, "b", 4));
    return graph_scale(g, graph_add(g, x, graph_map1(g, FN_SQRT, sum)), 0.5);
}

static Value *glu(Call *c) {
    Graph *g = c->g;
    Value *x = operand_real(c);
    const int axis = config_axis(g, c->config, "axis", -1, value_shape(x).rank);
    const int64_t size = value_shape(x).dims[axis];
    operation_mixes_rows(c, axis == 0);
    if (size % 2) return graph_fail(g, "axis %d must have an even size", axis);
    Value *gate = graph_map1(g, FN_SIGMOID, graph_slice(g, x, axis, size / 2, size / 2, 1));
    return graph_multiply(g, graph_slice(g, x, axis, 0, size / 2, 1), gate);
}

/* The variant tells the logarithm. */
static Value *softmax(Call *c) {
    Graph *g = c->g;
    Value *x = operand_real(c);
    const int rank = value_shape(x).rank;
    unsigned axes = config_axes(g, c->config, "axis", -1, rank);
    if (json_is_null(json_object_get(c->config->json, "axis"))) axes = (1U << rank) - 1;
    operation_mixes_rows(c, axes & 1);
    Value *y = softmax_over(g, x, axes, c->variant);
    if (!c->variant && __builtin_popcount(axes) == 1)
        c->activated = (Tensor){.value = y, .logits = {LOGITS_SOFTMAX, x, __builtin_ctz(axes)}};
    return y;
}

static Value *one_hot(Call *c) {
    Graph *g = c->g;
    const int64_t classes = config_size(c->config, "num_classes", REQUIRED);
    config_refuse(c->config, "sparse");
    Value *x = operand_read(c, 0, "x").value;
    const int axis = config_axis(g, c->config, "axis", -1, value_shape(x).rank + 1);
    const DType type = operation_dtype(c, DTYPE_F32);
    operation_mixes_rows(c, axis == 0);
    if (!(x = insert_axis(g, x, axis))) return NULL;
    Shape shape = value_shape(x);
    shape.dims[axis] = classes;
    Value *hit = typed_map(g, FN_EQUAL, x, graph_index(g, shape, axis));
    return operand_cast(g, (Operand){.value = hit, .type = DTYPE_BOOL}, type);
}

static Value *log_clipped(Graph *g, Value *p) {
    p = graph_map2(g, FN_MAXIMUM, p, graph_scalar(g, KERAS_EPSILON));
    return graph_map1(g, FN_LOG, graph_map2(g, FN_MINIMUM, p, graph_scalar(g, 1 - KERAS_EPSILON)));
}

static Value *binary_crossentropy(Call *c) {
    Graph *g = c->g;
    Value *target = operand_cast(g, operand_read(c, 0, "target"), DTYPE_F32);
    Value *x = operand_cast(g, operand_read(c, 1, "output"), DTYPE_F32), *one = graph_scalar(g, 1);
    if (config_bool(c->config, "from_logits", false))
        return graph_subtract(g, graph_map1(g, FN_SOFTPLUS, x), graph_multiply(g, x, target));
    Value *against = graph_multiply(g, graph_subtract(g, target, one),
                                    log_clipped(g, graph_subtract(g, one, x)));
    return graph_subtract(g, against, graph_multiply(g, target, log_clipped(g, x)));
}

/* The variant tells that the target has class numbers. */
static Value *categorical_crossentropy(Call *c) {
    Graph *g = c->g;
    const Operand given = operand_read(c, 0, "target");
    Value *x = operand_cast(g, operand_read(c, 1, "output"), DTYPE_F32);
    const Shape shape = value_shape(x);
    const int axis = config_axis(g, c->config, "axis", -1, shape.rank);
    operation_mixes_rows(c, axis == 0);
    Value *target = operand_cast(g, given, c->variant ? DTYPE_I32 : DTYPE_F32);
    if (c->variant) {
        if (value_shape(target).rank < shape.rank) target = insert_axis(g, target, axis);
        target = graph_map2(g, FN_INT_EQUAL, target, graph_index(g, shape, axis));
        Value *found = graph_reduce(g, REDUCE_MAX, target, 1U << axis, false);
        lowering_add_fault(c->lowering, truth_not(g, found),
                           "a label is out of range for the %lld classes of \"%s\"",
                           (long long)shape.dims[axis], c->config->layer);
    }
    Value *logs =
        config_bool(c->config, "from_logits", false)
            ? graph_softmax(g, x, axis, true)
            : log_clipped(g, graph_divide(g, x, graph_reduce(g, REDUCE_SUM, x, 1U << axis, true)));
    Value *terms = graph_multiply(g, target, logs);
    return graph_scale(g, graph_reduce(g, REDUCE_SUM, terms, 1U << axis, false), -1);
}

static const LayerClass classes[] = {
    {"Relu", named, 0, 0},
    {"Relu6", named, 0, 0},
    {"Sigmoid", named, 0, 0},
    {"LogSigmoid", named, 0, 0},
    {"HardSigmoid", named, 0, 0},
    {"SparseSigmoid", named, 0, 0},
    {"Silu", named, 0, 0},
    {"HardSilu", named, 0, 0},
    {"Selu", named, 0, 0},
    {"Softplus", named, 0, 0},
    {"SparsePlus", named, 0, 0},
    {"Softsign", named, 0, 0},
    {"HardTanh", named, 0, 0},
    {"TanhShrink", named, 0, 0},
    {"LeakyRelu", leaky_relu, 0, 0},
    {"Elu", elu, 0, false},
    {"Celu", elu, 0, true},
    {"Gelu", gelu, 0, 0},
    {"HardShrink", shrink, 0, false},
    {"SoftShrink", shrink, 0, true},
    {"Threshold", thresholded, 0, 0},
    {"Squareplus", squareplus, 0, 0},
    {"Glu", glu, 0, 0},
    {"Softmax", softmax, 0, false},
    {"LogSoftmax", softmax, 0, true},
    {"OneHot", one_hot, LAYER_READS_DTYPE, 0},
    {"BinaryCrossentropy", binary_crossentropy, 0, 0},
    {"CategoricalCrossentropy", categorical_crossentropy, 0, false},
    {"SparseCategoricalCrossentropy", categorical_crossentropy, 0, true},
};

const LayerFamily nn_operations = OPERATION_FAMILY("Neural network operations", classes);
