#include <inttypes.h>

#include "engine/train/score.h"

static Value *negate(Graph *g, Value *x) {
    return graph_map1(g, FN_NEGATE, x);
}

static Value *clip_probability(Graph *g, Value *p) {
    p = graph_map2(g, FN_MAXIMUM, p, graph_scalar(g, KERAS_EPSILON));
    return graph_map2(g, FN_MINIMUM, p, graph_scalar(g, 1 - KERAS_EPSILON));
}

static Terms mean_squared_error(Score *s) {
    const Pair p = score_pair(s);
    Value *error = graph_subtract(s->g, p.prediction, p.target);
    return terms_mean(s->g, graph_multiply(s->g, error, error), p.shape.rank - 1);
}

static Terms mean_absolute_error(Score *s) {
    const Pair p = score_pair(s);
    Value *error = graph_subtract(s->g, p.prediction, p.target);
    return terms_mean(s->g, graph_map1(s->g, FN_ABS, error), p.shape.rank - 1);
}

static Value *smooth(Score *s, Value *target, int64_t classes) {
    const double amount = config_number(s->config, "label_smoothing", 0, 0, 1);
    if (amount == 0) return target;
    return graph_shift(s->g, graph_scale(s->g, target, 1 - amount), amount / (double)classes);
}

static Terms binary_crossentropy(Score *s) {
    Graph *g = s->g;
    const Pair p = score_same_shapes(s, "targets of that shape");
    Value *logits = config_bool(s->config, "from_logits", false) ? p.prediction : p.logits;
    Value *yes = smooth(s, p.target, 2), *no = graph_subtract(g, graph_scalar(g, 1), yes);
    Value *cost_of_yes, *cost_of_no;
    if (logits) {
        cost_of_yes = graph_map1(g, FN_SOFTPLUS, negate(g, logits));
        cost_of_no = graph_map1(g, FN_SOFTPLUS, logits);
    } else {
        Value *clipped = clip_probability(g, p.prediction);
        cost_of_yes = negate(g, graph_map1(g, FN_LOG, clipped));
        cost_of_no =
            negate(g, graph_map1(g, FN_LOG, graph_subtract(g, graph_scalar(g, 1), clipped)));
    }
    Value *values =
        graph_add(g, graph_multiply(g, yes, cost_of_yes), graph_multiply(g, no, cost_of_no));
    return terms_mean(g, values, config_axis(g, s->config, "axis", -1, p.shape.rank));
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
    Value *total = graph_reduce(g, REDUCE_SUM, prediction, 1U << axis, true);
    return graph_map1(g, FN_LOG, clip_probability(g, graph_divide(g, prediction, total)));
}

static Terms categorical_crossentropy(Score *s) {
    Graph *g = s->g;
    const Pair p = score_same_shapes(
        s, "one-hot targets of that shape (sparse_categorical_crossentropy takes class numbers)");
    const int axis = config_axis(g, s->config, "axis", -1, p.shape.rank);
    Value *logits, *logs = log_probabilities(s, p.prediction, axis, &logits);
    /* Keras counts the classes along the last axis, whatever `axis` is. */
    Value *target = smooth(s, p.target, p.shape.dims[p.shape.rank - 1]);
    return (Terms){.values = negate(g, graph_multiply(g, target, logs)), .summed = 1U << axis};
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
    Value *logits, *logs = log_probabilities(s, prediction, axis, &logits);
    Value *labels = score_labels(s, axis);
    if (!labels) return (Terms){0};

    Terms terms = {.summed = 1U << axis};
    Value *hot = graph_map2(g, FN_INT_EQUAL, labels, graph_index(g, shape, axis));
    if (ignored != INT64_MAX) {
        Value *is_ignored = graph_map2(g, FN_INT_EQUAL, labels, graph_integer(g, (int32_t)ignored));
        terms.mask = graph_subtract(g, graph_scalar(g, 1), is_ignored);
        hot = graph_multiply(g, hot, terms.mask);
    }
    check_labels(s, labels, shape.dims[axis], terms.mask);
    terms.values = graph_map3(g, FN_WHERE, hot, negate(g, logs), graph_scalar(g, 0));
    if (logits) { /* a one-hot sums to 1, which spares the softmax's gradient its reduction */
        Value *slope = graph_subtract(g, graph_map1(g, FN_EXP, logs), hot);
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
    {"BinaryCrossentropy binary_crossentropy bce BCE", binary_crossentropy},
    {"CategoricalCrossentropy categorical_crossentropy", categorical_crossentropy},
    {"SparseCategoricalCrossentropy sparse_categorical_crossentropy",
     sparse_categorical_crossentropy},
    {"crossentropy ce", any_crossentropy},
};

const Catalog loss_catalog = CATALOG("keras.losses", losses);

Loss loss_build(Score *s, Config *compile, const char *field, json_t *object) {
    enum { SUM_OVER_BATCH_SIZE, MEAN, MEAN_WITH_SAMPLE_WEIGHT, SUM };
    Graph *g = s->g;
    Config config;
    const LossClass *loss = config_object(compile, field, object, &loss_catalog, &config);
    if (!loss) return (Loss){0};
    s->config = &config;
    const Terms terms = loss->terms(s);
    s->config = NULL;
    if (json_is_null(json_object_get(config.json, "reduction")))
        config_problem(&config, "reduction", "training needs a loss that is one number");
    const int reduction =
        config_choice(&config, "reduction", "sum_over_batch_size mean mean_with_sample_weight sum");
    config_take(&config, "name");
    config_dtype(&config);
    config_finish(&config);

    Value *mask = s->prediction.mask ? terms_spread(g, terms, s->prediction.mask) : NULL;
    if (terms.mask) mask = mask ? graph_multiply(g, mask, terms.mask) : terms.mask;
    Value *factor;
    if (reduction == SUM) {
        factor = mask ? mask : graph_scalar(g, 1);
    } else if (mask) {
        Value *count = graph_reduce(g, REDUCE_SUM, mask, ALL_AXES, false);
        factor = graph_divide(g, mask, graph_map2(g, FN_MAXIMUM, count, graph_scalar(g, 1)));
    } else {
        factor = graph_scalar(g, 1 / (double)terms_sample_count(terms));
    }
    Value *values = graph_multiply(g, terms.values, factor);
    return (Loss){values, terms.surrogate ? graph_multiply(g, terms.surrogate, factor) : values};
}
