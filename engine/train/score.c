#include "engine/train/score.h"

#include <stdio.h>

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
    Value *target = suited_target(s);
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

Value *score_labels(Score *s, int axis) {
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

TargetKind score_target_kind(const Score *s) {
    const Shape p = value_shape(s->prediction.value), t = value_shape(s->target);
    if (p.rank == 0 || t.rank == 0 || p.dims[p.rank - 1] == 1 || p.rank == 1) return TARGET_BINARY;
    return t.rank < p.rank || t.dims[t.rank - 1] == 1 ? TARGET_SPARSE : TARGET_CATEGORICAL;
}

Terms terms_mean(Graph *g, Value *values, int axis) {
    const double count = (double)max_i64(value_shape(values).dims[axis], 1);
    return (Terms){.values = graph_scale(g, values, 1 / count), .summed = 1U << axis};
}

int64_t terms_sample_count(Terms terms) {
    const Shape shape = value_shape(terms.values);
    int64_t count = 1;
    for (int i = 0; i < shape.rank; i++)
        if (!(terms.summed >> i & 1)) count *= shape.dims[i];
    return count;
}

Value *terms_spread(Graph *g, Terms terms, Value *weights) {
    const Shape given = value_shape(weights);
    Shape samples = value_shape(terms.values), spread = samples;
    for (int i = 0, next = 0; i < samples.rank; i++) {
        const bool summed = terms.summed >> i & 1;
        if (summed) samples.dims[i] = 1;
        spread.dims[i] = !summed && next < given.rank ? given.dims[next++] : 1;
    }
    return graph_broadcast(g, graph_reshape(g, graph_cast(g, weights, DTYPE_F32), spread), samples);
}

static const Variable *declare_sums(Graph *g, const char *name, Shape shape) {
    return graph_declare(
        g, &(Variable){.name = name, .role = ROLE_REPORT, .dtype = DTYPE_F32, .shape = shape});
}

const Variable *score_declare_sums(Score *s, Shape shape) {
    char name[32];
    snprintf(name, sizeof name, "sums/%d", s->sums->variable_count++);
    return declare_sums(s->g, name, shape);
}

/* The attributes are the divisor's variable. */
static double ratio(const Report *report, const float *sums) {
    const Variable *divisor = report->attributes;
    const float count = sums[(divisor->offset - report->sums->offset) / (int64_t)sizeof *sums];
    return count == 0 ? 0 : (double)*sums / count;
}

static const Variable *sum_of(Score *s, Value *values) {
    const Variable *sum = score_declare_sums(s, SCALAR);
    if (sum) graph_accumulate(s->g, REDUCE_SUM, sum, values);
    return sum;
}

Report report_ratio(Score *s, Value *values, Value *weights) {
    const Variable *sum = sum_of(s, values);
    return (Report){.sums = sum, .result = ratio, .attributes = sum_of(s, weights)};
}

Report report_row_mean(Score *s, Value *values) {
    if (!s->sums->rows)
        s->sums->rows =
            sum_of(s, graph_scalar(s->g, (double)value_shape(s->lowering->rows).dims[0]));
    return (Report){.sums = sum_of(s, values), .result = ratio, .attributes = s->sums->rows};
}
