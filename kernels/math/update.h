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
    X(AMSGRAD, 3, update_amsgrad)                                                                  \
    X(MOMENTS, 2, update_moments)                                                                  \
    X(ADAMAX, 2, update_adamax)                                                                    \
    X(NADAM, 2, update_nadam)                                                                      \
    X(RMSPROP, 1, update_rmsprop)                                                                  \
    X(RMSPROP_MOMENTUM, 2, update_rmsprop_momentum)                                                \
    X(CENTERED, 2, update_centered)                                                                \
    X(CENTERED_MOMENTUM, 3, update_centered_momentum)                                              \
    X(ADAGRAD, 1, update_adagrad)                                                                  \
    X(ADADELTA, 2, update_adadelta)                                                                \
    X(LION, 1, update_lion)                                                                        \
    X(FTRL, 2, update_ftrl)

enum { MAX_SLOTS = 3 };

#define X(name, slots, function) UPDATE_##name,
typedef enum { UPDATE_RULES(X) UPDATE_RULE_COUNT } UpdateRule;
#undef X

typedef struct {
    UpdateRule rule;
    float beta1, beta2; /* they also stand for momentum and for rho */
    /* 1 - beta, subtracted in double precision as Keras does: in float, 1 - 0.999 is off by 1e-5 */
    float gain1, gain2;
    float epsilon;
    float weight_decay;
    int32_t lazy; /* see OP_UPDATE_ROWS */
    struct {
        float power; /* the negative of Keras's `learning_rate_power` */
        float l1, l2, shrinkage, beta;
    } ftrl;
} UpdateAttributes;

/* What all weights share in one step. */
typedef struct {
    UpdateAttributes with;
    float rate;
    float corrected_rate;         /* with the bias correction */
    float of_moment, of_gradient; /* Nadam mixes the two */
} UpdateStep;

/* One weight with its slots. Back ends load and store only the slots that the rule keeps. */
typedef struct {
    float weight, slots[MAX_SLOTS];
} UpdateCell;

/* Nadam's momentum rises towards beta1, and what it lacks shrinks by this factor at each update. */
#define NADAM_DECAY 0.96f

/* `rate` and `iteration` are OP_UPDATE's. */
MATH_INLINE UpdateStep update_begin(UpdateAttributes with, const float *rate, int32_t iteration) {
    UpdateStep step = {with, *rate, *rate, 0, 0};
    const float t = (float)iteration + 1;
    if (with.rule == UPDATE_ADAM || with.rule == UPDATE_AMSGRAD) {
        step.corrected_rate = *rate * sqrtf(1 - powf(with.beta2, t)) / (1 - powf(with.beta1, t));
    } else if (with.rule == UPDATE_ADAMAX) {
        step.corrected_rate = *rate / (1 - powf(with.beta1, t));
    } else if (with.rule == UPDATE_NADAM) {
        const float now = with.beta1 * (1 - 0.5f * powf(NADAM_DECAY, t));
        const float next = with.beta1 * (1 - 0.5f * powf(NADAM_DECAY, t + 1));
        const float correction = sqrtf(1 - powf(with.beta2, t));
        step.of_moment = next / (1 - rate[1] * next);
        step.of_gradient = (1 - now) / (1 - rate[1]);
        /* Its epsilon is added to the corrected root, where Adam's is added to the bare one. */
        step.corrected_rate = *rate * correction;
        step.with.epsilon *= correction;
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

MATH_INLINE UpdateCell update_adamax(const UpdateStep *s, UpdateCell c, float gradient) {
    c.slots[0] += (gradient - c.slots[0]) * s->with.gain1;
    c.slots[1] = math_max(c.slots[1] * s->with.beta2, fabsf(gradient));
    c.weight -= c.slots[0] * s->corrected_rate / (c.slots[1] + s->with.epsilon);
    return c;
}

MATH_INLINE UpdateCell update_nadam(const UpdateStep *s, UpdateCell c, float gradient) {
    c = update_moments(s, c, gradient);
    const float ahead = c.slots[0] * s->of_moment + gradient * s->of_gradient;
    c.weight -= ahead * s->corrected_rate / (sqrtf(c.slots[1]) + s->with.epsilon);
    return c;
}

MATH_INLINE float update_average(const UpdateStep *s, float average, float x) {
    return average * s->with.beta2 + x * s->with.gain2;
}

MATH_INLINE float update_over_root(const UpdateStep *s, float gradient, float square) {
    return gradient * s->rate / sqrtf(square + s->with.epsilon);
}

MATH_INLINE UpdateCell update_rmsprop(const UpdateStep *s, UpdateCell c, float gradient) {
    c.slots[0] = update_average(s, c.slots[0], gradient * gradient);
    c.weight -= update_over_root(s, gradient, c.slots[0]);
    return c;
}

MATH_INLINE UpdateCell update_rmsprop_momentum(const UpdateStep *s, UpdateCell c, float gradient) {
    c.slots[0] = update_average(s, c.slots[0], gradient * gradient);
    c.slots[1] = c.slots[1] * s->with.beta1 + update_over_root(s, gradient, c.slots[0]);
    c.weight -= c.slots[1];
    return c;
}

/* Centred RMSprop, which divides by the gradient's deviation. */
MATH_INLINE UpdateCell update_centered(const UpdateStep *s, UpdateCell c, float gradient) {
    c.slots[0] = update_average(s, c.slots[0], gradient * gradient);
    c.slots[1] = update_average(s, c.slots[1], gradient);
    c.weight -= update_over_root(s, gradient, c.slots[0] - c.slots[1] * c.slots[1]);
    return c;
}

MATH_INLINE UpdateCell update_centered_momentum(const UpdateStep *s, UpdateCell c, float gradient) {
    c.slots[0] = update_average(s, c.slots[0], gradient * gradient);
    c.slots[2] = update_average(s, c.slots[2], gradient);
    const float variance = c.slots[0] - c.slots[2] * c.slots[2];
    c.slots[1] = c.slots[1] * s->with.beta1 + update_over_root(s, gradient, variance);
    c.weight -= c.slots[1];
    return c;
}

MATH_INLINE UpdateCell update_adagrad(const UpdateStep *s, UpdateCell c, float gradient) {
    c.slots[0] += gradient * gradient;
    c.weight -= update_over_root(s, gradient, c.slots[0]);
    return c;
}

MATH_INLINE UpdateCell update_adadelta(const UpdateStep *s, UpdateCell c, float gradient) {
    c.slots[0] = update_average(s, c.slots[0], gradient * gradient);
    const float delta =
        gradient * sqrtf(c.slots[1] + s->with.epsilon) / sqrtf(c.slots[0] + s->with.epsilon);
    c.slots[1] = update_average(s, c.slots[1], delta * delta);
    c.weight -= delta * s->rate;
    return c;
}

MATH_INLINE UpdateCell update_lion(const UpdateStep *s, UpdateCell c, float gradient) {
    const float ahead = c.slots[0] * s->with.beta1 + gradient * s->with.gain1;
    c.weight -= ahead > 0 ? s->rate : ahead < 0 ? -s->rate : ahead;
    c.slots[0] = update_average(s, c.slots[0], gradient);
    return c;
}

MATH_INLINE float update_ftrl_power(const UpdateStep *s, float x) {
    const float power = s->with.ftrl.power;
    return power == 0.5f ? sqrtf(x) : power == 0 ? 1.0f : math_exp(power * math_log(x));
}

MATH_INLINE UpdateCell update_ftrl(const UpdateStep *s, UpdateCell c, float gradient) {
    const float before = update_ftrl_power(s, c.slots[0]), l1 = s->with.ftrl.l1;
    c.slots[0] += gradient * gradient;
    const float after = update_ftrl_power(s, c.slots[0]);
    c.slots[1] += gradient + (2 * s->with.ftrl.shrinkage - (after - before) / s->rate) * c.weight;
    const float quadratic = (after + s->with.ftrl.beta) / s->rate + 2 * s->with.ftrl.l2;
    c.weight = (math_min(math_max(c.slots[1], -l1), l1) - c.slots[1]) / quadratic;
    return c;
}

#endif
