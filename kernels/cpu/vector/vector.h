/* The files of this folder are compiled once for each instruction set, with ISA set to its name.
 * This header gives them that set's widest vector. C's operators work on it lane by lane. */
#ifndef KERNELS_CPU_VECTOR_VECTOR_H
#define KERNELS_CPU_VECTOR_VECTOR_H

#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels/cpu/backend.h"

/* Each name that leaves its file goes through this, so that the builds can be linked together. */
#define PER_ISA(name) JOIN_EXPANDED(name, ISA)
#define JOIN_EXPANDED(name, isa) JOIN(name, isa)
#define JOIN(name, isa) name##_##isa

/* A call with constant arguments makes a copy of the function that is specialized for them. */
#define INLINE static inline __attribute__((always_inline))
/* A loop of constant length, written out so that the arrays it indexes can live in registers. */
#define FOR_UNROLLED(i, count) _Pragma("GCC unroll 16") for (int64_t i = 0; (i) < (count); (i)++)

#define FOUR_LANES(f, x, i) f(x, i), f(x, (i) + 1), f(x, (i) + 2), f(x, (i) + 3)
#define EIGHT_LANES(f, x, i) FOUR_LANES(f, x, i), FOUR_LANES(f, x, (i) + 4)
#if defined __AVX512F__
#define LANES 16
#define EACH_LANE(f, x) EIGHT_LANES(f, x, 0), EIGHT_LANES(f, x, 8)
#elif defined __AVX2__
#define LANES 8
#define EACH_LANE(f, x) EIGHT_LANES(f, x, 0)
#else
#define LANES 4
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0)
#endif

enum { CACHE_LINE = 64 }; /* bytes */

typedef float Vec __attribute__((vector_size(LANES * 4)));
typedef int32_t IntVec __attribute__((vector_size(LANES * 4))); /* a comparison gives 0 or -1 */
typedef uint8_t ByteVec __attribute__((vector_size(LANES)));

#define LANE_SAME(x, i) (x)
#define LANE_PLUS(x, i) ((x) + (i))
#define LANE_ACROSS(distance, i) ((i) ^ ((distance) % LANES))
#define LANE_ZIPPED(from, i) ((from) + (i) / 2 + (i) % 2 * LANES)

#define LANE_NUMBERS ((IntVec){EACH_LANE(LANE_PLUS, 0)})
/* Swaps the lanes that are `distance` apart, which is a constant power of two. */
#define VEC_SWAP(v, distance) __builtin_shufflevector(v, v, EACH_LANE(LANE_ACROSS, distance))

INLINE Vec vec_splat(float x) {
    return (Vec){EACH_LANE(LANE_SAME, x)};
}

INLINE IntVec vec_splat_int(int32_t x) {
    return (IntVec){EACH_LANE(LANE_SAME, x)};
}

/* How many lanes hold the next of `remaining` elements. */
INLINE int vec_count(int64_t remaining) {
    return remaining < LANES ? (int)remaining : LANES;
}

INLINE Vec vec_load(const void *from) {
    Vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void vec_store(void *to, Vec v) {
    memcpy(to, &v, sizeof v);
}

/* Touches only the first `count` elements, 1 to LANES. The other lanes are 0. */
INLINE Vec vec_load_first(const void *from, int count) {
    if (__builtin_expect(count == LANES, 1)) return vec_load(from);
#if LANES == 16
    return _mm512_maskz_loadu_ps((__mmask16)((1U << count) - 1), from);
#elif LANES == 8
    return _mm256_maskload_ps(from, (__m256i)(LANE_NUMBERS < count));
#else
    const Lane *x = from;
    return (Vec){x[0].f, count > 1 ? x[1].f : 0, count > 2 ? x[2].f : 0, 0};
#endif
}

INLINE void vec_store_first(void *to, Vec v, int count) {
    if (__builtin_expect(count == LANES, 1)) {
        vec_store(to, v);
        return;
    }
#if LANES == 16
    _mm512_mask_storeu_ps(to, (__mmask16)((1U << count) - 1), v);
#elif LANES == 8
    _mm256_maskstore_ps(to, (__m256i)(LANE_NUMBERS < count), v);
#else
    Lane *y = to;
    y[0].f = v[0];
    if (count > 1) y[1].f = v[1];
    if (count > 2) y[2].f = v[2];
#endif
}

INLINE IntVec vec_load_bytes(const uint8_t *from, int count) {
#if LANES == 16
    return (IntVec)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((__mmask16)((1U << count) - 1), from));
#else
    ByteVec bytes = {0};
    if (count == LANES)
        memcpy(&bytes, from, LANES);
    else
        memcpy(&bytes, from, (size_t)count);
    return __builtin_convertvector(bytes, IntVec);
#endif
}

INLINE void vec_store_bytes(uint8_t *to, IntVec v, int count) {
    const ByteVec bytes = __builtin_convertvector(v, ByteVec);
    if (count == LANES)
        memcpy(to, &bytes, LANES);
    else
        memcpy(to, &bytes, (size_t)count);
}

INLINE Vec vec_select(IntVec condition, Vec yes, Vec no) {
    return (Vec)((condition & (IntVec)yes) | (~condition & (IntVec)no));
}

INLINE bool vec_any(IntVec condition) {
#if LANES == 16
    return _mm512_test_epi32_mask((__m512i)condition, (__m512i)condition);
#elif LANES == 8
    return _mm256_movemask_ps((__m256)condition);
#else
    return condition[0] | condition[1] | condition[2] | condition[3];
#endif
}

/* a * b + c, rounded the same way wherever it is written, which the compiler does not promise. */
INLINE Vec vec_fma(Vec a, Vec b, Vec c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

/* These two give `b` if either is a NaN. */
INLINE Vec vec_greater(Vec a, Vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return vec_select(a > b, a, b);
#endif
}

INLINE Vec vec_lesser(Vec a, Vec b) {
#if LANES == 16
    return _mm512_min_ps(a, b);
#elif LANES == 8
    return _mm256_min_ps(a, b);
#else
    return vec_select(a < b, a, b);
#endif
}

/* What an Activation does. */
INLINE Vec vec_activate(Vec x, float relu_cap) {
    return relu_cap == 0 ? x : vec_lesser(vec_splat(relu_cap), vec_greater((Vec){0}, x));
}

/* Leaves in every lane of `v` what `combine` makes of all its lanes. */
#define VEC_FOLD(v, combine)                                                                       \
    do {                                                                                           \
        if (LANES > 8) (v) = combine(v, VEC_SWAP(v, 8));                                           \
        if (LANES > 4) (v) = combine(v, VEC_SWAP(v, 4));                                           \
        (v) = combine(v, VEC_SWAP(v, 2));                                                          \
        (v) = combine(v, VEC_SWAP(v, 1));                                                          \
    } while (0)

INLINE Vec vec_add(Vec a, Vec b) {
    return a + b;
}

INLINE void vec_transpose(Vec rows[LANES]) {
    FOR_UNROLLED (round, __builtin_ctz(LANES)) {
        Vec zipped[LANES];
        FOR_UNROLLED (i, LANES / 2) {
            const Vec a = rows[i], b = rows[i + LANES / 2];
            zipped[2 * i] = __builtin_shufflevector(a, b, EACH_LANE(LANE_ZIPPED, 0));
            zipped[2 * i + 1] = __builtin_shufflevector(a, b, EACH_LANE(LANE_ZIPPED, LANES / 2));
        }
        FOR_UNROLLED (i, LANES) rows[i] = zipped[i];
    }
}

/* A matrix of 4-byte elements. Its strides are in elements. */
typedef struct {
    const void *first;
    int64_t row_stride, column_stride;
} Matrix;

/* Copies `rows` by `columns` of a matrix with any strides to rows that are `to_stride` apart. */
#define matrix_copy PER_ISA(matrix_copy)
void matrix_copy(void *to, int64_t to_stride, Matrix from, int64_t rows, int64_t columns);

#endif
