#include <inttypes.h>

#include "engine/step/augment.h"
#include "engine/step/score.h"

static Value *negate(Graph *g, Value *x) {
    return graph_map1(g, FN_NEGATE, x);
}

static Value *at_least(Graph *g, Value *x, double least) {
    return graph_map2(g, FN_MAXIMUM, x, graph_scalar(g, least));
}

static Value *clip_to(Graph *g, Value *p, double most) {
    return graph_map2(g, FN_MINIMUM, at_least(g, p, KERAS_EPSILON), graph_scalar(g, most));
}

static Value *clip_probability(Graph *g, Value *p) {
    return clip_to(g, p, 1 - KERAS_EPSILON);
}

static Value *raised(Graph *g, Value *x, double power) {
    if (power == 0) return graph_scalar(g, 1);
    return power == 2 ? score_square(g, x) : graph_map2(g, FN_POWER, x, graph_scalar(g, power));
}

static Terms last_axis_mean(Score *s, Pair p, Value *values) {
    return terms_mean(s->g, values, p.shape.rank - 1);
}

/* Regression */

static Value *error_of(Graph *g, Pair p) {
    return graph_subtract(g, p.prediction, p.target);
}

static Terms mean_squared_error(Score *s) {
    const Pair p = score_pair(s);
    return last_axis_mean(s, p, score_square(s->g, error_of(s->g, p)));
}

static Terms mean_absolute_error(Score *s) {
    const Pair p = score_pair(s);
    return last_axis_mean(s, p, graph_map1(s->g, FN_ABS, error_of(s->g, p)));
}

static Terms mean_absolute_percentage_error(Score *s) {
    Graph *g = s->g;
    const Pair p = score_pair(s);
    Value *size = at_least(g, graph_map1(g, FN_ABS, p.target), KERAS_EPSILON);
    Value *share = graph_divide(g, graph_map1(g, FN_ABS, error_of(g, p)), size);
    return last_axis_mean(s, p, graph_scale(g, share, 100));
}

static Terms mean_squared_logarithmic_error(Score *s) {
    Graph *g = s->g;
    Pair p = score_pair(s);
    p.prediction = graph_map1(g, FN_LOG1P, at_least(g, p.prediction, KERAS_EPSILON));
    p.target = graph_map1(g, FN_LOG1P, at_least(g, p.target, KERAS_EPSILON));
    return last_axis_mean(s, p, score_square(g, error_of(g, p)));
}

static Terms huber(Score *s) {
    Graph *g = s->g;
    const Pair p = score_pair(s);
    const double delta = config_real(s->config, "delta", 1);
    Value *error = error_of(g, p), *size = graph_map1(g, FN_ABS, error);
    Value *is_near = graph_map2(g, FN_LESS_EQUAL, size, graph_scalar(g, delta));
    Value *near = graph_scale(g, score_square(g, error), 0.5);
    Value *far = graph_scale(g, graph_shift(g, size, -delta / 2), delta);
    return last_axis_mean(s, p, graph_map3(g, FN_WHERE, is_near, near, far));
}

Terms score_log_cosh(Score *s) {
    Graph *g = s->g;
    const Pair p = score_pair(s);
    Value *error = error_of(g, p), *rest = graph_map1(g, FN_SOFTPLUS, graph_scale(g, error, -2));
    return last_axis_mean(s, p, graph_shift(g, graph_add(g, error, rest), -M_LN2));
}

Terms score_cosine_similarity(Score *s) {
    Graph *g = s->g;
    const Pair p = score_pair(s);
    const int axis = config_axis(g, s->config, "axis", -1, p.shape.rank);
    Value *prediction = unit_length(g, p.prediction, 1U << axis, KERAS_EPSILON);
    Value *target = unit_length(g, p.target, 1U << axis, KERAS_EPSILON);
    return (Terms){.values = graph_multiply(g, prediction, target), .summed = 1U << axis};
}

static Terms cosine_loss(Score *s) {
    Terms terms = score_cosine_similarity(s);
    terms.values = negate(s->g, terms.values);
    return terms;
}

/* Hinges */

/* Targets of 0 and 1 stand for -1 and 1, if the batch has no others. */
static Value *margin_missed(Graph *g, Pair p) {
    Value *is_bit = graph_add(g, graph_map2(g, FN_EQUAL, p.target, graph_scalar(g, 0)),
                              graph_map2(g, FN_EQUAL, p.target, graph_scalar(g, 1)));
    Value *all_bits = graph_reduce(g, REDUCE_MIN, is_bit, ALL_AXES, false);
    Value *sign = graph_map3(g, FN_WHERE, graph_sum_ranks(g, score_one_minus(g, all_bits)),
                             p.target, graph_shift(g, graph_scale(g, p.target, 2), -1));
    return at_least(g, score_one_minus(g, graph_multiply(g, sign, p.prediction)), 0);
}

static Terms hinge(Score *s) {
    const Pair p = score_pair(s);
    return last_axis_mean(s, p, margin_missed(s->g, p));
}

static Terms squared_hinge(Score *s) {
    const Pair p = score_pair(s);
    return last_axis_mean(s, p, score_square(s->g, margin_missed(s->g, p)));
}

static Terms categorical_hinge(Score *s) {
    Graph *g = s->g;
    const Pair p = score_pair(s);
    const unsigned last = 1U << (p.shape.rank - 1);
    Value *right = graph_multiply(g, p.target, p.prediction);
    Value *wrong = graph_multiply(g, score_one_minus(g, p.target), p.prediction);
    Value *lead = graph_subtract(g, graph_reduce(g, REDUCE_SUM, right, last, true),
                                 graph_reduce(g, REDUCE_MAX, wrong, last, true));
    return (Terms){.values = at_least(g, score_one_minus(g, lead), 0), .summed = last};
}

/* Overlaps */

/* 1 - both / (both + the weighted parts that only one of the two has). */
static Terms overlap(Score *s, double of_both, double of_missed, double of_extra) {
    Graph *g = s->g;
    const Pair p = score_same_shapes(s, "targets of that shape");
    const unsigned axes = config_take(s->config, "axis")
                              ? config_axes(g, s->config, "axis", 0, p.shape.rank)
                              : ALL_AXES;
    Value *product = graph_multiply(g, p.target, p.prediction);
    Value *common = graph_scale(g, product, of_both);
    Value *missed = graph_scale(g, graph_subtract(g, p.target, product), of_missed);
    Value *extra = graph_scale(g, graph_subtract(g, p.prediction, product), of_extra);
    Value *either = graph_add(g, common, graph_add(g, missed, extra));
    common = graph_reduce(g, REDUCE_SUM, common, axes, false);
    either = graph_reduce(g, REDUCE_SUM, either, axes, false);
    if (axes & 1) {
        common = graph_sum_ranks(g, common);
        either = graph_sum_ranks(g, either);
    }
    Value *share = graph_divide(g, common, graph_shift(g, either, KERAS_EPSILON));
    return (Terms){.values = score_one_minus(g, share), .of_batch = axes & 1};
}

static Terms dice(Score *s) {
    return overlap(s, 2, 1, 1);
}

static Terms tversky(Score *s) {
    const double alpha = config_real(s->config, "alpha", 0.5);
    return overlap(s, 1, alpha, config_real(s->config, "beta", 0.5));
}

/* Probabilities */

static Terms kl_divergence(Score *s) {
    Graph *g = s->g;
    const Pair p = score_pair(s);
    Value *target = clip_to(g, p.target, 1);
    Value *logs = graph_map1(g, FN_LOG, graph_divide(g, target, clip_to(g, p.prediction, 1)));
    return (Terms){.values = graph_multiply(g, target, logs), .summed = 1U << (p.shape.rank - 1)};
}

static Terms poisson(Score *s) {
    Graph *g = s->g;
    const Pair p = score_pair(s);
    Value *logs = graph_map1(g, FN_LOG, graph_shift(g, p.prediction, KERAS_EPSILON));
    return last_axis_mean(s, p, graph_subtract(g, p.prediction, graph_multiply(g, p.target, logs)));
}

static double read_smoothing(Score *s) {
    return config_number(s->config, "label_smoothing", 0, 0, 1);
}

static Value *smooth(Score *s, Value *target, double amount, int64_t classes) {
    if (amount == 0) return target;
    return graph_shift(s->g, graph_scale(s->g, target, 1 - amount), amount / (double)classes);
}

/* With the target smoothed, and the prediction as probabilities. */
static Pair binary_pair(Score *s) {
    Pair p = score_same_shapes(s, "targets of that shape");
    p.target = smooth(s, p.target, read_smoothing(s), 2);
    if (config_bool(s->config, "from_logits", false)) {
        p.logits = p.prediction;
        p.prediction = graph_map1(s->g, FN_SIGMOID, p.logits);
    }
    return p;
}

static Value *by_target(Graph *g, Pair p, Value *if_yes, Value *if_no) {
    return graph_add(g, graph_multiply(g, p.target, if_yes),
                     graph_multiply(g, score_one_minus(g, p.target), if_no));
}

static Value *binary_costs(Graph *g, Pair p) {
    if (p.logits)
        return by_target(g, p, graph_map1(g, FN_SOFTPLUS, negate(g, p.logits)),
                         graph_map1(g, FN_SOFTPLUS, p.logits));
    Value *clipped = clip_probability(g, p.prediction);
    return negate(g, by_target(g, p, graph_map1(g, FN_LOG, clipped),
                               graph_map1(g, FN_LOG, score_one_minus(g, clipped))));
}

static Terms binary_crossentropy(Score *s) {
    const Pair p = binary_pair(s);
    return terms_mean(s->g, binary_costs(s->g, p),
                      config_axis(s->g, s->config, "axis", -1, p.shape.rank));
}

static Terms binary_focal_crossentropy(Score *s) {
    Graph *g = s->g;
    const Pair p = binary_pair(s);
    const double alpha = config_real(s->config, "alpha", 0.25);
    Value *missed = by_target(g, p, score_one_minus(g, p.prediction), p.prediction);
    Value *factor = raised(g, missed, config_real(s->config, "gamma", 2));
    if (config_bool(s->config, "apply_class_balancing", false))
        factor = graph_multiply(
            g, factor, by_target(g, p, graph_scalar(g, alpha), graph_scalar(g, 1 - alpha)));
    return terms_mean(g, graph_multiply(g, factor, binary_costs(g, p)),
                      config_axis(g, s->config, "axis", -1, p.shape.rank));
}

static Value *normalized(Graph *g, Value *prediction, int axis) {
    Value *total = graph_reduce(g, REDUCE_SUM, prediction, 1U << axis, true);
    return clip_probability(g, graph_divide(g, prediction, total));
}

/* Also gives the logits, or NULL where the output has only probabilities. */
static Value *log_probabilities(Score *s, Value *prediction, int axis, Value **logits) {
    Graph *g = s->g;
    const Logits known = s->prediction.logits;
    *logits = NULL;
    if (config_bool(s->config, "from_logits", false))
        *logits = prediction;
    else if (known.kind == LOGITS_SOFTMAX && known.axis == axis &&
             shape_equal(value_shape(known.value), value_shape(prediction)))
        *logits = known.value;
    if (*logits) return graph_softmax(g, *logits, axis, true);
    return graph_map1(g, FN_LOG, normalized(g, prediction, axis));
}

/* With the target smoothed. Keras counts the classes along the last axis, whatever `axis` is. */
static Pair categorical_pair(Score *s) {
    Pair p = score_same_shapes(
        s, "one-hot targets of that shape (sparse_categorical_crossentropy takes class numbers)");
    p.target = smooth(s, p.target, read_smoothing(s), p.shape.dims[p.shape.rank - 1]);
    return p;
}

static Terms categorical_crossentropy(Score *s) {
    Graph *g = s->g;
    const Pair p = categorical_pair(s);
    const int axis = config_axis(g, s->config, "axis", -1, p.shape.rank);
    Value *logits, *logs = log_probabilities(s, p.prediction, axis, &logits);
    return (Terms){.values = negate(g, graph_multiply(g, p.target, logs)), .summed = 1U << axis};
}

static Terms categorical_focal_crossentropy(Score *s) {
    Graph *g = s->g;
    Pair p = categorical_pair(s);
    const int axis = config_axis(g, s->config, "axis", -1, p.shape.rank);
    const Numbers alphas = config_numbers(s->config, "alpha", -INFINITY, INFINITY);
    if (config_bool(s->config, "from_logits", false))
        p.prediction = graph_softmax(g, p.prediction, axis, false);
    Value *chances = normalized(g, p.prediction, axis);
    Value *factor = raised(g, score_one_minus(g, chances), config_real(s->config, "gamma", 2));
    factor =
        graph_multiply(g, factor, alphas.count ? score_constant(s, alphas) : graph_scalar(g, 0.25));
    Value *costs = negate(g, graph_multiply(g, p.target, graph_map1(g, FN_LOG, chances)));
    return (Terms){.values = graph_multiply(g, factor, costs), .summed = 1U << axis};
}

static void check_labels(Score *s, Value *labels, int64_t classes, Value *counted) {
    Graph *g = s->g;
    if (s->labels_checked) return;
    s->labels_checked = true;
    Value *last = graph_integer(g, (int32_t)min_i64(classes - 1, INT32_MAX));
    Value *bad = graph_add(g, graph_map2(g, FN_INT_LESS, labels, graph_integer(g, 0)),
                           graph_map2(g, FN_INT_LESS, last, labels));
    lowering_add_fault(s->lowering, counted ? graph_multiply(g, bad, counted) : bad,
                       "a label is out of range: output \"%s\" has %" PRId64
                       " classes, numbered from 0 to %" PRId64,
                       s->name, classes, classes - 1);
}

static Terms sparse_categorical_crossentropy(Score *s) {
    Graph *g = s->g;
    Value *prediction = graph_cast(g, s->prediction.value, DTYPE_F32);
    const Shape shape = value_shape(prediction);
    const int axis = config_axis(g, s->config, "axis", -1, shape.rank);
    const int64_t ignored = config_int(s->config, "ignore_class", INT64_MAX, INT32_MIN, INT32_MAX);
    const double smoothing = read_smoothing(s);
    Value *logits, *logs = log_probabilities(s, prediction, axis, &logits);
    Value *labels = score_unmixed_labels(s, axis);
    if (!labels) return (Terms){0};

    Terms terms = {.summed = 1U << axis};
    Value *hot = graph_map2(g, FN_INT_EQUAL, labels, graph_index(g, shape, axis));
    if (ignored != INT64_MAX) {
        Value *is_ignored = graph_map2(g, FN_INT_EQUAL, labels, graph_integer(g, (int32_t)ignored));
        terms.mask = score_one_minus(g, is_ignored);
        hot = graph_multiply(g, hot, terms.mask);
    }
    check_labels(s, labels, shape.dims[axis], terms.mask);
    Value *costs = negate(g, logs), *shares = hot;
    if (s->lowering->mix_count) {
        if (terms.mask) config_problem(s->config, "ignore_class", "cannot go with MixUp or CutMix");
        shares = augment_mix(s->lowering, hot);
    }
    shares = smooth(s, shares, smoothing, shape.dims[axis]);
    if (shares != hot) {
        if (terms.mask) shares = graph_multiply(g, shares, terms.mask);
        costs = graph_multiply(g, costs, shares);
    }
    terms.values = graph_map3(g, FN_WHERE, shares, costs, graph_scalar(g, 0));
    if (logits) { /* the shares sum to 1, which spares the softmax's gradient its reduction */
        Value *slope = graph_subtract(g, graph_map1(g, FN_EXP, logs), shares);
        terms.surrogate = graph_multiply(g, logits, graph_stop_gradient(g, slope));
    }
    return terms;
}

static Terms any_crossentropy(Score *s) {
    switch (score_target_kind(s)) {
    case TARGET_BINARY: return binary_crossentropy(s);
    case TARGET_SPARSE: return sparse_categorical_crossentropy(s);
    default: return categorical_crossentropy(s);
    }
}

static const LossClass losses[] = {
    {"MeanSquaredError mean_squared_error mse MSE", mean_squared_error},
    {"MeanAbsoluteError mean_absolute_error mae MAE", mean_absolute_error},
    {"MeanAbsolutePercentageError mean_absolute_percentage_error mape MAPE",
     mean_absolute_percentage_error},
    {"MeanSquaredLogarithmicError mean_squared_logarithmic_error msle MSLE",
     mean_squared_logarithmic_error},
    {"Huber huber", huber},
    {"LogCosh log_cosh", score_log_cosh},
    {"CosineSimilarity cosine_similarity", cosine_loss},
    {"Hinge hinge", hinge},
    {"SquaredHinge squared_hinge", squared_hinge},
    {"CategoricalHinge categorical_hinge", categorical_hinge},
    {"Dice dice", dice},
    {"Tversky tversky", tversky},
    {"KLDivergence kl_divergence kld KLD", kl_divergence},
    {"Poisson poisson", poisson},
    {"BinaryFocalCrossentropy binary_focal_crossentropy", binary_focal_crossentropy},
    {"CategoricalFocalCrossentropy categorical_focal_crossentropy", categorical_focal_crossentropy},
    {"BinaryCrossentropy binary_crossentropy bce BCE", binary_crossentropy},
    {"CategoricalCrossentropy categorical_crossentropy", categorical_crossentropy},
    {"SparseCategoricalCrossentropy sparse_categorical_crossentropy",
     sparse_categorical_crossentropy},
    {"crossentropy ce", any_crossentropy},
    {"LossFunctionWrapper", score_formula},
};

const Catalog loss_catalog = CATALOG("keras.losses", losses);

typedef enum { SUM_OVER_BATCH_SIZE, MEAN, MEAN_WITH_SAMPLE_WEIGHT, SUM } Reduction;

/* What each sample counts for in the batch's loss, or in a rank's, which is weighted by rows. */
static Value *sample_shares(Score *s, Terms terms, Reduction reduction) {
    Graph *g = s->g;
    Value *mask = weights_multiply(g, terms_spread(s, terms, s->prediction.mask), terms.mask);
    Value *weights = weights_multiply(g, terms_spread(s, terms, s->weights), mask), *counted = mask;
    if (reduction == MEAN_WITH_SAMPLE_WEIGHT) counted = mask ? weights : s->weights;
    if (!weights) weights = graph_scalar(g, 1);
    if (reduction == SUM) return graph_scale(g, weights, terms.of_batch ? 1 : 1 / graph_share(g));
    if (!counted) return graph_scale(g, weights, 1 / (double)terms_sample_count(terms));
    Value *total = graph_reduce(g, REDUCE_SUM, counted, ALL_AXES, false);
    total = graph_sum_ranks(g, total);
    Value *inverse = graph_divide(g, graph_scalar(g, 1 / graph_share(g)), total);
    return graph_multiply(g, weights, graph_map3(g, FN_WHERE, total, inverse, graph_scalar(g, 0)));
}

Loss loss_build(Score *s, Config *compile, const char *field, json_t *object) {
    Graph *g = s->g;
    Config config;
    const LossClass *loss = config_object(compile, field, object, &loss_catalog, &config);
    if (!loss) return (Loss){0};
    s->config = &config;
    Terms terms = loss->terms(s);
    s->config = NULL;
    if (json_is_null(json_object_get(config.json, "reduction")))
        config_problem(&config, "reduction", "training needs a loss that is one number");
    const Reduction reduction = (Reduction)config_choice(
        &config, "reduction", "sum_over_batch_size mean mean_with_sample_weight sum");
    config_take(&config, "name");
    config_dtype(&config);
    config_finish(&config);

    /* Keras gives a loss of the whole batch to every sample that has a weight or a mask. */
    Value *samples = s->prediction.mask ? s->prediction.mask : s->weights;
    terms_check_split(g, terms);
    if (samples && value_shape(terms.values).rank == 0) {
        terms.values = graph_broadcast(g, terms.values, value_shape(samples));
        terms.of_batch = false;
    }
    Value *shares = sample_shares(s, terms, reduction);
    Value *values = graph_multiply(g, terms.values, shares);
    return (Loss){values, terms.surrogate ? graph_multiply(g, terms.surrogate, shares) : values};
}
