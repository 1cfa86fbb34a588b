#include "engine/train/optimizers.h"

#include <stdio.h>

typedef struct {
    UpdateAttributes update;
    /* In Keras's file, each weight's first `interleaved` slots stand together. Every further slot
     * follows as a run over all weights. */
    int interleaved;
} Optimizer;

static Optimizer sgd(Config *c) {
    const double momentum = config_number(c, "momentum", 0, 0, 1);
    const UpdateRule rule = config_bool(c, "nesterov", false) ? UPDATE_NESTEROV : UPDATE_MOMENTUM;
    return (Optimizer){
        .update = {.rule = momentum == 0 ? UPDATE_SGD : rule, .beta1 = (float)momentum}};
}

static Optimizer adam(Config *c) {
    const double beta1 = config_number(c, "beta_1", 0.9, 0, 1);
    const double beta2 = config_number(c, "beta_2", 0.999, 0, 1);
    const double epsilon = config_number(c, "epsilon", KERAS_EPSILON, 0, INFINITY);
    return (Optimizer){{.rule = config_bool(c, "amsgrad", false) ? UPDATE_AMSGRAD : UPDATE_ADAM,
                        .beta1 = (float)beta1,
                        .beta2 = (float)beta2,
                        .gain1 = (float)(1 - beta1),
                        .gain2 = (float)(1 - beta2),
                        .epsilon = (float)epsilon},
                       .interleaved = 2};
}

typedef struct {
    const char *names;
    Optimizer (*read)(Config *c);
    double learning_rate, weight_decay; /* Keras's defaults */
} OptimizerClass;

static const OptimizerClass optimizers[] = {
    {"SGD sgd", sgd, 0.01, 0},
    {"Adam adam", adam, 0.001, 0},
};

const Catalog optimizer_catalog = CATALOG("keras.optimizers", optimizers);

/* The optimizer's variables, which a file knows only by their places. */
typedef struct {
    const Model *model;
    Lowering *lowering;
    bool stored; /* whether the file must have those that are declared next */
} Slots;

static const Variable *declare(Slots *slots, int place, DType dtype, Shape shape, double value) {
    char name[40];
    snprintf(name, sizeof name, "optimizer/vars/%d", place);
    const HostTensor *stored = slots->stored ? archive_find(slots->model->file, name) : NULL;
    if (slots->stored && (!stored || !shape_equal(stored->shape, shape))) {
        problems_add(slots->lowering->problems, "", "optimizer", "the file's %s must have shape %s",
                     name, shape_text(shape).text);
        slots->stored = false;
    }
    return graph_declare(slots->lowering->g,
                         &(Variable){.name = name,
                                     .role = ROLE_OPTIMIZER,
                                     .dtype = dtype,
                                     .shape = shape,
                                     .fill = {.kind = FILL_CONSTANT, .a = value}});
}

/* In the order of Keras's `model.trainable_variables`. */
static const Weight **trainable_weights(const Model *model, Lowering *lowering, int *count) {
    const Weight **weights = NULL;
    for (int i = 0; model->root->trainable && i < model->layer_count; i++) {
        const LayerState *state = &lowering->layers[model->layers[i]->number];
        for (int k = 0; k < state->weight_count; k++) {
            if (!state->weights[k].variable->trainable) continue;
            const Weight **place = PUSH(lowering, weights, *count);
            if (place) *place = &state->weights[k];
        }
    }
    return weights;
}

static void apply_constraints(Lowering *lowering, const Weight **weights, int count) {
    Config config = config_open(lowering->problems, "", NULL);
    for (int i = 0; i < count; i++) {
        if (!weights[i]->constraint) continue;
        Value *updated = graph_variable(lowering->g, weights[i]->variable);
        graph_assign(
            lowering->g, weights[i]->variable,
            constraint_apply(lowering->g, &config, "constraint", weights[i]->constraint, updated));
    }
}

static void update(const Model *model, Lowering *lowering, const Optimizer *o, double rate,
                   Value *loss) {
    enum { LEADING = 2 }; /* the iteration count and the learning rate */
    Graph *g = lowering->g;
    int count = 0;
    const Weight **weights = trainable_weights(model, lowering, &count);
    const int slot_count = update_slot_count(o->update.rule), stride = 1 + slot_count;
    Value **sources = NEW(lowering, Value *, count);
    Value **gradients = NEW(lowering, Value *, count);
    const Variable **variables = NEW(lowering, const Variable *, count *stride);
    if (!sources || !gradients || !variables) return;

    /* An optimizer that has never run has saved only its leading variables. */
    const int stored = model->file ? model->optimizer_variables : 0;
    if (stored && stored != LEADING && stored != LEADING + count * slot_count)
        problems_add(lowering->problems, "", "optimizer",
                     "the file has %d optimizer variables, but the trainable weights need %d; "
                     "compile the model again after changing what is trainable",
                     stored, LEADING + count * slot_count);
    if (lowering->problems->total) return;
    Slots slots = {model, lowering, stored > 0};
    const Variable *iteration = declare(&slots, 0, DTYPE_I32, SCALAR, 0);
    const Variable *learning_rate = declare(&slots, 1, DTYPE_F32, SCALAR, rate);
    slots.stored = slots.stored && stored > LEADING;
    for (int i = 0; i < count; i++) {
        const Variable **own = &variables[(ptrdiff_t)i * stride];
        own[0] = weights[i]->variable;
        sources[i] = weights[i]->value;
        for (int k = 0; k < slot_count; k++) {
            const int place = k < o->interleaved ? i * o->interleaved + k : k * count + i;
            own[1 + k] = declare(&slots, LEADING + place, DTYPE_F32, own[0]->shape, 0);
        }
    }
    lowering_take_error(lowering, "", "optimizer", false);
    if (count == 0) lowering_note(lowering, "the model has no trainable weights");
    if (lowering->problems->total || count == 0) return;

    graph_gradients(g, loss, sources, count, gradients);
    for (int i = 0; i < count; i++) /* momentum and decay move such a weight all the same */
        if (!gradients[i])
            gradients[i] = graph_broadcast(g, graph_scalar(g, 0), weights[i]->variable->shape);
    graph_set_scope(g, "optimizer");
    Value *updates = graph_variable(g, iteration);
    graph_update(g, o->update, graph_variable(g, learning_rate), updates, gradients, count,
                 variables);
    graph_assign(g, iteration, graph_map2(g, FN_INT_ADD, updates, graph_integer(g, 1)));
    apply_constraints(lowering, weights, count);
    lowering_take_error(lowering, "", "optimizer", false);
}

void optimizer_build(const Model *model, Lowering *lowering, Config *compile, Value *loss) {
    json_t *object = config_take(compile, "optimizer");
    if (!object) {
        config_problem(compile, "optimizer", "is required for training");
        return;
    }
    Config c;
    const OptimizerClass *kind =
        config_object(compile, "optimizer", object, &optimizer_catalog, &c);
    if (!kind) return;
    c.wants_floats = true;
    Optimizer optimizer = kind->read(&c);
    optimizer.update.weight_decay =
        (float)config_number(&c, "weight_decay", kind->weight_decay, 0, INFINITY);
    optimizer.update.lazy = lowering->sparse_adam;
    if (optimizer.update.lazy && optimizer.update.rule != UPDATE_ADAM &&
        optimizer.update.rule != UPDATE_AMSGRAD)
        config_problem(compile, "optimizer", "sparse_adam needs Adam or AdamW");
    double rate = 0;
    if (json_is_object(config_take(&c, "learning_rate")))
        config_problem(&c, "learning_rate", "a schedule is not supported");
    else
        rate = config_number(&c, "learning_rate", kind->learning_rate, 0, INFINITY);
    config_refuse(&c, "use_ema");
    config_take(&c, "ema_momentum");
    config_take(&c, "ema_overwrite_frequency");
    config_take(&c, "name");
    config_finish(&c);
    if (loss && !lowering->problems->total) update(model, lowering, &optimizer, rate, loss);
}
