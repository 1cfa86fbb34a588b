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

/* Over all axes but the last, of the elements that the mask keeps, if there is one. */
static Value *channel_mean(Graph *g, Value *x, Value *mask, bool of_all_ranks) {
    const Shape shape = value_shape(x);
    const unsigned axes = ALL_AXES >> (MAX_RANK + 1 - shape.rank);
    if (!mask) {
        x = graph_mean(g, x, axes, false);
        return of_all_ranks ? graph_mean_ranks(g, x) : x;
    }
    Value *count = graph_reduce(g, REDUCE_SUM, graph_broadcast(g, mask, shape), axes, false);
    Value *kept = graph_map3(g, FN_WHERE, mask, x, graph_scalar(g, 0));
    Value *sum = graph_reduce(g, REDUCE_SUM, kept, axes, false);
    if (of_all_ranks) {
        count = graph_sum_ranks(g, count);
        sum = graph_sum_ranks(g, sum);
    }
    return graph_divide(g, sum, graph_shift(g, count, KERAS_EPSILON));
}

/* Gives the new value. */
static Value *move_towards(Graph *g, const Variable *moving, Value *x, double momentum) {
    x = graph_add(g, graph_scale(g, graph_variable(g, moving), momentum),
                  graph_scale(g, x, 1 - momentum));
    graph_assign(g, moving, x);
    return x;
}

/* A BatchNormalization's settings and weights. Those of renorm are NULL without it. */
typedef struct {
    double momentum, epsilon, renorm_momentum, least_ratio, most_ratio, most_offset;
    bool synchronized; /* and there are other ranks */
    Value *gamma, *beta;
    const Variable *mean, *variance, *deviation, *renorm_mean, *renorm_deviation;
} BatchNorm;

static void read_renorm(Call *c, BatchNorm *n, Shape channels) {
    json_t *limits = config_take(c->config, "renorm_clipping");
    if (limits && !json_is_object(limits))
        config_problem(c->config, "renorm_clipping", "must be an object");
    Config clipping = config_open(c->lowering->problems, c->config->layer, limits);
    clipping.within = "renorm_clipping";
    n->least_ratio = config_real(&clipping, "rmin", -INFINITY);
    n->most_ratio = config_number(&clipping, "rmax", INFINITY, n->least_ratio, INFINITY);
    n->most_offset = config_number(&clipping, "dmax", INFINITY, 0, INFINITY);
    config_finish(&clipping);
    n->renorm_momentum = config_number(c->config, "renorm_momentum", 0.99, 0, 1);
    if (!config_bool(c->config, "renorm", false) || !n->variance) return;

    /* The deviations start as the root of the variance, and share its initializer. */
    const Fill *fill = &n->variance->fill;
    if (fill->kind != FILL_CONSTANT || fill->a * fill->a != fill->a)
        config_problem(c->config, "moving_variance_initializer",
                       "must be ones or zeros with renorm");
    n->deviation = layer_statistic(c, "moving_variance", channels, "ones");
    n->renorm_mean = layer_statistic(c, "moving_mean", channels, "zeros");
    n->renorm_deviation = layer_statistic(c, "moving_variance", channels, "ones");
}

static Value *clamp(Graph *g, Value *x, double low, double high) {
    x = graph_map2(g, FN_MAXIMUM, x, graph_scalar(g, low));
    return graph_map2(g, FN_MINIMUM, x, graph_scalar(g, high));
}

/* Corrects gamma and beta towards the running statistics, and moves those. */
static void renormalize(Graph *g, BatchNorm *n, Value *mean, Value *variance) {
    Value *deviation = graph_map1(g, FN_SQRT, graph_shift(g, variance, n->epsilon));
    Value *unit = clamp(g, graph_variable(g, n->renorm_deviation), sqrt(n->epsilon), INFINITY);
    Value *ratio = clamp(g, graph_divide(g, deviation, unit), n->least_ratio, n->most_ratio);
    Value *offset = graph_subtract(g, mean, graph_variable(g, n->renorm_mean));
    offset = clamp(g, graph_divide(g, offset, unit), -n->most_offset, n->most_offset);
    n->beta = graph_add(g, graph_multiply(g, graph_stop_gradient(g, offset), n->gamma), n->beta);
    n->gamma = graph_multiply(g, graph_stop_gradient(g, ratio), n->gamma);

    move_towards(g, n->renorm_mean, mean, n->renorm_momentum);
    move_towards(g, n->renorm_deviation, deviation, n->renorm_momentum);
    Value *moving = move_towards(g, n->deviation, deviation, n->momentum);
    Value *square = graph_shift(g, graph_multiply(g, moving, moving), -n->epsilon);
    graph_assign(g, n->variance, graph_relu(g, square, INFINITY));
}

/* Training mode, for what `graph_batch_norm` does not do: a mask, renorm, or other ranks. */
static Value *normalize_in_parts(Graph *g, BatchNorm *n, Value *x, Value *mask) {
    Value *mean = channel_mean(g, x, mask, n->synchronized);
    x = graph_subtract(g, x, mean);
    Value *variance = channel_mean(g, graph_multiply(g, x, x), mask, n->synchronized);
    move_towards(g, n->mean, mean, n->momentum);
    if (n->deviation)
        renormalize(g, n, mean, variance);
    else
        move_towards(g, n->variance, variance, n->momentum);
    Value *scale = graph_multiply(g, n->gamma, inverse_deviation(g, variance, n->epsilon));
    return graph_add(g, graph_multiply(g, x, scale), n->beta);
}

static Value *batch_normalization(Call *c) {
    Graph *g = c->g;
    Shape shape;
    Value *x = layer_input(c, 2, MAX_RANK, &shape);
    const int axis = config_axis(g, c->config, "axis", -1, shape.rank), last = shape.rank - 1;
    if (axis == 0) graph_fail(g, "the batch axis cannot be the axis of the features");
    BatchNorm n = {.momentum = config_number(c->config, "momentum", 0.99, 0, 1)};
    n.epsilon = config_number(c->config, "epsilon", 1e-3, 0, INFINITY);
    n.synchronized = config_bool(c->config, "synchronized", false) && graph_is_split(g);

    const Shape channels = SHAPE(shape.dims[axis]);
    n.gamma = optional_weight(c, "scale", "gamma", channels, true);
    n.beta = optional_weight(c, "center", "beta", channels, false);
    n.mean = layer_statistic(c, "moving_mean", channels, "zeros");
    n.variance = layer_statistic(c, "moving_variance", channels, "ones");
    read_renorm(c, &n, channels);
    if (!n.mean || !n.variance) return NULL;

    x = move_axis(g, x, axis, last);
    if (!c->training || !c->trainable) {
        Value *deviation =
            graph_map1(g, FN_SQRT, graph_shift(g, graph_variable(g, n.variance), n.epsilon));
        Value *scale = graph_divide(g, n.gamma, deviation);
        Value *shift =
            graph_subtract(g, n.beta, graph_multiply(g, graph_variable(g, n.mean), scale));
        x = graph_add(g, graph_multiply(g, x, scale), shift);
    } else if (c->mask || n.deviation || n.synchronized) {
        x = normalize_in_parts(g, &n, x,
                               move_axis(g, mask_expand(g, c->mask, shape.rank), axis, last));
    } else {
        x = graph_batch_norm(g, x, n.gamma, n.beta, n.mean, n.variance, n.epsilon, n.momentum);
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
    const Fill ones = {.kind = FILL_CONSTANT, .a = 1};
    Value *scale = layer_filled_weight(c, "scale", weight_shape(c, shape, axes), ones);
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
