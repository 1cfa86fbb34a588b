/* Direct convolutions on two axes, for the cases in which oneDNN is slow. */
#include "kernels/cpu/vector/product.h"
#include "kernels/cpu/vector/table.h"
#include "kernels/cpu/vector/window.h"

enum {
    FEW_CHANNELS = 16,
    MOST_WEIGHTS = 1 << 15, /* read for every row of y, so they must stay in the cache */
};

static Geometry conv_geometry(const OpSpec *spec) {
    const Layout *y = spec->kind == OP_CONV ? spec->outputs : spec->inputs + 1;
    return geometry_of(&((const ConvAttributes *)spec->attributes)->window, &spec->inputs->shape,
                       &y->shape);
}

/* OP_CONV. One row of a window is a stretch of x, so a row of y is a matrix product that reads x
 * where it lies. A pixel whose window reaches into the padding beside the image is a product of its
 * own and slow, which matters little in a first layer's wide images. */

static bool supports_conv(const Device *device, const OpSpec *spec) {
    (void)device;
    const ConvAttributes *conv = spec->attributes;
    const Window *w = &conv->window;
    return w->rank == 2 && conv->groups == 1 && w->dilation[1] == 1 &&
           shape_elements(spec->inputs[1].shape) <= MOST_WEIGHTS &&
           (spec->inputs[0].shape.dims[3] <= FEW_CHANNELS ||
            w->pad_before[1] + w->pad_after[1] == 0);
}

static int64_t filter_depth(const Geometry *g) {
    return g->height.taps * g->width.taps * g->channels;
}

static Status prepare_conv(Stream *stream, Kernel *kernel) {
    (void)stream;
    const Geometry g = conv_geometry(&kernel->spec);
    kernel->packed_bytes = filter_depth(&g) * round_up(g.filters, LANES) * (int64_t)sizeof(float);
    return OK;
}

static Status pack_conv(Stream *stream, const Call *call) {
    (void)stream;
    const Geometry g = conv_geometry(&call->kernel->spec);
    for (int64_t f = 0; f < g.filters; f += PANEL)
        panel_pack((float *)call->packed + f * filter_depth(&g),
                   (Matrix){(const float *)call->inputs[1] + f, g.filters, 1}, filter_depth(&g),
                   panel_columns(g.filters, f));
    return OK;
}

/* Does the `pixels` of one row of y, whose windows all have the same taps on the image. */
static void convolve_pixels(const Call *call, const Geometry *g, int64_t image, int64_t row,
                            Range pixels, Product *p) {
    const Range down = slide_taps(&g->height, row), across = slide_taps(&g->width, pixels.begin);
    p->rows = range_size(pixels);
    p->depth = range_size(across) * g->channels;
    p->segments = p->depth ? range_size(down) : 0;
    const int64_t x_row = image * g->height.in + slide_input(&g->height, row, down.begin);
    const int64_t x = x_row * g->width.in + slide_input(&g->width, pixels.begin, across.begin);
    const int64_t y = (image * g->height.out + row) * g->width.out + pixels.begin;
    const int64_t tap = p->segments ? down.begin * g->width.taps + across.begin : 0;
    p->a = (const float *)call->inputs[0] + (p->segments ? x * g->channels : 0);
    for (int64_t f = 0; f < g->filters; f += PANEL) {
        p->columns = panel_columns(g->filters, f);
        p->b_step = round_up(p->columns, LANES);
        p->b_jump = g->width.taps * g->channels * p->b_step;
        p->b = (const float *)call->packed + f * filter_depth(g) + tap * g->channels * p->b_step;
        p->c = (float *)call->outputs[0] + y * g->filters + f;
        if (call->kernel->spec.input_count == 3) p->bias = (const float *)call->inputs[2] + f;
        product_run(p);
    }
}

static void conv_part(const void *context, Part part) {
    const Call *call = context;
    const ConvAttributes *conv = call->kernel->spec.attributes;
    const Geometry g = conv_geometry(&call->kernel->spec);
    const Range rows = part_range(part, g.batch * g.height.out), inner = slide_inner(&g.width);
    Product p = {.a_row = g.width.stride * g.channels,
                 .a_jump = g.height.dilation * g.width.in * g.channels,
                 .a_step = 1,
                 .c_row = g.filters,
                 .relu_cap = conv->activation.relu_cap};
    for (int64_t row = rows.begin; row < rows.end; row++) {
        for (Range pixels = {0, 0}; pixels.end < g.width.out; pixels.begin = pixels.end) {
            pixels.end = range_has(inner, pixels.begin) ? inner.end : pixels.begin + 1;
            convolve_pixels(call, &g, row / g.height.out, row % g.height.out, pixels, &p);
        }
    }
}

static Status launch_conv(Stream *stream, const Call *call) {
    (void)stream;
    const Geometry g = conv_geometry(&call->kernel->spec);
    const int64_t outputs = shape_elements(call->kernel->spec.outputs->shape);
    cpu_parallel(cpu_parts(call->kernel, outputs * (1 + filter_depth(&g) / 8)), conv_part, call);
    return OK;
}

/* OP_CONV_GRAD_FILTER of a depthwise convolution, for windows that oneDNN has no fast kernel for.
 * Each part sums its rows of dy into a filter of its own. */

static bool supports_depthwise(const Device *device, const OpSpec *spec) {
    (void)device;
    const ConvAttributes *conv = spec->attributes;
    const Geometry g = conv_geometry(spec);
    const bool plain = g.width.taps <= 3 && g.width.dilation == 1 && g.height.dilation == 1;
    return conv->window.rank == 2 && conv->groups == g.channels && g.filters == g.channels &&
           !plain;
}

static int depthwise_parts(const Kernel *kernel) {
    return cpu_parts(kernel, 4 * shape_elements(kernel->spec.inputs[1].shape));
}

static Status prepare_depthwise(Stream *stream, Kernel *kernel) {
    (void)stream;
    kernel->scratch_bytes = (depthwise_parts(kernel) - 1) *
                            shape_elements(kernel->spec.outputs->shape) * (int64_t)sizeof(float);
    return OK;
}

/* Adds the products of `count` pixels to `total`, for `vectors` of channels. The last has `last`.
 */
INLINE void add_tap(float *total, const float *x, int64_t x_step, const float *dy, int64_t dy_step,
                    int64_t count, int vectors, int last) {
    Vec sums[4] = {0};
    for (int64_t i = 0; i < count; i++) {
        FOR_UNROLLED (v, vectors) {
            const int n = v == vectors - 1 ? last : LANES;
            sums[v] += vec_load_first(x + i * x_step + v * LANES, n) *
                       vec_load_first(dy + i * dy_step + v * LANES, n);
        }
    }
    FOR_UNROLLED (v, vectors) {
        const int n = v == vectors - 1 ? last : LANES;
        vec_store_first(total + v * LANES, vec_load_first(total + v * LANES, n) + sums[v], n);
    }
}

/* One row of dy against one row of x, for the channels from `c`. */
INLINE void add_taps(const Geometry *g, float *total, const float *x, const float *dy, int64_t c,
                     int vectors, int last) {
    for (int64_t tap = 0; tap < g->width.taps; tap++) {
        const Range pixels = slide_outputs(&g->width, tap);
        if (!range_size(pixels)) continue;
        add_tap(total + tap * g->channels + c,
                x + slide_input(&g->width, pixels.begin, tap) * g->channels + c,
                g->width.stride * g->channels, dy + pixels.begin * g->channels + c, g->channels,
                range_size(pixels), vectors, last);
    }
}

static void depthwise_part(const void *context, Part part) {
    const Call *call = context;
    const Geometry g = conv_geometry(&call->kernel->spec);
    const int64_t size = filter_depth(&g), channels = g.channels, lanes = LANES;
    float *filter =
        part.index ? (float *)call->scratch + (part.index - 1) * size : call->outputs[0];
    memset(filter, 0, (size_t)size * sizeof *filter);
    const Range rows = part_range(part, g.batch * g.height.out);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        const float *dy = (const float *)call->inputs[1] + row * g.width.out * channels;
        const int64_t image = row / g.height.out, down = row % g.height.out;
        const Range taps = slide_taps(&g.height, down);
        for (int64_t tap = taps.begin; tap < taps.end; tap++) {
            const int64_t x_row = image * g.height.in + slide_input(&g.height, down, tap);
            const float *x = (const float *)call->inputs[0] + x_row * g.width.in * channels;
            float *total = filter + tap * g.width.taps * channels;
            int64_t c = 0;
            for (; c + 4 * lanes <= channels; c += 4 * lanes)
                add_taps(&g, total, x, dy, c, 4, LANES);
            for (; c < channels; c += lanes)
                add_taps(&g, total, x, dy, c, 1, vec_count(channels - c));
        }
    }
}

static Status launch_depthwise(Stream *stream, const Call *call) {
    (void)stream;
    const int parts = depthwise_parts(call->kernel);
    const int64_t size = shape_elements(call->kernel->spec.outputs->shape);
    cpu_parallel(parts, depthwise_part, call);
    float *filter = call->outputs[0];
    for (int part = 1; part < parts; part++) {
        const float *more = (const float *)call->scratch + (part - 1) * size;
#pragma omp simd
        for (int64_t i = 0; i < size; i++) filter[i] += more[i];
    }
    return OK;
}

const KernelImpl KERNEL(conv) = {"conv", supports_conv, prepare_conv, .pack = pack_conv,
                                 .launch = launch_conv};
const KernelImpl KERNEL(depthwise_grad_filter) = {"depthwise conv_grad_filter", supports_depthwise,
                                                  prepare_depthwise, .launch = launch_depthwise};
