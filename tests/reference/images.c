#include "tests/reference/images.h"

static const double *image_at(const OpSpec *spec, double *const *inputs, int64_t n) {
    return inputs[0] + (int64_t)inputs[1][n] * spec->inputs->shape.dims[1];
}

/* -1 for the constant. */
static int64_t within(int64_t i, int64_t size, Edge edge) {
    while (i < 0 || i >= size) {
        if (edge == EDGE_CONSTANT) return -1;
        if (edge == EDGE_REFLECT)
            i = i < 0 ? -1 - i : 2 * size - 1 - i;
        else if (edge == EDGE_WRAP)
            i += i < 0 ? size : -size;
        else
            i = i < 0 ? 0 : size - 1;
    }
    return i;
}

static double sample(const WarpAttributes *with, const double *plane, int64_t stride, double x,
                     double y) {
    if (!with->bilinear) x = round(x), y = round(y);
    double sum = 0;
    for (int64_t row = (int64_t)floor(y); row <= (int64_t)ceil(y); row++) {
        for (int64_t column = (int64_t)floor(x); column <= (int64_t)ceil(x); column++) {
            const int64_t r = within(row, with->height, with->edge);
            const int64_t c = within(column, with->width, with->edge);
            sum += (1 - fabs(x - (double)column)) * (1 - fabs(y - (double)row)) *
                   (r < 0 || c < 0 ? with->fill : plane[(r * with->width + c) * stride]);
        }
    }
    return sum;
}

void reference_warp(const OpSpec *spec, double *const *inputs, double *const *outputs) {
    const int64_t *dims = spec->outputs->shape.dims;
    for (int64_t i = 0; i < shape_elements(spec->outputs->shape); i++) {
        const int64_t pixel = i / dims[3], line = pixel / dims[2], n = line / dims[1];
        const double x = (double)(pixel % dims[2]), y = (double)(line % dims[1]);
        const double *m = inputs[2] + 6 * n;
        outputs[0][i] = sample(spec->attributes, image_at(spec, inputs, n) + i % dims[3], dims[3],
                               m[0] * x + m[1] * y + m[2], m[3] * x + m[4] * y + m[5]);
    }
}

/* Where element i of image n belongs in a tensor of bins. */
static int64_t place_of(const OpSpec *spec, double *const *inputs, Shape bins, int64_t n,
                        int64_t i) {
    const double bin = fmin(fmax(image_at(spec, inputs, n)[i], 0), (double)bins.dims[1] - 1);
    return (n * bins.dims[1] + (int64_t)bin) * bins.dims[2] + i % bins.dims[2];
}

void reference_histogram(const OpSpec *spec, double *const *inputs, double *const *outputs) {
    const Shape bins = spec->outputs->shape;
    for (int64_t i = 0; i < shape_elements(bins); i++) outputs[0][i] = 0;
    for (int64_t n = 0; n < bins.dims[0]; n++)
        for (int64_t i = 0; i < spec->inputs->shape.dims[1]; i++)
            outputs[0][place_of(spec, inputs, bins, n, i)]++;
    for (int64_t i = 0; i < shape_elements(bins); i++)
        outputs[1][i] =
            outputs[0][i] + (i / bins.dims[2] % bins.dims[1] ? outputs[1][i - bins.dims[2]] : 0);
}

void reference_lookup(const OpSpec *spec, double *const *inputs, double *const *outputs) {
    const int64_t *dims = spec->outputs->shape.dims;
    for (int64_t n = 0; n < dims[0]; n++)
        for (int64_t i = 0; i < dims[1]; i++)
            outputs[0][n * dims[1] + i] =
                inputs[2][place_of(spec, inputs, spec->inputs[2].shape, n, i)];
}
