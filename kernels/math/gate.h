/* The activations that a recurrent cell can have. At a kink the slope is what JAX gives.
 *
 *     X(NAME, its value at x, its slope there, where y is the value) */
#ifndef KERNELS_MATH_GATE_H
#define KERNELS_MATH_GATE_H

#include "kernels/math/elementary.h"

#define SELU_SCALE 1.05070099f
#define SELU_DEPTH 1.75809934f

MATH_INLINE float math_normal_cdf(float x) {
    return 0.5f + 0.5f * math_erf(x * 0.707106781f);
}

MATH_INLINE float math_hard_sigmoid(float x) {
    return math_relu(x + 3, 6) * (1.0f / 6);
}

MATH_INLINE float math_mish_slope(float x) {
    const float t = math_tanh(math_softplus(x));
    return t + x * (1 - t * t) * math_sigmoid(x);
}

#define GATE_FUNCTIONS(X)                                                                          \
    X(LINEAR, x, 1.0f)                                                                             \
    X(TANH, math_tanh(x), (1 + y) * (1 - y))                                                       \
    X(SIGMOID, math_sigmoid(x), (1 - y) * y)                                                       \
    X(RELU, x < 0 ? 0.0f : x, x > 0 ? 1.0f : 0.0f)                                                 \
    X(RELU6, math_relu(x, 6), x > 0 && x < 6 ? 1.0f : 0.0f)                                        \
    X(LEAKY_RELU, x < 0 ? 0.2f * x : x, x < 0 ? 0.2f : 1.0f)                                       \
    X(ELU, x > 0 ? x : math_expm1(x), x > 0 ? 1.0f : y + 1)                                        \
    X(SELU, x > 0 ? SELU_SCALE * x : SELU_DEPTH * math_expm1(x),                                   \
      x > 0 ? SELU_SCALE : y + SELU_DEPTH)                                                         \
    X(GELU, math_normal_cdf(x) * x,                                                                \
      math_normal_cdf(x) + 0.398942280f * x * math_exp(-0.5f * x * x))                             \
    X(SILU, math_sigmoid(x) * x, y + math_sigmoid(x) * (1 - y))                                    \
    X(MISH, math_tanh(math_softplus(x)) * x, math_mish_slope(x))                                   \
    X(HARD_SIGMOID, math_hard_sigmoid(x), fabsf(x) < 3 ? 1.0f / 6 : 0.0f)                          \
    X(HARD_SILU, math_hard_sigmoid(x) * x, math_hard_sigmoid(x) + (fabsf(x) < 3 ? x / 6 : 0.0f))   \
    X(HARD_TANH, x < -1 ? -1.0f : x > 1 ? 1.0f : x, fabsf(x) > 1 ? 0.0f : 1.0f)                    \
    X(SOFTPLUS, math_softplus(x), math_sigmoid(x))                                                 \
    X(SOFTSIGN, x / (1 + fabsf(x)), 1 / ((1 + fabsf(x)) * (1 + fabsf(x))))                         \
    X(EXPONENTIAL, math_exp(x), y)

#define X(name, value, slope) GATE_##name,
typedef enum { GATE_FUNCTIONS(X) GATE_FUNCTION_COUNT } GateFunction;
#undef X

/* With a constant `function`, only its own line is left, and that vectorizes. */
MATH_INLINE float gate_value(GateFunction function, float x) {
#define X(name, value, slope)                                                                      \
    case GATE_##name: return value;
    switch (function) {
        GATE_FUNCTIONS(X)
    default: return x;
    }
#undef X
}

MATH_INLINE float gate_slope(GateFunction function, float x, float y) {
#define X(name, value, slope)                                                                      \
    case GATE_##name: return slope;
    switch (function) {
        GATE_FUNCTIONS(X)
    default: return 1;
    }
#undef X
}

#endif
