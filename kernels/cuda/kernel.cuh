/* What the own kernels share.
 *
 * A thread works on a quad: up to four neighbours along the last axis. Where a quad is whole and
 * aligned it moves in one 16-byte access, and elsewhere an element at a time, so no size needs to
 * divide evenly and alignment changes no bit. Sums are folded in an order that the shapes alone
 * decide, with no atomics.
 *
 * A kernel takes one struct, which __grid_constant__ lets it index without a copy. */
#ifndef KERNELS_CUDA_KERNEL_CUH
#define KERNELS_CUDA_KERNEL_CUH

#include <cuda_runtime.h>
#include <math.h>
#include <string.h>

#include "kernels/cuda/gpu.h"

#define KERNEL static __global__ __launch_bounds__(BLOCK) void
#define DEVICE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define FOR_LANES(i) UNROLLED for (int i = 0; i < 4; i++)

/* Gives each thread of the grid its share of 0..count-1, with neighbours in neighbouring threads.
 */
#define FOR_GRID(i, count)                                                                         \
    for (int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; i < (count);                  \
         i += (int64_t)gridDim.x * blockDim.x)

constexpr int BLOCK = 256, WARP = 32;

/* Launching */

/* Enough blocks to fill the card several times over. Kernels loop over the rest. */
static inline unsigned grid_size(const Stream *stream, int64_t blocks) {
    return (unsigned)min_i64(blocks, (int64_t)gpu_of(stream)->processors * 32);
}

template <class Arguments>
static Status launch(Stream *stream, void (*kernel)(Arguments), dim3 grid, Arguments arguments,
                     int block = BLOCK, size_t shared_bytes = 0) {
    void *pointers[] = {&arguments};
    return CUDA(cudaLaunchKernel, kernel, grid, dim3(block), pointers, shared_bytes,
                gpu_stream(stream)->queue);
}

/* For a kernel that is one FOR_GRID. */
template <class Arguments>
static Status launch_over(Stream *stream, void (*kernel)(Arguments), int64_t count,
                          Arguments arguments) {
    return launch(stream, kernel, grid_size(stream, ceil_div(count, BLOCK)), arguments);
}

/* The least power of two that reaches `count`, or `limit`, which is one too. */
static inline int threads_for(int64_t count, int limit) {
    int threads = 1;
    while (threads < count && threads < limit) threads *= 2;
    return threads;
}

/* Division, which a GPU has no instruction for, as a multiplication and a shift */

struct Divisor {
    int64_t value;
    uint64_t multiplier;
    int shift;
};

static inline Divisor divisor(int64_t value) {
    int shift = 0;
    while ((uint64_t)1 << shift < (uint64_t)value) shift++;
    const unsigned __int128 excess = ((uint64_t)1 << shift) - (uint64_t)value;
    return {value, (uint64_t)((excess << 64) / (uint64_t)value) + 1, shift};
}

/* For n >= 0. */
DEVICE int64_t quotient(int64_t n, const Divisor &d) {
    return (int64_t)((__umul64hi((uint64_t)n, d.multiplier) + (uint64_t)n) >> d.shift);
}

/* Takes the fastest coordinate off a row-major index. */
DEVICE int64_t take_coordinate(int64_t &index, const Divisor &size) {
    const int64_t rest = quotient(index, size), coordinate = index - rest * size.value;
    index = rest;
    return coordinate;
}

/* Quads */

template <class T> struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Quad {
    T lanes[4];
    __device__ __forceinline__ T &operator[](int i) {
        return lanes[i];
    }
    __device__ __forceinline__ const T &operator[](int i) const {
        return lanes[i];
    }
};

/* How many elements the quad at `start` has, along an axis of `size`. */
DEVICE int quad_count(int64_t start, int64_t size) {
    return size - start >= 4 ? 4 : size > start ? (int)(size - start) : 0;
}

template <class T> DEVICE bool is_whole(const T *first, int count, int64_t stride) {
    return count == 4 && stride == 1 && (uintptr_t)first % alignof(Quad<T>) == 0;
}

/* Lanes past `count` are zero. */
template <class T> DEVICE Quad<T> load(const T *first, int count, int64_t stride = 1) {
    if (is_whole(first, count, stride)) return *(const Quad<T> *)first;
    Quad<T> quad = {};
    FOR_LANES(i) if (i < count) quad[i] = first[i * stride];
    return quad;
}

template <class T> DEVICE void store(T *first, const Quad<T> &quad, int count, int64_t stride = 1) {
    if (is_whole(first, count, stride)) {
        *(Quad<T> *)first = quad;
        return;
    }
    FOR_LANES(i) if (i < count) first[i * stride] = quad[i];
}

DEVICE float activate(float y, Activation activation) {
    return activation.relu_cap != 0 ? math_relu(y, activation.relu_cap) : y;
}

/* Folding across threads. The whole block must call these together. */

/* The value of the thread whose number differs from this one's in `bit`. */
template <class T> DEVICE T exchange(T value, int bit) {
    if (bit < WARP) {
        int words[sizeof(T) / sizeof(int)];
        memcpy(words, &value, sizeof value);
        UNROLLED for (int &word : words) word = __shfl_xor_sync(0xffffffff, word, bit);
        memcpy(&value, words, sizeof value);
        return value;
    }
    __shared__ T cells[BLOCK];
    cells[threadIdx.x] = value;
    __syncthreads();
    value = cells[threadIdx.x ^ bit];
    __syncthreads();
    return value;
}

/* Merges the values of `count` threads that are `stride` apart, both being powers of two. Each of
 * them gets the very same result. */
template <class T, class Merge> DEVICE T fold(T value, int count, int stride, Merge merge) {
    for (int bit = stride; bit < stride * count; bit *= 2) {
        const T other = exchange(value, bit);
        const bool is_second = threadIdx.x & bit;
        const T first = is_second ? other : value, second = is_second ? value : other;
        value = merge(first, second);
    }
    return value;
}

#endif
