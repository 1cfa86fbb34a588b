#include "engine/layers/layer.h"

static Value *dense(Call *c) {
    const int64_t units = config_size(c->config, "units", REQUIRED);
    Shape shape;
    Value *x = layer_input(c, 2, MAX_RANK, &shape);
    Value *kernel =
        layer_weight(c, "kernel", SHAPE(shape.dims[shape.rank - 1], units), "glorot_uniform");
    Value *y = layer_add_bias(c, graph_matmul(c->g, x, kernel), units);
    return layer_activate(c, "activation", "linear", y);
}

static const LayerClass classes[] = {
    {"Dense", dense, LAYER_KEEPS_MASK, 0},
};

const LayerFamily core_layers = LAYER_FAMILY("Core", classes);
