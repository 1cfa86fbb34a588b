/* Follows a model's inputs to the layers that the host reads them for: those that look tokens up,
 * and those that adapt. It visits calls in the order in which forward.c does. */
#include <string.h>

#include "engine/data/file.h"
#include "engine/keras/forward.h"
#include "engine/text/lookup.h"

/* What is known of a tensor without the data. */
typedef struct {
    Tap from;      /* without its layer */
    int64_t ids;   /* if it holds ids, how many there are */
    bool rescaled; /* it is a Rescaling's output */
} Origin;

typedef struct {
    Origin *items;
    int count;
} Origins;

typedef struct {
    Model *model;
    Problems *problems;
    const Archive *archive;
} Walk;

static bool is(const Layer *layer, const char *class_name) {
    return layer->layer_class && strcmp(layer->class_name, class_name) == 0;
}

static const json_t *field(const Layer *layer, const char *name) {
    const json_t *value = json_object_get(layer->config, name);
    return json_is_null(value) ? NULL : value;
}

static bool field_is(const Layer *layer, const char *name, const char *text) {
    return strcmp(json_string_value(field(layer, name)) ?: "", text) == 0;
}

static bool keeps_order(const Layer *layer) {
    return is(layer, "Reshape") || is(layer, "ExpandDims") || is(layer, "Squeeze") ||
           (is(layer, "Flatten") && !field_is(layer, "data_format", "channels_first"));
}

static Port *port_of(const Walk *w, Origin x) {
    return x.from.count == 1 ? &w->model->root->network->input_ports[*x.from.inputs] : NULL;
}

/* A traced Functional model converts each input to the type that it has already. */
static bool changes_nothing(const Layer *layer, const Port *port) {
    if (!port || !is(layer, "ConvertToTensor")) return is(layer, "Identity");
    return !field(layer, "dtype") || field_is(layer, "dtype", dtype_name(port->dtype)) ||
           (port->dtype == DTYPE_I32 && field_is(layer, "dtype", "int64"));
}

static void expect_numbers(const Walk *w, const char *layer, Origin x) {
    const Port *port = port_of(w, x);
    if (port && port->dtype == DTYPE_STRING)
        problems_add(w->problems, layer, "",
                     "the strings of input \"%s\" must first go through a TextVectorization or a "
                     "StringLookup",
                     port->name);
}

static void add_tap(const Walk *w, Layer *layer, Origin x) {
    Tap *tap = PUSH(w, w->model->taps, w->model->tap_count);
    if (!tap) return;
    *tap = x.from;
    tap->layer = layer;
}

static Origin look_up(const Walk *w, Layer *layer, Origin x) {
    const LookupKind kind = (LookupKind)layer->layer_class->variant;
    Config c = config_open(w->problems, layer->name, layer->config);
    if (!layer->lookup) layer->lookup = lookup_read(&c, kind, w->archive, layer->path);
    if (!layer->lookup) return (Origin){0};
    layer->unadapted = !layer->lookup->vocabulary.count;
    add_tap(w, layer, x);
    w->model->lookup_calls++;

    Port *port = port_of(w, x);
    if (port && w->model->root->network->open_input)
        port->dtype = kind == LOOKUP_INTEGER ? DTYPE_I32 : DTYPE_STRING;
    if (!port)
        config_problem(&c, "",
                       "runs before the other layers, so it must take an input of the "
                       "model, as it is or reshaped");
    else if (kind == LOOKUP_INTEGER)
        expect_numbers(w, layer->name, x);
    else if (port->dtype != DTYPE_STRING)
        config_problem(&c, "", "takes strings, so input \"%s\" needs the dtype \"string\"",
                       port->name);
    const bool gives_ids = layer->lookup->mode == MODE_INT && !layer->unadapted;
    return (Origin){.ids = gives_ids ? lookup_depth(layer->lookup) : 0};
}

/* Whether the file has a Normalization's mean, variance and count as Keras first makes them. */
static bool has_first_statistics(const Walk *w, const Layer *layer) {
    for (int i = 0; i < 3; i++) {
        const char *name = arena_printf(w->problems->arena, "%s/vars/%d", layer->path, i);
        const HostTensor *saved = name ? archive_find(w->archive, name) : NULL;
        if (!saved) return false;
        for (int64_t k = 0; k < shape_elements(saved->shape); k++)
            if (host_tensor_number(saved, k) != (i == 1)) return false;
    }
    return true;
}

static void normalize(const Walk *w, Layer *layer, Origin x) {
    add_tap(w, layer, x);
    if (field(layer, "mean") || layer->unadapted) return;
    layer->unadapted = !w->archive->weight_count;
    /* EfficientNet has such a layer after a Rescaling, and is trained from scratch that way. */
    if (x.rescaled || !has_first_statistics(w, layer)) return;
    layer->unadapted = true;
    problems_add(w->problems, layer->name, "mean",
                 "the layer has never been adapted, and would change nothing: give mean and "
                 "variance, or " ADAPT_ADVICE);
}

static Origin discretize(const Walk *w, Layer *layer, Origin x) {
    const int64_t boundaries =
        (int64_t)json_array_size(json_untuple((json_t *)field(layer, "bin_boundaries")));
    const bool gives_ids = !field(layer, "output_mode") || field_is(layer, "output_mode", "int");
    add_tap(w, layer, x);
    layer->unadapted = !boundaries;
    return (Origin){.ids = boundaries && gives_ids ? boundaries + 1 : 0};
}

/* Inputs side by side, as a table's numbers are before their Normalization. */
static Origin concatenate(const Walk *w, const Layer *layer, Origins x) {
    const json_int_t axis = field(layer, "axis") ? json_integer_value(field(layer, "axis")) : -1;
    int *inputs = NEW(w, int, x.count);
    for (int i = 0; i < x.count; i++) {
        if (!inputs || x.items[i].from.count != 1 || (axis != -1 && axis != 1)) return (Origin){0};
        inputs[i] = *x.items[i].from.inputs;
    }
    return (Origin){.from = {.inputs = inputs, .count = x.count, .reshaped = true}};
}

static Origin call(const Walk *w, Layer *layer, Origins sources) {
    Origin x = sources.count == 1 ? *sources.items : (Origin){0};
    if (!layer->layer_class) return (Origin){0};
    if (layer->layer_class->flags & LAYER_LOOKS_UP) return look_up(w, layer, x);
    if (changes_nothing(layer, port_of(w, x))) return x;
    if (keeps_order(layer) && x.from.count <= 1) {
        x.from.reshaped = true;
        return x;
    }
    for (int i = 0; i < sources.count; i++) expect_numbers(w, layer->name, sources.items[i]);
    if (is(layer, "Discretization")) return discretize(w, layer, x);
    if (is(layer, "Concatenate")) return concatenate(w, layer, sources);
    if (is(layer, "Normalization")) normalize(w, layer, x);

    /* Whoever writes a model by hand cannot know how many tokens adapting will find. */
    const char *size = is(layer, "Embedding")          ? "input_dim"
                       : is(layer, "CategoryEncoding") ? "num_tokens"
                                                       : NULL;
    if (size && x.ids && !field(layer, size) &&
        json_object_set_new(layer->config, size, json_integer(x.ids)) != 0)
        problems_need(w->problems, NULL);
    return (Origin){.rescaled = is(layer, "Rescaling")};
}

static Origins fetch(const Walk *w, const Origins *results, const Source *sources, int count) {
    Origin *items = NEW(w, Origin, count);
    for (int i = 0; items && i < count; i++) {
        const Origins from = sources[i].node ? results[sources[i].node->number] : (Origins){0};
        if (sources[i].output >= 0 && sources[i].output < from.count)
            items[i] = from.items[sources[i].output];
    }
    return (Origins){items, items ? count : 0};
}

/* Puts the first argument's tensors in the order of a nested model's inputs. Lowering reports what
 * does not match. */
static Origins pass_on(const Walk *w, const Node *node, Origins sources) {
    const Network *nested = node->member->layer->network;
    const Argument *first = node->arguments;
    for (int i = 0; i < node->argument_count; i++)
        if (strcmp(node->arguments[i].name ?: "", "inputs") == 0) first = &node->arguments[i];
    const int count = sources.count ? first->count : 0;
    const char **names = NEW(w, const char *, count);
    int *places = NEW(w, int, nested->input_count);
    Origin *items = NEW(w, Origin, nested->input_count);
    if (!names || !places || !items || !count) return (Origins){0};
    for (int i = 0; i < count; i++) names[i] = node->sources[first->first + i].key;
    Problems ignored = {.arena = w->problems->arena};
    if (!ports_match(&ignored, "", "", (Ports){nested->input_ports, nested->input_count}, names,
                     count, places))
        return (Origins){0};
    for (int i = 0; i < nested->input_count; i++)
        items[i] = sources.items[first->first + places[i]];
    if (!nested->over_time) return (Origins){items, nested->input_count};
    expect_numbers(w, node->member->layer->name, *items);
    return (Origins){0};
}

/* Recursion is as deep as models are nested, which has a limit. */
static Origins walk(const Walk *w, const Network *n, Origins inputs) {
    Origins *results = NEW(w, Origins, n->node_numbers);
    if (!results) return (Origins){0};
    for (int i = 0; i < inputs.count; i++)
        if (n->inputs[i].node) results[n->inputs[i].node->number] = (Origins){&inputs.items[i], 1};
    for (int i = 0; i < n->node_count; i++) {
        const Node *node = n->nodes[i];
        Layer *layer = node->member->layer;
        if (layer->is_input) continue;
        const Origins sources = fetch(w, results, node->sources, node->source_count);
        Origin *y = layer->network ? NULL : NEW(w, Origin, 1);
        if (y) *y = call(w, layer, sources);
        results[node->number] = layer->network ? walk(w, layer->network, pass_on(w, node, sources))
                                               : (Origins){y, y != NULL};
    }
    return fetch(w, results, n->outputs, n->output_count);
}

void network_find_taps(Model *model, const Archive *archive) {
    const Walk w = {model, &model->problems, archive};
    const Network *network = model->root ? model->root->network : NULL;
    if (!network) return;
    int *numbers = NEW(&w, int, network->input_count);
    Origin *inputs = NEW(&w, Origin, network->input_count);
    if (model->problems.exhausted) return;
    for (int i = 0; i < network->input_count; i++) {
        numbers[i] = i;
        inputs[i].from = (Tap){.inputs = &numbers[i], .count = 1};
    }
    const Origins outputs = walk(&w, network, (Origins){inputs, network->input_count});
    for (int i = 0; i < outputs.count; i++) expect_numbers(&w, "", outputs.items[i]);
}
