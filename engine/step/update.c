/* The update of the weights, in Keras's order: accumulate gradients, clip them, decay the weights,
 * apply the rule, keep the moving averages, and apply the constraints. */
#include <stdio.h>

#include "engine/step/optimizers.h"
#include "engine/step/schedules.h"

/* One trainable weight. */
typedef struct {
    const Weight *weight;
    const Variable *slots[MAX_SLOTS], *average, *accumulator;
    Value *gradient;
    bool undecayed;
} Trained;

typedef struct {
    Optimizer *o;
    const Model *model;
    Lowering *lowering;
    Graph *g;
    Problems *problems;
    Trained *weights; /* in the order of Keras's `model.trainable_variables` */
    int count;

    const Variable *step_count, *learning_rate, *momentum_product;
    int declared;
    bool stored; /* whether the file must have the variables that are declared next */

    Value *steps, *updates; /* before this step; they differ where gradients accumulate */
    Value *due;             /* whether this step updates the weights; NULL if every step does */
} Update;

#define FOR_EACH_WEIGHT(w, u)                                                                      \
    for (Trained * (w) = (u)->weights; (w) < (u)->weights + (u)->count; (w)++)

static void list_weights(Update *u) {
    const Model *model = u->model;
    for (int i = 0; model->root->trainable && i < model->layer_count; i++) {
        const LayerState *state = &u->lowering->layers[model->layers[i]->number];
        for (int k = 0; k < state->weight_count; k++) {
            if (!state->weights[k].variable->trainable) continue;
            Trained *place = PUSH(u, u->weights, u->count);
            if (place) *place = (Trained){.weight = &state->weights[k]};
        }
    }
}

static void exclude_from_decay(Update *u) {
    if (!u->model->undecayed_count || u->problems->total) return;
    json_t *matched = problems_need(u->problems, json_object());
    for (int i = 0; i < u->model->undecayed_count; i++)
        if (json_object_set_new_nocheck(matched, u->model->undecayed[i], json_false()) != 0)
            problems_need(u->problems, NULL);
    for (int i = 0; i < u->count; i++) {
        char place[16];
        snprintf(place, sizeof place, "%d", i);
        const char *names[] = {place, u->weights[i].weight->kind};
        for (int k = 0; k < COUNT_OF(names); k++) {
            void *entry = json_object_iter_at(matched, names[k]);
            if (entry) json_object_iter_set_new(matched, entry, json_true());
            u->weights[i].undecayed |= entry != NULL;
        }
    }
    const char *name;
    json_t *found;
    json_object_foreach(matched, name, found) {
        if (json_is_false(found))
            problems_add(u->problems, "", "exclude_from_weight_decay",
                         "\"%s\" matches no trainable weight", name);
    }
    json_decref(matched);
}

/* The optimizer's variables, which a file knows only by their places */

static const Variable *declare(Update *u, DType dtype, Shape shape, double value) {
    char name[40];
    snprintf(name, sizeof name, "optimizer/vars/%d", u->declared++);
    const HostTensor *stored = u->stored ? archive_find(u->model->file, name) : NULL;
    if (u->stored && (!stored || !shape_equal(stored->shape, shape))) {
        problems_add(u->problems, "", "optimizer", "the file's %s must have shape %s", name,
                     shape_text(shape).text);
        u->stored = false;
    }
    return graph_declare(u->g, &(Variable){.name = name,
                                           .role = ROLE_OPTIMIZER,
                                           .dtype = dtype,
                                           .shape = shape,
                                           .fill = {.kind = FILL_CONSTANT, .a = value}});
}

static const Variable *declare_beside(Update *u, const Trained *w, double value) {
    return declare(u, DTYPE_F32, w->weight->variable->shape, value);
}

static void declare_variables(Update *u) {
    const Optimizer *o = u->o;
    const int slot_count = update_slot_count(o->update.rule), leading = 1 + !o->scheduled;
    const int needed = leading + (o->update.rule == UPDATE_NADAM) +
                       u->count * (o->averages + (o->accumulation_steps > 0) + slot_count);
    /* An optimizer that has never run has saved only its leading variables. */
    const int stored = u->model->file ? u->model->optimizer_variables : 0;
    if (stored && stored != leading && stored != needed)
        problems_add(u->problems, "", "optimizer",
                     "the file has %d optimizer variables, but the trainable weights need %d; "
                     "compile the model again after changing what is trainable",
                     stored, needed);
    if (u->problems->total) return;

    u->stored = stored > 0;
    u->step_count = declare(u, DTYPE_I32, SCALAR, 0);
    if (!o->scheduled) u->learning_rate = declare(u, DTYPE_F32, SCALAR, o->learning_rate);
    u->stored = u->stored && stored > leading;
    FOR_EACH_WEIGHT (w, u) w->average = o->averages ? declare_beside(u, w, 0) : NULL;
    FOR_EACH_WEIGHT (w, u) w->accumulator = o->accumulation_steps ? declare_beside(u, w, 0) : NULL;
    for (int first = 0, end; first < slot_count; first = end) {
        end = first < o->interleaved ? o->interleaved : first + 1;
        FOR_EACH_WEIGHT (w, u)
            for (int k = first; k < end; k++)
                w->slots[k] = declare_beside(u, w, k ? 0 : o->first_slot);
    }
    if (o->update.rule == UPDATE_NADAM) u->momentum_product = declare(u, DTYPE_F32, SCALAR, 1);
}

/* Gradients */

static void find_gradients(Update *u, Value *loss) {
    Value **sources = NEW(u, Value *, u->count), **gradients = NEW(u, Value *, u->count);
    if (!sources || !gradients) return;
    for (int i = 0; i < u->count; i++) sources[i] = u->weights[i].weight->value;
    graph_gradients(u->g, loss, sources, u->count, gradients);
    for (int i = 0; i < u->count; i++) /* momentum and decay move an unused weight all the same */
        u->weights[i].gradient =
            gradients[i] ? graph_snapshot(u->g, gradients[i])
                         : graph_broadcast(u->g, graph_scalar(u->g, 0), value_shape(sources[i]));
}

/* Whether this step is among the `last` of a period of steps. */
static Value *ends_period(Update *u, int64_t period, int64_t last) {
    Graph *g = u->g;
    if (period > INT32_MAX) return graph_scalar(g, 0);
    Value *place = graph_map2(g, FN_INT_REMAINDER, u->steps, graph_integer(g, (int32_t)period));
    return graph_map2(g, FN_INT_LESS, graph_integer(g, (int32_t)(period - last - 1)), place);
}

static void accumulate(Update *u) {
    Graph *g = u->g;
    const int32_t period = u->o->accumulation_steps;
    u->due = ends_period(u, period, 1);
    u->updates = graph_map2(g, FN_INT_DIVIDE, u->steps, graph_integer(g, period));
    FOR_EACH_WEIGHT (w, u) {
        Value *sum = graph_add(g, w->gradient, graph_variable(g, w->accumulator));
        w->gradient = graph_divide(g, sum, graph_scalar(g, period));
        graph_assign(g, w->accumulator, graph_map3(g, FN_WHERE, u->due, graph_scalar(g, 0), sum));
    }
}

static void assign_if_due(Update *u, const Variable *variable, Value *x) {
    Graph *g = u->g;
    if (u->due) x = graph_map3(g, FN_WHERE, u->due, x, graph_variable(g, variable));
    graph_assign(g, variable, x);
}

static Value *sum_of_squares(Graph *g, Value *x) {
    return graph_reduce(g, REDUCE_SUM, graph_multiply(g, x, x), ALL_AXES, false);
}

/* What brings a norm with that square down to `limit`. */
static Value *clipping_factor(Graph *g, Value *square, double limit) {
    Value *most = graph_scalar(g, limit);
    return graph_divide(g, most, graph_map2(g, FN_MAXIMUM, graph_map1(g, FN_SQRT, square), most));
}

static void clip(Update *u) {
    Graph *g = u->g;
    const Optimizer *o = u->o;
    Value *factor = NULL;
    if (o->clip_global_norm > 0) {
        Value *square = graph_scalar(g, 0);
        FOR_EACH_WEIGHT (w, u)
            square = graph_add(g, square, sum_of_squares(g, gradient_values(w->gradient)));
        /* As in Keras, an infinite norm gives NaN, where it would quietly stop all learning. */
        factor = graph_add(g, clipping_factor(g, square, o->clip_global_norm),
                           graph_subtract(g, square, square));
    }
    FOR_EACH_WEIGHT (w, u) {
        Value *x = gradient_values(w->gradient);
        if (o->clip_norm > 0) factor = clipping_factor(g, sum_of_squares(g, x), o->clip_norm);
        if (o->clip_value > 0) {
            x = graph_map2(g, FN_MAXIMUM, x, graph_scalar(g, -o->clip_value));
            x = graph_map2(g, FN_MINIMUM, x, graph_scalar(g, o->clip_value));
        } else {
            x = graph_multiply(g, x, factor);
        }
        w->gradient = gradient_with_values(g, w->gradient, x);
    }
}

/* Rules */

/* `base` to the power of this update's number, which counts from 1. */
static Value *power_of(Update *u, double base) {
    Graph *g = u->g;
    return graph_map2(g, FN_POWER, graph_scalar(g, base), graph_shift(g, u->updates, 1));
}

static Value *one_minus(Graph *g, Value *x) {
    return graph_subtract(g, graph_scalar(g, 1), x);
}

static Value *with_momentum_product(Update *u, Value *rate) {
    Graph *g = u->g;
    Value *share = one_minus(g, graph_scale(g, power_of(u, NADAM_DECAY), 0.5));
    Value *product = graph_variable(g, u->momentum_product);
    assign_if_due(u, u->momentum_product,
                  graph_multiply(g, graph_scale(g, product, u->o->update.beta1), share));
    Value *parts[] = {graph_reshape(g, rate, SHAPE(1)), graph_reshape(g, product, SHAPE(1))};
    return graph_concatenate(g, parts, COUNT_OF(parts), 0);
}

/* One launch for the weights that decay, or one for the others. */
static void apply_rule(Update *u, Value *rate, bool undecayed) {
    Graph *g = u->g;
    UpdateAttributes attributes = u->o->update;
    if (undecayed) attributes.weight_decay = 0;
    Value **gradients = NEW(u, Value *, u->count);
    const Variable **variables = NEW(u, const Variable *, (size_t)u->count * (1 + MAX_SLOTS));
    if (!gradients || !variables) return;
    int count = 0, next = 0;
    FOR_EACH_WEIGHT (w, u) {
        if (w->undecayed != undecayed) continue;
        gradients[count++] = w->gradient;
        variables[next++] = w->weight->variable;
        for (int k = 0; k < update_slot_count(attributes.rule); k++)
            variables[next++] = w->slots[k];
    }
    Value *iteration = u->updates;
    if (u->due) iteration = graph_map3(g, FN_INT_WHERE, u->due, iteration, graph_integer(g, -1));
    if (count) graph_update(g, attributes, rate, iteration, gradients, count, variables);
}

/* Lamb takes Adam's direction, and a length in proportion to that of the weights. */
static void move_in_proportion(Update *u, Value *rate) {
    Graph *g = u->g;
    const UpdateAttributes *with = &u->o->update;
    Value *first_bias = one_minus(g, power_of(u, with->beta1)), *zero = graph_scalar(g, 0);
    Value *second_bias = one_minus(g, power_of(u, with->beta2));
    FOR_EACH_WEIGHT (w, u) {
        Value *mean = graph_divide(g, graph_variable(g, w->slots[0]), first_bias);
        Value *square = graph_divide(g, graph_variable(g, w->slots[1]), second_bias);
        Value *direction =
            graph_divide(g, mean, graph_shift(g, graph_map1(g, FN_SQRT, square), with->epsilon));
        Value *weights = graph_variable(g, w->weight->variable);
        Value *size = graph_map1(g, FN_SQRT, sum_of_squares(g, weights));
        Value *length = graph_map1(g, FN_SQRT, sum_of_squares(g, direction));
        Value *both = graph_map2(g, FN_LESS, zero, graph_map2(g, FN_MINIMUM, size, length));
        Value *scaled = graph_multiply(g, graph_divide(g, size, length), rate);
        Value *move = graph_multiply(g, direction, graph_map3(g, FN_WHERE, both, scaled, rate));
        assign_if_due(u, w->weight->variable, graph_subtract(g, weights, move));
    }
}

/* After the rule. Keras does both of these at every step, whether an update was due or not. */

static void keep_averages(Update *u, Step *step) {
    Graph *g = u->g;
    const int64_t period = max_i64(u->o->accumulation_steps, 1), every = u->o->overwrite_frequency;
    Value *begun = graph_map2(g, FN_INT_LESS, graph_integer(g, 0), u->updates);
    Value *momentum = graph_scale(g, begun, u->o->average_momentum), *gain = one_minus(g, momentum);
    Value *overwrites = every ? ends_period(u, every * period, period) : NULL;
    FOR_EACH_WEIGHT (w, u) {
        const Variable *variable = w->weight->variable;
        Value *weights = graph_variable(g, variable), *average = graph_variable(g, w->average);
        Value *kept = graph_multiply(g, average, momentum);
        graph_assign(g, w->average, graph_add(g, kept, graph_multiply(g, weights, gain)));
        if (every) graph_assign(g, variable, graph_map3(g, FN_WHERE, overwrites, average, weights));
        Average *pair = PUSH(u, step->averages, step->average_count);
        if (pair) *pair = (Average){variable, w->average};
    }
}

static void apply_constraints(Update *u) {
    Config config = config_open(u->problems, "", NULL);
    FOR_EACH_WEIGHT (w, u) {
        const Weight *weight = w->weight;
        if (!weight->constraint) continue;
        Value *updated = graph_variable(u->g, weight->variable);
        graph_assign(u->g, weight->variable,
                     constraint_apply(u->g, &config, "constraint", weight->constraint, updated));
    }
}

void optimizer_build(Optimizer *o, const Model *model, Lowering *lowering, Value *loss,
                     Step *step) {
    Graph *g = lowering->g;
    Update u = {
        .o = o, .model = model, .lowering = lowering, .g = g, .problems = lowering->problems};
    list_weights(&u);
    exclude_from_decay(&u);
    declare_variables(&u);
    lowering_take_error(lowering, "", "optimizer", false);
    step->learning_rate = u.learning_rate;
    step->step_count = u.step_count;
    step->optimizer = o->config.json;
    step->accumulation_steps = o->accumulation_steps;
    if (u.count == 0) lowering_note(lowering, "the model has no trainable weights");
    if (u.problems->total || u.count == 0) return;

    find_gradients(&u, loss);
    graph_set_scope(g, "optimizer");
    u.updates = u.steps = graph_variable(g, u.step_count);
    Value *rate =
        o->scheduled ? schedule_build(g, &o->config, u.steps) : graph_variable(g, u.learning_rate);
    if (o->accumulation_steps) accumulate(&u);
    if (o->clip_norm > 0 || o->clip_global_norm > 0 || o->clip_value > 0) clip(&u);
    if (o->update.rule == UPDATE_NADAM) rate = with_momentum_product(&u, rate);
    apply_rule(&u, rate, false);
    apply_rule(&u, rate, true);
    if (o->update.rule == UPDATE_MOMENTS) move_in_proportion(&u, rate);
    if (o->averages) keep_averages(&u, step);
    apply_constraints(&u);
    graph_assign(g, u.step_count, graph_map2(g, FN_INT_ADD, u.steps, graph_integer(g, 1)));
    lowering_take_error(lowering, "", "optimizer", false);
}
