#include "engine/step/confusion.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"

/* Thresholds. The sums are (labels, 2, thresholds + 1): the weight of the false and of the true
 * targets whose prediction is above each threshold, and last of all of them. */

enum { MAX_THRESHOLDS = 1 << 20 };

/* Below every threshold, as Keras has it. */
static const double left_out = -1e10;

typedef struct {
    double at[FALSE_NEGATIVES + 1];
} Counts;

static int threshold_count(const Report *report) {
    return (int)report->sums->shape.dims[2] - 1;
}

static Counts counts_at(const Report *report, const float *sums, int64_t label, int threshold) {
    const int64_t all = threshold_count(report);
    const float *no = sums + label * 2 * (all + 1), *yes = no + all + 1;
    return (Counts){{[TRUE_POSITIVES] = yes[threshold],
                     [FALSE_POSITIVES] = no[threshold],
                     [TRUE_NEGATIVES] = no[all] - no[threshold],
                     [FALSE_NEGATIVES] = yes[all] - yes[threshold]}};
}

static double rate_of(Counts c, Rate rate) {
    if (rate <= FALSE_NEGATIVES) return c.at[rate];
    const double right = c.at[rate == SPECIFICITY ? TRUE_NEGATIVES : TRUE_POSITIVES];
    const bool of_targets = rate == RECALL || rate == SENSITIVITY;
    return ratio_or_zero(right, right + c.at[of_targets ? FALSE_NEGATIVES : FALSE_POSITIVES]);
}

/* `count` thresholds from 0 to 1. A short config can ask for many, so all metrics share a limit. */
static double *even_thresholds(Score *s, int count) {
    if (count > MAX_THRESHOLDS - s->sums->threshold_count) {
        config_problem(s->config, "num_thresholds", "the metrics may have %d thresholds in all",
                       MAX_THRESHOLDS);
        return NULL;
    }
    s->sums->threshold_count += count;
    double *thresholds = NEW(s->lowering, double, count);
    for (int i = 0; thresholds && i < count; i++)
        thresholds[i] = count > 1 ? i / (count - 1.0) : 0.5;
    return thresholds;
}

static bool are_even(Numbers thresholds) {
    bool even = thresholds.count > 1;
    for (int i = 0; even && i < thresholds.count; i++) {
        const double place = i / (thresholds.count - 1.0);
        even = fabs(thresholds.items[i] - place) <= KERAS_EPSILON + 1e-5 * place;
    }
    return even;
}

/* `x` is (rows, labels) if the labels are counted apart, and may otherwise have any shape. */
static const Variable *count_above(Score *s, Value *x, Value *target, Value *weights,
                                   Numbers thresholds, bool apart) {
    Graph *g = s->g;
    if (!x || !thresholds.items) return NULL;
    double *limits = NEW(s->lowering, double, thresholds.count + 1);
    if (!limits) return NULL;
    memcpy(limits, thresholds.items, (size_t)thresholds.count * sizeof *limits);
    limits[thresholds.count] = -INFINITY;
    if (are_even(thresholds)) { /* Keras then sorts into buckets, which rounds differently */
        x = graph_map2(g, FN_MAXIMUM, x, graph_scalar(g, 0));
        x = graph_scale(g, graph_map2(g, FN_MINIMUM, x, graph_scalar(g, 1)), thresholds.count - 1);
        for (int i = 1; i < thresholds.count; i++) limits[i] = i;
    }
    const int64_t labels = apart ? value_shape(x).dims[1] : 1;
    const Shape one = SHAPE(shape_elements(value_shape(x)) / labels, labels, 1, 1);
    const Shape all = SHAPE(one.dims[0], labels, 2, thresholds.count + 1);
    Value *zero = graph_scalar(g, 0);
    Value *truth = graph_map3(g, FN_WHERE, target, graph_scalar(g, 1), zero);
    Value *side =
        graph_map2(g, FN_EQUAL, graph_reshape(g, truth, one), graph_index(g, SHAPE(2, 1), 0));
    Value *share = graph_multiply(g, side, graph_reshape(g, weights, one));
    /* Compared in the whole shape, so that it all fuses with the sum and is never stored. */
    Value *above =
        graph_map2(g, FN_LESS, score_constant(s, (Numbers){limits, thresholds.count + 1}),
                   graph_broadcast(g, graph_reshape(g, x, one), all));
    return score_sum(s, "above", graph_map3(g, FN_WHERE, above, share, zero), 3);
}

static Pair binary_targets(Score *s) {
    return score_same_shapes(s, "targets of that shape (one-hot, for classes)");
}

static Value *keep_best(Score *s, Pair p, int64_t count) {
    Graph *g = s->g;
    const int last = p.shape.rank - 1;
    if (count > p.shape.dims[last])
        return graph_fail(g, "top_k is %" PRId64 ", but output \"%s\" has %" PRId64 " classes",
                          count, s->name, p.shape.dims[last]);
    Value *rest = p.prediction, *taken = graph_scalar(g, -INFINITY);
    for (int64_t i = 0; rest && i < count; i++) {
        Value *best = score_best_class(g, rest, last);
        Value *is_best = graph_map2(g, FN_INT_EQUAL, best, graph_index(g, p.shape, last));
        rest = graph_map3(g, FN_WHERE, is_best, taken, rest);
    }
    return graph_map3(g, FN_WHERE, graph_map2(g, FN_EQUAL, rest, taken), p.prediction,
                      graph_scalar(g, left_out));
}

static Pair keep_class(Score *s, Pair p) {
    const int64_t id = config_int(s->config, "class_id", INT64_MAX, INT32_MIN, INT32_MAX);
    if (id == INT64_MAX) return p;
    const int last = p.shape.rank - 1;
    const int64_t classes = p.shape.dims[last], start = id < 0 ? id + classes : id;
    if (last == 0 || start < 0 || start >= classes) {
        graph_fail(s->g, "class_id is %" PRId64 ", but output \"%s\" has shape %s", id, s->name,
                   batch_text(p.shape).text);
        return (Pair){.shape = SHAPE(1)};
    }
    p.prediction = graph_slice(s->g, p.prediction, last, start, 1, 1);
    p.target = graph_slice(s->g, p.target, last, start, 1, 1);
    p.shape.dims[last] = 1;
    return p;
}

typedef struct {
    Rate rate, counterpart;
    float least; /* of the counterpart */
} Choice;

static Report report_choice(Score *s, Pair p, Numbers thresholds, Choice choice) {
    Choice *kept = NEW(s->lowering, Choice, 1);
    if (kept) *kept = choice;
    Value *weights = score_element_weights(s, p.prediction);
    return (Report){.sums = count_above(s, p.prediction, p.target, weights, thresholds, false),
                    .attributes = kept};
}

static double rate_result(const Report *report, const float *sums) {
    const Choice *choice = report->attributes;
    return rate_of(counts_at(report, sums, 0, report->element), choice->rate);
}

Report track_rate(Score *s, int variant) {
    static const double half = 0.5;
    Pair p = binary_targets(s);
    Numbers thresholds = config_numbers(s->config, "thresholds", 0, 1);
    const bool is_count = variant <= FALSE_NEGATIVES;
    const int64_t best = is_count ? 0 : config_size(s->config, "top_k", 0);
    if (best) p.prediction = keep_best(s, p, best);
    if (!is_count) p = keep_class(s, p);
    if (thresholds.count == 0) thresholds = (Numbers){best ? &left_out : &half, 1};
    Report report = report_choice(s, p, thresholds, (Choice){.rate = (Rate)variant});
    report.result = rate_result;
    report.element_count = thresholds.count > 1 ? thresholds.count : 0;
    return report;
}

static double best_rate_result(const Report *report, const float *sums) {
    const Choice *choice = report->attributes;
    double best = 0;
    for (int i = 0; i < threshold_count(report); i++) {
        const Counts counts = counts_at(report, sums, 0, i);
        if ((float)rate_of(counts, choice->counterpart) >= choice->least)
            best = fmax(best, rate_of(counts, choice->rate));
    }
    return best;
}

Report track_best_rate(Score *s, int variant) {
    static const struct {
        Rate rate;
        const char *field;
    } counterparts[] = {[PRECISION] = {RECALL, "recall"},
                        [RECALL] = {PRECISION, "precision"},
                        [SENSITIVITY] = {SPECIFICITY, "specificity"},
                        [SPECIFICITY] = {SENSITIVITY, "sensitivity"}};
    const Pair p = keep_class(s, binary_targets(s));
    const int count = (int)config_int(s->config, "num_thresholds", 200, 1, MAX_THRESHOLDS);
    const double least =
        config_number(s->config, counterparts[variant].field, (double)REQUIRED, 0, 1);
    Report report =
        report_choice(s, p, (Numbers){even_thresholds(s, count), count},
                      (Choice){(Rate)variant, counterparts[variant].rate, (float)least});
    report.result = best_rate_result;
    return report;
}

/* Areas under curves */

typedef struct {
    enum { CURVE_ROC, CURVE_PR, CURVE_PR_GAIN, CURVE_COUNT } curve;
    enum { INTERPOLATED, MINORING, MAJORING, METHOD_COUNT } method;
    Numbers label_weights;
} Area;

typedef struct {
    double x, y;
} Point;

static Point point_of(const Area *area, Counts c) {
    const double hits = c.at[TRUE_POSITIVES],
                 negatives = c.at[TRUE_NEGATIVES] + c.at[FALSE_POSITIVES];
    if (area->curve == CURVE_ROC)
        return (Point){ratio_or_zero(c.at[FALSE_POSITIVES], negatives), rate_of(c, RECALL)};
    if (area->curve == CURVE_PR) return (Point){rate_of(c, RECALL), rate_of(c, PRECISION)};
    if (hits == 0) return (Point){0, 1};
    const double odds = ratio_or_zero(hits + c.at[FALSE_NEGATIVES], negatives);
    return (Point){fmax(1 - odds * c.at[FALSE_NEGATIVES] / hits, 0),
                   1 - odds * c.at[FALSE_POSITIVES] / hits};
}

/* Between two thresholds it is the counts that change linearly, and not the precision. */
static double precision_strip(Counts low, Counts high) {
    const double hits = high.at[TRUE_POSITIVES], gained = low.at[TRUE_POSITIVES] - hits;
    const double fewer = hits + high.at[FALSE_POSITIVES];
    const double more = low.at[TRUE_POSITIVES] + low.at[FALSE_POSITIVES];
    const double slope = ratio_or_zero(gained, fmax(more - fewer, 0));
    const double bend = fewer > 0 && more > 0 ? (hits - slope * fewer) * log(more / fewer) : 0;
    return ratio_or_zero(slope * (gained + bend), fmax(hits + high.at[FALSE_NEGATIVES], 0));
}

static double strip(const Area *area, Counts low, Counts high) {
    if (area->curve == CURVE_PR && area->method == INTERPOLATED) return precision_strip(low, high);
    const Point a = point_of(area, low), b = point_of(area, high);
    const double heights[] = {
        [INTERPOLATED] = (a.y + b.y) / 2, [MINORING] = fmin(a.y, b.y), [MAJORING] = fmax(a.y, b.y)};
    return (a.x - b.x) * heights[area->method];
}

static double area_result(const Report *report, const float *sums) {
    const Area *area = report->attributes;
    double sum = 0, total = 0;
    for (int64_t label = 0; label < report->sums->shape.dims[0]; label++) {
        const double weight = area->label_weights.count ? area->label_weights.items[label] : 1;
        for (int i = 1; i < threshold_count(report); i++)
            sum += weight * strip(area, counts_at(report, sums, label, i - 1),
                                  counts_at(report, sums, label, i));
        total += weight;
    }
    return ratio_or_zero(sum, total);
}

static int compare_numbers(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* With one just below 0 and one just above 1, so that the curve is whole. */
static Numbers area_thresholds(Score *s) {
    const Numbers given = config_numbers(s->config, "thresholds", -INFINITY, INFINITY);
    int count = (int)config_int(s->config, "num_thresholds", 200, 2, MAX_THRESHOLDS);
    if (config_take(s->config, "thresholds")) count = given.count + 2;
    double *thresholds = even_thresholds(s, count);
    if (!thresholds) return (Numbers){0};
    for (int i = 0; i < given.count; i++) thresholds[1 + i] = given.items[i];
    qsort(thresholds + 1, (size_t)given.count, sizeof *thresholds, compare_numbers);
    thresholds[0] = -KERAS_EPSILON;
    thresholds[count - 1] = 1 + KERAS_EPSILON;
    return (Numbers){thresholds, count};
}

Report track_area(Score *s, int variant) {
    (void)variant;
    Graph *g = s->g;
    Config *c = s->config;
    Area *area = NEW(s->lowering, Area, 1);
    if (!area) return (Report){0};
    area->curve = config_choice(c, "curve", "ROC PR PRGAIN roc pr prgain") % CURVE_COUNT;
    area->method =
        config_choice(c, "summation_method",
                      "interpolation minoring majoring Interpolation Minoring Majoring") %
        METHOD_COUNT;
    const bool apart = config_bool(c, "multi_label", false);
    Pair p = apart ? score_columns(s) : binary_targets(s);
    if (config_bool(c, "from_logits", false))
        p.prediction = graph_map1(g, FN_SIGMOID, p.prediction);

    const Numbers label_weights = config_numbers(c, "label_weights", 0, INFINITY);
    const int64_t labels = p.shape.dims[p.shape.rank - 1];
    const int64_t declared = config_size(c, "num_labels", 0);
    if (declared && !apart) config_problem(c, "num_labels", "needs multi_label");
    if ((declared && declared != labels) || (label_weights.count && label_weights.count != labels))
        graph_fail(g,
                   "num_labels and label_weights must suit the %" PRId64 " labels of output \"%s\"",
                   labels, s->name);
    Value *weights = score_element_weights(s, p.prediction);
    if (apart)
        area->label_weights = label_weights;
    else if (label_weights.count)
        weights = graph_multiply(g, weights, score_constant(s, label_weights));
    return (Report){.sums =
                        count_above(s, p.prediction, p.target, weights, area_thresholds(s), apart),
                    .result = area_result,
                    .attributes = area};
}

/* F-scores. The report's own sums are the hits of each class. */

typedef struct {
    const Variable *guesses, *targets;
    enum { AVERAGE_MACRO, AVERAGE_MICRO, AVERAGE_WEIGHTED } average;
    double beta;
} FScore;

static double f_score_result(const Report *report, const float *hits) {
    const FScore *f = report->attributes;
    const float *guesses = report_sums(report, hits, f->guesses);
    const float *targets = report_sums(report, hits, f->targets);
    const int64_t end =
        report->element_count ? report->element + 1 : shape_elements(report->sums->shape);
    const double balance = f->beta * f->beta;
    double sum = 0, total = f->average == AVERAGE_WEIGHTED ? KERAS_EPSILON : 0;
    for (int64_t i = report->element; i < end; i++) {
        const double precision = hits[i] / (guesses[i] + KERAS_EPSILON);
        const double recall = hits[i] / (targets[i] + KERAS_EPSILON);
        const double weight = f->average == AVERAGE_WEIGHTED ? targets[i] : 1;
        sum += weight * (1 + balance) * precision * recall /
               (balance * precision + recall + KERAS_EPSILON);
        total += weight;
    }
    return sum / total;
}

Report track_f_score(Score *s, int variant) {
    Graph *g = s->g;
    Config *c = s->config;
    FScore *f = NEW(s->lowering, FScore, 1);
    if (!f) return (Report){0};
    c->wants_floats = true;
    f->beta = variant == F_WITH_BETA ? config_number(c, "beta", 1, 0, INFINITY) : 1;
    f->average = config_choice(c, "average", "macro micro weighted");
    const Pair p = score_columns(s);
    Value *guess;
    if (config_take(c, "threshold")) {
        Value *threshold = graph_scalar(g, config_number(c, "threshold", 0.5, 0, 1));
        guess = graph_map2(g, FN_LESS, threshold, p.prediction);
    } else { /* each row's best classes, unless it is all zeros */
        Value *best = graph_reduce(g, REDUCE_MAX, p.prediction, 1U << 1, true);
        Value *size = graph_map1(g, FN_ABS, p.prediction);
        guess = graph_multiply(g, graph_map2(g, FN_EQUAL, best, p.prediction),
                               graph_map2(g, FN_LESS, graph_scalar(g, 1e-9), size));
    }
    const int kept = f->average != AVERAGE_MICRO;
    Value *weights = score_element_weights(s, p.target);
    Value *targets = graph_multiply(g, p.target, weights);
    f->guesses = score_sum(s, "guesses", graph_multiply(g, guess, weights), kept);
    f->targets = score_sum(s, "targets", targets, kept);
    return (Report){.sums = score_sum(s, "hits", graph_multiply(g, guess, targets), kept),
                    .result = f_score_result,
                    .attributes = f,
                    .element_count = config_take(c, "average") ? 0 : (int)p.shape.dims[1]};
}

/* Intersection over union. The report's own sums are the intersections of each class. */

typedef struct {
    const Variable *unions;
    Numbers classes; /* those that count; all if it is empty */
} Overlap;

static double iou_result(const Report *report, const float *intersections) {
    const Overlap *overlap = report->attributes;
    const float *unions = report_sums(report, intersections, overlap->unions);
    const int64_t listed = overlap->classes.count;
    double sum = 0, present = 0;
    for (int64_t i = 0; i < (listed ? listed : report->sums->shape.dims[0]); i++) {
        const int64_t k = listed ? (int64_t)overlap->classes.items[i] : i;
        if (unions[k] <= 1e-9) continue;
        sum += intersections[k] / (unions[k] + KERAS_EPSILON);
        present++;
    }
    return sum / (present + KERAS_EPSILON);
}

static Value *class_numbers(Score *s, Value *x, bool sparse) {
    const int rank = value_shape(x).rank;
    config_take(s->config, "axis");
    if (sparse) return graph_cast(s->g, x, DTYPE_I32);
    const int axis = config_axis(s->g, s->config, "axis", -1, rank);
    return graph_reduce(s->g, REDUCE_ARGMAX, x, 1U << axis, false);
}

static Value *is_class(Graph *g, Value *x, int64_t classes) {
    return graph_multiply(g, graph_map2(g, FN_INT_LESS, graph_integer(g, -1), x),
                          graph_map2(g, FN_INT_LESS, x, graph_integer(g, (int32_t)classes)));
}

static Value *one_hot(Graph *g, Value *column, int64_t classes) {
    return graph_map2(g, FN_INT_EQUAL, column, graph_index(g, SHAPE(classes), 0));
}

/* Keras counts in integers unless it is told otherwise, and so cuts off the weights' fractions. */
static Value *iou_weights(Score *s, Value *target) {
    const json_t *dtype = config_take(s->config, "dtype");
    const char *name = json_string_value(dtype);
    Value *weights = score_element_weights(s, target);
    if (!dtype || (name && starts_with(name, "int"))) return graph_cast(s->g, weights, DTYPE_I32);
    config_dtype(s->config);
    return weights;
}

Report track_iou(Score *s, int variant) {
    Graph *g = s->g;
    Config *c = s->config;
    Overlap *overlap = NEW(s->lowering, Overlap, 1);
    if (!overlap) return (Report){0};
    Value *guess = s->prediction.value, *target = graph_cast(g, s->target, DTYPE_I32);
    int64_t classes = 2, ignored = -1;
    if (variant == IOU_BINARY) {
        guess =
            graph_map2(g, FN_LESS_EQUAL, graph_scalar(g, config_real(c, "threshold", 0.5)), guess);
    } else {
        const bool hot = variant & IOU_ONE_HOT;
        classes = config_size(c, "num_classes", REQUIRED);
        ignored = config_int(c, "ignore_class", -1, INT32_MIN, INT32_MAX);
        target = class_numbers(s, s->target, !hot && config_bool(c, "sparse_y_true", true));
        guess = class_numbers(s, guess, config_bool(c, "sparse_y_pred", !hot));
    }
    if (!(variant & IOU_OF_ALL)) {
        overlap->classes = config_numbers(c, "target_class_ids", 0, (double)classes - 1);
        if (!overlap->classes.count && variant != IOU_BINARY)
            config_problem(c, "target_class_ids", "must list at least one class");
    }
    const Shape column = SHAPE(shape_elements(value_shape(target)), 1);
    if (shape_elements(value_shape(guess)) != column.dims[0])
        graph_fail(g,
                   "IoU needs a class number for each target, but output \"%s\" gives shape %s "
                   "for targets of shape %s; see sparse_y_pred and sparse_y_true",
                   s->name, batch_text(value_shape(guess)).text,
                   batch_text(value_shape(target)).text);

    Value *weights = graph_reshape(g, iou_weights(s, target), column);
    guess = graph_reshape(g, guess, column);
    target = graph_reshape(g, target, column);
    Value *is_ignored = graph_map2(g, FN_INT_EQUAL, target, graph_integer(g, (int32_t)ignored));
    Value *counted = graph_multiply(g, is_class(g, guess, classes), is_class(g, target, classes));
    weights =
        graph_multiply(g, weights, graph_multiply(g, counted, score_one_minus(g, is_ignored)));
    Value *either =
        graph_map2(g, FN_MAXIMUM, one_hot(g, guess, classes), one_hot(g, target, classes));
    overlap->unions = score_sum(s, "unions", graph_multiply(g, either, weights), 1);
    Value *hits = graph_multiply(g, weights, graph_map2(g, FN_INT_EQUAL, guess, target));
    return (Report){
        .sums = score_sum(s, "hits", graph_multiply(g, one_hot(g, target, classes), hits), 1),
        .result = iou_result,
        .attributes = overlap};
}
