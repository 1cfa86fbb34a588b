#include "engine/layers/images/images.h"

static bool read_pair(const json_t *json, Interval *pair) {
    const json_t *first = json_array_get(json, 0), *second = json_array_get(json, 1);
    *pair = (Interval){json_number_value(first), json_number_value(second)};
    return json_array_size(json) == 2 && json_is_number(first) && json_is_number(second);
}

static Interval sorted(Interval pair) {
    return (Interval){fmin(pair.low, pair.high), fmax(pair.low, pair.high)};
}

static Interval read_range(Config *config) {
    const json_t *given = config_take(config, "value_range");
    Interval range;
    if (read_pair(given, &range) && range.low != range.high) return sorted(range);
    if (given) config_problem(config, "value_range", "must be a list of two different numbers");
    return (Interval){0, 255};
}

Images images_open(Call *c) {
    Shape shape;
    Value *x = layer_image(c, 2, &shape);
    config_take(c->config, "bounding_box_format"); /* a layer here is never given boxes */
    return (Images){.c = c,
                    .g = c->g,
                    .x = x,
                    .count = shape.dims[0],
                    .height = shape.dims[1],
                    .width = shape.dims[2],
                    .channels = shape.dims[3],
                    .range = c->variant & HAS_RANGE ? read_range(c->config) : (Interval){0},
                    .salt = c->variant & HAS_SEED ? layer_salt(c) : 0};
}

Value *images_close(const Images *im, Value *y) {
    const bool idle = im->c->variant & IN_TRAINING && !im->c->training;
    if (im->c->variant & HAS_SEED && im->c->training) im->c->lowering->augmented = y;
    return layer_restore_channels(im->c, idle ? im->x : y);
}

Interval images_factor(const Images *im, const char *field, double fallback, double min,
                       double max) {
    Config *config = im->c->config;
    const json_t *given = config_take(config, field);
    if (!json_is_array(given)) {
        const double size = fabs(config_number(config, field, fallback, min, max));
        return (Interval){fmax(-size, min), size};
    }
    Interval pair;
    /* Keras asks no more of a pair than that it reaches into the range. */
    if (read_pair(given, &pair) && pair.low <= max && pair.high >= min) return sorted(pair);
    config_problem(config, field, "must be a number from %g to %g, or a list of two", min, max);
    return (Interval){max, max};
}

Value *images_keys(const Images *im) {
    Graph *g = im->g;
    const Lowering *lowering = im->c->lowering;
    const Shape each = SHAPE(im->count, 1, 1, 1);
    if (!lowering->over_time && value_shape(lowering->rows).dims[0] == im->count)
        return graph_row_keys(g, graph_reshape(g, lowering->rows, each), im->salt);
    /* A row has several images, such as a video's. */
    return graph_cast(g, graph_scale(g, graph_random_uniform(g, each, im->salt), 0x1p24),
                      DTYPE_I32);
}

Value *images_draw(const Images *im, Interval interval) {
    Graph *g = im->g;
    if (interval.low == interval.high)
        return graph_broadcast(g, graph_scalar(g, interval.low), SHAPE(im->count, 1, 1, 1));
    Value *unit = graph_map2(g, FN_RANDOM_UNIFORM, graph_integer(g, 0), images_keys(im));
    return graph_shift(g, graph_scale(g, unit, interval.high - interval.low), interval.low);
}

Value *images_chance(const Images *im, Interval probability) {
    Value *unit = images_draw(im, (Interval){0, 1});
    return graph_map2(im->g, FN_LESS, unit, images_draw(im, probability));
}

Value *images_sign(const Images *im) {
    return graph_shift(im->g, graph_scale(im->g, images_chance(im, (Interval){0.5, 0.5}), 2), -1);
}

Value *images_clip(Graph *g, Value *x, Interval interval) {
    x = graph_map2(g, FN_MAXIMUM, x, graph_scalar(g, interval.low));
    return graph_map2(g, FN_MINIMUM, x, graph_scalar(g, interval.high));
}

Value *images_blend(Graph *g, Value *a, Value *b, Value *share) {
    return graph_add(g, a, graph_multiply(g, share, graph_subtract(g, b, a)));
}
