/* The one table of pointwise functions. Both back ends expand it into their interpreters, so a new
 * function is a line here, a line for its gradient, and a line in the tests' reference.
 *
 *     X(NAME, the arguments' types, the result's member of Lane, an expression in Lanes a, b and c)
 *
 * A truth value is a float, 0 or 1. Integer arithmetic wraps. ROUND takes a tie to the even side.
 */
#ifndef KERNELS_MATH_POINTWISE_H
#define KERNELS_MATH_POINTWISE_H

#include "kernels/math/elementary.h"
#include "kernels/math/library.h"
#include "kernels/math/random.h"

#define BITS(lane) ((uint32_t)(lane).i)

#define POINTWISE_FUNCTIONS(X)                                                                     \
    X(NEGATE, "f", f, -a.f)                                                                        \
    X(ABS, "f", f, fabsf(a.f))                                                                     \
    X(SIGN, "f", f, a.f > 0 ? 1.0f : a.f < 0 ? -1.0f : a.f)                                        \
    X(SQRT, "f", f, sqrtf(a.f))                                                                    \
    X(EXP, "f", f, math_exp(a.f))                                                                  \
    X(EXPM1, "f", f, math_expm1(a.f))                                                              \
    X(LOG, "f", f, math_log(a.f))                                                                  \
    X(LOG1P, "f", f, math_log1p(a.f))                                                              \
    X(TANH, "f", f, math_tanh(a.f))                                                                \
    X(SIGMOID, "f", f, math_sigmoid(a.f))                                                          \
    X(SOFTPLUS, "f", f, math_softplus(a.f))                                                        \
    X(ERF, "f", f, math_erf(a.f))                                                                  \
    X(FLOOR, "f", f, floorf(a.f))                                                                  \
    X(CEIL, "f", f, ceilf(a.f))                                                                    \
    X(ROUND, "f", f, rintf(a.f))                                                                   \
    X(SIN, "f", f, math_sin(a.f))                                                                  \
    X(COS, "f", f, math_cos(a.f))                                                                  \
    X(TAN, "f", f, math_tan(a.f))                                                                  \
    X(ASIN, "f", f, math_asin(a.f))                                                                \
    X(ACOS, "f", f, math_acos(a.f))                                                                \
    X(ATAN, "f", f, math_atan(a.f))                                                                \
    X(SINH, "f", f, math_sinh(a.f))                                                                \
    X(COSH, "f", f, math_cosh(a.f))                                                                \
    X(ASINH, "f", f, math_asinh(a.f))                                                              \
    X(ACOSH, "f", f, math_acosh(a.f))                                                              \
    X(ATANH, "f", f, math_atanh(a.f))                                                              \
    X(ATAN2, "ff", f, math_atan2(a.f, b.f))                                                        \
    X(POWER, "ff", f, math_power(a.f, b.f))                                                        \
    X(REMAINDER, "ff", f, math_remainder(a.f, b.f))                                                \
    X(ADD, "ff", f, a.f + b.f)                                                                     \
    X(SUBTRACT, "ff", f, a.f - b.f)                                                                \
    X(MULTIPLY, "ff", f, (a.f) * (b.f))                                                            \
    X(DIVIDE, "ff", f, a.f / b.f)                                                                  \
    X(MAXIMUM, "ff", f, math_max(a.f, b.f))                                                        \
    X(MINIMUM, "ff", f, math_min(a.f, b.f))                                                        \
    X(EQUAL, "ff", f, a.f == b.f ? 1.0f : 0.0f)                                                    \
    X(LESS, "ff", f, a.f < b.f ? 1.0f : 0.0f)                                                      \
    X(LESS_EQUAL, "ff", f, a.f <= b.f ? 1.0f : 0.0f)                                               \
    X(WHERE, "fff", f, a.f != 0 ? b.f : c.f)                                                       \
    /* (x, cap), and (gradient, the ReLU's output, cap) */                                         \
    X(RELU, "ff", f, math_relu(a.f, b.f))                                                          \
    X(RELU_GRAD, "fff", f, b.f > 0 && b.f < c.f ? a.f : 0.0f)                                      \
    X(TO_FLOAT, "i", f, (float)a.i)                                                                \
    X(TO_INT, "f", i, math_to_int(a.f))                                                            \
    X(INT_ADD, "ii", i, (int32_t)(BITS(a) + BITS(b)))                                              \
    X(INT_SUBTRACT, "ii", i, (int32_t)(BITS(a) - BITS(b)))                                         \
    X(INT_MULTIPLY, "ii", i, (int32_t)(BITS(a) * BITS(b)))                                         \
    X(INT_DIVIDE, "ii", i, math_int_divide(a.i, b.i))                                              \
    X(INT_MAXIMUM, "ii", i, a.i > b.i ? a.i : b.i)                                                 \
    X(INT_MINIMUM, "ii", i, a.i < b.i ? a.i : b.i)                                                 \
    X(INT_REMAINDER, "ii", i, b.i > 0 ? a.i % b.i : 0)                                             \
    X(INT_EQUAL, "ii", f, a.i == b.i ? 1.0f : 0.0f)                                                \
    X(INT_LESS, "ii", f, a.i < b.i ? 1.0f : 0.0f)                                                  \
    X(INT_WHERE, "fii", i, a.f != 0 ? b.i : c.i)                                                   \
    /* (index, key), and (index, count, key) */                                                    \
    X(RANDOM_BITS, "ii", i, (int32_t)random_bits(BITS(a), BITS(b)))                                \
    X(RANDOM_UNIFORM, "ii", f, random_uniform(BITS(a), BITS(b)))                                   \
    X(RANDOM_PERMUTE, "iii", i, (int32_t)random_permute(BITS(a), BITS(b), BITS(c)))

#define X(name, arguments, result, expression) FN_##name,
typedef enum {
    FN_LOAD,     /* input number `immediate.i` */
    FN_CONSTANT, /* `immediate` */
    POINTWISE_FUNCTIONS(X) FN_COUNT
} Fn;
#undef X

#endif
