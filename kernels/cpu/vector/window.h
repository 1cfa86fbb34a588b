/* The geometry of a sliding window, always with three spatial axes: depth, height and width. */
#ifndef KERNELS_CPU_VECTOR_WINDOW_H
#define KERNELS_CPU_VECTOR_WINDOW_H

#include "kernels/cpu/vector/vector.h"

/* Tap k of output o lies on input o * stride - pad + k * dilation. */
typedef struct {
    int64_t in, out, taps, stride, dilation, pad;
} Slide;

typedef struct {
    int64_t batch, channels, filters; /* x has channels, and y has filters */
    Slide depth, height, width;
} Geometry;

static inline Geometry geometry_of(const Window *window, const Shape *x, const Shape *y) {
    Slide slides[3] = {{1, 1, 1, 1, 1, 0}};
    for (int i = 0; i < window->rank; i++)
        slides[3 - window->rank + i] =
            (Slide){x->dims[i + 1],    y->dims[i + 1],      window->size[i],
                    window->stride[i], window->dilation[i], window->pad_before[i]};
    return (Geometry){x->dims[0], x->dims[x->rank - 1], y->dims[y->rank - 1], slides[0], slides[1],
                      slides[2]};
}

INLINE int64_t slide_input(const Slide *s, int64_t output, int64_t tap) {
    return output * s->stride - s->pad + tap * s->dilation;
}

/* The i below `count` for which first + i * step is from 0 to below `limit`. May be empty. */
INLINE Range steps_within(int64_t first, int64_t step, int64_t count, int64_t limit) {
    Range range = {0, count};
    if (first < 0) range.begin = min_i64(ceil_div(-first, step), count);
    if (first + (count - 1) * step >= limit)
        range.end = max_i64(range.begin, first < limit ? ceil_div(limit - first, step) : 0);
    return range;
}

/* The taps of one output that are not on padding. */
INLINE Range slide_taps(const Slide *s, int64_t output) {
    return steps_within(slide_input(s, output, 0), s->dilation, s->taps, s->in);
}

/* The outputs for which one tap is not on padding. */
INLINE Range slide_outputs(const Slide *s, int64_t tap) {
    return steps_within(slide_input(s, 0, tap), s->stride, s->out, s->in);
}

/* The output whose `tap` lies on `input`, or -1. */
INLINE int64_t slide_output(const Slide *s, int64_t input, int64_t tap) {
    const int64_t span = input + s->pad - tap * s->dilation;
    return span < 0 || span % s->stride || span / s->stride >= s->out ? -1 : span / s->stride;
}

/* The outputs that have no tap on padding. */
INLINE Range slide_inner(const Slide *s) {
    const int64_t begin = slide_outputs(s, 0).begin;
    return (Range){begin, max_i64(begin, slide_outputs(s, s->taps - 1).end)};
}

#endif
