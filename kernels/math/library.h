/* Rarer functions, which run one element at a time. Most come from the C library. */
#ifndef KERNELS_MATH_LIBRARY_H
#define KERNELS_MATH_LIBRARY_H

#include "kernels/math/elementary.h"

/* On a GPU they are calls, as a copy for each lane would bloat the kernels that run programs. */
#ifdef __CUDACC__
#define MATH_CALLED [[maybe_unused]] static __host__ __device__ __attribute__((noinline))
#else
#define MATH_CALLED MATH_INLINE
#endif

#define X(name)                                                                                    \
    MATH_CALLED float math_##name(float x) {                                                       \
        return name##f(x);                                                                         \
    }
X(asin)
X(acos)
X(atan)
X(sinh)
X(cosh)
X(asinh)
X(acosh)
X(atanh)
#undef X

/* The 64 bits that start `shift` bits into `high`. */
MATH_INLINE uint64_t math_window(uint64_t high, uint64_t low, uint32_t shift) {
    return high << shift | low >> 1 >> (63 - shift);
}

/* What |x| / 2 pi has after the point, in 64 bits, for |x| of 1/2 or more. The exponent picks the
 * bits of 1 / 2 pi that matter. CUDA's own sine does this with a table in slow local memory. */
MATH_INLINE uint64_t math_turns(float x) {
    const uint64_t w1 = 0x28be60db9391054a, w2 = 0x7f09d5f47d4d3770, w3 = 0x36d8a5664f10e410,
                   w4 = 0x7f9458eaf7aef158;
    const uint64_t digits = (math_bits(x) & 0x7fffff) | 0x800000;
    const uint32_t place = (math_bits(x) >> 23 & 255) - 150 + 64, word = place / 64;
    const uint64_t a = word == 0   ? 0
                       : word == 1 ? w1
                                   : w2,
                   b = word == 0   ? w1
                       : word == 1 ? w2
                                   : w3;
    const uint64_t c = word == 0 ? w2 : word == 1 ? w3 : w4;
    return digits * math_window(a, b, place % 64) +
           (digits * (math_window(b, c, place % 64) >> 32) >> 32);
}

/* sin(|x| + quarters * pi / 2), by Taylor's series around the nearest quarter turn. */
MATH_CALLED float math_wave(float x, uint32_t quarters) {
    float r = fabsf(x);
    if (r > 0.75f) {
        const uint64_t turns = math_turns(x), nearest = (turns + (1ULL << 61)) >> 62;
        r = r < INFINITY ? (float)(int64_t)(turns - (nearest << 62)) * (6.28318531f * 0x1p-64f)
                         : NAN;
        quarters += (uint32_t)nearest;
    }
    const float z = r * r;
    const float odd = -1.0f / 6 + z * (1.0f / 120 + z * (-1.0f / 5040 + z * (1.0f / 362880)));
    const float even = 1.0f / 24 + z * (-1.0f / 720 + z * (1.0f / 40320 + z * (-1.0f / 3628800)));
    const float y = quarters & 1 ? 1 + z * (-0.5f + z * even) : r + r * z * odd;
    return quarters & 2 ? -y : y;
}

MATH_INLINE float math_sin(float x) {
    return math_wave(x, math_bits(x) >> 31 << 1);
}

MATH_INLINE float math_cos(float x) {
    return math_wave(x, 1);
}

MATH_INLINE float math_tan(float x) {
    return math_sin(x) / math_cos(x);
}

MATH_CALLED float math_atan2(float y, float x) {
    return atan2f(y, x);
}

MATH_CALLED float math_power(float x, float y) {
    return powf(x, y);
}

/* With the divisor's sign, as in Python. */
MATH_CALLED float math_remainder(float a, float b) {
    const float rest = fmodf(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* Rounds down, as Python does. Division by 0 gives 0. */
MATH_CALLED int32_t math_int_divide(int32_t a, int32_t b) {
    if (b == 0 || b == -1) return (int32_t)((uint32_t)a * (uint32_t)b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

#endif
