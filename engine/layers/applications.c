/* The private layers of keras.applications. */
#include "engine/layers/layer.h"

static Value *layer_scale(Call *c) {
    Shape shape;
    Value *x = layer_input(c, 2, MAX_RANK, &shape);
    const Fill fill = {.kind = FILL_CONSTANT,
                       .a = config_real(c->config, "init_values", (double)REQUIRED)};
    const Shape size = SHAPE(config_size(c->config, "projection_dim", REQUIRED));
    return graph_multiply(c->g, x, layer_filled_weight(c, "gamma", size, fill));
}

/* Drops whole rows. */
static Value *stochastic_depth(Call *c) {
    Graph *g = c->g;
    Shape shape;
    Value *x = layer_input(c, 1, MAX_RANK, &shape);
    const double rate = config_number(c->config, "drop_path_rate", (double)REQUIRED, 0, 1);
    if (!c->training || rate == 0) return x;
    Value *draws = mask_expand(g, graph_random_uniform(g, SHAPE(shape.dims[0]), 0), shape.rank);
    return graph_map3(g, FN_WHERE, graph_map2(g, FN_LESS, draws, graph_scalar(g, rate)),
                      graph_scalar(g, 0), graph_scale(g, x, rate < 1 ? 1 / (1 - rate) : 0));
}

static Value *scaled_residual(Call *c) {
    const double scale = config_real(c->config, "scale", (double)REQUIRED);
    if (c->input_count != 2) return graph_fail(c->g, "needs a list of two inputs");
    Value *a = c->inputs[0].value, *b = c->inputs[1].value;
    c->lowering->mixes_rows |= value_shape(a).rank != value_shape(b).rank;
    return graph_add(c->g, a, graph_scale(c->g, b, scale));
}

static const LayerClass convnext[] = {
    {"LayerScale", layer_scale, 0, 0},
    {"StochasticDepth", stochastic_depth, 0, 0},
};

static const LayerClass inception[] = {
    {"CustomScaleLayer", scaled_residual, 0, 0},
};

const LayerFamily convnext_layers = {"ConvNeXt", "keras.src.applications.convnext", convnext,
                                     COUNT_OF(convnext)};
const LayerFamily inception_layers = {"InceptionResNetV2",
                                      "keras.src.applications.inception_resnet_v2", inception,
                                      COUNT_OF(inception)};
