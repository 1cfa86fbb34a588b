/* A loss or metric that is given as a Functional model, from [y_true, y_pred] to a value for each
 * sample or for the whole batch. The Python client traces a user's function to one. */
#include <stdlib.h>

#include "engine/keras/forward.h"
#include "engine/step/augment.h"
#include "engine/step/score.h"

enum { MAX_FORMULA_NODES = 2000 };

static Status formula_read(const json_t *json, Model **formula) {
    Status status = OK;
    ModelLimits limits = DEFAULT_MODEL_LIMITS;
    limits.nodes = MAX_FORMULA_NODES;
    Archive *archive = NULL;
    char *text = json_dumps(json, JSON_COMPACT);
    TRY(allocated(text));
    TRY(archive_from_json(text, &limits, &archive));
    TRY(model_create(archive, NULL, &limits, formula));
done:
    free(text);
    return status;
}

static Value *formula_apply(Score *s, Model *formula) {
    Lowering *outer = s->lowering, inner = lowering_begin(formula, s->g, outer->problems);
    const Network *network = formula->root ? formula->root->network : NULL;
    if (!network || !inner.layers) return NULL;
    if (network->input_count != 2 || network->output_count != 1) {
        config_problem(s->config, "fn", "must take y_true and y_pred, and have one output");
        return NULL;
    }
    inner.rows = outer->rows;
    inner.cuts.given = true;
    inner.faults = outer->faults;
    inner.fault_count = outer->fault_count;
    Value *target = augment_mix(outer, s->target);
    if (outer->mix_count && s->prediction.value && score_target_kind(s) == TARGET_SPARSE)
        config_problem(s->config, "fn", "needs one-hot labels to go with MixUp or CutMix");
    const Tensor inputs[] = {{.value = graph_cast(s->g, target, DTYPE_F32)},
                             {.value = s->prediction.value}};
    const Tensor *output = model_forward(formula, &inner, inputs, false);
    outer->faults = inner.faults;
    outer->fault_count = inner.fault_count;
    outer->mixes_rows |= inner.mixes_rows;
    if (inner.weight_bytes || inner.penalty_count)
        config_problem(s->config, "fn", "cannot have weights or regularizers");
    config_set(s->config, "fn", json_incref(formula->json)); /* with its short forms written out */
    return output ? graph_cast(s->g, output->value, DTYPE_F32) : NULL;
}

Terms score_formula(Score *s) {
    const json_t *json = config_take(s->config, "fn");
    if (!json_has_class(json, "Functional")) {
        config_problem(s->config, "fn", "must be a Functional model, not Python code");
        return (Terms){0};
    }
    Model *formula = NULL;
    Status status = formula_read(json, &formula);
    if (status) config_problem(s->config, "fn", "%s", status_message(status));
    const Terms terms = {.values = status ? NULL : formula_apply(s, formula)};
    status_free(status);
    model_destroy(formula);
    return terms;
}
