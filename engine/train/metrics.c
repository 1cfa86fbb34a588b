#include <string.h>
#include <strings.h>

#include "engine/train/score.h"

static Terms equality(Score *s) {
    const Pair p = score_pair(s);
    return (Terms){.values = graph_map2(s->g, FN_EQUAL, p.prediction, p.target)};
}

static Terms binary_accuracy(Score *s) {
    Graph *g = s->g;
    const Pair p = score_pair(s);
    Value *threshold = graph_scalar(g, config_real(s->config, "threshold", 0.5));
    Value *guess = graph_map2(g, FN_LESS, threshold, p.prediction);
    return (Terms){.values = graph_map2(g, FN_EQUAL, guess, p.target)};
}

static Value *best_class(Graph *g, Value *x, int axis) {
    return graph_reduce(g, REDUCE_ARGMAX, graph_cast(g, x, DTYPE_F32), 1U << axis, true);
}

/* Logits rank the classes alike, and then a training step needs no softmax of its own. */
static Terms class_matches(Score *s, Value *labels, int axis) {
    const Logits logits = s->prediction.logits;
    const bool by_logits = logits.kind == LOGITS_SOFTMAX && logits.axis == axis;
    Value *guess = best_class(s->g, by_logits ? logits.value : s->prediction.value, axis);
    return (Terms){.values = graph_map2(s->g, FN_INT_EQUAL, guess, labels), .summed = 1U << axis};
}

static Terms categorical_accuracy(Score *s) {
    const Pair p = score_same_shapes(s, "one-hot targets of that shape");
    const int axis = layer_axis(s->g, -1, value_shape(s->prediction.value).rank);
    Value *target = graph_reshape(s->g, p.target, value_shape(s->prediction.value));
    return class_matches(s, best_class(s->g, target, axis), axis);
}

static Terms sparse_categorical_accuracy(Score *s) {
    const int axis = layer_axis(s->g, -1, value_shape(s->prediction.value).rank);
    return class_matches(s, score_labels(s, axis), axis);
}

static Terms any_accuracy(Score *s) {
    switch (score_target_kind(s)) {
    case TARGET_BINARY: return binary_accuracy(s);
    case TARGET_SPARSE: return sparse_categorical_accuracy(s);
    default: return categorical_accuracy(s);
    }
}

/* A metric is the mean of some terms, or else keeps sums of its own and says what they come to. */
typedef struct {
    const char *names;
    ScoreFunction *terms;
    Report (*track)(Score *s);
} MetricClass;

/* Every loss is a metric too. */
static const MetricClass metrics[] = {
    {"Accuracy", .terms = equality},
    {"BinaryAccuracy binary_accuracy", .terms = binary_accuracy},
    {"CategoricalAccuracy categorical_accuracy", .terms = categorical_accuracy},
    {"SparseCategoricalAccuracy sparse_categorical_accuracy", .terms = sparse_categorical_accuracy},
};

const Catalog metric_catalog = CATALOG("keras.metrics", metrics);

static Report track_mean(Score *s, Terms terms) {
    Graph *g = s->g;
    const double rows = (double)value_shape(s->lowering->rows).dims[0];
    const double share = rows / (double)terms_sample_count(terms); /* of a sample in its row */
    if (!s->prediction.mask) return report_row_mean(s, graph_scale(g, terms.values, share));
    Value *weights = graph_scale(g, terms_spread(g, terms, s->prediction.mask), share);
    return report_ratio(s, graph_multiply(g, terms.values, weights), weights);
}

static const char *metric_name(Score *s, json_t *object) {
    if (!json_is_object(object) || json_has_class(object, "function")) return object_name(object);
    const char *name =
        json_string_value(json_object_get(json_object_get(object, "config"), "name"));
    if (name) return name;
    return problems_need(s->lowering->problems,
                         snake_case(s->lowering->arena, object_name(object)));
}

static bool is_loss_object(const json_t *object) {
    const char *module = json_string_value(json_object_get(object, "module"));
    return module && strstr(module, ".losses") && !json_has_class(object, "function");
}

Report metric_build(Score *s, Config *compile, const char *field, json_t *object) {
    const char *name = object_name(object);
    Report report;
    if (is_loss_object(object)) { /* it gives one number for a batch, however many rows that has */
        const Loss loss = loss_build(s, compile, field, object);
        if (!loss.values) return (Report){0};
        report = report_ratio(s, loss.values, graph_scalar(s->g, 1));
        report.name = metric_name(s, object);
        return report;
    }
    Config config = config_open(s->lowering->problems, "", NULL);
    MetricClass metric = {.terms = any_accuracy};
    if (!json_is_string(object) ||
        (strcasecmp(name, "accuracy") != 0 && strcasecmp(name, "acc") != 0)) {
        const LossClass *loss =
            catalog_find(&metric_catalog, name) ? NULL : catalog_find(&loss_catalog, name);
        Catalog catalog = loss ? loss_catalog : metric_catalog;
        catalog.module = metric_catalog.module;
        const void *entry = config_object(compile, field, object, &catalog, &config);
        if (!entry) return (Report){0};
        metric = loss ? (MetricClass){.terms = loss->terms} : *(const MetricClass *)entry;
    }
    s->config = &config;
    report = metric.track ? metric.track(s) : track_mean(s, metric.terms(s));
    s->config = NULL;
    report.name = metric_name(s, object);
    config_string(&config, "name", NULL);
    config_dtype(&config);
    config_finish(&config);
    return report;
}
