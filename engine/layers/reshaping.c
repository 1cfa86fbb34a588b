/* Layers that only move elements. The variant, if any, is the number of spatial axes. */
#include "engine/layers/layer.h"

static Value *flatten(Call *c) {
    Shape shape;
    Value *x = layer_input(c, 1, MAX_RANK, &shape);
    if (layer_channels_first(c) && shape.rank > 1) x = move_axis(c->g, x, 1, shape.rank - 1);
    return graph_reshape(c->g, x, SHAPE(shape.dims[0], shape_elements(shape) / shape.dims[0]));
}

static Value *reshape(Call *c) {
    Shape shape, target = {0};
    Value *x = layer_input(c, 1, MAX_RANK, &shape);
    if (!config_take(c->config, "target_shape"))
        config_problem(c->config, "target_shape", "is required");
    config_shape(c->config, "target_shape", &target);
    if (target.rank == MAX_RANK) return graph_fail(c->g, "target_shape has too many axes");

    Shape result = SHAPE(shape.dims[0]);
    int64_t left = shape_elements(shape) / shape.dims[0]; /* for the free axis */
    int free_axis = 0;
    bool suits = true;
    for (int i = 0; i < target.rank; i++) {
        const int64_t size = result.dims[result.rank++] = target.dims[i];
        suits = suits && (size < 0 ? !free_axis : left % size == 0);
        if (size < 0)
            free_axis = i + 1;
        else
            left /= size;
    }
    if (!suits || (!free_axis && left != 1))
        return graph_fail(c->g, "target_shape %s does not suit an input of shape %s",
                          shape_text(target).text, batch_text(shape).text);
    if (free_axis) result.dims[free_axis] = left;
    return graph_reshape(c->g, x, result);
}

/* Amounts for both ends of each spatial axis: one for all, one for each axis, or a pair for each.
 * With one axis, a list is that pair. */
static void read_margins(Call *c, const char *field, int64_t *before, int64_t *after) {
    json_t *all = config_take(c->config, field);
    const bool per_axis = json_is_array(all) && c->variant > 1;
    bool valid = !per_axis || json_array_size(all) == (size_t)c->variant;
    for (int i = 0; i < c->variant; i++) {
        json_t *pair = per_axis ? json_untuple(json_array_get(all, (size_t)i)) : all;
        json_int_t first = all ? json_integer_value(pair) : 1, second = first;
        if (all && !json_is_integer(pair) && json_unpack(pair, "[II!]", &first, &second) != 0)
            valid = false;
        valid = valid && first >= 0 && second >= 0 && first <= INT32_MAX && second <= INT32_MAX;
        before[i] = valid ? first : 0;
        after[i] = valid ? second : 0;
    }
    if (!valid)
        config_problem(c->config, field,
                       "must be an integer of 0 or more, or one or a pair of them for each axis");
}

static Value *zero_padding(Call *c) {
    Shape shape;
    Value *x = layer_image(c, c->variant, &shape);
    int64_t before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    read_margins(c, "padding", before + 1, after + 1);
    return layer_restore_channels(c, graph_pad(c->g, x, before, after));
}

static const LayerClass classes[] = {
    {"Flatten", flatten, 0, 0},
    {"Reshape", reshape, 0, 0},
    {"ZeroPadding1D", zero_padding, 0, 1},
    {"ZeroPadding2D", zero_padding, 0, 2},
    {"ZeroPadding3D", zero_padding, 0, 3},
};

const LayerFamily reshaping_layers = LAYER_FAMILY("Reshaping", classes);
