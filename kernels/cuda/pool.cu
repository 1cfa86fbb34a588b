/* Pooling and its gradient. A thread writes one quad of channels, so the gradient gathers from the
 * windows that cover its cell, and needs no atomics. */
#include "kernels/cuda/kernel.cuh"

struct Axis {
    Divisor x_size, y_size, stride;
    int size, pad;
};

struct Pool {
    Axis axes[3]; /* with two spatial axes, the first has size 1 */
    Divisor quads;
    int64_t channels, count; /* `count` is of the quads to write */
    bool takes_maxima, has_wide_choice;
    const float *from;
    float *to;
    void *choice; /* may be NULL */
};

struct Range {
    int64_t begin, end;
};

#define FOR_AXES(k) UNROLLED for (int k = 2; k >= 0; k--)
#define FOR_CELLS(cell, ranges)                                                                    \
    for ((cell)[0] = (ranges)[0].begin; (cell)[0] < (ranges)[0].end; (cell)[0]++)                  \
        for ((cell)[1] = (ranges)[1].begin; (cell)[1] < (ranges)[1].end; (cell)[1]++)              \
            for ((cell)[2] = (ranges)[2].begin; (cell)[2] < (ranges)[2].end; (cell)[2]++)

DEVICE int64_t window_start(const Axis &axis, int64_t y) {
    return y * axis.stride.value - axis.pad;
}

/* The cells of x in the window of `y`. */
DEVICE Range cells_of(const Axis &axis, int64_t y) {
    const int64_t begin = window_start(axis, y), end = begin + axis.size;
    return {begin > 0 ? begin : 0, end < axis.x_size.value ? end : axis.x_size.value};
}

/* The cells of y whose windows hold `x`. */
DEVICE Range windows_over(const Axis &axis, int64_t x) {
    const int64_t padded = x + axis.pad, end = quotient(padded, axis.stride) + 1;
    return {padded < axis.size ? 0 : quotient(padded - axis.size, axis.stride) + 1,
            end < axis.y_size.value ? end : axis.y_size.value};
}

DEVICE float cell_count(const Pool &a, const int64_t y[3]) {
    int64_t count = 1;
    FOR_AXES(k) count *= cells_of(a.axes[k], y[k]).end - cells_of(a.axes[k], y[k]).begin;
    return (float)count;
}

DEVICE int32_t place_in_window(const Pool &a, const int64_t x[3], const int64_t y[3]) {
    int32_t place = 0;
    UNROLLED for (int k = 0; k < 3; k++) {
        place = place * a.axes[k].size + (int32_t)(x[k] - window_start(a.axes[k], y[k]));
    }
    return place;
}

DEVICE int64_t offset(const Pool &a, Divisor Axis::*size, int64_t sample, const int64_t cell[3]) {
    UNROLLED for (int k = 0; k < 3; k++) sample = sample * (a.axes[k].*size).value + cell[k];
    return sample * a.channels;
}

DEVICE void store_choice(const Pool &a, int64_t at, const Quad<int32_t> &choice, int count) {
    if (a.has_wide_choice) return store((int32_t *)a.choice + at, choice, count);
    Quad<uint8_t> narrow;
    FOR_LANES(i) narrow[i] = (uint8_t)choice[i];
    store((uint8_t *)a.choice + at, narrow, count);
}

DEVICE Quad<int32_t> load_choice(const Pool &a, int64_t at, int count) {
    if (a.has_wide_choice) return load((const int32_t *)a.choice + at, count);
    const Quad<uint8_t> narrow = load((const uint8_t *)a.choice + at, count);
    return {narrow[0], narrow[1], narrow[2], narrow[3]};
}

KERNEL pool_kernel(const __grid_constant__ Pool a) {
    FOR_GRID(index, a.count) {
        int64_t sample = index, x[3], y[3];
        const int64_t channel = 4 * take_coordinate(sample, a.quads);
        const int count = quad_count(channel, a.channels);
        Range cells[3];
        FOR_AXES(k) {
            y[k] = take_coordinate(sample, a.axes[k].y_size);
            cells[k] = cells_of(a.axes[k], y[k]);
        }
        Quad<float> result = {};
        Quad<int32_t> choice = {-1, -1, -1, -1};
        FOR_CELLS(x, cells) {
            const Quad<float> v =
                load(a.from + offset(a, &Axis::x_size, sample, x) + channel, count);
            FOR_LANES(i) {
                if (!a.takes_maxima) {
                    result[i] += v[i];
                } else if (choice[i] < 0 || (!isnan(result[i]) && !(v[i] <= result[i]))) {
                    result[i] = v[i];
                    choice[i] = place_in_window(a, x, y);
                }
            }
        }
        if (!a.takes_maxima) FOR_LANES(i) result[i] /= cell_count(a, y);
        const int64_t at = offset(a, &Axis::y_size, sample, y) + channel;
        store(a.to + at, result, count);
        if (a.choice) store_choice(a, at, choice, count);
    }
}

KERNEL pool_grad_kernel(const __grid_constant__ Pool a) {
    FOR_GRID(index, a.count) {
        int64_t sample = index, x[3], y[3];
        const int64_t channel = 4 * take_coordinate(sample, a.quads);
        const int count = quad_count(channel, a.channels);
        Range windows[3];
        FOR_AXES(k) {
            x[k] = take_coordinate(sample, a.axes[k].x_size);
            windows[k] = windows_over(a.axes[k], x[k]);
        }
        Quad<float> dx = {};
        FOR_CELLS(y, windows) {
            const int64_t at = offset(a, &Axis::y_size, sample, y) + channel;
            const Quad<float> dy = load(a.from + at, count);
            if (a.takes_maxima) {
                const Quad<int32_t> choice = load_choice(a, at, count);
                FOR_LANES(i) if (choice[i] == place_in_window(a, x, y)) dx[i] += dy[i];
            } else {
                FOR_LANES(i) dx[i] += dy[i] / cell_count(a, y);
            }
        }
        store(a.to + offset(a, &Axis::x_size, sample, x) + channel, dx, count);
    }
}

static Status pool_launch(Stream *stream, const Call *call) {
    const OpSpec &spec = call->kernel->spec;
    const PoolAttributes &with = *(const PoolAttributes *)spec.attributes;
    const bool forward = spec.kind == OP_POOL;
    const Shape from = spec.inputs[0].shape, to = spec.outputs[0].shape;
    const Shape &x = forward ? from : to, &y = forward ? to : from;

    Pool a = {.channels = x.dims[x.rank - 1],
              .takes_maxima = with.kind == POOL_MAX,
              .from = (const float *)call->inputs[0],
              .to = (float *)call->outputs[0]};
    a.quads = divisor(ceil_div(a.channels, 4));
    a.count = shape_elements(to) / a.channels * a.quads.value;
    for (int k = 0; k < 3; k++) {
        const int i = k - (3 - with.window.rank);
        a.axes[k] = i < 0 ? Axis{divisor(1), divisor(1), divisor(1), 1, 0}
                          : Axis{divisor(x.dims[1 + i]), divisor(y.dims[1 + i]),
                                 divisor(with.window.stride[i]), with.window.size[i],
                                 with.window.pad_before[i]};
    }
    if ((forward ? spec.output_count : spec.input_count) > 1) {
        a.choice = (forward ? call->outputs : call->inputs)[1];
        a.has_wide_choice = (forward ? spec.outputs : spec.inputs)[1].dtype == DTYPE_I32;
    }
    return launch_over(stream, forward ? pool_kernel : pool_grad_kernel, a.count, a);
}

const KernelImpl cuda_pool = {.name = "CUDA pooling", .launch = pool_launch};
