#include "engine/layers/layer.h"

/* The weight if `option` is on, and otherwise the constant that it would start as. */
static Value *optional_weight(Call *c, const char *option, const char *name, Shape shape,
                              bool ones) {
    if (config_bool(c->config, option, true))
        return layer_weight(c, name, shape, ones ? "ones" : "zeros");
    layer_omit_weight(c, name);
    return graph_broadcast(c->g, graph_scalar(c->g, ones), shape);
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
    if (c->training && c->trainable) {
        if (layer_input_mask(c)) return graph_fail(g, "a masked input is not supported");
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

static const LayerClass classes[] = {
    {"BatchNormalization", batch_normalization, LAYER_KEEPS_MASK, 0},
};

const LayerFamily normalization_layers = LAYER_FAMILY("Normalization", classes);
