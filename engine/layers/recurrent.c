/* Recurrent layers, their wrappers, and Masking.
 *
 * Inside a layer, time is the first axis, so that a step's rows lie together. The way out is only a
 * view, which a recurrent layer on top undoes without a copy. */
#include <inttypes.h>
#include <string.h>

#include "engine/layers/layer.h"

/* The classes' variants: a CellKind, or one of these. */
enum { ANY_CELL = CELL_KIND_COUNT, STACK };

/* A sequence on its way through a layer's cells. */
typedef struct {
    Value *x;    /* (T, N, features) */
    Value *mask; /* (T, N), or NULL */
    Value *last; /* the latest cell's last output */
    int64_t steps, rows, features;
    bool stateful, return_state;
    Given initial;
    int state_count; /* of the cells so far */
} Sweep;

static Value *swap_time(Graph *g, Value *x) {
    return move_axis(g, x, 0, 1);
}

/* Cells */

typedef struct {
    const char *names;
    GateFunction function;
} GateName;

static const GateName gate_names[] = {
    {"linear", GATE_LINEAR},
    {"tanh", GATE_TANH},
    {"sigmoid", GATE_SIGMOID},
    {"relu", GATE_RELU},
    {"relu6", GATE_RELU6},
    {"leaky_relu", GATE_LEAKY_RELU},
    {"elu", GATE_ELU},
    {"selu", GATE_SELU},
    {"gelu", GATE_GELU},
    {"silu swish", GATE_SILU},
    {"mish", GATE_MISH},
    {"hard_sigmoid", GATE_HARD_SIGMOID},
    {"hard_silu hard_swish", GATE_HARD_SILU},
    {"hard_tanh", GATE_HARD_TANH},
    {"softplus", GATE_SOFTPLUS},
    {"softsign", GATE_SOFTSIGN},
    {"exponential", GATE_EXPONENTIAL},
};

static const Catalog gate_catalog = CATALOG("keras.activations", gate_names);

static GateFunction read_activation(Config *config, const char *field, GateFunction fallback) {
    json_t *object = config_take(config, field);
    if (!object) return json_object_get(config->json, field) ? GATE_LINEAR : fallback;
    Config inner = {0};
    const GateName *found = config_object(config, field, object, &gate_catalog, &inner);
    config_finish(&inner);
    return found ? found->function : fallback;
}

static double read_rate(Call *c, const char *field) {
    const double rate = config_number(c->config, field, 0, 0, 1);
    if (rate == 1) config_problem(c->config, field, "must be less than 1");
    return c->training && rate < 1 ? rate : 0;
}

/* Dropout's factors, which hold for a whole sequence. */
static Value *noise(Graph *g, double rate, Shape shape, uint32_t salt) {
    Value *draws = graph_random_uniform(g, shape, salt);
    return graph_scale(g, graph_map2(g, FN_LESS_EQUAL, graph_scalar(g, rate), draws),
                       1 / (1 - rate));
}

/* The inputs of all gates at all steps. `factors` is NULL, or (1 or G, 1, N, features). */
static Value *project(Graph *g, const Sweep *s, Value *kernel, Value *factors) {
    if (!factors || !kernel) return graph_matmul(g, s->x, kernel);
    const int64_t parts = value_shape(factors).dims[0], width = value_shape(kernel).dims[1];
    Value *x = graph_reshape(g, graph_multiply(g, s->x, factors),
                             SHAPE(parts, s->steps * s->rows, s->features));
    Value *blocks = graph_reshape(g, kernel, SHAPE(s->features, parts, width / parts));
    Value *y = graph_matmul(g, x, move_axis(g, blocks, 1, 0));
    return graph_reshape(g, move_axis(g, y, 0, 1), SHAPE(s->steps, s->rows, width));
}

/* Adds the bias to the inputs, but for the part that a GRU's reset gate multiplies. */
static void add_bias(Call *c, RecurrentSpec *spec, int64_t units) {
    Graph *g = c->g;
    const CellKind cell = spec->with.cell;
    const int64_t width = cell_sizes(cell).gates * units;
    const bool unit_forget = cell == CELL_LSTM && config_bool(c->config, "unit_forget_bias", true);
    if (!config_bool(c->config, "use_bias", true)) {
        layer_omit_weight(c, "bias");
        return;
    }
    c->ones_begin = units;
    c->ones_count = unit_forget ? units : 0;
    Value *bias =
        layer_weight(c, "bias", cell == CELL_GRU ? SHAPE(2, width) : SHAPE(width), "zeros");
    c->ones_count = 0;
    if (cell == CELL_GRU) {
        Value *recurrent = graph_reshape(g, graph_slice(g, bias, 0, 1, 1, 1), SHAPE(width));
        spec->bias = graph_slice(g, recurrent, 0, 2 * units, units, 1);
        bias = graph_add(g, graph_reshape(g, graph_slice(g, bias, 0, 0, 1, 1), SHAPE(width)),
                         graph_pad(g, graph_slice(g, recurrent, 0, 0, 2 * units, 1), (int64_t[]){0},
                                   (int64_t[]){units}));
    }
    spec->x = graph_add(g, spec->x, bias);
}

/* The next states of those that the call was given, as (S, N, U). */
static Value *given_state(Call *c, const Sweep *s, Shape shape) {
    Value *states[2];
    const Shape one = SHAPE(shape.dims[1], shape.dims[2]);
    for (int i = 0; i < shape.dims[0]; i++) {
        if (s->state_count + i >= s->initial.count) return NULL; /* reported after the last cell */
        Value *given = s->initial.tensors[s->state_count + i].value;
        if (given && !shape_equal(value_shape(given), one))
            return graph_fail(c->g, "initial_state needs shape %s, but was given %s",
                              batch_text(one).text, batch_text(value_shape(given)).text);
        states[i] = graph_reshape(c->g, given, SHAPE(1, one.dims[0], one.dims[1]));
    }
    return graph_concatenate(c->g, states, (int)shape.dims[0], 0);
}

static const Variable *carried_state(Call *c, Shape shape) {
    const char *name = arena_printf(c->lowering->arena, "%s/%s/state", c->path, c->group);
    if (!problems_need(c->lowering->problems, (void *)name)) return NULL;
    const Variable *earlier = graph_find(c->g, name);
    if (earlier && earlier->shape.dims[1] != shape.dims[1]) {
        graph_fail(c->g,
                   "a stateful layer needs batches of one size, but one has %" PRId64
                   " rows and another %" PRId64,
                   earlier->shape.dims[1], shape.dims[1]);
        return NULL;
    }
    c->lowering->mixes_rows = true;
    if (!c->state->called)
        lowering_note(c->lowering,
                      "\"%s\" is stateful, and its state starts from zeros in this job",
                      c->config->layer);
    return graph_declare(c->g, &(Variable){.name = name, .role = ROLE_CARRIED, .shape = shape});
}

static void run_cell(Call *c, Sweep *s, CellKind cell) {
    Graph *g = c->g;
    Config *config = c->config;
    const int64_t units = config_size(config, "units", REQUIRED);
    if (cell == CELL_GRU && !config_bool(config, "reset_after", true)) cell = CELL_GRU_RESET_FIRST;
    const CellSizes sizes = cell_sizes(cell);
    const double dropout = read_rate(c, "dropout");
    const double recurrent_dropout = read_rate(c, "recurrent_dropout");
    const uint32_t salt = layer_salt(c);
    RecurrentSpec spec = {{cell, read_activation(config, "activation", GATE_TANH), GATE_SIGMOID},
                          .mask = s->mask};
    bool per_gate = recurrent_dropout > 0;
    if (cell != CELL_SIMPLE) {
        spec.with.gate_activation = read_activation(config, "recurrent_activation", GATE_SIGMOID);
        per_gate |= config_int(config, "implementation", 2, 1, 2) == 1;
    }
    /* Weights are always packed once for each update. Keras 3 would reject the field. */
    json_object_del(config->json, "enable_caching_device");

    const int64_t width = sizes.gates * units;
    Value *kernel = layer_weight(c, "kernel", SHAPE(s->features, width), "glorot_uniform");
    spec.kernel = layer_weight(c, "recurrent_kernel", SHAPE(units, width), "orthogonal");
    const Shape draws = SHAPE(per_gate ? sizes.gates : 1, 1, s->rows, s->features);
    spec.x = project(g, s, kernel, dropout > 0 ? noise(g, dropout, draws, salt) : NULL);
    add_bias(c, &spec, units);
    if (recurrent_dropout > 0)
        spec.noise = noise(g, recurrent_dropout, SHAPE(sizes.gates, s->rows, units), salt);

    const Shape shape = SHAPE(sizes.states, s->rows, units);
    const Variable *carried = s->stateful && spec.x ? carried_state(c, shape) : NULL;
    spec.initial = s->initial.count ? given_state(c, s, shape)
                   : carried        ? graph_variable(g, carried)
                                    : graph_scalar(g, 0);
    Value *state;
    s->x = graph_recurrent(g, &spec, &state);
    if (state) graph_assign(g, carried, state);

    for (int i = 0; i < sizes.states; i++) {
        Value *part = graph_reshape(g, graph_slice(g, state, 0, i, 1, 1), SHAPE(s->rows, units));
        if (i == 0) s->last = part;
        if (s->return_state) layer_add_output(c, (Tensor){.value = part});
    }
    s->state_count += sizes.states;
    s->features = units;
}

typedef struct {
    const char *names;
    int variant;
} CellClass;

static const CellClass cell_classes[] = {
    {"SimpleRNNCell", CELL_SIMPLE},
    {"LSTMCell", CELL_LSTM},
    {"GRUCell", CELL_GRU},
    {"StackedRNNCells", STACK},
};

static void run_stack(Call *c, Sweep *s);

/* `counts` numbers the classes of a stack's cells, and is NULL for the cell of an RNN. */
static void run_cell_object(Call *c, Sweep *s, const char *field, json_t *object, json_t *counts) {
    Catalog catalog = CATALOG("keras.layers", cell_classes);
    if (counts) catalog.count--; /* no stack in a stack */
    Config *outer = c->config, inner = {0};
    const CellClass *found = config_object(outer, field, object, &catalog, &inner);
    if (!found) return;
    if (counts) {
        Problems *problems = c->lowering->problems;
        const char *name =
            numbered_name(problems, counts, snake_case(problems->arena, found->names));
        const char *group = name ? arena_printf(problems->arena, "cell/cells/%s", name) : NULL;
        if (!problems_need(problems, (void *)group)) return;
        layer_weight_group(c, group);
    }
    const bool trainable = c->trainable;
    c->config = &inner;
    c->trainable &= config_bool(&inner, "trainable", true);
    graph_allow_bfloat16(c->g, config_dtype(&inner));
    if (found->variant == STACK)
        run_stack(c, s);
    else
        run_cell(c, s, (CellKind)found->variant);
    config_take(&inner, "name");
    config_finish(&inner);
    c->config = outer;
    c->trainable = trainable;
}

/* Each cell reads only the one before it, so they can take the sequence one after another. */
static void run_stack(Call *c, Sweep *s) {
    json_t *cells = config_take(c->config, "cells"), *counts = json_object();
    if (!json_array_size(cells)) config_problem(c->config, "cells", "must be a list of cells");
    for (size_t i = 0; problems_need(c->lowering->problems, counts) && i < json_array_size(cells);
         i++)
        run_cell_object(c, s, "cells", json_array_get(cells, i), counts);
    json_decref(counts);
}

/* Layers */

static Given read_initial_state(Call *c) {
    const Given initial = layer_argument(c, 1, "initial_state");
    if (initial.json && !initial.count)
        config_problem(c->config, "initial_state", "must be tensors of the model");
    return initial;
}

/* Keras hands a layer its input's mask only if the call has no other tensor. */
static Value *step_mask(Call *c, const Sweep *s) {
    Value *mask = layer_input_mask(c);
    if (!mask) return NULL;
    if (!s->initial.count || layer_argument(c, -1, "mask").count)
        return swap_time(c->g, graph_reshape(c->g, mask, SHAPE(s->rows, s->steps)));
    if (!c->state->called)
        lowering_note(c->lowering,
                      "\"%s\" has an initial_state and no mask argument, so as in Keras it does "
                      "not skip masked steps",
                      c->config->layer);
    return NULL;
}

static Value *recurrent(Call *c) {
    Graph *g = c->g;
    Config *config = c->config;
    Shape shape;
    Value *x = layer_input(c, 3, 3, &shape);
    Sweep s = {.x = swap_time(g, x),
               .steps = shape.dims[1],
               .rows = shape.dims[0],
               .features = shape.dims[2],
               .stateful = config_bool(config, "stateful", false),
               .return_state = config_bool(config, "return_state", false),
               .initial = read_initial_state(c)};
    s.mask = step_mask(c, &s);
    const bool return_sequences = config_bool(config, "return_sequences", false);
    const bool zero_masked = config_bool(config, "zero_output_for_mask", false) && s.mask;
    config_bool(config, "unroll", false); /* these two only choose an implementation */
    if (c->variant == CELL_GRU || c->variant == CELL_LSTM) config_take(config, "use_cudnn");
    if (config_bool(config, "go_backwards", false)) {
        s.x = graph_slice(g, s.x, 0, s.steps - 1, s.steps, -1);
        s.mask = graph_slice(g, s.mask, 0, s.steps - 1, s.steps, -1);
    }

    layer_weight_group(c, "cell");
    json_t *cell = c->variant == ANY_CELL ? config_take(config, "cell") : NULL;
    json_object_del(config->json, "enable_caching_device");
    if (c->variant != ANY_CELL)
        run_cell(c, &s, (CellKind)c->variant);
    else if (cell)
        run_cell_object(c, &s, "cell", cell, NULL);
    else
        config_problem(config, "cell", "is required");
    if (s.initial.count && s.initial.count != s.state_count)
        return graph_fail(g, "initial_state needs %d tensors, but was given %d", s.state_count,
                          s.initial.count);

    Value *y = return_sequences ? s.x : s.last;
    if (zero_masked) {
        Value *kept = return_sequences ? mask_expand(g, s.mask, 3)
                                       : swap_time(g, graph_slice(g, s.mask, 0, s.steps - 1, 1, 1));
        y = graph_map3(g, FN_WHERE, kept, y, graph_scalar(g, 0));
    }
    c->mask = return_sequences ? layer_input_mask(c) : NULL;
    return return_sequences ? swap_time(g, y) : y;
}

static Value *bidirectional(Call *c);
static Value *masking(Call *c);

enum { WRAPPABLE = 4 }; /* the first classes, which Bidirectional takes */

static const LayerClass classes[] = {
    {"SimpleRNN", recurrent, 0, CELL_SIMPLE}, {"GRU", recurrent, 0, CELL_GRU},
    {"LSTM", recurrent, 0, CELL_LSTM},        {"RNN", recurrent, 0, ANY_CELL},
    {"Bidirectional", bidirectional, 0, 0},   {"Masking", masking, 0, 0},
};

const LayerFamily recurrent_layers = LAYER_FAMILY("Recurrent", classes);

static bool has_option(const json_t *layer, const char *option) {
    return json_is_true(json_object_get(json_object_get(layer, "config"), option));
}

/* Where the config has none, it is the forward layer, turned round. */
static json_t *backward_layer(Config *config, const json_t *forward) {
    if (!config_take(config, "backward_layer")) {
        config_set(config, "backward_layer", json_deep_copy(forward));
        json_t *made = json_object_get(config_take(config, "backward_layer"), "config");
        json_object_del(made, "name");
        if (json_is_object(made) && json_object_set_new(made, "go_backwards", json_true()) != 0)
            problems_need(config->problems, NULL);
    }
    return config_take(config, "backward_layer");
}

/* Calls one of the two layers with its half of the initial states, and gives that call. */
static Call run_direction(Call *c, json_t *object, bool backward) {
    const char *field = backward ? "backward_layer" : "layer";
    Catalog catalog = CATALOG("keras.layers", classes);
    catalog.count = WRAPPABLE;
    Config config = {0};
    const LayerClass *layer_class = config_object(c->config, field, object, &catalog, &config);
    const char *path = arena_printf(c->lowering->arena, "%s/%s", c->path,
                                    backward ? "backward_layer" : "forward_layer");
    if (!layer_class || !problems_need(c->lowering->problems, (void *)path)) return (Call){0};
    config_set(&config, "zero_output_for_mask",
               json_boolean(has_option(object, "return_sequences")));

    const Given initial = read_initial_state(c), mask = layer_argument(c, -1, "mask");
    const int half = initial.count / 2, first = (int)(initial.tensors - c->tensors);
    Call inner = *c;
    inner.config = &config;
    inner.path = path;
    inner.trainable &= config_bool(&config, "trainable", true);
    inner.arguments = (Argument[]){
        {"initial_state", NULL, backward ? first + half : first,
         backward ? initial.count - half : half},
        {"mask", NULL, (int)(mask.tensors - c->tensors), mask.count},
    };
    inner.arguments_taken = (bool[2]){0};
    inner.argument_count = 2;
    inner.outputs = NULL;
    inner.output_count = 0;
    layer_lower(&inner, layer_class);
    c->weights_seen = inner.weights_seen;
    return (Call){.outputs = inner.outputs, .output_count = inner.output_count};
}

static Value *bidirectional(Call *c) {
    enum { CONCAT, SUM, MUL, AVE };
    static const char *const shared[] = {"stateful", "return_sequences", "return_state"};
    Graph *g = c->g;
    Config *config = c->config;
    const int mode = config_choice(config, "merge_mode", "concat sum mul ave");
    const bool apart = json_is_null(json_object_get(config->json, "merge_mode"));
    json_t *layer = config_take(config, "layer");
    if (!json_is_object(layer)) {
        config_problem(config, "layer", "must be a recurrent layer, with its config");
        return NULL;
    }
    json_t *reverse = backward_layer(config, layer);
    const Call forward = run_direction(c, layer, false);
    if (!forward.outputs) return NULL;
    const Call backward = run_direction(c, reverse, true);
    if (!backward.outputs) return NULL;
    if (has_option(layer, "go_backwards") == has_option(reverse, "go_backwards"))
        config_problem(config, "backward_layer", "must have the opposite go_backwards to `layer`");
    for (int i = 0; i < COUNT_OF(shared); i++)
        if (has_option(layer, shared[i]) != has_option(reverse, shared[i]))
            config_problem(config, "backward_layer", "must have the same %s as `layer`", shared[i]);

    Value *a = forward.outputs->value, *b = backward.outputs->value;
    const Shape shape = value_shape(b);
    if (shape.rank == 3) b = graph_slice(g, b, 1, shape.dims[1] - 1, shape.dims[1], -1);
    c->mask = forward.outputs->mask;
    if (apart) layer_add_output(c, (Tensor){.value = b, .mask = c->mask});
    for (int i = 1; i < forward.output_count; i++) layer_add_output(c, forward.outputs[i]);
    for (int i = 1; i < backward.output_count; i++) layer_add_output(c, backward.outputs[i]);

    if (apart) return a;
    if (mode == CONCAT) return graph_concatenate(g, (Value *[]){a, b}, 2, shape.rank - 1);
    if (mode == MUL) return graph_multiply(g, a, b);
    return mode == SUM ? graph_add(g, a, b) : graph_scale(g, graph_add(g, a, b), 0.5);
}

static Value *masking(Call *c) {
    Graph *g = c->g;
    Shape shape;
    Value *x = layer_input(c, 2, MAX_RANK, &shape);
    Value *blank = graph_scalar(g, config_real(c->config, "mask_value", 0));
    Value *differs = graph_subtract(g, graph_scalar(g, 1), graph_map2(g, FN_EQUAL, x, blank));
    c->mask =
        graph_reduce(g, REDUCE_MAX, graph_stop_gradient(g, differs), 1U << (shape.rank - 1), false);
    return graph_map3(g, FN_WHERE, mask_expand(g, c->mask, shape.rank), x, graph_scalar(g, 0));
}
