#include "engine/step/score.h"

#include <stdio.h>

#include "engine/step/augment.h"

static Value *mismatch(Score *s, const char *wanted) {
    return graph_fail(s->g,
                      "output \"%s\" has shape %s and needs %s, but the targets have shape %s",
                      s->name, batch_text(value_shape(s->prediction.value)).text, wanted,
                      batch_text(value_shape(s->target)).text);
}

/* Named classes come as numbers, and become one-hot for an output with a unit for each. */
static Value *suited_target(Score *s) {
    Graph *g = s->g;
    const Shape shape = value_shape(s->prediction.value);
    const int64_t units = shape.rank == 2 ? shape.dims[1] : 1;
    if (!s->classes || shape.rank > 2 || (units == 1 && s->classes <= 2)) return s->target;
    if (units < s->classes)
        return graph_fail(g, "the data has %d classes, but output \"%s\" has shape %s", s->classes,
                          s->name, batch_text(shape).text);
    return graph_map2(g, FN_INT_EQUAL, graph_reshape(g, s->target, SHAPE(shape.dims[0], 1)),
                      graph_index(g, shape, 1));
}

Pair score_pair(Score *s) {
    Graph *g = s->g;
    const Pair none = {.shape = SHAPE(1)};
    if (!s->prediction.value || !s->target) return none;
    Value *target = augment_mix(s->lowering, suited_target(s));
    if (!target) return none;
    Shape p = value_shape(s->prediction.value), t = value_shape(target);
    Shape *longer = p.rank > t.rank ? &p : &t, *shorter = p.rank > t.rank ? &t : &p;
    if (longer->rank == shorter->rank + 1 && longer->dims[shorter->rank] == 1) {
        if (shorter->rank == 1)
            shorter->dims[shorter->rank++] = 1;
        else
            longer->dims[--longer->rank] = 0;
    }
    Pair pair = {.shape = p};
    bool suits = p.rank == t.rank && p.rank > 0;
    for (int i = 0; i < p.rank; i++) {
        suits = suits && (p.dims[i] == t.dims[i] || p.dims[i] == 1 || t.dims[i] == 1);
        pair.shape.dims[i] = max_i64(p.dims[i], t.dims[i]);
    }
    if (!suits) {
        mismatch(s, "targets of that shape");
        return none;
    }
    pair.prediction = graph_reshape(g, graph_cast(g, s->prediction.value, DTYPE_F32), p);
    pair.target = graph_reshape(g, graph_cast(g, target, DTYPE_F32), t);
    if (s->prediction.logits.kind == LOGITS_SIGMOID)
        pair.logits = graph_reshape(g, s->prediction.logits.value, p);
    return pair;
}

Pair score_same_shapes(Score *s, const char *advice) {
    Pair pair = score_pair(s);
    if (pair.prediction && shape_equal(value_shape(pair.prediction), value_shape(pair.target)))
        return pair;
    if (s->prediction.value && s->target && (pair.prediction || !s->classes)) {
        status_free(graph_take_status(s->g)); /* the advice says more */
        mismatch(s, advice);
    }
    return (Pair){.shape = SHAPE(1)};
}

Pair score_columns(Score *s) {
    const Pair pair = score_same_shapes(s, "targets of that shape (one-hot, for classes)");
    if (pair.shape.rank == 2) return pair;
    graph_fail(s->g, "this metric needs an output with 2 axes, and \"%s\" has shape %s", s->name,
               batch_text(value_shape(s->prediction.value)).text);
    return (Pair){.shape = SHAPE(1, 1)};
}

Value *score_unmixed_labels(Score *s, int axis) {
    if (!s->prediction.value || !s->target) return NULL;
    Shape kept = value_shape(s->prediction.value), dropped = {0};
    for (int i = 0; i < kept.rank; i++)
        if (i != axis) dropped.dims[dropped.rank++] = kept.dims[i];
    kept.dims[axis] = 1;
    const Shape given = value_shape(s->target);
    if (shape_equal(given, kept) || shape_equal(given, dropped))
        return graph_reshape(s->g, graph_cast(s->g, s->target, DTYPE_I32), kept);
    char wanted[sizeof(ShapeText) + 32];
    snprintf(wanted, sizeof wanted, "class numbers of shape %s", batch_text(dropped).text);
    return mismatch(s, wanted);
}

Value *score_labels(Score *s, int axis) {
    return augment_choose(s->lowering, score_unmixed_labels(s, axis));
}

TargetKind score_target_kind(const Score *s) {
    const Shape p = value_shape(s->prediction.value), t = value_shape(s->target);
    if (p.rank == 0 || t.rank == 0 || p.dims[p.rank - 1] == 1 || p.rank == 1) return TARGET_BINARY;
    return t.rank < p.rank || t.dims[t.rank - 1] == 1 ? TARGET_SPARSE : TARGET_CATEGORICAL;
}

Terms terms_mean(Graph *g, Value *values, int axis) {
    const double count = (double)max_i64(value_shape(values).dims[axis], 1);
    return (Terms){graph_scale(g, values, 1 / count), 1U << axis, .of_batch = axis == 0};
}

void terms_check_split(Graph *g, Terms terms) {
    if (terms.summed & 1 && !terms.of_batch) graph_keep_whole(g);
}

int64_t terms_sample_count(Terms terms) {
    const Shape shape = value_shape(terms.values);
    int64_t count = 1;
    for (int i = 0; i < shape.rank; i++)
        if (!(terms.summed >> i & 1)) count *= shape.dims[i];
    return count;
}

Value *terms_spread(Score *s, Terms terms, Value *weights) {
    Graph *g = s->g;
    if (!weights || !terms.values) return NULL;
    const Shape given = value_shape(weights);
    Shape samples = value_shape(terms.values), spread = samples, listed = SCALAR;
    bool suits = true;
    for (int i = 0; i < samples.rank; i++) {
        const bool summed = terms.summed >> i & 1;
        spread.dims[i] = !summed && listed.rank < given.rank ? given.dims[listed.rank] : 1;
        if (summed)
            samples.dims[i] = 1;
        else
            listed.dims[listed.rank++] = samples.dims[i];
        suits = suits && (spread.dims[i] == 1 || spread.dims[i] == samples.dims[i]);
    }
    if (!suits || shape_elements(spread) != shape_elements(given))
        return graph_fail(g, "output \"%s\" has samples of shape %s, but its %s has shape %s",
                          s->name, batch_text(listed).text,
                          weights == s->weights ? "sample_weight" : "mask", batch_text(given).text);
    return graph_broadcast(g, graph_reshape(g, graph_cast(g, weights, DTYPE_F32), spread), samples);
}

Value *score_element_weights(Score *s, Value *x) {
    if (s->weights) return terms_spread(s, (Terms){.values = x}, s->weights);
    return graph_broadcast(s->g, graph_scalar(s->g, 1), value_shape(x));
}

Value *weights_multiply(Graph *g, Value *a, Value *b) {
    return a && b ? graph_multiply(g, a, b) : a ? a : b;
}

Value *score_one_minus(Graph *g, Value *x) {
    return graph_subtract(g, graph_scalar(g, 1), x);
}

Value *score_square(Graph *g, Value *x) {
    return graph_multiply(g, x, x);
}

Value *score_constant(Score *s, Numbers numbers) {
    float *values = NEW(s->lowering, float, numbers.count);
    for (int i = 0; values && i < numbers.count; i++) values[i] = (float)numbers.items[i];
    return values ? graph_constant(s->g, DTYPE_F32, SHAPE(numbers.count), values) : NULL;
}

Value *score_best_class(Graph *g, Value *x, int axis) {
    return graph_reduce(g, REDUCE_ARGMAX, graph_cast(g, x, DTYPE_F32), 1U << axis, true);
}

static const Variable *sum_named(Graph *g, const char *owner, const char *part, Value *values,
                                 int kept) {
    const Shape whole = value_shape(values);
    if (!values || whole.rank < kept) return NULL;
    Shape shape = {.rank = kept};
    for (int i = 0; i < kept; i++) shape.dims[i] = whole.dims[whole.rank - kept + i];
    /* A job's passes share these variables, and their data may differ in shape. */
    char name[sizeof(ShapeText) + 64];
    snprintf(name, sizeof name, "sums/%s/%s%s", owner, part, kept ? shape_text(shape).text : "");
    const Variable *sums = graph_declare(
        g, &(Variable){.name = name, .role = ROLE_REPORT, .dtype = DTYPE_F32, .shape = shape});
    graph_tally(g, REDUCE_SUM, sums, values);
    return sums;
}

const Variable *score_sum(Score *s, const char *part, Value *values, int kept) {
    return sum_named(s->g, s->sums->owner, part, values, kept);
}

const float *report_sums(const Report *report, const float *sums, const Variable *other) {
    return sums + (other->offset - report->sums->offset) / (int64_t)sizeof *sums;
}

double ratio_or_zero(double dividend, double divisor) {
    return divisor == 0 ? 0 : dividend / divisor;
}

/* The attributes are the divisor's variable. */
double report_ratio_result(const Report *report, const float *sums) {
    return ratio_or_zero(*sums, *report_sums(report, sums, report->attributes));
}

Report report_ratio(Score *s, Value *values, Value *weights) {
    const Variable *sum = score_sum(s, "total", values, 0);
    return (Report){.sums = sum,
                    .result = report_ratio_result,
                    .attributes = score_sum(s, "count", weights, 0)};
}

Report report_batch_mean(Score *s, Value *values) {
    const double share = graph_share(s->g);
    return report_ratio(s, graph_scale(s->g, values, share), graph_scalar(s->g, share));
}

Report report_row_mean(Score *s, Value *values) {
    const double rows = (double)value_shape(s->lowering->rows).dims[0];
    if (!s->sums->rows) s->sums->rows = sum_named(s->g, "all", "rows", graph_scalar(s->g, rows), 0);
    return (Report){.sums = score_sum(s, "total", values, 0),
                    .result = report_ratio_result,
                    .attributes = s->sums->rows};
}
