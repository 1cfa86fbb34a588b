/* OP_WARP, OP_HISTOGRAM and OP_LOOKUP. */
#include "kernels/cuda/kernel.cuh"

/* The first two inputs of each. */
struct Images {
    const void *table;
    const int32_t *rows;
    int64_t elements; /* of one image */
    bool bytes;
};

static Images images_of(const Call *call) {
    const Layout &table = call->kernel->spec.inputs[0];
    return {call->inputs[0], (const int32_t *)call->inputs[1], table.shape.dims[1],
            table.dtype == DTYPE_U8};
}

DEVICE float element(const Images &x, int64_t n, int64_t offset) {
    const int64_t at = x.rows[n] * x.elements + offset;
    return x.bytes ? (float)((const uint8_t *)x.table)[at] : ((const float *)x.table)[at];
}

struct Warp {
    Images x;
    const float *maps;
    float *y;
    ImageAxis across, down;
    Divisor height, width; /* of y */
    int64_t channels, pixels;
    int bilinear;
    float fill;
};

KERNEL warp_kernel(const __grid_constant__ Warp a) {
    FOR_GRID(pixel, a.pixels) {
        int64_t n = pixel;
        const float column = (float)take_coordinate(n, a.width);
        const float row = (float)take_coordinate(n, a.height);
        const float x = image_place(a.maps + 6 * n, column, row);
        const float y = image_place(a.maps + 6 * n + 3, column, row);
        int64_t offsets[4];
        float shares[4], taken = 0;
        FOR_LANES(k) {
            const ImageTap across = image_tap(a.across, x, a.bilinear, k % 2);
            const ImageTap down = image_tap(a.down, y, a.bilinear, k / 2);
            offsets[k] = (down.pixel * (a.across.last + (int64_t)1) + across.pixel) * a.channels;
            taken += shares[k] = across.share * down.share;
        }
        for (int64_t c = 0; c < a.channels; c++) {
            float sum = (1 - taken) * a.fill;
            FOR_LANES(k) if (!k || a.bilinear) sum += shares[k] * element(a.x, n, offsets[k] + c);
            a.y[pixel * a.channels + c] = sum;
        }
    }
}

static Status warp_launch(Stream *stream, const Call *call) {
    const WarpAttributes &with = *(const WarpAttributes *)call->kernel->spec.attributes;
    const int64_t *dims = call->kernel->spec.outputs->shape.dims;
    const int64_t pixels = dims[0] * dims[1] * dims[2];
    return launch_over(stream, warp_kernel, pixels,
                       {images_of(call), (const float *)call->inputs[2], (float *)call->outputs[0],
                        image_axis(with.width, with.edge), image_axis(with.height, with.edge),
                        divisor(dims[1]), divisor(dims[2]), dims[3], pixels, with.bilinear,
                        with.edge == EDGE_CONSTANT ? with.fill : 0});
}

struct Histogram {
    Images x;
    float *counts, *totals;
    Divisor channels;
    int64_t planes;
    int32_t bins;
};

/* A block takes one channel of an image. Its atomics add integers, so their order changes no bit.
 */
KERNEL histogram_kernel(const __grid_constant__ Histogram a) {
    __shared__ int counts[MAX_BINS];
    const int64_t channels = a.channels.value;
    for (int64_t plane = blockIdx.x; plane < a.planes; plane += gridDim.x) {
        int64_t n = plane;
        const int64_t c = take_coordinate(n, a.channels);
        for (int bin = threadIdx.x; bin < a.bins; bin += BLOCK) counts[bin] = 0;
        __syncthreads();
        for (int64_t i = threadIdx.x * channels + c; i < a.x.elements; i += BLOCK * channels)
            atomicAdd(&counts[image_bin(element(a.x, n, i), a.bins - 1)], 1);
        __syncthreads();
        for (int bin = threadIdx.x, summed = 0, total = 0; bin < a.bins; bin += BLOCK) {
            while (summed <= bin) total += counts[summed++];
            a.counts[(n * a.bins + bin) * channels + c] = (float)counts[bin];
            a.totals[(n * a.bins + bin) * channels + c] = (float)total;
        }
        __syncthreads();
    }
}

static Status histogram_launch(Stream *stream, const Call *call) {
    const int64_t *dims = call->kernel->spec.outputs->shape.dims, planes = dims[0] * dims[2];
    return launch(stream, histogram_kernel, grid_size(stream, planes),
                  {images_of(call), (float *)call->outputs[0], (float *)call->outputs[1],
                   divisor(dims[2]), planes, (int32_t)dims[1]});
}

struct Lookup {
    Images x;
    const float *tables;
    float *y;
    Divisor elements, channels;
    int64_t count;
    int32_t bins;
};

KERNEL lookup_kernel(const __grid_constant__ Lookup a) {
    FOR_GRID(i, a.count) {
        int64_t n = i, offset = take_coordinate(n, a.elements);
        const int32_t bin = image_bin(element(a.x, n, offset), a.bins - 1);
        const int64_t c = take_coordinate(offset, a.channels);
        a.y[i] = a.tables[(n * a.bins + bin) * a.channels.value + c];
    }
}

static Status lookup_launch(Stream *stream, const Call *call) {
    const Images x = images_of(call);
    const int64_t *dims = call->kernel->spec.inputs[2].shape.dims, count = dims[0] * x.elements;
    return launch_over(stream, lookup_kernel, count,
                       {x, (const float *)call->inputs[2], (float *)call->outputs[0],
                        divisor(x.elements), divisor(dims[2]), count, (int32_t)dims[1]});
}

const KernelImpl cuda_warp = {.name = "CUDA warp", .launch = warp_launch};
const KernelImpl cuda_histogram = {.name = "CUDA histogram", .launch = histogram_launch};
const KernelImpl cuda_lookup = {.name = "CUDA lookup", .launch = lookup_launch};
