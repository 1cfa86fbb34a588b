/* Kernels that mostly move data: gathering rows, and what goes around a library's product or
 * convolution. */
#include <cuda_fp16.h>

#include "kernels/cuda/kernel.cuh"

/* Gathering */

struct Gather {
    const void *table;
    const int32_t *rows;
    Lane *y;
    Divisor quads; /* of a row */
    int64_t width, count;
    bool to_int;
};

struct Half {
    uint16_t bits;
};

struct Truth {
    uint8_t byte;
};

template <class T> DEVICE T number(T stored) {
    return stored;
}

DEVICE float number(Half stored) {
    return __half2float(__half_raw{stored.bits});
}

DEVICE int32_t number(Truth stored) {
    return stored.byte != 0;
}

/* A double holds every value that is in range exactly. */
template <class T> DEVICE int32_t saturate(T value) {
    const double x = (double)value;
    return x >= INT32_MAX ? INT32_MAX : x >= INT32_MIN ? (int32_t)x : INT32_MIN;
}

template <class Stored> KERNEL gather_kernel(const __grid_constant__ Gather a) {
    FOR_GRID(index, a.count) {
        int64_t row = index;
        const int64_t column = 4 * take_coordinate(row, a.quads);
        const int count = quad_count(column, a.width);
        const Quad<Stored> x =
            load((const Stored *)a.table + a.rows[row] * a.width + column, count);
        Quad<Lane> y;
        if (a.to_int) {
            FOR_LANES(i) y[i].i = saturate(number(x[i]));
        } else {
            FOR_LANES(i) y[i].f = (float)number(x[i]);
        }
        store(a.y + row * a.width + column, y, count);
    }
}

using GatherKernel = void (*)(Gather);

static GatherKernel gather_from(DType dtype) {
    switch (dtype) {
    case DTYPE_F32: return gather_kernel<float>;
    case DTYPE_I32: return gather_kernel<int32_t>;
    case DTYPE_F64: return gather_kernel<double>;
    case DTYPE_F16: return gather_kernel<Half>;
    case DTYPE_I8: return gather_kernel<int8_t>;
    case DTYPE_I16: return gather_kernel<int16_t>;
    case DTYPE_I64: return gather_kernel<int64_t>;
    case DTYPE_U8: return gather_kernel<uint8_t>;
    case DTYPE_U16: return gather_kernel<uint16_t>;
    case DTYPE_U32: return gather_kernel<uint32_t>;
    case DTYPE_U64: return gather_kernel<uint64_t>;
    case DTYPE_BOOL: return gather_kernel<Truth>;
    case DTYPE_INDEX:
    case DTYPE_STRING: break;
    }
    return nullptr;
}

static bool gather_supports(const Device *, const OpSpec *spec) {
    return gather_from(spec->inputs[0].dtype);
}

static Status gather_launch(Stream *stream, const Call *call) {
    const OpSpec &spec = call->kernel->spec;
    const int64_t width = spec.outputs[0].shape.dims[1], quads = ceil_div(width, 4);
    const int64_t count = spec.outputs[0].shape.dims[0] * quads;
    return launch_over(stream, gather_from(spec.inputs[0].dtype), count,
                       {call->inputs[0], (const int32_t *)call->inputs[1], (Lane *)call->outputs[0],
                        divisor(quads), width, count, spec.outputs[0].dtype == DTYPE_I32});
}

const KernelImpl cuda_gather = {
    .name = "CUDA gather", .supports = gather_supports, .launch = gather_launch};

/* Transposing, a tile at a time, so that both reads and writes are coalesced */

struct Transpose {
    float *to;
    const float *from;
    int64_t rows, columns, tiles;
    Divisor tiles_across;
};

KERNEL transpose_kernel(const __grid_constant__ Transpose a) {
    __shared__ float tile[WARP][WARP + 1]; /* The odd width spreads a column over all banks. */
    const int lane = threadIdx.x % WARP;
    for (int64_t index = blockIdx.x; index < a.tiles; index += gridDim.x) {
        int64_t top = index;
        const int64_t left = take_coordinate(top, a.tiles_across) * WARP;
        top *= WARP;
        for (int i = threadIdx.x / WARP; i < WARP; i += BLOCK / WARP)
            if (top + i < a.rows && left + lane < a.columns)
                tile[i][lane] = a.from[(top + i) * a.columns + left + lane];
        __syncthreads();
        for (int i = threadIdx.x / WARP; i < WARP; i += BLOCK / WARP)
            if (left + i < a.columns && top + lane < a.rows)
                a.to[(left + i) * a.rows + top + lane] = tile[lane][i];
        __syncthreads();
    }
}

Status launch_transpose(Stream *stream, float *to, const float *from, int64_t rows,
                        int64_t columns) {
    const int64_t across = ceil_div(columns, WARP), tiles = across * ceil_div(rows, WARP);
    return launch(stream, transpose_kernel, grid_size(stream, tiles),
                  {to, from, rows, columns, tiles, divisor(across)});
}

/* Bias and activation */

struct Epilogue {
    float *y;
    const float *bias; /* may be NULL */
    Divisor quads;     /* of a row */
    int64_t width, count;
    Activation activation;
};

KERNEL epilogue_kernel(const __grid_constant__ Epilogue a) {
    FOR_GRID(index, a.count) {
        int64_t row = index;
        const int64_t column = 4 * take_coordinate(row, a.quads);
        const int count = quad_count(column, a.width);
        Quad<float> y = load(a.y + row * a.width + column, count);
        const Quad<float> bias = a.bias ? load(a.bias + column, count) : Quad<float>{};
        FOR_LANES(i) y[i] = activate(y[i] + bias[i], a.activation);
        store(a.y + row * a.width + column, y, count);
    }
}

Status launch_epilogue(Stream *stream, const Call *call, Activation activation) {
    const OpSpec &spec = call->kernel->spec;
    const float *bias = spec.input_count > 2 ? (const float *)call->inputs[2] : nullptr;
    if (!bias && activation.relu_cap == 0) return OK;
    const Shape shape = spec.outputs[0].shape;
    const int64_t width = shape.dims[shape.rank - 1], quads = ceil_div(width, 4);
    const int64_t count = shape_elements(shape) / width * quads;
    return launch_over(stream, epilogue_kernel, count,
                       {(float *)call->outputs[0], bias, divisor(quads), width, count, activation});
}
