/* Layers that draw random numbers in training, and pass their input on otherwise. */
#include "engine/layers/layer.h"

static Value *dropout(Call *c) {
    Graph *g = c->g;
    Shape shape, noise;
    Value *x = layer_input(c, 0, MAX_RANK, &shape);
    const double rate = config_number(c->config, "rate", (double)REQUIRED, 0, 1);
    const uint32_t salt = layer_salt(c);
    if (!config_shape(c->config, "noise_shape", &noise)) noise = shape;
    for (int i = 0; i < noise.rank; i++) {
        const int axis = shape.rank - noise.rank + i;
        if (axis >= 0 && noise.dims[i] < 0) noise.dims[i] = shape.dims[axis];
        if (axis < 0 || (noise.dims[i] != 1 && noise.dims[i] != shape.dims[axis]))
            return graph_fail(g, "noise_shape %s does not suit an input of shape %s",
                              shape_text(noise).text, shape_text(shape).text);
    }
    if (!c->training || rate == 0) return x;
    Value *dropped =
        graph_map2(g, FN_LESS, graph_random_uniform(g, noise, salt), graph_scalar(g, rate));
    return graph_map3(g, FN_WHERE, dropped, graph_scalar(g, 0),
                      graph_scale(g, x, rate < 1 ? 1 / (1 - rate) : 0));
}

static const LayerClass classes[] = {
    {"Dropout", dropout, LAYER_KEEPS_MASK, 0},
};

const LayerFamily dropout_layers = LAYER_FAMILY("Dropout and noise", classes);
