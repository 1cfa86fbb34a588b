/* The optimizers' rules for one weight, with Keras's formulas and order of operations.
 *
 *     X(NAME, how many slots it keeps for each weight, its function) */
#ifndef KERNELS_MATH_UPDATE_H
#define KERNELS_MATH_UPDATE_H

#include "kernels/math/elementary.h"

#define UPDATE_RULES(X)                                                                            \
    X(SGD, 0, update_sgd)                                                                          \
    X(MOMENTUM, 1, update_momentum)                                                                \
    X(NESTEROV, 1, update_nesterov)                                                                \
    X(ADAM, 2, update_adam)                                                                        \
    X(AMSGRAD, 3, update_amsgrad)

enum { MAX_SLOTS = 3 };

#define X(name, slots, function) UPDATE_##name,
typedef enum { UPDATE_RULES(X) UPDATE_RULE_COUNT } UpdateRule;
#undef X

typedef struct {
    UpdateRule rule;
    float beta1, beta2; /* beta1 is also SGD's momentum */
    /* 1 - beta, subtracted in double precision as Keras does: in float, 1 - 0.999 is off by 1e-5 */
    float gain1, gain2;
    float epsilon;
    float weight_decay;
    int32_t lazy; /* see OP_UPDATE_ROWS */
} UpdateAttributes;

/* What all weights share in one step. */
typedef struct {
    UpdateAttributes with;
    float rate;
    float corrected_rate; /* with Adam's bias correction */
} UpdateStep;

/* One weight with its slots. Back ends load and store only the slots that the rule keeps. */
typedef struct {
    float weight, slots[MAX_SLOTS];
} UpdateCell;

/* `iteration` counts the updates before this one. */
MATH_INLINE UpdateStep update_begin(UpdateAttributes with, float rate, int32_t iteration) {
    UpdateStep step = {with, rate, rate};
    if (with.rule == UPDATE_ADAM || with.rule == UPDATE_AMSGRAD) {
        float t = (float)iteration + 1;
        step.corrected_rate = rate * sqrtf(1 - powf(with.beta2, t)) / (1 - powf(with.beta1, t));
    }
    return step;
}

/* Comes before every rule, where `weight_decay` is not 0. */
MATH_INLINE float update_decay(const UpdateStep *s, float weight) {
    return weight - weight * s->with.weight_decay * s->rate;
}

MATH_INLINE UpdateCell update_sgd(const UpdateStep *s, UpdateCell c, float gradient) {
    c.weight -= gradient * s->rate;
    return c;
}

MATH_INLINE UpdateCell update_momentum(const UpdateStep *s, UpdateCell c, float gradient) {
    c.slots[0] = c.slots[0] * s->with.beta1 - gradient * s->rate;
    c.weight += c.slots[0];
    return c;
}

MATH_INLINE UpdateCell update_nesterov(const UpdateStep *s, UpdateCell c, float gradient) {
    c.slots[0] = c.slots[0] * s->with.beta1 - gradient * s->rate;
    c.weight += c.slots[0] * s->with.beta1 - gradient * s->rate;
    return c;
}

MATH_INLINE UpdateCell update_moments(const UpdateStep *s, UpdateCell c, float gradient) {
    c.slots[0] += (gradient - c.slots[0]) * s->with.gain1;
    c.slots[1] += (gradient * gradient - c.slots[1]) * s->with.gain2;
    return c;
}

MATH_INLINE UpdateCell update_adam(const UpdateStep *s, UpdateCell c, float gradient) {
    c = update_moments(s, c, gradient);
    c.weight -= c.slots[0] * s->corrected_rate / (sqrtf(c.slots[1]) + s->with.epsilon);
    return c;
}

MATH_INLINE UpdateCell update_amsgrad(const UpdateStep *s, UpdateCell c, float gradient) {
    c = update_moments(s, c, gradient);
    c.slots[2] = math_max(c.slots[2], c.slots[1]);
    c.weight -= c.slots[0] * s->corrected_rate / (sqrtf(c.slots[2]) + s->with.epsilon);
    return c;
}

#endif
