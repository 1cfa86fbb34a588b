/* Losses and metrics: the functions that compare one of the model's outputs with its target. A new
 * one is a function and a line in the table of losses.c or metrics.c.
 *
 * Like a layer's, the function also checks its config where values are NULL, so it reads every
 * field on every path. */
#ifndef ENGINE_STEP_SCORE_H
#define ENGINE_STEP_SCORE_H

#include "engine/layers/layer.h"
#include "engine/step/step.h"

/* What the scores of one step share. */
typedef struct {
    char owner[32]; /* names the loss or metric at hand in checkpoints, like "metrics/0" */
    int metric_count;
    int threshold_count;  /* of all metrics so far */
    const Variable *rows; /* how many the pass has seen; NULL until a report needs it */
} Sums;

/* One output with its target. */
typedef struct {
    Graph *g;
    Lowering *lowering;
    Sums *sums;
    const char *name;
    Tensor prediction;
    Value *target;  /* as the dataset has it */
    int classes;    /* as in the Batch */
    Value *weights; /* of samples; NULL if there are none, or none that apply */
    Config *config; /* of the loss or metric at hand */
    bool labels_checked;
} Score;

/* A value for each sample, which is the sum of `values` over the axes in `summed`. That sum is left
 * to whoever reduces over the samples, so that both take one launch. */
typedef struct {
    Value *values;
    unsigned summed;
    Value *mask;      /* shaped as `terms_spread` gives it; NULL if all samples count */
    Value *surrogate; /* has the gradient of `values` at less cost; may be NULL */
    bool of_batch; /* they have no sample for each row, and their mean over ranks is the batch's */
} Terms;

typedef Terms ScoreFunction(Score *s);

/* Prediction and target as F32, of one rank and able to broadcast, by Keras's rules. */
typedef struct {
    Value *prediction, *target;
    Value *logits; /* a sigmoid's, in the prediction's shape, or NULL */
    Shape shape;   /* of the two together, with at least one axis */
} Pair;

Pair score_pair(Score *s);
/* The same without broadcasting. `advice` says what the output needs, like "one-hot targets". */
Pair score_same_shapes(Score *s, const char *advice);
/* The same for metrics that keep sums for each column of a (rows, columns) output. */
Pair score_columns(Score *s);
/* The target as I32 class numbers, in the prediction's shape with size 1 on `axis`. A mixed image
 * has the class of its greater share, or in the second form the one that it had before. */
Value *score_labels(Score *s, int axis);
Value *score_unmixed_labels(Score *s, int axis);
/* Which form of cross-entropy or accuracy Keras takes the shapes to mean. */
typedef enum { TARGET_BINARY, TARGET_SPARSE, TARGET_CATEGORICAL } TargetKind;
TargetKind score_target_kind(const Score *s);

/* The mean of `values` along one axis. */
Terms terms_mean(Graph *g, Value *values, int axis);
/* Keeps the batch whole if the terms join its rows in any other way. */
void terms_check_split(Graph *g, Terms terms);
int64_t terms_sample_count(Terms terms);
/* A value for each sample, or for its first axes, shaped to broadcast with the terms. */
Value *terms_spread(Score *s, Terms terms, Value *weights);
/* The sample weights, or ones, in the shape of `x`. */
Value *score_element_weights(Score *s, Value *x);
/* The product of two such values, of which each may be NULL for all ones. */
Value *weights_multiply(Graph *g, Value *a, Value *b);

/* Pieces of formulas */

Value *score_one_minus(Graph *g, Value *x);
Value *score_square(Graph *g, Value *x);
Value *score_constant(Score *s, Numbers numbers);
/* Where along `axis` the greatest value is, with that axis kept. */
Value *score_best_class(Graph *g, Value *x, int axis);
ScoreFunction score_log_cosh, score_cosine_similarity, score_formula;

/* A loss for one batch: the sum of `values`, which has the gradient of the sum of `surrogate`. */
typedef struct {
    Value *values, *surrogate;
} Loss;

/* Each reads `object`, which stands in `field` of `compile`. */
Loss loss_build(Score *s, Config *compile, const char *field, json_t *object);
/* Its Report has the metric's own name, with no output's before it. It has no name after a problem.
 */
Report metric_build(Score *s, Config *compile, const char *field, json_t *object);

/* Sums `values` through each pass, over all axes but the last `kept`. Checkpoints know the sum as
 * that `part` of its owner, so a released one keeps its name, meaning and shape. */
const Variable *score_sum(Score *s, const char *part, Value *values, int kept);
/* For a Report's `result`: from its own sums to another variable's. */
const float *report_sums(const Report *report, const float *sums, const Variable *other);
/* A quotient, or 0 where the divisor is 0. */
double ratio_or_zero(double dividend, double divisor);
/* Reports the mean over rows of something whose sum over this batch's rows is that of `values`. */
Report report_row_mean(Score *s, Value *values);
/* Reports the mean over batches of the sum of `values`, however many rows each has. */
Report report_batch_mean(Score *s, Value *values);
/* Reports the sum of all `values` over the sum of all `weights`. */
Report report_ratio(Score *s, Value *values, Value *weights);
/* The `result` of those three. */
double report_ratio_result(const Report *report, const float *sums);

typedef struct {
    const char *names;
    ScoreFunction *terms;
} LossClass;

extern const Catalog loss_catalog, metric_catalog;

#endif
