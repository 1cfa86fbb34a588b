/* Layers that scale their input by its own statistics. */
#include <inttypes.h>

#include "engine/layers/layer.h"

/* The weight if `option` is on, and otherwise the constant that it would start as. */
static Value *optional_weight(Call *c, const char *option, const char *name, Shape shape,
                              bool ones) {
    if (config_bool(c->config, option, true))
        return layer_weight(c, name, shape, ones ? "ones" : "zeros");
    layer_omit_weight(c, name);
    return graph_broadcast(c->g, graph_scalar(c->g, ones), shape);
}

static Value *inverse_deviation(Graph *g, Value *variance, double epsilon) {
    return graph_divide(g, graph_scalar(g, 1),
                        graph_map1(g, FN_SQRT, graph_shift(g, variance, epsilon)));
}

static Value *mean_square(Graph *g, Value *x, unsigned axes) {
    return graph_mean(g, graph_multiply(g, x, x), axes, true);
}

static Value *centered(Graph *g, Value *x, unsigned axes) {
    return graph_subtract(g, x, graph_mean(g, x, axes, true));
}

static Value *standardize(Graph *g, Value *x, unsigned axes, double epsilon) {
    x = centered(g, x, axes);
    return graph_multiply(g, x, inverse_deviation(g, mean_square(g, x, axes), epsilon));
}

/* Over all axes but the last, of the elements that the mask keeps. */
static Value *masked_mean(Graph *g, Value *x, Value *mask) {
    const Shape shape = value_shape(x);
    const unsigned axes = ALL_AXES >> (MAX_RANK + 1 - shape.rank);
    Value *count = graph_reduce(g, REDUCE_SUM, graph_broadcast(g, mask, shape), axes, false);
    Value *kept = graph_map3(g, FN_WHERE, mask, x, graph_scalar(g, 0));
    return graph_divide(g, graph_reduce(g, REDUCE_SUM, kept, axes, false),
                        graph_shift(g, count, KERAS_EPSILON));
}

static void move_towards(Graph *g, const Variable *moving, Value *x, double momentum) {
    graph_assign(g, moving,
                 graph_add(g, graph_scale(g, graph_variable(g, moving), momentum),
                           graph_scale(g, x, 1 - momentum)));
}

static Value *batch_normalization(Call *c) {
    Graph *g = c->g;
    Shape shape;
    Value *x = layer_input(c, 2, MAX_RANK, &shape);
    const int axis = config_axis(g, c->config, "axis", -1, shape.rank), last = shape.rank - 1;
    if (axis == 0) graph_fail(g, "the batch axis cannot be the axis of the features");
    const double momentum = config_number(c->config, "momentum", 0.99, 0, 1);
    const double epsilon = config_number(c->config, "epsilon", 1e-3, 0, INFINITY);
    config_bool(c->config, "synchronized", false); /* one process sees the whole batch */
    config_refuse(c->config, "renorm");
    config_take(c->config, "renorm_clipping");
    config_take(c->config, "renorm_momentum");

    const Shape channels = SHAPE(shape.dims[axis]);
    Value *gamma = optional_weight(c, "scale", "gamma", channels, true);
    Value *beta = optional_weight(c, "center", "beta", channels, false);
    const Variable *mean = layer_statistic(c, "moving_mean", channels, "zeros");
    const Variable *variance = layer_statistic(c, "moving_variance", channels, "ones");
    if (!mean || !variance) return NULL;

    x = move_axis(g, x, axis, last);
    if (c->training && c->trainable && c->mask) {
        Value *mask = move_axis(g, mask_expand(g, c->mask, shape.rank), axis, last);
        Value *batch_mean = masked_mean(g, x, mask);
        x = graph_subtract(g, x, batch_mean);
        Value *batch_variance = masked_mean(g, graph_multiply(g, x, x), mask);
        Value *scale = graph_multiply(g, gamma, inverse_deviation(g, batch_variance, epsilon));
        x = graph_add(g, graph_multiply(g, x, scale), beta);
        move_towards(g, mean, batch_mean, momentum);
        move_towards(g, variance, batch_variance, momentum);
    } else if (c->training && c->trainable) {
        x = graph_batch_norm(g, x, gamma, beta, mean, variance, epsilon, momentum);
    } else {
        Value *deviation =
            graph_map1(g, FN_SQRT, graph_shift(g, graph_variable(g, variance), epsilon));
        Value *scale = graph_divide(g, gamma, deviation);
        Value *shift = graph_subtract(g, beta, graph_multiply(g, graph_variable(g, mean), scale));
        x = graph_add(g, graph_multiply(g, x, scale), shift);
    }
    return move_axis(g, x, last, axis);
}

static unsigned read_axes(Call *c, int rank) {
    const unsigned axes = config_axes(c->g, c->config, "axis", -1, rank);
    if (axes & 1) c->lowering->mixes_rows = true;
    return axes;
}

/* The sizes of those axes. Keras sorts them as they are written, so negative ones come first. */
static Shape weight_shape(Call *c, Shape input, unsigned axes) {
    const json_t *list = config_take(c->config, "axis");
    unsigned negative = 0;
    for (size_t i = 0; i < json_array_size(list) && i < MAX_RANK; i++) {
        const json_int_t axis = json_integer_value(json_array_get(list, i));
        if (axis < 0) negative |= 1U << layer_axis(c->g, axis, input.rank);
    }
    if (axes & 1) graph_fail(c->g, "weights cannot span the batch axis");
    Shape shape = SCALAR;
    for (int pass = 0; pass < 2; pass++)
        for (int i = 0; i < input.rank; i++)
            if ((axes & (pass ? ~negative : negative)) >> i & 1)
                shape.dims[shape.rank++] = input.dims[i];
    return shape;
}

static Value *layer_normalization(Call *c) {
    Graph *g = c->g;
    Shape shape;
    Value *x = layer_input(c, 2, MAX_RANK, &shape);
    const unsigned axes = read_axes(c, shape.rank);
    const double epsilon = config_number(c->config, "epsilon", 1e-3, 0, INFINITY);
    const Shape weights = weight_shape(c, shape, axes);
    for (int i = 0; i < shape.rank; i++)
        if (!(axes >> i & 1)) shape.dims[i] = 1;

    if (config_bool(c->config, "rms_scaling", false)) { /* in spite of its name, by the variance */
        config_bool(c->config, "scale", true);
        config_bool(c->config, "center", true);
        layer_omit_weight(c, "beta");
        Value *gamma = graph_reshape(g, layer_weight(c, "gamma", weights, "ones"), shape);
        Value *variance = mean_square(g, centered(g, x, axes), axes);
        return graph_multiply(g, graph_multiply(g, x, inverse_deviation(g, variance, epsilon)),
                              gamma);
    }
    Value *gamma = graph_reshape(g, optional_weight(c, "scale", "gamma", weights, true), shape);
    Value *beta = graph_reshape(g, optional_weight(c, "center", "beta", weights, false), shape);
    return graph_add(g, graph_multiply(g, standardize(g, x, axes, epsilon), gamma), beta);
}

static Value *group_normalization(Call *c) {
    enum { WITHIN_GROUP = 1 << 1 | 1 << 3 | 1 << 4 };
    Graph *g = c->g;
    Shape shape;
    Value *x = layer_input(c, 2, MAX_RANK, &shape);
    const int axis = config_axis(g, c->config, "axis", -1, shape.rank);
    if (axis == 0) graph_fail(g, "the batch axis cannot be the axis of the features");
    const double epsilon = config_number(c->config, "epsilon", 1e-3, 0, INFINITY);
    const int64_t channels = shape.dims[axis];
    int64_t groups = config_int(c->config, "groups", 32, -1, INT32_MAX);
    if (groups == 0) config_problem(c->config, "groups", "must be positive, or -1");
    if (groups < 1) groups = channels;
    if (channels % groups)
        graph_fail(g, "%" PRId64 " groups do not divide the input's %" PRId64 " channels", groups,
                   channels);
    Value *gamma = optional_weight(c, "scale", "gamma", SHAPE(channels), true);
    Value *beta = optional_weight(c, "center", "beta", SHAPE(channels), false);

    Shape split = SHAPE(shape.dims[0], 1, groups, channels / groups, 1);
    for (int i = 1; i < shape.rank; i++)
        if (i != axis) split.dims[i < axis ? 1 : 4] *= shape.dims[i];
    const Shape along = SHAPE(groups, channels / groups, 1);
    x = standardize(g, graph_reshape(g, x, split), WITHIN_GROUP, epsilon);
    x = graph_multiply(g, x, graph_reshape(g, gamma, along));
    return graph_reshape(g, graph_add(g, x, graph_reshape(g, beta, along)), shape);
}

static Value *rms_normalization(Call *c) {
    Graph *g = c->g;
    Shape shape;
    Value *x = layer_input(c, 2, MAX_RANK, &shape);
    const unsigned axes = read_axes(c, shape.rank);
    const double epsilon = config_number(c->config, "epsilon", 1e-6, 0, INFINITY);
    /* As in Keras, it lines up with the last axes, whichever were named. */
    Value *scale = layer_weight(c, "scale", weight_shape(c, shape, axes), "ones");
    x = graph_multiply(g, x, inverse_deviation(g, mean_square(g, x, axes), epsilon));
    return graph_multiply(g, x, scale);
}

static Value *unit_normalization(Call *c) {
    Shape shape;
    Value *x = layer_input(c, 1, MAX_RANK, &shape);
    return unit_length(c->g, x, read_axes(c, shape.rank), 1e-12);
}

static const LayerClass classes[] = {
    {"BatchNormalization", batch_normalization, LAYER_KEEPS_MASK, 0},
    {"LayerNormalization", layer_normalization, LAYER_KEEPS_MASK, 0},
    {"GroupNormalization", group_normalization, LAYER_KEEPS_MASK, 0},
    {"RMSNormalization", rms_normalization, 0, 0},
    {"UnitNormalization", unit_normalization, LAYER_KEEPS_MASK, 0},
};

const LayerFamily normalization_layers = LAYER_FAMILY("Normalization", classes);
