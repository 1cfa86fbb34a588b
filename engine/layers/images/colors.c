/* Layers that change each pixel's colour. Those that treat each channel by itself work on
 * `image_levels`, and so fuse with each other and with the reading of the data. */
#include "engine/layers/images/images.h"

static const Interval bytes = {0, 255}, unit = {0, 1};

/* In Keras's order of operations, which decides the side that a value on a boundary falls to. */
static Value *convert(Graph *g, Value *x, Interval from, Interval to) {
    if (from.low == to.low && from.high == to.high) return x;
    x = graph_divide(g, graph_shift(g, x, -from.low), graph_scalar(g, from.high - from.low));
    return graph_shift(g, graph_scale(g, x, to.high - to.low), to.low);
}

static Value *short_of(Graph *g, double whole, Value *x) {
    return graph_subtract(g, graph_scalar(g, whole), x);
}

/* Channel by channel */

Value *color_brightness(const Images *im, Value *x, Value *factor) {
    Graph *g = im->g;
    Value *shift = graph_scale(g, factor, im->range.high - im->range.low);
    return image_with_levels(g, x,
                             images_clip(g, graph_add(g, image_levels(g, x), shift), im->range));
}

static Value *brighten(const Images *im, Value *x, const char *field) {
    return color_brightness(im, x, images_draw(im, images_factor(im, field, REQUIRED, -1, 1)));
}

Value *draw_contrast(const Images *im, Interval factor) {
    return images_draw(im, (Interval){1 - factor.low, 1 + factor.high});
}

Value *color_contrast(const Images *im, Value *x, Value *factor) {
    Graph *g = im->g;
    Value *mean = graph_divide(g, image_reduce(g, REDUCE_SUM, x),
                               graph_scalar(g, (double)(im->height * im->width)));
    Value *levels = images_blend(g, mean, image_levels(g, x), factor);
    return image_with_levels(g, x, images_clip(g, levels, im->range));
}

static Value *contrast(const Images *im, Value *x, const char *field) {
    return color_contrast(im, x, draw_contrast(im, images_factor(im, field, REQUIRED, 0, 1)));
}

Value *color_solarization(const Images *im, Value *x, Value *addition, Value *threshold) {
    Graph *g = im->g;
    Value *y = convert(g, image_levels(g, x), im->range, bytes);
    y = images_clip(g, graph_add(g, y, graph_scale(g, addition, 255)), bytes);
    Value *below = graph_map2(g, FN_LESS, y, graph_scale(g, threshold, 255));
    y = graph_map3(g, FN_WHERE, below, y, short_of(g, 255, y));
    return image_with_levels(g, x, convert(g, y, bytes, im->range));
}

static Value *solarization(Call *c) {
    const Images im = images_open(c);
    Value *addition = images_draw(&im, images_factor(&im, "addition_factor", 0, 0, 1));
    Value *threshold = images_draw(&im, images_factor(&im, "threshold_factor", 0, 0, 1));
    return images_close(&im, color_solarization(&im, im.x, addition, threshold));
}

static Value *random_invert(Call *c) {
    Graph *g = c->g;
    const Images im = images_open(c);
    Value *inverts = images_chance(&im, images_factor(&im, "factor", 1, 0, 1));
    Value *levels = image_levels(g, im.x);
    levels = graph_map3(g, FN_WHERE, inverts, short_of(g, im.range.high, levels), levels);
    return images_close(&im, image_with_levels(g, im.x, levels));
}

/* The interval's upper end is left out, unless it is the lower one too. */
Value *draw_bits(const Images *im, Interval factor) {
    const Interval whole = {trunc(factor.low), trunc(factor.high)};
    Value *bits = graph_map1(im->g, FN_FLOOR, images_draw(im, whole));
    return images_clip(im->g, bits, (Interval){0, fmin(fmax(whole.low, whole.high - 1), 8)});
}

Value *color_posterization(const Images *im, Value *x, Value *bits) {
    Graph *g = im->g;
    Value *step =
        graph_map1(g, FN_ROUND, graph_map1(g, FN_EXP, graph_scale(g, short_of(g, 8, bits), M_LN2)));
    Value *y = images_clip(g, convert(g, image_levels(g, x), im->range, bytes), bytes);
    y = graph_multiply(g, graph_map1(g, FN_FLOOR, graph_divide(g, y, step)), step);
    return image_with_levels(g, x, convert(g, y, bytes, im->range));
}

static Value *random_posterization(Call *c) {
    const Images im = images_open(c);
    Value *bits = draw_bits(&im, images_factor(&im, "factor", REQUIRED, 1, 8));
    return images_close(&im, color_posterization(&im, im.x, bits));
}

Value *color_auto_contrast(const Images *im, Value *x) {
    Graph *g = im->g;
    Value *levels = image_levels(g, x), *least = image_reduce(g, REDUCE_MIN, x);
    Value *spread = graph_subtract(g, image_reduce(g, REDUCE_MAX, x), least);
    Value *scale = graph_divide(g, graph_scalar(g, im->range.high - im->range.low),
                                graph_map3(g, FN_WHERE, spread, spread, graph_scalar(g, 1)));
    Value *y = graph_multiply(g, graph_subtract(g, levels, least), scale);
    y = images_clip(g, graph_shift(g, y, im->range.low), im->range);
    return image_with_levels(g, x, graph_map3(g, FN_WHERE, spread, y, levels));
}

static Value *auto_contrast(Call *c) {
    const Images im = images_open(c);
    return images_close(&im, color_auto_contrast(&im, im.x));
}

/* Keras's other way to do what `convert` does. */
static Value *rescale(Graph *g, Value *x, Interval from, Interval to) {
    const double scale = (to.high - to.low) / (from.high - from.low);
    return graph_shift(g, graph_scale(g, x, scale), to.low - from.low * scale);
}

Value *color_equalization(const Images *im, Value *x, int64_t bins) {
    Graph *g = im->g;
    Value *levels = image_levels(g, x), *places = rescale(g, levels, im->range, bytes), *totals;
    if (bins != BYTE_LEVELS)
        places = graph_divide(g, graph_scale(g, places, (double)bins - 1), graph_scalar(g, 255));
    graph_histogram(g, places == levels ? x : image_with_levels(g, x, places), bins, &totals);

    Value *all = graph_scalar(g, (double)(im->height * im->width));
    Value *lowest =
        graph_reduce(g, REDUCE_MIN, graph_map3(g, FN_WHERE, totals, totals, all), 1 << 1, true);
    Value *others = graph_subtract(g, all, lowest); /* than those of the lowest bin in use */
    Value *table = graph_divide(g, graph_scale(g, graph_subtract(g, totals, lowest), 255), others);
    table = rescale(g, images_clip(g, graph_map1(g, FN_ROUND, table), bytes), bytes, im->range);
    return image_with_levels(
        g, x, graph_map3(g, FN_WHERE, others, graph_lookup(g, places, table), levels));
}

static Value *equalization(Call *c) {
    const Images im = images_open(c);
    const int64_t bins = config_int(c->config, "bins", BYTE_LEVELS, 1, MAX_BINS);
    return images_close(&im, color_equalization(&im, im.x, bins));
}

/* Across the channels */

typedef struct {
    Value *red, *green, *blue;
} Planes;

static Planes planes_of(const Images *im, Value *x) {
    if (x && im->channels != 3)
        x = graph_fail(im->g, "needs images with 3 channels, but was given shape %s",
                       batch_text(value_shape(x)).text);
    Value *planes[3];
    for (int i = 0; i < 3; i++) planes[i] = graph_slice(im->g, x, 3, i, 1, 1);
    return (Planes){planes[0], planes[1], planes[2]};
}

static Value *extreme(Graph *g, Fn fn, Planes p) {
    return graph_map2(g, fn, graph_map2(g, fn, p.red, p.green), p.blue);
}

static Value *grey_of(const Images *im, Value *x) {
    Graph *g = im->g;
    if (im->channels == 1) return x;
    const Planes p = planes_of(im, x);
    Value *sum = graph_add(g, graph_scale(g, p.red, 0.2989), graph_scale(g, p.green, 0.587));
    return graph_add(g, sum, graph_scale(g, p.blue, 0.114));
}

static Value *random_grayscale(Call *c) {
    const Images im = images_open(c);
    const double probability = config_number(c->config, "factor", 0.5, 0, 1);
    Value *greys = images_chance(&im, (Interval){probability, probability});
    return images_close(&im, graph_map3(c->g, FN_WHERE, greys, grey_of(&im, im.x), im.x));
}

Value *color_degeneration(const Images *im, Value *x, Value *factor) {
    return images_clip(im->g, images_blend(im->g, x, grey_of(im, x), factor), im->range);
}

static Value *degenerate(const Images *im, Value *x, const char *field) {
    return color_degeneration(im, x, images_draw(im, images_factor(im, field, REQUIRED, -1, 1)));
}

/* A pixel's value and saturation, and the spread of its channels, with 1 in place of 0. */
typedef struct {
    Value *value, *saturation, *spread;
} Shade;

static Shade shade_of(Graph *g, Planes p) {
    Value *zero = graph_scalar(g, 0), *one = graph_scalar(g, 1);
    Value *value = extreme(g, FN_MAXIMUM, p), *lit = graph_map2(g, FN_LESS, zero, value);
    Value *spread = graph_subtract(g, value, extreme(g, FN_MINIMUM, p));
    Value *share = graph_divide(g, spread, graph_map3(g, FN_WHERE, lit, value, one));
    return (Shade){value, graph_multiply(g, lit, share),
                   graph_map3(g, FN_WHERE, spread, spread, one)};
}

/* The hue stays, so each channel keeps its share of the way down from the value. */
static Value *saturate(const Images *im, Value *x, const char *field) {
    Graph *g = im->g;
    Value *factor = images_draw(im, images_factor(im, field, REQUIRED, -1, 1));
    factor = graph_divide(g, factor, graph_shift(g, short_of(g, 1, factor), KERAS_EPSILON));
    const Shade s = shade_of(g, planes_of(im, x));
    Value *saturation = images_clip(g, graph_multiply(g, s.saturation, factor), im->range);
    return images_blend(g, s.value, x,
                        graph_divide(g, graph_multiply(g, s.value, saturation), s.spread));
}

/* In sixths of the circle, from red. */
static Value *hue_of(Graph *g, Planes p, Shade s) {
    Value *sides[3];
    Value *const ring[] = {p.red, p.green, p.blue, p.red, p.green};
    for (int i = 0; i < 3; i++)
        sides[i] = graph_shift(
            g, graph_divide(g, graph_subtract(g, ring[i + 1], ring[i + 2]), s.spread), 2 * i);
    Value *hue = sides[2];
    for (int i = 1; i >= 0; i--)
        hue = graph_map3(g, FN_WHERE, graph_map2(g, FN_EQUAL, s.value, ring[i]), sides[i], hue);
    return hue;
}

static Value *turn_hue(const Images *im, Value *x, const char *field) {
    Graph *g = im->g;
    Value *factor = images_draw(im, images_factor(im, field, REQUIRED, 0, 1));
    Value *turn = graph_scale(g, graph_multiply(g, factor, images_sign(im)), 3);
    const Planes p = planes_of(im, convert(g, x, im->range, unit));
    const Shade s = shade_of(g, p);
    /* A channel is full within 1 of its own hue, and at its least from 2 on. */
    Value *away = graph_subtract(g, graph_add(g, hue_of(g, p, s), turn),
                                 graph_constant(g, DTYPE_F32, SHAPE(3), (float[]){0, 2, 4}));
    Value *circles = graph_map1(g, FN_ROUND, graph_scale(g, away, 1.0 / 6));
    away = graph_map1(g, FN_ABS, graph_subtract(g, away, graph_scale(g, circles, 6)));
    Value *drop = graph_multiply(g, graph_multiply(g, s.value, s.saturation),
                                 images_clip(g, graph_shift(g, away, -1), unit));
    return convert(g, images_clip(g, graph_subtract(g, s.value, drop), unit), unit, im->range);
}

/* Changes that draw by one factor, whose field depends on the layer. */
typedef Value *Change(const Images *im, Value *x, const char *field);

#define BY_FACTOR(name, change)                                                                    \
    static Value *name(Call *c) {                                                                  \
        const Images im = images_open(c);                                                          \
        return images_close(&im, change(&im, im.x, "factor"));                                     \
    }
BY_FACTOR(random_brightness, brighten)
BY_FACTOR(random_contrast, contrast)
BY_FACTOR(random_saturation, saturate)
BY_FACTOR(random_hue, turn_hue)
BY_FACTOR(random_color_degeneration, degenerate)

static Value *random_color_jitter(Call *c) {
    static const struct {
        const char *field;
        Change *change;
    } parts[] = {{"brightness_factor", brighten},
                 {"contrast_factor", contrast},
                 {"saturation_factor", saturate},
                 {"hue_factor", turn_hue}};
    const Images im = images_open(c);
    Value *x = im.x;
    for (int i = 0; i < COUNT_OF(parts); i++)
        if (config_take(c->config, parts[i].field)) x = parts[i].change(&im, x, parts[i].field);
    return images_close(&im, x);
}

static const LayerClass classes[] = {
    {"RandomBrightness", random_brightness, 0, RANDOM | HAS_RANGE},
    {"RandomContrast", random_contrast, 0, RANDOM | HAS_RANGE},
    {"RandomSaturation", random_saturation, 0, RANDOM | HAS_RANGE},
    {"RandomHue", random_hue, 0, RANDOM | HAS_RANGE},
    {"RandomColorJitter", random_color_jitter, 0, RANDOM | HAS_RANGE},
    {"RandomColorDegeneration", random_color_degeneration, 0, RANDOM | HAS_RANGE},
    {"RandomGrayscale", random_grayscale, 0, RANDOM},
    {"RandomInvert", random_invert, 0, RANDOM | HAS_RANGE},
    {"RandomPosterization", random_posterization, 0, RANDOM | HAS_RANGE},
    {"Solarization", solarization, 0, RANDOM | HAS_RANGE},
    {"Equalization", equalization, 0, IN_TRAINING | HAS_RANGE},
    {"AutoContrast", auto_contrast, 0, HAS_RANGE},
};

const LayerFamily color_layers = LAYER_FAMILY("Image colors", classes);
