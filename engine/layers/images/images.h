/* What Keras's image preprocessing layers share. Each works on the whole batch at once: what it
 * draws for each image is a value of shape (N, 1, 1, 1), which broadcasts over the images. */
#ifndef ENGINE_LAYERS_IMAGES_IMAGES_H
#define ENGINE_LAYERS_IMAGES_IMAGES_H

#include "engine/graph/images.h"
#include "engine/layers/layer.h"

/* A class's `variant`. */
enum {
    IN_TRAINING = 1, /* otherwise it passes its input on */
    HAS_SEED = 2,
    HAS_RANGE = 4,
    RANDOM = IN_TRAINING | HAS_SEED,
};

typedef struct {
    double low, high;
} Interval;

/* One call of such a layer. */
typedef struct {
    Call *c;
    Graph *g;
    Value *x; /* with its channels last */
    int64_t count, height, width, channels;
    Interval range; /* of the pixels' values */
    uint32_t salt;
} Images;

/* These begin and end a layer's function. */
Images images_open(Call *c);
Value *images_close(const Images *im, Value *y);

/* A pair of numbers, or one number f that stands for the pair (-f, f), cut off at `min`. */
Interval images_factor(const Images *im, const char *field, double fallback, double min,
                       double max);

/* Draws, one for each image. They follow from the image's row in the dataset, and so do not depend
 * on the size of the batch, or on the process that has it. */

Value *images_keys(const Images *im); /* for FN_RANDOM_UNIFORM */
Value *images_draw(const Images *im, Interval interval);
/* 1 with a probability that is itself drawn, and otherwise 0. */
Value *images_chance(const Images *im, Interval probability);
Value *images_sign(const Images *im);

/* Pieces of formulas */

Value *images_clip(Graph *g, Value *x, Interval interval);
/* `a` where `share` is 0, and `b` where it is 1. */
Value *images_blend(Graph *g, Value *a, Value *b, Value *share);

/* Maps (N, 1, 1, 6) for `graph_warp`, drawn as the layers of those names draw them. */

Value *maps_identity(const Images *im);
Value *maps_rotation(const Images *im, Interval turns);
Value *maps_translation(const Images *im, Interval across, Interval down);
Value *maps_shear(const Images *im, Interval across, Interval down);
bool images_read_bilinear(const Images *im);

/* Colour changes with their draws given. Each takes and gives whole images. */

Value *color_brightness(const Images *im, Value *x, Value *factor);
Value *color_contrast(const Images *im, Value *x, Value *factor);
Value *color_degeneration(const Images *im, Value *x, Value *factor);
Value *color_posterization(const Images *im, Value *x, Value *bits);
Value *color_solarization(const Images *im, Value *x, Value *addition, Value *threshold);
Value *color_auto_contrast(const Images *im, Value *x);
Value *color_equalization(const Images *im, Value *x, int64_t bins);

Value *draw_contrast(const Images *im, Interval factor);
Value *draw_bits(const Images *im, Interval factor);

#endif
