#include "engine/keras/forward.h"

#include <string.h>

typedef struct {
    Tensor *items;
    int count;
} Tensors;

Lowering lowering_begin(Model *model, Graph *g, Problems *problems) {
    const Problems *own = &model->problems;
    for (int i = 0; i < own->count; i++)
        problems_add(problems, own->list[i].layer, own->list[i].field, "%s", own->list[i].message);
    problems->total += own->total - own->count;
    problems->too_large = own->too_large;
    Lowering lowering = {.g = g,
                         .arena = problems->arena,
                         .problems = problems,
                         .file = model->file,
                         .has_weights = model->file || model->weights_dropped,
                         .sparse_adam = model->sparse_adam,
                         .compose_geometry = model->augment.compose_geometry,
                         .augments_only = model->augment.alone,
                         .weight_limit = model->limits.weight_bytes};
    lowering.layers = NEW(&lowering, LayerState, model->layer_numbers);
    return lowering;
}

static const char *name_list(Arena *arena, const char *list, int place, const char *name) {
    enum { SHOWN = 6 };
    if (place > SHOWN || !list) return list;
    if (place == SHOWN) return arena_printf(arena, "%s, ...", list);
    return arena_printf(arena, *name ? "%s%s\"%s\"" : "%s%sunnamed%s", list, place ? ", " : "",
                        name);
}

bool ports_match(Problems *problems, const char *layer, const char *what, Ports ports,
                 const char *const *names, int name_count, int *columns) {
    json_t *places = json_object();
    for (int i = 0; i < name_count; i++)
        if (*names[i] && json_object_set_new_nocheck(places, names[i], json_integer(i)) != 0)
            problems_need(problems, NULL);
    bool by_name = true, by_position = name_count == ports.count;
    for (int i = 0; i < ports.count; i++) {
        const json_t *place = json_object_get(places, ports.ports[i].name);
        columns[i] = place ? (int)json_integer_value(place) : i;
        by_name = by_name && place;
        by_position = by_position && columns[i] == i;
    }
    json_decref(places);
    if (by_name || by_position) return true;

    const char *wanted = "", *given = "";
    for (int i = 0; i < ports.count; i++)
        wanted = name_list(problems->arena, wanted, i, ports.ports[i].name);
    for (int i = 0; i < name_count; i++) given = name_list(problems->arena, given, i, names[i]);
    if (problems_need(problems, (void *)wanted) && problems_need(problems, (void *)given))
        problems_add(problems, layer, "", "the model's %s are (%s), but it was given (%s)", what,
                     wanted, given);
    return false;
}

/* Like Keras, adds or drops a last axis of size 1, and casts. */
static Tensor suit_port(Lowering *lowering, const char *layer, const Port *port, Tensor x) {
    if (!x.value || port->shape.rank == 0) return (Tensor){0};
    const Shape given = value_shape(x.value), wanted = port->shape;
    Shape shape = given;
    if (shape.rank == wanted.rank + 1 && shape.dims[wanted.rank] == 1)
        shape.dims[--shape.rank] = 0;
    else if (shape.rank == wanted.rank - 1 && wanted.dims[shape.rank] == 1)
        shape.dims[shape.rank++] = 1;
    bool suits = shape.rank == wanted.rank;
    for (int i = 0; i < shape.rank; i++)
        suits = suits && (wanted.dims[i] < 0 || wanted.dims[i] == shape.dims[i]);
    if (!suits) {
        problems_add(lowering->problems, layer, "", "input \"%s\" takes shape %s, but was given %s",
                     port->name, shape_text(wanted).text, batch_text(given).text);
        return (Tensor){0};
    }
    if (shape.rank != given.rank)
        x = (Tensor){.value = graph_reshape(lowering->g, x.value, shape), .mask = x.mask};
    if (value_dtype(x.value) != port->dtype && port->dtype != DTYPE_STRING)
        x = (Tensor){.value = graph_cast(lowering->g, x.value, port->dtype), .mask = x.mask};
    x.declared = port->declared;
    return x;
}

static Tensor fetch(Lowering *lowering, const Network *network, const Tensors *results,
                    Source *source) {
    if (!source->node) return (Tensor){0};
    const Tensors *from = &results[source->node->number];
    const char *name = source->node->member->layer->name;
    if (!from->count || !from->items->value) return (Tensor){0};
    if (source->output < 0 || source->output >= from->count) {
        problems_add(lowering->problems, name, "", "has no output number %lld",
                     (long long)source->output);
        return (Tensor){0};
    }
    if (network->sequential && from->count > 1) {
        problems_add(lowering->problems, name, "", "several outputs need a Functional model");
        return (Tensor){0};
    }
    const Tensor x = from->items[source->output];
    if (source->untyped) {
        Config c = config_open(lowering->problems, name, source->untyped);
        Shape shape = value_shape(x.value);
        if (shape.rank > 0) shape.dims[0] = -1;
        config_set(&c, "shape", shape_to_json(shape));
        config_set(&c, "dtype", json_string(dtype_name(value_dtype(x.value))));
        source->untyped = NULL;
    }
    return x;
}

static Tensor *run_network(Model *model, Lowering *lowering, const Layer *owner,
                           const Tensor *inputs, bool training);

/* TimeDistributed */

static bool has_field(const Layer *layer, const char *field) {
    const json_t *value = json_object_get(layer->config, field);
    return value && !json_is_null(value);
}

/* Whether it matters that Keras calls the layer once for each step, and not once for all. */
static bool depends_on_batch(const Layer *layer, bool training) {
    for (int i = 0; layer->network && i < layer->network->member_count; i++)
        if (depends_on_batch(layer->network->members[i]->layer, training)) return true;
    if (has_field(layer, "activity_regularizer") ||
        strcmp(layer->class_name, "ActivityRegularization") == 0)
        return true;
    return training && (has_field(layer, "noise_shape") ||
                        (layer->trainable && strcmp(layer->class_name, "BatchNormalization") == 0));
}

/* `count` steps of each row, as rows. */
static Value *steps_as_rows(Graph *g, Value *x, int64_t first, int64_t count) {
    x = graph_slice(g, x, 1, first, count, 1);
    const Shape shape = value_shape(x);
    Shape rows = SHAPE(shape.dims[0] * count);
    for (int i = 2; i < shape.rank; i++) rows.dims[rows.rank++] = shape.dims[i];
    return graph_reshape(g, x, rows);
}

static Value *rows_as_steps(Graph *g, Value *x, int64_t count) {
    const Shape rows = value_shape(x);
    if (!x) return NULL;
    if (rows.rank < 1 || rows.rank == MAX_RANK)
        return graph_fail(g, "a step's output cannot have shape %s", shape_text(rows).text);
    Shape shape = SHAPE(rows.dims[0] / count, count);
    for (int i = 1; i < rows.rank; i++) shape.dims[shape.rank++] = rows.dims[i];
    return graph_reshape(g, x, shape);
}

/* Runs the wrapped layer on `calls` equal parts of the time axis. */
static Tensor run_steps(Model *model, Call *c, const Layer *layer, Value *x, int calls) {
    Graph *g = c->g;
    Lowering *lowering = c->lowering;
    const Shape shape = value_shape(x);
    const int64_t count = x ? shape.dims[1] / calls : 1;
    Value **values = NEW(lowering, Value *, calls), **logits = NEW(lowering, Value *, calls);
    Value *rows = lowering->rows, *mask = layer_input_mask(c);
    Tensor y = {0};
    if (!values || !logits) return y;
    const Cuts cuts = lowering->cuts;
    const bool over_time = lowering->over_time;
    lowering->over_time = true;
    lowering->cuts = (Cuts){.given = true}; /* none here, where rows are not the dataset's */
    if (x && value_shape(rows).dims[0] == shape.dims[0])
        lowering->rows = steps_as_rows(
            g, graph_broadcast(g, mask_expand(g, rows, 2), SHAPE(shape.dims[0], count)), 0, count);
    for (int i = 0; i < calls; i++) {
        const Tensor step = {.value = steps_as_rows(g, x, i, count),
                             .mask = steps_as_rows(g, mask, i, count)};
        lowering_take_error(lowering, layer->name, "", c->blind);
        const Tensor *output = run_network(model, lowering, layer, &step, c->training);
        y = output ? *output : (Tensor){0};
        if (!y.value) break;
        graph_set_scope(g, layer->name);
        values[i] = rows_as_steps(g, y.value, count);
        logits[i] = rows_as_steps(g, y.logits.value, count);
    }
    lowering->rows = rows;
    lowering->cuts = cuts;
    lowering->over_time = over_time;
    return (Tensor){
        .value = graph_concatenate(g, values, calls, 1),
        .mask = mask,
        .logits = {y.logits.kind, graph_concatenate(g, logits, calls, 1), y.logits.axis + 1}};
}

/* Steps become rows of one large batch, unless that would change the result. */
static Tensors call_over_time(Model *model, Call *c, const Layer *layer) {
    Lowering *lowering = c->lowering;
    Shape shape;
    Value *x = layer_input(c, 3, MAX_RANK, &shape) ? c->inputs->value : NULL;
    const int64_t calls = depends_on_batch(layer, c->training) ? shape.dims[1] : 1;
    /* Each call reads the config again, so a large one counts as many connections. */
    lowering->unrolled_links +=
        (calls - 1) * (layer->network->links + layer->network->bytes / 1024);
    if (lowering->unrolled_links > model->limits.nodes) {
        problems_add(lowering->problems, layer->name, "",
                     "a call for each step passes the limit of %d connections",
                     model->limits.nodes);
        lowering->problems->too_large = true;
        return (Tensors){0};
    }
    const bool mixed_before = lowering->mixes_rows;
    Tensor *y = NEW(lowering, Tensor, 1);
    if (!y) return (Tensors){0};
    lowering->mixes_rows = false;
    *y = run_steps(model, c, layer, x, (int)calls);
    if (lowering->mixes_rows) graph_fail(c->g, "the layer within cannot work across the batch");
    lowering->mixes_rows = mixed_before;
    lowering_take_error(lowering, layer->name, "", c->blind);
    return (Tensors){y, 1};
}

/* Calls */

/* Whether it is a number or an array that the config holds itself. */
static bool is_constant(const json_t *json) {
    return json_is_number(json) || json_has_class(json, "__numpy__") ||
           json_has_class(json, "__tensor__");
}

static Tensors call_network(Model *model, Call *c, const Node *node) {
    const Layer *layer = node->member->layer;
    const Network *network = layer->network;
    if (is_constant(layer_argument(c, -1, "mask").json))
        problems_add(c->lowering->problems, layer->name, "mask", "must be a tensor of the model");
    if (network->over_time) return call_over_time(model, c, layer);
    const char **names = NEW(c->lowering, const char *, c->input_count);
    int *columns = NEW(c->lowering, int, network->input_count);
    Tensor *inputs = NEW(c->lowering, Tensor, network->input_count);
    if (!names || !columns || !inputs) return (Tensors){0};
    for (int i = 0; i < c->input_count; i++)
        names[i] = node->sources[c->inputs - c->tensors + i].key;
    if (ports_match(c->lowering->problems, layer->name, "inputs",
                    (Ports){network->input_ports, network->input_count}, names, c->input_count,
                    columns))
        for (int i = 0; i < network->input_count; i++) inputs[i] = c->inputs[columns[i]];
    Tensor *outputs = run_network(model, c->lowering, layer, inputs, c->training);
    return (Tensors){outputs, outputs ? network->output_count : 0};
}

static Value *read_constant(Call *c, const char *field, json_t *json) {
    Value *constant = layer_constant(c, field, json);
    if (value_shape(constant).dims[0] > 1) c->lowering->mixes_rows = true;
    return constant;
}

/* The model's tensors are not all that a call may give, as in Add()([x, array]). */
static void take_constants(Call *c) {
    json_t *list = layer_argument(c, 0, "inputs").json, *item;
    json_t *mask = layer_argument(c, -1, "mask").json;
    bool listed = false;
    size_t i;
    json_array_foreach(list, i, item) listed |= is_constant(item);
    if (!listed && !is_constant(mask)) return;

    const size_t count = listed ? json_array_size(list) : (size_t)c->input_count;
    Tensor *inputs = NEW(c->lowering, Tensor, count + 1);
    if (!inputs) return;
    int next = 0;
    for (i = 0; i < count; i++) {
        item = json_array_get(list, i);
        if (!listed || json_has_class(item, "__keras_tensor__"))
            inputs[i] = c->inputs[next++];
        else
            inputs[i].value = read_constant(c, "inputs", item);
    }
    if (is_constant(mask) && count != 1)
        config_problem(c->config, "mask", "must be a list, with an entry for each input");
    else if (is_constant(mask))
        inputs->mask = read_constant(c, "mask", mask);
    c->inputs = inputs;
    c->input_count = (int)count;
}

static Tensors call_layer(Call *c, const Layer *layer) {
    Config config = config_open(c->lowering->problems, layer->name, layer->config);
    c->config = &config;
    c->path = layer->path;
    c->trainable = layer->trainable;
    c->lookup = layer->lookup;
    graph_set_scope(c->g, layer->name);
    if (!layer->is_operation) take_constants(c);
    layer_lower(c, layer->layer_class);
    c->config = NULL;
    return (Tensors){c->outputs, c->output_count};
}

/* Keras up to 3.15 writes a layer's default `training` into its call and then overrides it, so only
 * a nested model's `false`, which no default gives, is somebody's wish. */
static bool is_training(const Model *model, Call *c, const Layer *layer, bool training) {
    const json_t *given = layer_argument(c, -1, "training").json;
    if (!json_is_boolean(given)) return training;
    if (model->obeys_training) return json_is_true(given);
    if (!layer->network || json_is_true(given)) return training;
    if (training && !c->state->called)
        lowering_note(c->lowering,
                      "\"%s\" is called with training=False and runs in inference mode, although "
                      "Keras 3.15 would ignore that",
                      layer->name);
    return false;
}

static void use_cuts(Cuts *cuts, Tensor *tensors, int count) {
    for (; cuts->next < cuts->count; cuts->next++) {
        const Cut *cut = &cuts->list[cuts->next];
        if (cut->input >= cuts->inputs + count) break;
        tensors[cut->input - cuts->inputs].value = cuts->columns[cut->column];
    }
}

static void find_cuts(Lowering *lowering, const Tensor *tensors, int count, Tensors outputs) {
    enum { MAX_COLUMNS = 64 };
    Cuts *cuts = &lowering->cuts;
    bool frozen = true;
    for (int i = 0; i < outputs.count; i++) frozen &= value_is_frozen(outputs.items[i].value);
    for (int i = 0; !frozen && i < count; i++) {
        Value *x = tensors[i].value;
        if (!value_is_frozen(x) || !value_is_costly(x) ||
            value_shape(x).dims[0] != value_shape(lowering->rows).dims[0])
            continue;
        int column = 0;
        while (column < cuts->column_count && cuts->columns[column] != x) column++;
        if (column == MAX_COLUMNS) continue;
        if (column == cuts->column_count) {
            Value **added = ARENA_PUSH(lowering->arena, cuts->columns, cuts->column_count);
            if (problems_need(lowering->problems, (void *)added)) *added = x;
        }
        Cut *cut = ARENA_PUSH(lowering->arena, cuts->list, cuts->count);
        if (problems_need(lowering->problems, cut)) *cut = (Cut){cuts->inputs + i, column};
    }
}

static Tensors call_across_cuts(Call *c, const Layer *layer, Tensor *tensors, int count) {
    Cuts *cuts = &c->lowering->cuts;
    if (cuts->given) use_cuts(cuts, tensors, count);
    Tensors outputs = call_layer(c, layer);
    if (!cuts->given) find_cuts(c->lowering, tensors, count, outputs);
    cuts->inputs += count;
    return outputs;
}

static bool is_operation(const Node *node, const char *class_name) {
    return node && node->member->layer->is_operation &&
           strcmp(node->member->layer->class_name, class_name) == 0;
}

/* Every tensor of a Functional model must come from an input. One that is not to depend on the
 * batch, like a table of positions, starts from max(zeros_like(x)). Whatever is done to such
 * tensors alone leaves the rows independent. */
static void mark_rowless(Lowering *lowering, const Node *node, const Tensor *tensors,
                         Tensors outputs, bool mixed_before) {
    int count = 0;
    bool spans_rows = false;
    for (int i = 0; i < node->source_count; i++) {
        count += tensors[i].rowless;
        spans_rows |= tensors[i].rowless && value_shape(tensors[i].value).dims[0] > 1;
    }
    const bool starts = outputs.count == 1 && node->source_count == 1 && outputs.items->value &&
                        is_operation(node, "Max") &&
                        is_operation(node->sources->node, "ZerosLike") &&
                        value_shape(outputs.items->value).rank == 0;
    const bool rowless = starts || (count && count == node->source_count);
    for (int i = 0; i < outputs.count; i++) outputs.items[i].rowless = rowless;
    if (rowless)
        lowering->mixes_rows = mixed_before;
    else if (!node->member->layer->is_operation) /* operations treat them as constants */
        lowering->mixes_rows |= spans_rows;
}

static Tensors run_node(Model *model, Lowering *lowering, const Node *node, Tensor *tensors,
                        bool training, bool wrapped) {
    const Layer *layer = node->member->layer;
    Call c = {.g = lowering->g,
              .lowering = lowering,
              .state = &lowering->layers[layer->number],
              .wrapped = wrapped,
              .tensors = tensors,
              .arguments = node->arguments,
              .argument_count = node->argument_count,
              .arguments_taken = NEW(lowering, bool, node->argument_count)};
    if (c.state->failed || !c.arguments_taken || !(layer->network || layer->layer_class))
        return (Tensors){0};
    const int64_t before = lowering->problems->total;
    for (int i = 0; i < node->source_count; i++) c.blind = c.blind || !tensors[i].value;
    c.blind = c.blind || node->source_count == 0;

    const Given first = layer_argument(&c, 0, "inputs"), masks = layer_argument(&c, -1, "mask");
    c.inputs = first.tensors;
    c.input_count = first.count;
    /* A list with gaps is Keras's record of the masks that the inputs carry anyway. */
    for (int i = 0; masks.count == first.count && i < first.count; i++)
        tensors[first.tensors - tensors + i].mask = masks.tensors[i].value;
    c.training = is_training(model, &c, layer, training);

    const bool mixed_before = lowering->mixes_rows;
    Tensors outputs = layer->network ? call_network(model, &c, node)
                                     : call_across_cuts(&c, layer, tensors, node->source_count);
    mark_rowless(lowering, node, tensors, outputs, mixed_before);
    if (lowering->mixes_rows) graph_keep_whole(c.g);
    for (int i = 0; i < c.argument_count; i++)
        if (!c.arguments_taken[i] && !json_is_null(c.arguments[i].json))
            problems_add(lowering->problems, layer->name, c.arguments[i].name ?: "args",
                         "this argument of the call is unknown or not supported");
    c.state->called = true;
    c.state->failed = lowering->problems->total > before;
    return c.state->failed ? (Tensors){0} : outputs;
}

static void strip_masks(const Node *node, const Tensor *tensors, Tensors *results) {
    const LayerClass *layer_class = node->member->layer->layer_class;
    if (!layer_class || !(layer_class->flags & LAYER_STRIPS_MASKS)) return;
    for (int k = 0; k < node->source_count; k++) {
        const Source *source = &node->sources[k];
        if (tensors[k].value) results[source->node->number].items[source->output].mask = NULL;
    }
}

/* Recursion is as deep as models are nested, which has a limit. */
static Tensor *run_network(Model *model, Lowering *lowering, const Layer *owner,
                           const Tensor *inputs, bool training) {
    const Network *n = owner->network;
    Tensors *results = NEW(lowering, Tensors, n->node_numbers);
    Tensor *suited = NEW(lowering, Tensor, n->input_count);
    Tensor *outputs = NEW(lowering, Tensor, n->output_count);
    if (!results || !suited || !outputs) return NULL;
    const char *name = owner == model->root ? "" : owner->name;
    for (int i = 0; i < n->input_count; i++) {
        if (!n->inputs[i].node) continue;
        suited[i] =
            n->open_input ? inputs[i] : suit_port(lowering, name, &n->input_ports[i], inputs[i]);
        results[n->inputs[i].node->number] = (Tensors){&suited[i], 1};
    }
    for (int i = 0; i < n->node_count; i++) {
        const Node *node = n->nodes[i];
        if (node->member->layer->is_input) continue;
        Tensor *tensors = NEW(lowering, Tensor, node->source_count);
        if (!tensors) return NULL;
        for (int k = 0; k < node->source_count; k++)
            tensors[k] = fetch(lowering, n, results, &node->sources[k]);
        results[node->number] = run_node(model, lowering, node, tensors, training, n->over_time);
        strip_masks(node, tensors, results);
    }
    for (int i = 0; i < n->output_count; i++)
        outputs[i] = fetch(lowering, n, results, &n->outputs[i]);
    return outputs;
}

static void check_surplus(const Model *model, Lowering *lowering) {
    json_t *known = json_object();
    for (int i = 0; i < model->layer_numbers; i++)
        for (int k = 0; k < lowering->layers[i].weight_count; k++)
            if (json_object_set_new(known, lowering->layers[i].weights[k].variable->name,
                                    json_true()))
                problems_need(lowering->problems, NULL);
    for (int i = 0; i < model->file->weight_count; i++) {
        const char *name = model->file->weights[i].name;
        if (weight_is_of_layers(name) && !json_object_get(known, name))
            problems_add(lowering->problems, "", "", "the file's weight %s belongs to no layer",
                         name);
    }
    json_decref(known);
}

Tensor *layers_forward(Model *model, Lowering *lowering, const Layer *owner, const Tensor *inputs,
                       bool training) {
    Tensor *outputs = run_network(model, lowering, owner, inputs, training);
    graph_set_scope(lowering->g, "");
    return outputs;
}

Tensor *model_forward(Model *model, Lowering *lowering, const Tensor *inputs, bool training) {
    const Network *network = model->root->network;
    Tensor *outputs = run_network(model, lowering, model->root, inputs, training);
    bool complete = outputs && !lowering->problems->total;
    for (int i = 0; complete && i < network->output_count; i++) complete = outputs[i].value;
    for (int i = 0; complete && i < network->output_count; i++)
        lowering->mixes_rows |= outputs[i].rowless;
    if (lowering->mixes_rows) graph_keep_whole(lowering->g);
    if (complete && model->file) check_surplus(model, lowering);
    if (complete && network->open_input && model->open_input_shape.rank == 0) {
        model->open_input_shape = value_shape(inputs->value);
        model->open_input_shape.dims[0] = -1;
    }
    graph_set_scope(lowering->g, "");
    return outputs;
}
