#include "engine/step/schedules.h"

#include <float.h>

/* Keras computes in the type of this number, so it must be written as a float. */
static double initial_rate(Config *c) {
    c->wants_floats = true;
    const double rate = config_number(c, "initial_learning_rate", (double)REQUIRED, 0, INFINITY);
    c->wants_floats = false;
    return rate;
}

static double positive(Config *c, const char *field, double fallback) {
    return config_number(c, field, fallback, FLT_MIN, INFINITY);
}

static Value *over(Graph *g, Value *x, double divisor) {
    return graph_divide(g, x, graph_scalar(g, divisor));
}

/* `from` where `x` is 0, and `to` where it is 1. */
static Value *between(Graph *g, double from, double to, Value *x) {
    return graph_shift(g, graph_scale(g, x, to - from), from);
}

/* Falls from 1 to 0 as `x` goes from 0 to 1. */
static Value *half_cosine(Graph *g, Value *x) {
    return between(g, 0.5, 1, graph_map1(g, FN_COS, graph_scale(g, x, M_PI)));
}

static Value *periods(Graph *g, Config *c, Value *steps) {
    Value *passed = over(g, steps, positive(c, "decay_steps", (double)REQUIRED));
    return config_bool(c, "staircase", false) ? graph_map1(g, FN_FLOOR, passed) : passed;
}

static Value *exponential(Graph *g, Config *c, Value *steps) {
    Value *base = graph_scalar(g, config_number(c, "decay_rate", (double)REQUIRED, 0, INFINITY));
    Value *factor = graph_map2(g, FN_POWER, base, periods(g, c, steps));
    return graph_scale(g, factor, initial_rate(c));
}

static Value *inverse_time(Graph *g, Config *c, Value *steps) {
    Value *rate = graph_scalar(g, initial_rate(c)), *passed = periods(g, c, steps);
    const double decay = config_real(c, "decay_rate", (double)REQUIRED);
    return graph_divide(g, rate, graph_shift(g, graph_scale(g, passed, decay), 1));
}

static Value *piecewise_constant(Graph *g, Config *c, Value *steps) {
    const Numbers ends = config_numbers(c, "boundaries", INT32_MIN, INT32_MAX);
    const Numbers rates = config_numbers(c, "values", 0, INFINITY);
    if (ends.count == 0 || rates.count != ends.count + 1) {
        config_problem(c, "values", "must be one more than the boundaries, and at least two");
        return NULL;
    }
    Value *rate = graph_scalar(g, rates.items[ends.count]);
    for (int i = ends.count - 1; i >= 0; i--) {
        if (i > 0 && ends.items[i - 1] > ends.items[i])
            config_problem(c, "boundaries", "must be in ascending order");
        Value *past = graph_map2(g, FN_INT_LESS, graph_integer(g, (int32_t)ends.items[i]), steps);
        rate = graph_map3(g, FN_WHERE, past, rate, graph_scalar(g, rates.items[i]));
    }
    return rate;
}

static Value *polynomial(Graph *g, Config *c, Value *steps) {
    const double start = initial_rate(c), end = config_real(c, "end_learning_rate", 1e-4);
    Value *one = graph_scalar(g, 1);
    Value *span = graph_scalar(g, positive(c, "decay_steps", (double)REQUIRED));
    if (config_bool(c, "cycle", false)) {
        Value *cycles = graph_map1(g, FN_CEIL, graph_divide(g, steps, span));
        span = graph_multiply(g, span, graph_map2(g, FN_MAXIMUM, cycles, one));
    }
    Value *done = graph_divide(g, graph_map2(g, FN_MINIMUM, steps, span), span);
    Value *power = graph_scalar(g, config_real(c, "power", 1));
    return between(g, end, start, graph_map2(g, FN_POWER, graph_subtract(g, one, done), power));
}

static Value *cosine(Graph *g, Config *c, Value *steps) {
    const double start = initial_rate(c), alpha = config_real(c, "alpha", 0);
    const double span = positive(c, "decay_steps", (double)REQUIRED);
    const double peak = config_number(c, "warmup_target", start, 0, INFINITY);
    double warmup = config_number(c, "warmup_steps", 0, 0, INFINITY);
    if (!config_take(c, "warmup_target")) warmup = 0;

    Value *after = graph_shift(g, steps, -warmup);
    Value *done = over(g, graph_map2(g, FN_MINIMUM, after, graph_scalar(g, span)), span);
    Value *falling = between(g, alpha * peak, peak, half_cosine(g, done));
    if (warmup == 0) return falling;
    return graph_map3(g, FN_WHERE, graph_map2(g, FN_LESS, after, graph_scalar(g, 0)),
                      between(g, start, peak, over(g, steps, warmup)), falling);
}

static Value *cosine_restarts(Graph *g, Config *c, Value *steps) {
    const double start = initial_rate(c), alpha = config_real(c, "alpha", 0);
    const double growth = positive(c, "t_mul", 2), fading = config_real(c, "m_mul", 1);
    Value *passed = over(g, steps, positive(c, "first_decay_steps", (double)REQUIRED));
    Value *restarts = graph_map1(g, FN_FLOOR, passed), *done = graph_subtract(g, passed, restarts);
    if (growth != 1) { /* the periods so far are a geometric series */
        Value *reached = between(g, 1, growth, passed);
        /* The nudge keeps the logarithm's rounding from putting off a restart that is due. */
        const double nudged = (1 + 2 * FLT_EPSILON) / log(growth);
        restarts = graph_map1(g, FN_FLOOR, graph_scale(g, graph_map1(g, FN_LOG, reached), nudged));
        Value *length = graph_map2(g, FN_POWER, graph_scalar(g, growth), restarts);
        done = over(g, graph_shift(g, graph_divide(g, reached, length), -1), growth - 1);
    }
    Value *height = graph_map2(g, FN_POWER, graph_scalar(g, fading), restarts);
    return between(g, alpha * start, start, graph_multiply(g, height, half_cosine(g, done)));
}

typedef struct {
    const char *names;
    Value *(*rate)(Graph *g, Config *c, Value *steps);
} ScheduleClass;

static const ScheduleClass schedules[] = {
    {"ExponentialDecay", exponential},
    {"InverseTimeDecay", inverse_time},
    {"PiecewiseConstantDecay", piecewise_constant},
    {"PolynomialDecay", polynomial},
    {"CosineDecay", cosine},
    {"CosineDecayRestarts", cosine_restarts},
};

const Catalog schedule_catalog = CATALOG("keras.optimizers.schedules", schedules);

Value *schedule_build(Graph *g, Config *optimizer, Value *steps) {
    Config c;
    const ScheduleClass *schedule = config_object(
        optimizer, "learning_rate", config_take(optimizer, "learning_rate"), &schedule_catalog, &c);
    if (!schedule) return NULL;
    Value *rate = schedule->rate(g, &c, steps);
    config_take(&c, "name");
    config_finish(&c);
    return rate;
}
