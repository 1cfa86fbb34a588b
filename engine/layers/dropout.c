/* Layers that disturb training, and pass their input on otherwise. */
#include "engine/layers/layer.h"

static Shape read_noise_shape(Call *c, Shape input) {
    Shape noise = input;
    config_shape(c->config, "noise_shape", &noise);
    for (int i = 0; i < noise.rank; i++) {
        const int axis = input.rank - noise.rank + i;
        if (axis >= 0 && noise.dims[i] < 0) noise.dims[i] = input.dims[axis];
        if (axis < 0 || (noise.dims[i] != 1 && noise.dims[i] != input.dims[axis])) {
            graph_fail(c->g, "noise_shape %s does not suit an input of shape %s",
                       shape_text(noise).text, shape_text(input).text);
            return input;
        }
    }
    return noise;
}

/* 0 where the layer has nothing to do. */
static double read_strength(Call *c, const char *field) {
    const double strength = config_number(c->config, field, (double)REQUIRED, 0, 1);
    return c->training ? strength : 0;
}

static Value *replace_some(Call *c, Value *x, Shape noise, double rate, double other) {
    Graph *g = c->g;
    const uint32_t salt = layer_salt(c);
    if (rate == 0) return x;
    Value *dropped =
        graph_map2(g, FN_LESS, graph_random_uniform(g, noise, salt), graph_scalar(g, rate));
    return graph_map3(g, FN_WHERE, dropped, graph_scalar(g, other), x);
}

static Value *drop(Call *c, Value *x, Shape noise) {
    const double rate = read_strength(c, "rate");
    return replace_some(c, graph_scale(c->g, x, rate < 1 ? 1 / (1 - rate) : 0), noise, rate, 0);
}

static Value *dropout(Call *c) {
    Shape shape;
    Value *x = layer_input(c, 0, MAX_RANK, &shape);
    return drop(c, x, read_noise_shape(c, shape));
}

/* The variant is the number of spatial axes. */
static Value *spatial_dropout(Call *c) {
    Shape shape;
    Value *x = layer_input(c, c->variant + 2, c->variant + 2, &shape);
    const int first = c->variant > 1 && layer_channels_first(c) ? 2 : 1;
    for (int i = 0; i < c->variant; i++) shape.dims[first + i] = 1;
    return drop(c, x, shape);
}

/* For formulas that divide by 1 - rate. */
static double read_partial_rate(Call *c) {
    if (json_number_value(config_take(c->config, "rate")) != 1) return read_strength(c, "rate");
    config_problem(c->config, "rate", "must be less than 1");
    return 0;
}

/* Drops to the lowest value of selu, and then restores a mean of 0 and a variance of 1. */
static Value *alpha_dropout(Call *c) {
    const double lowest = -1.7580993408473766, rate = read_partial_rate(c);
    const double scale = 1 / sqrt((1 - rate) * (1 + rate * lowest * lowest));
    Shape shape;
    Value *x = layer_input(c, 0, MAX_RANK, &shape);
    x = replace_some(c, x, read_noise_shape(c, shape), rate, lowest);
    return graph_shift(c->g, graph_scale(c->g, x, scale), -scale * lowest * rate);
}

/* Normal draws, by the method of Box and Muller. */
static Value *noise(Call *c, Shape shape, double deviation) {
    Graph *g = c->g;
    const uint32_t salt = layer_salt(c);
    if (deviation == 0) return graph_scalar(g, 0);
    Value *logarithm = graph_map1(g, FN_LOG, graph_random_uniform(g, shape, salt));
    Value *radius = graph_map1(g, FN_SQRT, graph_scale(g, logarithm, -2 * deviation * deviation));
    Value *angle = graph_scale(g, graph_random_uniform(g, shape, salt), M_PI);
    return graph_multiply(g, radius, graph_map1(g, FN_COS, angle));
}

static Value *gaussian_noise(Call *c) {
    Shape shape;
    Value *x = layer_input(c, 0, MAX_RANK, &shape);
    return graph_add(c->g, x, noise(c, shape, read_strength(c, "stddev")));
}

static Value *gaussian_dropout(Call *c) {
    Shape shape;
    Value *x = layer_input(c, 0, MAX_RANK, &shape);
    const double rate = read_partial_rate(c);
    return graph_multiply(c->g, x, graph_shift(c->g, noise(c, shape, sqrt(rate / (1 - rate))), 1));
}

static Value *activity_regularization(Call *c) {
    Shape shape;
    Value *x = layer_input(c, 1, MAX_RANK, &shape);
    const double l1 = config_number(c->config, "l1", 0, 0, INFINITY);
    const double l2 = config_number(c->config, "l2", 0, 0, INFINITY);
    layer_penalize_activity(c, x, regularizer_l1_l2(c->g, x, l1, l2));
    return x;
}

static const LayerClass classes[] = {
    {"Dropout", dropout, LAYER_KEEPS_MASK, 0},
    {"SpatialDropout1D", spatial_dropout, LAYER_KEEPS_MASK | LAYER_LACKS_TRAINABLE, 1},
    {"SpatialDropout2D", spatial_dropout, LAYER_KEEPS_MASK | LAYER_LACKS_TRAINABLE, 2},
    {"SpatialDropout3D", spatial_dropout, LAYER_KEEPS_MASK | LAYER_LACKS_TRAINABLE, 3},
    {"AlphaDropout", alpha_dropout, LAYER_KEEPS_MASK, 0},
    {"GaussianNoise", gaussian_noise, LAYER_KEEPS_MASK, 0},
    {"GaussianDropout", gaussian_dropout, LAYER_KEEPS_MASK, 0},
    {"ActivityRegularization", activity_regularization, LAYER_KEEPS_MASK, 0},
};

const LayerFamily dropout_layers = LAYER_FAMILY("Regularization", classes);
