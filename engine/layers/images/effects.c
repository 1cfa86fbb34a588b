/* Layers that filter images, cover parts of them or mix them, and RandAugment. */
#include "engine/layers/images/images.h"

static const Interval unit = {0, 1};

/* Filters */

/* Sums the neighbours along one axis, with zeros beyond the edge. The weights lie along their last
 * axis, and each image may have its own, which no convolution allows. */
static Value *filter_axis(Graph *g, Value *x, int axis, Value *weights) {
    const int64_t size = value_shape(weights).dims[3], length = value_shape(x).dims[axis];
    int64_t margins[4] = {0};
    margins[axis] = size / 2;
    Value *padded = graph_pad(g, x, margins, margins), *sum = NULL;
    for (int64_t i = 0; i < size; i++) {
        Value *term = graph_multiply(g, graph_slice(g, padded, axis, i, length, 1),
                                     graph_slice(g, weights, 3, i, 1, 1));
        sum = i ? graph_add(g, sum, term) : term;
    }
    return sum;
}

/* The smooth image counts a pixel 5 times, and each of its 8 neighbours once. */
static Value *filter_sharpness(const Images *im, Value *x, Value *factor) {
    Graph *g = im->g;
    Value *ones = graph_broadcast(g, graph_scalar(g, 1), SHAPE(1, 1, 1, 3));
    Value *box = filter_axis(g, filter_axis(g, x, 1, ones), 2, ones);
    Value *smooth = graph_scale(g, graph_add(g, box, graph_scale(g, x, 4)), 1.0 / 13);
    return images_clip(g, images_blend(g, smooth, x, graph_scale(g, factor, 2)), im->range);
}

static Value *random_sharpness(Call *c) {
    const Images im = images_open(c);
    Value *factor = images_draw(&im, images_factor(&im, "factor", REQUIRED, 0, 1));
    return images_close(&im, filter_sharpness(&im, im.x, factor));
}

static Value *gaussian(Graph *g, int32_t size, Value *sigma) {
    Value *offsets = graph_shift(g, graph_index(g, SHAPE(size), 0), (1 - size) / 2.0);
    Value *z = graph_divide(g, offsets, graph_shift(g, sigma, 1e-6));
    Value *weights = graph_map1(g, FN_EXP, graph_scale(g, graph_multiply(g, z, z), -0.5));
    return graph_divide(g, weights, graph_reduce(g, REDUCE_SUM, weights, 1 << 3, true));
}

/* An image that is not to be blurred has a sigma of 0. */
static Value *random_gaussian_blur(Call *c) {
    enum { WIDEST = 255 };
    Graph *g = c->g;
    const Images im = images_open(c);
    int32_t sizes[] = {3, 3}; /* across, and down */
    config_sizes(c->config, "kernel_size", 2, sizes);
    if (!(sizes[0] & sizes[1] & 1) || sizes[0] > WIDEST || sizes[1] > WIDEST) {
        config_problem(c->config, "kernel_size", "must be odd, and at most %d", WIDEST);
        sizes[0] = sizes[1] = 1;
    }
    const Interval sigmas = images_factor(&im, "sigma", 1, 0, 1);
    Value *blurs = images_chance(&im, images_factor(&im, "factor", 1, 0, 1)), *x = im.x;
    for (int i = 0; i < 2; i++) {
        Value *sigma = graph_multiply(g, blurs, images_draw(&im, sigmas));
        x = filter_axis(g, x, 2 - i, gaussian(g, sizes[i], sigma));
    }
    return images_close(&im, images_clip(g, x, im.range));
}

/* Boxes */

/* 1 within a stretch that takes `share` of an axis, at a random place on it. */
static Value *draw_stretch(const Images *im, int axis, Value *share) {
    Graph *g = im->g;
    const int64_t size = axis == 1 ? im->height : im->width;
    Value *length = graph_scale(g, share, (double)size);
    Value *slack = graph_subtract(g, graph_scalar(g, (double)size), length);
    Value *start = graph_multiply(g, images_draw(im, unit), slack);
    /* With the channels written out, a row of the mask is as dense as a row of the image. */
    Value *places =
        graph_index(g, axis == 1 ? SHAPE(1, size, 1, 1) : SHAPE(1, 1, size, im->channels), axis);
    return graph_multiply(g, graph_map2(g, FN_LESS_EQUAL, start, places),
                          graph_map2(g, FN_LESS, places, graph_add(g, start, length)));
}

static Value *draw_box(const Images *im, Value *height_share, Value *width_share) {
    Value *rows = draw_stretch(im, 1, height_share);
    return graph_multiply(im->g, rows, draw_stretch(im, 2, width_share));
}

/* A normal draw for each element, by the method of Box and Muller. */
static Value *draw_noise(const Images *im) {
    Graph *g = im->g;
    const int64_t elements = im->height * im->width;
    const Shape image = SHAPE(im->height, im->width, im->channels);
    Value *places = graph_reshape(g, graph_index(g, SHAPE(elements * im->channels), 0), image);
    Value *first = graph_map2(g, FN_RANDOM_UNIFORM, places, images_keys(im));
    Value *second = graph_map2(g, FN_RANDOM_UNIFORM, places, images_keys(im));
    Value *radius = graph_map1(g, FN_SQRT, graph_scale(g, graph_map1(g, FN_LOG, first), -2));
    return graph_multiply(g, radius, graph_map1(g, FN_COS, graph_scale(g, second, M_PI)));
}

static Value *erasing_fill(const Images *im) {
    json_t *given = config_take(im->c->config, "fill_value");
    if (!given) return im->x ? graph_scale(im->g, draw_noise(im), im->range.high) : NULL;
    Value *fill = layer_constant(im->c, "fill_value", given);
    const Shape shape = value_shape(fill);
    if (shape.rank == 0 || (shape_equal(shape, SHAPE(3)) && (!im->x || im->channels == 3)))
        return fill;
    config_problem(im->c->config, "fill_value", "must be a number, or one for each of 3 channels");
    return NULL;
}

static Value *random_erasing(Call *c) {
    Graph *g = c->g;
    const Images im = images_open(c);
    const Interval scale = config_take(c->config, "scale") ? images_factor(&im, "scale", 0, 0, 1)
                                                           : (Interval){0.02, 0.33};
    Value *erases = images_chance(&im, images_factor(&im, "factor", 1, 0, 1));
    Value *height = graph_multiply(g, erases, graph_map1(g, FN_SQRT, images_draw(&im, scale)));
    Value *box = draw_box(&im, height, graph_map1(g, FN_SQRT, images_draw(&im, scale)));
    Value *fill = images_clip(g, erasing_fill(&im), im.range);
    return images_close(&im, graph_map3(g, FN_WHERE, box, fill, im.x));
}

/* Mixing */

/* Beta(alpha, alpha) with no rejection, which a step could not wait for. It is a function of
 * Student's t with 2 alpha degrees of freedom, and Bailey's polar method draws that. */
static Value *draw_beta(const Images *im, Value *alpha) {
    Graph *g = im->g;
    Value *power = graph_divide(g, graph_map1(g, FN_LOG, images_draw(im, unit)), alpha);
    Value *radius = graph_map1(g, FN_SQRT, graph_map1(g, FN_EXPM1, graph_scale(g, power, -1)));
    Value *t =
        graph_multiply(g, radius, graph_map1(g, FN_COS, images_draw(im, (Interval){0, M_PI})));
    Value *sine = graph_map1(g, FN_SIN, graph_map1(g, FN_ATAN, t));
    return images_clip(g, graph_shift(g, graph_scale(g, sine, 0.5), 0.5), unit);
}

/* Gives each image's partner, of which it gets all but the share `own`. */
static Value *draw_partners(const Images *im, Value *own) {
    Graph *g = im->g;
    Lowering *lowering = im->c->lowering;
    Value *count = graph_integer(g, (int32_t)im->count);
    if (lowering->augments_only) { /* The batch may be padded, with rows that must stay apart. */
        Value *left =
            graph_map2(g, FN_INT_SUBTRACT, graph_variable(g, graph_cursor(g, CURSOR_ROWS)),
                       graph_variable(g, graph_cursor(g, CURSOR_POSITION)));
        count = graph_map2(g, FN_INT_MINIMUM, count, left);
    } else if (im->c->training) {
        lowering->mixes_rows = true;
    }
    Value *key = graph_reshape(g, graph_slice(g, images_keys(im), 0, 0, 1, 1), SCALAR);
    Value *partners =
        graph_map3(g, FN_RANDOM_PERMUTE, graph_index(g, SHAPE(im->count), 0), count, key);

    if (im->c->training && lowering->mixes_labels) {
        Mix *mix = PUSH(lowering, lowering->mixes, lowering->mix_count);
        if (mix) *mix = (Mix){partners, graph_reshape(g, own, SHAPE(im->count))};
    } else if (im->c->training && !im->c->state->called) {
        lowering_note(lowering,
                      "as in Keras, \"%s\" mixes the images and not their labels; give it to "
                      "`augment` to mix both",
                      im->c->config->layer);
    }
    return graph_take(g, im->x, partners);
}

static Value *mix_up(Call *c) {
    const Images im = images_open(c);
    const double alpha = config_number(c->config, "alpha", 0.2, 1e-30, INFINITY);
    Value *own = draw_beta(&im, graph_scalar(c->g, alpha));
    return images_close(&im, images_blend(c->g, draw_partners(&im, own), im.x, own));
}

static Value *cut_mix(Call *c) {
    Graph *g = c->g;
    const Images im = images_open(c);
    Value *alpha = graph_shift(g, images_draw(&im, images_factor(&im, "factor", 1, 0, 1)), 1e-6);
    Value *own = draw_beta(&im, alpha);
    Value *side = graph_map1(g, FN_SQRT, graph_subtract(g, graph_scalar(g, 1), own));
    Value *box = draw_box(&im, side, side);
    return images_close(&im, graph_map3(g, FN_WHERE, box, draw_partners(&im, own), im.x));
}

/* RandAugment */

static Value *choose(Graph *g, Value *choice, int number, Value *chosen, Value *otherwise) {
    return graph_map3(g, FN_WHERE, graph_map2(g, FN_EQUAL, choice, graph_scalar(g, number)), chosen,
                      otherwise);
}

/* Each image makes its own choices, so a round works out all colour changes, and one resampling. As
 * in Keras, a change that an image gets twice has the same strength both times. */
static Value *rand_augment(Call *c) {
    enum { MOVES = 3, CHANGES = 8, MOST_ROUNDS = 64 };
    Graph *g = c->g;
    const Images im = images_open(c);
    const int64_t rounds = config_int(c->config, "num_ops", 2, 0, MOST_ROUNDS);
    const Interval factor = images_factor(&im, "factor", 0.5, 0, 1);
    Warp warp = {NULL, im.height, im.width, EDGE_REFLECT, .bilinear = images_read_bilinear(&im)};
    Value *moves[MOVES], *strengths[5], *x = im.x;
    moves[0] = maps_shear(&im, factor, factor);
    moves[1] = maps_translation(&im, factor, factor);
    moves[2] = maps_rotation(&im, factor);
    for (int i = 0; i < COUNT_OF(strengths); i++) strengths[i] = images_draw(&im, factor);
    Value *contrast = draw_contrast(&im, factor);
    Value *bits = draw_bits(&im, (Interval){1, fmax(1, 8 * factor.high)});

    for (int64_t i = 0; c->training && i < rounds; i++) {
        Value *choice = graph_map1(g, FN_FLOOR, images_draw(&im, (Interval){0, MOVES + CHANGES}));
        Value *maps = maps_identity(&im), *changed[CHANGES];
        for (int k = 0; k < MOVES; k++) maps = choose(g, choice, k, moves[k], maps);
        warp.maps = graph_reshape(g, maps, SHAPE(im.count, 6));
        changed[0] = color_brightness(&im, x, strengths[0]);
        changed[1] = color_degeneration(&im, x, strengths[1]);
        changed[2] = color_contrast(&im, x, contrast);
        changed[3] = filter_sharpness(&im, x, strengths[2]);
        changed[4] = color_posterization(&im, x, bits);
        changed[5] = color_solarization(&im, x, strengths[3], strengths[4]);
        changed[6] = color_auto_contrast(&im, x);
        changed[7] = color_equalization(&im, x, BYTE_LEVELS);
        x = graph_warp(g, x, warp);
        for (int k = 0; k < CHANGES; k++) x = choose(g, choice, MOVES + k, changed[k], x);
    }
    return images_close(&im, x);
}

static const LayerClass classes[] = {
    {"RandomSharpness", random_sharpness, 0, RANDOM | HAS_RANGE},
    {"RandomGaussianBlur", random_gaussian_blur, 0, RANDOM | HAS_RANGE},
    {"RandomErasing", random_erasing, 0, RANDOM | HAS_RANGE},
    {"MixUp", mix_up, 0, RANDOM},
    {"CutMix", cut_mix, 0, RANDOM},
    {"RandAugment", rand_augment, 0, RANDOM | HAS_RANGE},
};

const LayerFamily effect_layers = LAYER_FAMILY("Image effects", classes);
