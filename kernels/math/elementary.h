/* Elementary functions of one float, good to a few units in the last place.
 *
 * They have no calls, tables or loops, and work out both sides of every choice, so that a compiler
 * can turn them into vector code, which it cannot do with the C library's. */
#ifndef KERNELS_MATH_ELEMENTARY_H
#define KERNELS_MATH_ELEMENTARY_H

#include <string.h>

#include "kernels/math/inline.h"

/* Unlike fmaxf and fminf, these pass a NaN on, as NumPy does. */
MATH_INLINE float math_max(float a, float b) {
    return a > b || a != a ? a : b;
}

MATH_INLINE float math_min(float a, float b) {
    return a < b || a != a ? a : b;
}

MATH_INLINE float math_relu(float x, float cap) {
    return x < 0 ? 0 : x > cap ? cap : x;
}

/* Rounds toward zero and saturates. A NaN gives INT32_MIN, which no label or id can be. */
MATH_INLINE int32_t math_to_int(float x) {
    return x >= 2147483648.0f ? INT32_MAX : x >= -2147483648.0f ? (int32_t)x : INT32_MIN;
}

MATH_INLINE uint32_t math_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

MATH_INLINE float math_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* For n from -126 to 127. */
MATH_INLINE float math_power_of_two(int32_t n) {
    return math_from_bits(((uint32_t)n + 127) << 23);
}

/* The head has so few bits that its product with any exponent is exact. */
#define MATH_LN2_HEAD 0.693145751953125f
#define MATH_LN2_TAIL 1.42860682e-6f

/* e^x = (1 + fraction) * 2^exponent */
typedef struct {
    float fraction;
    int32_t exponent;
} MathPower;

/* For x from `least` to 89, past which e^x overflows. */
MATH_INLINE MathPower math_exp_parts(float x, float least) {
    x = least > x ? least : x;
    x = 89.0f < x ? 89.0f : x;
    const float rounder = 12582912.0f; /* a sum with 1.5 * 2^23 has no bits after the point */
    const float shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    const float r = x - n * MATH_LN2_HEAD - n * MATH_LN2_TAIL;
    float series = 1.0f / 720 + r * (1.0f / 5040); /* Taylor's, for |r| up to ln(2) / 2 */
    series = 0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * series)));
    const MathPower power = {r + r * r * series,
                             (int32_t)(math_bits(shifted) - math_bits(rounder))};
    return power;
}

MATH_INLINE float math_exp(float x) {
    const MathPower p = math_exp_parts(x, -104.0f);
    const int32_t half = p.exponent >> 1; /* in two steps, to reach 0 and infinity */
    return (1 + p.fraction) * math_power_of_two(half) * math_power_of_two(p.exponent - half);
}

MATH_INLINE float math_expm1(float x) {
    const MathPower p = math_exp_parts(x, -20.0f);
    const float half = math_power_of_two(p.exponent - 1);
    const float far = 2 * (half * p.fraction + (half - 0.5f));
    return p.exponent == 0 ? p.fraction : far;
}

MATH_INLINE float math_log(float x) {
    /* x = (1 + f) * 2^n, with 1 + f between the square roots of 1/2 and of 2. */
    const uint32_t root_half = 0x3f3504f3;
    const float normal = x * (x < 0x1p-126f ? 0x1p23f : 1.0f);
    const uint32_t bits = math_bits(normal) - root_half;
    const float n = (float)((int32_t)bits >> 23) - (x < 0x1p-126f ? 23.0f : 0.0f);
    const float f = math_from_bits((bits & 0x7fffff) + root_half) - 1;
    /* log(1 + f) = 2 atanh(s), and 2s = f - sf, which leaves the exact f as the leading term. */
    const float s = f / (2 + f), z = s * s;
    const float series = z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
    const float y = n * MATH_LN2_HEAD + (f + (n * MATH_LN2_TAIL - s * (f - series)));
    const float edge = x == 0 ? -INFINITY : x < 0 ? NAN : x;
    return ((x > 0) & (x < INFINITY)) ? y : edge;
}

MATH_INLINE float math_log1p(float x) {
    const float sum = 1 + x, lost = (x - (sum - 1)) / sum;
    return math_log(sum) + (lost == lost ? lost : 0.0f);
}

MATH_INLINE float math_tanh(float x) {
    const float size = fabsf(x), e = math_expm1(2 * (10.0f < size ? 10.0f : size));
    return copysignf(e / (e + 2), x);
}

/* The polynomials are least-squares fits at Chebyshev's points: of erf(x) / x - 1 up to 1, and of
 * log(1 - erf(x)) from there to 4, where erf rounds to 1. */
MATH_INLINE float math_erf(float x) {
    const float size = fabsf(x), z = x * x, u = (4.0f < size ? 4.0f : size) - 1;
    float near = 5.18931194e-3f + z * (-8.01885497e-4f + z * 7.88249705e-5f);
    near =
        0.128379166f + z * (-0.376126269f + z * (0.112835975f + z * (-0.0268543288f + z * near)));
    float far = 9.81660523e-3f + u * (-1.7650675e-3f + u * 1.67904428e-4f);
    far = -1.84960552f + u * (-2.63896621f + u * (-0.843126757f + u * (-0.0414619432f + u * far)));
    near = x + x * near;
    far = copysignf(1 - math_exp(far), x);
    return size < 1 ? near : far;
}

MATH_INLINE float math_sigmoid(float x) {
    return 1 / (1 + math_exp(-x));
}

MATH_INLINE float math_softplus(float x) {
    return math_max(x, 0) + math_log1p(math_exp(-fabsf(x)));
}

#endif
