/* Elementary functions of one float. */
#ifndef KERNELS_MATH_ELEMENTARY_H
#define KERNELS_MATH_ELEMENTARY_H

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

MATH_INLINE float math_exp(float x) {
    return expf(x);
}

MATH_INLINE float math_expm1(float x) {
    return expm1f(x);
}

MATH_INLINE float math_log(float x) {
    return logf(x);
}

MATH_INLINE float math_log1p(float x) {
    return log1pf(x);
}

MATH_INLINE float math_tanh(float x) {
    return tanhf(x);
}

MATH_INLINE float math_erf(float x) {
    return erff(x);
}

MATH_INLINE float math_sigmoid(float x) {
    return 1 / (1 + math_exp(-x));
}

MATH_INLINE float math_softplus(float x) {
    return math_max(x, 0) + math_log1p(math_exp(-fabsf(x)));
}

#endif
