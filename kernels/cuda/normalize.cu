/* Batch normalization with its activation, its gradient, and softmax. */
#include "kernels/cuda/kernel.cuh"

/* Batch normalization sums over each column and then rewrites it.
 *
 * A block takes a strip of columns, up to a cache line wide, and one slice of the rows. With one
 * slice a single launch does it all. With more, a first launch leaves each slice's sums in scratch
 * memory, and in the second every block merges those of its strip. */
struct Strips {
    int64_t rows, columns;
    int width; /* in quads, and so in threads */
    int slices;
    bool is_first_pass;
    void *partial; /* (slices, quads) sums */
};

/* One thread's part: a quad of columns, in every `row_step`th row. */
struct Share {
    int64_t column, first_row, row_step;
    int count;
    bool writes_columns; /* true for one thread of each quad */
};

DEVICE Share my_share(const Strips &s) {
    const int height = BLOCK / s.width;
    const int64_t column = 4 * ((int64_t)blockIdx.x * s.width + threadIdx.x % s.width);
    const int64_t row = blockIdx.y * height + threadIdx.x / s.width;
    const int count = quad_count(column, s.columns);
    return {count ? column : 0, count ? row : s.rows, s.slices * height, count, row == 0};
}

#define FOR_MY_ROWS(at, s, my)                                                                     \
    _Pragma("unroll 2") for (int64_t at = (my).first_row * (s).columns + (my).column;              \
                             at < (s).rows * (s).columns; at += (my).row_step * (s).columns)

/* The sums over all rows, where `measure` gives those over this thread's. In a first pass there are
 * none yet, and the caller returns. */
template <class Sums, class Measure>
DEVICE Sums sum_columns(const Strips &s, const Share &my, Measure measure) {
    const int height = BLOCK / s.width, my_row = (int)threadIdx.x / s.width;
    const int64_t quads = (s.columns + 3) / 4, quad = my.column / 4;
    Sums *partial = (Sums *)s.partial;
    Sums sums = {};
    if (s.slices == 1 || s.is_first_pass) {
        sums = measure();
    } else if (my.count) {
        for (int slice = my_row; slice < s.slices; slice += height)
            sums = Sums::merge(sums, partial[slice * quads + quad]);
    }
    sums = fold(sums, height, s.width, [](Sums a, Sums b) { return Sums::merge(a, b); });
    if (s.is_first_pass && my_row == 0 && my.count) partial[blockIdx.y * quads + quad] = sums;
    return sums;
}

/* Squares are of distances from the mean, so a large mean costs no digits. */
struct Moments {
    Quad<float> mean, squares;
    float count;

    DEVICE Moments merge(Moments a, Moments b) {
        const float count = a.count + b.count, weight = count > 0 ? b.count / count : 0;
        FOR_LANES(i) {
            const float gap = b.mean[i] - a.mean[i];
            a.mean[i] += gap * weight;
            a.squares[i] += b.squares[i] + gap * (a.count * weight) * gap;
        }
        a.count = count;
        return a;
    }
};

/* The gradient finds the activation's state with these same steps, so the two never disagree. */
struct Scaling {
    Quad<float> mean, inverse_deviation, gamma, beta;

    __device__ __forceinline__ float standardize(int i, float x) const {
        return (x - mean[i]) * inverse_deviation[i];
    }
    __device__ __forceinline__ float apply(int i, float x) const {
        return fmaf(standardize(i, x), gamma[i], beta[i]);
    }
};

struct BatchNorm {
    Strips strips;
    BatchNormAttributes with;
    const float *x, *gamma, *beta, *dy;
    float *mean, *variance;
    float *y, *moving_mean, *moving_variance;
    float *dx, *dgamma, *dbeta;
};

DEVICE Scaling scaling(const BatchNorm &a, const Share &my, Quad<float> mean,
                       Quad<float> variance) {
    FOR_LANES(i) variance[i] = 1 / sqrtf(variance[i] + a.with.epsilon);
    return {mean, variance, load(a.gamma + my.column, my.count),
            load(a.beta + my.column, my.count)};
}

DEVICE void follow(const BatchNorm &a, float *moving, const Quad<float> &batch, int count) {
    Quad<float> values = load(moving, count);
    FOR_LANES(i) values[i] = values[i] * a.with.momentum + batch[i] * a.with.gain;
    store(moving, values, count);
}

KERNEL batch_norm_kernel(const __grid_constant__ BatchNorm a) {
    const Share my = my_share(a.strips);
    const Moments all = sum_columns<Moments>(a.strips, my, [&] {
        Moments m = {};
        FOR_MY_ROWS(at, a.strips, my) m = Moments::merge(m, {load(a.x + at, my.count), {}, 1});
        return m;
    });
    if (a.strips.is_first_pass) return;

    Quad<float> variance;
    FOR_LANES(i) variance[i] = all.squares[i] / (float)a.strips.rows;
    if (my.writes_columns) {
        store(a.mean + my.column, all.mean, my.count);
        store(a.variance + my.column, variance, my.count);
        follow(a, a.moving_mean + my.column, all.mean, my.count);
        follow(a, a.moving_variance + my.column, variance, my.count);
    }
    const Scaling s = scaling(a, my, all.mean, variance);
    FOR_MY_ROWS(at, a.strips, my) {
        Quad<float> y = load(a.x + at, my.count);
        FOR_LANES(i) y[i] = activate(s.apply(i, y[i]), a.with.activation);
        store(a.y + at, y, my.count);
    }
}

struct Gradients {
    Quad<float> gamma, beta;

    DEVICE Gradients merge(Gradients a, Gradients b) {
        FOR_LANES(i) {
            a.gamma[i] += b.gamma[i];
            a.beta[i] += b.beta[i];
        }
        return a;
    }
};

DEVICE float before_activation(float dy, float y, Activation activation) {
    return activation.relu_cap == 0 || (y > 0 && y < activation.relu_cap) ? dy : 0;
}

KERNEL batch_norm_grad_kernel(const __grid_constant__ BatchNorm a) {
    const Share my = my_share(a.strips);
    const Scaling s =
        scaling(a, my, load(a.mean + my.column, my.count), load(a.variance + my.column, my.count));
    const Gradients all = sum_columns<Gradients>(a.strips, my, [&] {
        Gradients sums = {};
        FOR_MY_ROWS(at, a.strips, my) {
            const Quad<float> x = load(a.x + at, my.count), dy = load(a.dy + at, my.count);
            FOR_LANES(i) {
                const float g = before_activation(dy[i], s.apply(i, x[i]), a.with.activation);
                sums.gamma[i] += g * s.standardize(i, x[i]);
                sums.beta[i] += g;
            }
        }
        return sums;
    });
    if (a.strips.is_first_pass) return;

    if (my.writes_columns) {
        store(a.dgamma + my.column, all.gamma, my.count);
        store(a.dbeta + my.column, all.beta, my.count);
    }
    const float per_row = 1 / (float)a.strips.rows;
    FOR_MY_ROWS(at, a.strips, my) {
        const Quad<float> x = load(a.x + at, my.count), dy = load(a.dy + at, my.count);
        Quad<float> dx;
        FOR_LANES(i) {
            const float g = before_activation(dy[i], s.apply(i, x[i]), a.with.activation);
            const float shared = (all.beta[i] + s.standardize(i, x[i]) * all.gamma[i]) * per_row;
            dx[i] = (g - shared) * s.gamma[i] * s.inverse_deviation[i];
        }
        store(a.dx + at, dx, my.count);
    }
}

static int64_t strip_count(const Strips &s) {
    return ceil_div(s.columns, 4 * s.width);
}

static Strips strips_of(const OpSpec &spec) {
    const Shape shape = spec.inputs[0].shape;
    Strips s = {.rows = shape.dims[0], .columns = shape.dims[1]};
    s.width = threads_for(ceil_div(s.columns, 4), 8);
    /* A second launch costs about as much as eight rows for each thread. */
    const int64_t rows_each = ceil_div(s.rows, BLOCK / s.width);
    const int64_t slices = min_i64(min_i64(rows_each / 4, 512), 1024 / strip_count(s));
    s.slices = rows_each > 8 ? (int)max_i64(slices, 1) : 1;
    return s;
}

template <class Sums> static Status batch_norm_prepare(Stream *, Kernel *kernel) {
    const Strips s = strips_of(kernel->spec);
    if (s.slices > 1)
        kernel->scratch_bytes = s.slices * ceil_div(s.columns, 4) * (int64_t)sizeof(Sums);
    return OK;
}

static Status launch_passes(Stream *stream, const Call *call, void (*kernel)(BatchNorm),
                            BatchNorm a) {
    a.with = *(const BatchNormAttributes *)call->kernel->spec.attributes;
    a.strips = strips_of(call->kernel->spec);
    a.strips.partial = call->scratch;
    const dim3 grid((unsigned)strip_count(a.strips), a.strips.slices);
    if (a.strips.slices > 1) {
        BatchNorm first = a;
        first.strips.is_first_pass = true;
        if (Status status = launch(stream, kernel, grid, first)) return status;
    }
    return launch(stream, kernel, grid, a);
}

static Status batch_norm_launch(Stream *stream, const Call *call) {
    float *const *in = (float *const *)call->inputs, *const *out = (float *const *)call->outputs;
    return launch_passes(stream, call, batch_norm_kernel,
                         {.x = in[0],
                          .gamma = in[1],
                          .beta = in[2],
                          .mean = out[1],
                          .variance = out[2],
                          .y = out[0],
                          .moving_mean = out[3],
                          .moving_variance = out[4]});
}

static Status batch_norm_grad_launch(Stream *stream, const Call *call) {
    float *const *in = (float *const *)call->inputs, *const *out = (float *const *)call->outputs;
    return launch_passes(stream, call, batch_norm_grad_kernel,
                         {.x = in[1],
                          .gamma = in[2],
                          .beta = in[3],
                          .dy = in[0],
                          .mean = in[4],
                          .variance = in[5],
                          .dx = out[0],
                          .dgamma = out[1],
                          .dbeta = out[2]});
}

const KernelImpl cuda_batch_norm = {.name = "CUDA batch normalization",
                                    .prepare = batch_norm_prepare<Moments>,
                                    .launch = batch_norm_launch};

const KernelImpl cuda_batch_norm_grad = {.name = "CUDA batch normalization gradient",
                                         .prepare = batch_norm_prepare<Gradients>,
                                         .launch = batch_norm_grad_launch};

/* Softmax, with `width` threads on each row. The later reads of a row come from the cache. */
struct Softmax {
    const float *x;
    float *y;
    int64_t rows, columns;
    int width;
    bool logarithm;
};

KERNEL softmax_kernel(const __grid_constant__ Softmax a) {
    const int height = BLOCK / a.width;
    for (int64_t first = (int64_t)blockIdx.x * height; first < a.rows;
         first += (int64_t)gridDim.x * height) {
        const int64_t row = first + threadIdx.x / a.width, end = (row + 1) * a.columns;
        const int64_t start = row < a.rows ? row * a.columns + threadIdx.x % a.width * 4 : end;

        float top = -INFINITY, sum = 0;
        for (int64_t at = start; at < end; at += 4 * a.width) {
            const Quad<float> x = load(a.x + at, quad_count(at, end));
            FOR_LANES(i) if (at + i < end) top = math_max(top, x[i]);
        }
        top = fold(top, a.width, 1, [](float p, float q) { return math_max(p, q); });
        for (int64_t at = start; at < end; at += 4 * a.width) {
            const Quad<float> x = load(a.x + at, quad_count(at, end));
            FOR_LANES(i) if (at + i < end) sum += math_exp(x[i] - top);
        }
        sum = fold(sum, a.width, 1, [](float p, float q) { return p + q; });
        const float log_sum = math_log(sum);
        for (int64_t at = start; at < end; at += 4 * a.width) {
            Quad<float> y = load(a.x + at, quad_count(at, end));
            FOR_LANES(i) y[i] = a.logarithm ? y[i] - top - log_sum : math_exp(y[i] - top) / sum;
            store(a.y + at, y, quad_count(at, end));
        }
    }
}

static Status softmax_launch(Stream *stream, const Call *call) {
    const OpSpec &spec = call->kernel->spec;
    const int64_t rows = spec.inputs[0].shape.dims[0], columns = spec.inputs[0].shape.dims[1];
    const int width = threads_for(ceil_div(columns, 4), BLOCK);
    return launch(stream, softmax_kernel, grid_size(stream, ceil_div(rows, BLOCK / width)),
                  {(const float *)call->inputs[0], (float *)call->outputs[0], rows, columns, width,
                   ((const SoftmaxAttributes *)spec.attributes)->logarithm != 0});
}

const KernelImpl cuda_softmax = {.name = "CUDA softmax", .launch = softmax_launch};
