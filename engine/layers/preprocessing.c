#include "engine/layers/layer.h"

static Value *rescaling(Call *c) {
    Shape shape;
    Value *x = layer_input(c, 0, MAX_RANK, &shape);
    json_t *scale = config_take(c->config, "scale"), *offset = config_take(c->config, "offset");
    if (!scale) config_problem(c->config, "scale", "is required");
    if (scale) x = graph_multiply(c->g, x, layer_constant(c, "scale", scale));
    if (!offset) config_set(c->config, "offset", json_real(0)); /* Keras cannot load it without. */
    if (!offset || (json_is_number(offset) && json_number_value(offset) == 0)) return x;
    return graph_add(c->g, x, layer_constant(c, "offset", offset));
}

static const LayerClass classes[] = {
    {"Rescaling", rescaling, LAYER_KEEPS_MASK, 0},
};

const LayerFamily preprocessing_layers = LAYER_FAMILY("Preprocessing", classes);
