/* Pooling. The variant is the number of spatial axes. */
#include "engine/layers/layer.h"

static Value *pool(Call *c, PoolKind kind) {
    Shape shape;
    Value *x = layer_image(c, c->variant, &shape);
    Window w = {.rank = c->variant};
    for (int i = 0; i < w.rank; i++) w.size[i] = 2;
    /* Keras has no default for an average's size, so the file that we write must have one. */
    if (!config_sizes(c->config, "pool_size", w.rank, w.size))
        config_set(c->config, "pool_size", json_integer(2));
    for (int i = 0; i < w.rank; i++) {
        w.stride[i] = w.size[i];
        w.dilation[i] = 1;
    }
    config_sizes(c->config, "strides", w.rank, w.stride);
    layer_pad_window(c, &w, shape, false);
    return layer_restore_channels(c, graph_pool(c->g, kind, x, w));
}

static Value *max_pooling(Call *c) {
    return pool(c, POOL_MAX);
}

static Value *average_pooling(Call *c) {
    return pool(c, POOL_AVERAGE);
}

static Value *global_pool(Call *c, PoolKind kind) {
    Graph *g = c->g;
    Shape shape;
    Value *x = layer_image(c, c->variant, &shape), *y;
    const bool keep = config_bool(c->config, "keepdims", false);
    const unsigned space = ((1U << c->variant) - 1) << 1;
    if (kind == POOL_MAX) {
        y = graph_reduce(g, REDUCE_MAX, x, space, keep);
    } else if (c->variant == 1 && layer_input_mask(c)) {
        Value *mask = mask_expand(g, layer_input_mask(c), shape.rank);
        y = graph_divide(g, graph_reduce(g, REDUCE_SUM, graph_multiply(g, x, mask), space, keep),
                         graph_reduce(g, REDUCE_SUM, graph_cast(g, mask, DTYPE_F32), space, keep));
    } else {
        y = graph_mean(g, x, space, keep);
    }
    return layer_restore_channels(c, y);
}

static Value *global_max_pooling(Call *c) {
    return global_pool(c, POOL_MAX);
}

static Value *global_average_pooling(Call *c) {
    return global_pool(c, POOL_AVERAGE);
}

static const LayerClass classes[] = {
    {"MaxPooling1D", max_pooling, 0, 1},
    {"MaxPooling2D", max_pooling, 0, 2},
    {"MaxPooling3D", max_pooling, 0, 3},
    {"AveragePooling1D", average_pooling, 0, 1},
    {"AveragePooling2D", average_pooling, 0, 2},
    {"AveragePooling3D", average_pooling, 0, 3},
    {"GlobalMaxPooling1D", global_max_pooling, 0, 1},
    {"GlobalMaxPooling2D", global_max_pooling, 0, 2},
    {"GlobalMaxPooling3D", global_max_pooling, 0, 3},
    {"GlobalAveragePooling1D", global_average_pooling, 0, 1},
    {"GlobalAveragePooling2D", global_average_pooling, 0, 2},
    {"GlobalAveragePooling3D", global_average_pooling, 0, 3},
};

const LayerFamily pooling_layers = LAYER_FAMILY("Pooling", classes);
