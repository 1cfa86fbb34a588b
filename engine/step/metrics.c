#include <string.h>
#include <strings.h>

#include "engine/step/confusion.h"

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

/* Logits rank the classes alike, and then a training step needs no softmax of its own. */
static Terms class_matches(Score *s, Value *labels, int axis) {
    const Logits logits = s->prediction.logits;
    const bool by_logits = logits.kind == LOGITS_SOFTMAX && logits.axis == axis;
    Value *guess = score_best_class(s->g, by_logits ? logits.value : s->prediction.value, axis);
    return (Terms){.values = graph_map2(s->g, FN_INT_EQUAL, guess, labels), .summed = 1U << axis};
}

static Terms categorical_accuracy(Score *s) {
    const Pair p = score_same_shapes(s, "one-hot targets of that shape");
    const int axis = layer_axis(s->g, -1, value_shape(s->prediction.value).rank);
    Value *target = graph_reshape(s->g, p.target, value_shape(s->prediction.value));
    return class_matches(s, score_best_class(s->g, target, axis), axis);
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

/* Whether fewer than `k` classes score above the label. */
static Terms among_best(Score *s, Value *labels, int axis) {
    Graph *g = s->g;
    Value *k = graph_scalar(g, (double)config_size(s->config, "k", 5));
    Value *scores = graph_cast(g, s->prediction.value, DTYPE_F32),
          *lowest = graph_scalar(g, -INFINITY);
    Value *hot = graph_map2(g, FN_INT_EQUAL, labels, graph_index(g, value_shape(scores), axis));
    Value *own =
        graph_reduce(g, REDUCE_MAX, graph_map3(g, FN_WHERE, hot, scores, lowest), 1U << axis, true);
    Value *above =
        graph_reduce(g, REDUCE_SUM, graph_map2(g, FN_LESS, own, scores), 1U << axis, true);
    Value *is_number = graph_map2(g, FN_LESS, lowest, own);
    return (Terms){.values = graph_multiply(g, graph_map2(g, FN_LESS, above, k), is_number),
                   .summed = 1U << axis};
}

static Terms top_k_accuracy(Score *s) {
    const Pair p = score_same_shapes(s, "one-hot targets of that shape");
    const int axis = layer_axis(s->g, -1, value_shape(s->prediction.value).rank);
    Value *target = graph_reshape(s->g, p.target, value_shape(s->prediction.value));
    return among_best(s, score_best_class(s->g, target, axis), axis);
}

static Terms sparse_top_k_accuracy(Score *s) {
    Graph *g = s->g;
    const Shape shape = value_shape(s->prediction.value);
    const int axis = layer_axis(g, -1, shape.rank);
    Value *labels = score_labels(s, axis);
    if (!config_bool(s->config, "from_sorted_ids", false)) return among_best(s, labels, axis);
    const int64_t k = min_i64(config_size(s->config, "k", 5), shape.dims[axis]);
    Value *ids = graph_slice(g, s->prediction.value, axis, 0, k, 1);
    Value *found = graph_map2(g, FN_INT_EQUAL, ids, labels);
    return (Terms){.values = graph_reduce(g, REDUCE_MAX, found, 1U << axis, true),
                   .summed = 1U << axis};
}

static Report track_mean(Score *s, Terms terms, Value *mask) {
    Graph *g = s->g;
    terms_check_split(g, terms);
    if (value_shape(terms.values).rank == 0) return report_batch_mean(s, terms.values);
    const double rows = (double)value_shape(s->lowering->rows).dims[0];
    const double share = rows / (double)terms_sample_count(terms); /* of a sample in its row */
    Value *weights =
        weights_multiply(g, terms_spread(s, terms, s->weights), terms_spread(s, terms, mask));
    /* Keras leaves an ignored class out of the count only where there are weights. */
    if (!weights) return report_row_mean(s, graph_scale(g, terms.values, share));
    weights = graph_scale(g, weights_multiply(g, weights, terms.mask), share);
    return report_ratio(s, graph_multiply(g, terms.values, weights), weights);
}

static double root_of_ratio(const Report *report, const float *sums) {
    return sqrt(report_ratio_result(report, sums));
}

static Report track_root_mean_square(Score *s, int variant) {
    (void)variant;
    const Pair p = score_pair(s);
    Value *squares = score_square(s->g, graph_subtract(s->g, p.prediction, p.target));
    Report report = track_mean(s, (Terms){.values = squares}, NULL);
    report.result = root_of_ratio;
    return report;
}

/* The report's own sums are the squared errors of each column. */
typedef struct {
    const Variable *weights, *targets, *squares, *count;
    enum { R2_UNIFORM, R2_BY_VARIANCE } aggregation;
    double regressors;
} R2;

static double r2_result(const Report *report, const float *errors) {
    const R2 *r2 = report->attributes;
    const float *weights = report_sums(report, errors, r2->weights);
    const float *targets = report_sums(report, errors, r2->targets);
    const float *squares = report_sums(report, errors, r2->squares);
    const int64_t end = report->element_count ? report->element + 1 : report->sums->shape.dims[0];
    double sum = 0, total = 0;
    for (int64_t i = report->element; i < end; i++) {
        const double spread = squares[i] - targets[i] * (targets[i] / weights[i]);
        const double score = 1 - errors[i] / spread;
        const double weight = r2->aggregation == R2_BY_VARIANCE ? spread : 1;
        sum += isinf(score) ? 0 : score * weight;
        total += weight;
    }
    const double freedom = *report_sums(report, errors, r2->count) - 1;
    if (r2->regressors == 0 || r2->regressors >= freedom) return sum / total;
    return 1 - (1 - sum / total) * freedom / (freedom - r2->regressors);
}

static Report track_r2(Score *s, int variant) {
    (void)variant;
    Graph *g = s->g;
    const Pair p = score_columns(s);
    const bool each = config_is_null(s->config, "class_aggregation");
    R2 *r2 = NEW(s->lowering, R2, 1);
    if (!r2) return (Report){0};
    r2->aggregation =
        config_choice(s->config, "class_aggregation", "uniform_average variance_weighted_average");
    r2->regressors = (double)config_int(s->config, "num_regressors", 0, 0, INT32_MAX);
    Value *weights = score_element_weights(s, p.target),
          *targets = graph_multiply(g, p.target, weights);
    r2->weights = score_sum(s, "weights", weights, 1);
    r2->targets = score_sum(s, "targets", targets, 1);
    r2->squares = score_sum(s, "squares", graph_multiply(g, targets, p.target), 1);
    r2->count = score_sum(s, "count", graph_scalar(g, (double)shape_elements(p.shape)), 0);
    Value *errors = score_square(g, graph_subtract(g, p.prediction, p.target));
    return (Report){.sums = score_sum(s, "errors", graph_multiply(g, errors, weights), 1),
                    .result = r2_result,
                    .attributes = r2,
                    .element_count = each ? (int)p.shape.dims[1] : 0};
}

enum { DOWN = -1, NEITHER, UP };

/* A metric is the mean of some terms, or else keeps sums of its own and says what they come to. */
typedef struct {
    const char *names;
    int direction;
    ScoreFunction *terms;
    TrackFunction *track;
    int variant;
    const char *usual_name; /* in the logs, where that is not the class's in snake case */
} MetricClass;

/* Every loss is a metric too. */
static const MetricClass metrics[] = {
    {"Accuracy", UP, .terms = equality},
    {"BinaryAccuracy binary_accuracy", UP, .terms = binary_accuracy},
    {"CategoricalAccuracy categorical_accuracy", UP, .terms = categorical_accuracy},
    {"SparseCategoricalAccuracy sparse_categorical_accuracy", UP,
     .terms = sparse_categorical_accuracy},
    {"TopKCategoricalAccuracy top_k_categorical_accuracy", UP, .terms = top_k_accuracy},
    {"SparseTopKCategoricalAccuracy sparse_top_k_categorical_accuracy", UP,
     .terms = sparse_top_k_accuracy},
    {"CosineSimilarity cosine_similarity", UP, .terms = score_cosine_similarity},
    {"LogCoshError log_cosh_error", DOWN, score_log_cosh, .usual_name = "logcosh"},
    {"MeanMetricWrapper", NEITHER, .terms = score_formula},
    {"RootMeanSquaredError root_mean_squared_error", DOWN, .track = track_root_mean_square},
    {"R2Score r2_score", UP, .track = track_r2},
    {"TruePositives true_positives", NEITHER, .track = track_rate, TRUE_POSITIVES},
    {"FalsePositives false_positives", NEITHER, .track = track_rate, FALSE_POSITIVES},
    {"TrueNegatives true_negatives", NEITHER, .track = track_rate, TRUE_NEGATIVES},
    {"FalseNegatives false_negatives", NEITHER, .track = track_rate, FALSE_NEGATIVES},
    {"Precision precision", UP, .track = track_rate, PRECISION},
    {"Recall recall", UP, .track = track_rate, RECALL},
    {"PrecisionAtRecall", UP, .track = track_best_rate, PRECISION},
    {"RecallAtPrecision", UP, .track = track_best_rate, RECALL},
    {"SensitivityAtSpecificity", UP, .track = track_best_rate, SENSITIVITY},
    {"SpecificityAtSensitivity", UP, .track = track_best_rate, SPECIFICITY},
    {"AUC auc", UP, .track = track_area},
    {"F1Score f1_score", UP, .track = track_f_score},
    {"FBetaScore f_beta_score", UP, .track = track_f_score, F_WITH_BETA, "fbeta_score"},
    {"IoU", UP, .track = track_iou},
    {"MeanIoU", UP, .track = track_iou, IOU_OF_ALL},
    {"OneHotIoU", UP, .track = track_iou, IOU_ONE_HOT},
    {"OneHotMeanIoU", UP, .track = track_iou, IOU_ONE_HOT | IOU_OF_ALL},
    {"BinaryIoU binary_io_u", UP, .track = track_iou, IOU_BINARY},
};

const Catalog metric_catalog = CATALOG("keras.metrics", metrics);

/* Keras would not find these in a trained file's list of metrics. */
static const char *const loss_names[] = {
    "Huber huber LogCosh log_cosh Dice dice Tversky tversky kld KLD crossentropy ce",
    "BinaryFocalCrossentropy binary_focal_crossentropy",
    "CategoricalFocalCrossentropy categorical_focal_crossentropy LossFunctionWrapper",
};
static const Catalog only_losses = CATALOG("keras.losses", loss_names);

static const char *metric_name(Score *s, json_t *object, const char *usual) {
    if (!json_is_object(object) || json_has_class(object, "function")) return object_name(object);
    const char *name =
        json_string_value(json_object_get(json_object_get(object, "config"), "name"));
    if (name || usual) return name ? name : usual;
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
        report = report_batch_mean(s, loss.values);
        report.name = metric_name(s, object, NULL);
        report.direction = DOWN;
        return report;
    }
    Config config = config_open(s->lowering->problems, "", NULL);
    MetricClass metric = {.direction = UP, .terms = any_accuracy};
    if (!json_is_string(object) ||
        (strcasecmp(name, "accuracy") != 0 && strcasecmp(name, "acc") != 0)) {
        /* The function cosine_similarity is the loss, which is the metric's negative. */
        const bool shadowed =
            !json_has_class(object, "function") && catalog_find(&metric_catalog, name);
        const LossClass *loss = shadowed ? NULL : catalog_find(&loss_catalog, name);
        if (loss && !json_has_class(object, "function") && catalog_find(&only_losses, name)) {
            config_problem(compile, field,
                           "Keras has no metric \"%s\"; give the loss as a function, or as an "
                           "object with the module keras.losses",
                           name);
            return (Report){0};
        }
        Catalog catalog = loss ? loss_catalog : metric_catalog;
        catalog.module = metric_catalog.module;
        const void *entry = config_object(compile, field, object, &catalog, &config);
        if (!entry) return (Report){0};
        metric = loss ? (MetricClass){.direction = DOWN, .terms = loss->terms}
                      : *(const MetricClass *)entry;
    }
    s->config = &config;
    report = metric.track ? metric.track(s, metric.variant)
                          : track_mean(s, metric.terms(s), s->prediction.mask);
    s->config = NULL;
    report.name = metric_name(s, object, metric.usual_name);
    report.direction = metric.direction;
    config_string(&config, "name", NULL);
    if (metric.track != track_iou) config_dtype(&config);
    config_finish(&config);
    return report;
}
