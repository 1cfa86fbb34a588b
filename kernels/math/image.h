/* Where a pixel of a resampled image comes from, and which bin a value counts in. */
#ifndef KERNELS_MATH_IMAGE_H
#define KERNELS_MATH_IMAGE_H

#include "kernels/math/inline.h"

enum { BYTE_LEVELS = 256, MAX_BINS = 8192 };

/* What lies beyond an image abcd. */
typedef enum {
    EDGE_REFLECT,   /* dcba abcd dcba */
    EDGE_WRAP,      /* abcd abcd abcd */
    EDGE_CONSTANT,  /* kkkk abcd kkkk */
    EDGE_NEAREST,   /* aaaa abcd dddd */
    EDGE_UNREACHED, /* the same, where the maps keep within the image, so that it hardly matters */
} Edge;

/* An edge rule as numbers, so that one formula without branches serves them all. */
typedef struct {
    float period, frequency, mirror;
    float least, most; /* of the pixels that are not the constant */
    int32_t last;
} ImageAxis;

MATH_INLINE ImageAxis image_axis(int32_t size, Edge edge) {
    const float period = (float)size * (edge == EDGE_REFLECT ? 2.0f : 1.0f);
    const ImageAxis axis = {period,
                            edge == EDGE_REFLECT || edge == EDGE_WRAP ? 1 / period : 0.0f,
                            edge == EDGE_REFLECT ? period - 1 : INFINITY,
                            edge == EDGE_CONSTANT ? 0.0f : -INFINITY,
                            edge == EDGE_CONSTANT ? (float)(size - 1) : INFINITY,
                            size - 1};
    return axis;
}

/* The whole part of x, kept from 0 to `last`. A NaN gives 0. */
MATH_INLINE int32_t image_bin(float x, int32_t last) {
    x = x > 0 ? x : 0.0f;
    const int32_t bin = (int32_t)(x < 2147483520.0f ? x : 2147483520.0f);
    return bin < last ? bin : last;
}

/* A pixel along one axis, and how much of it is taken. */
typedef struct {
    int32_t pixel;
    float share;
} ImageTap;

/* Tap 0 or 1 for a place. Without `bilinear` there is only tap 0. */
MATH_INLINE ImageTap image_tap(ImageAxis axis, float place, int bilinear, int tap) {
    const float first = bilinear ? floorf(place) : truncf(place + copysignf(0.5f, place));
    const float pixel = first + (float)tap, past = bilinear ? place - first : 0.0f;
    const float wrapped = pixel - axis.period * floorf((pixel + 0.5f) * axis.frequency);
    const float mirrored = axis.mirror - wrapped;
    const float share = tap ? past : 1 - past;
    const ImageTap result = {image_bin(mirrored < wrapped ? mirrored : wrapped, axis.last),
                             ((pixel >= axis.least) & (pixel <= axis.most)) ? share : 0.0f};
    return result;
}

/* One coordinate of the place that pixel (x, y) comes from. `map` has that coordinate's 3 numbers.
 */
MATH_INLINE float image_place(const float *map, float x, float y) {
    return map[0] * x + (map[1] * y + map[2]);
}

#endif
