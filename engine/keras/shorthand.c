/* Hand-written JSON may leave out names and the InputLayer, and may connect layers by name. */
#include <stdio.h>
#include <string.h>

#include "common/json.h"
#include "engine/keras/network.h"

json_t *shape_to_json(Shape shape) {
    json_t *list = json_array();
    for (int i = 0; list && i < shape.rank; i++)
        list = json_with(list, shape.dims[i] < 0 ? json_null() : json_integer(shape.dims[i]));
    return list;
}

static const char *entry_name(const json_t *entry) {
    const char *name = json_string_value(json_object_get(entry, "name"));
    if (name) return name;
    return json_string_value(json_object_get(json_object_get(entry, "config"), "name"));
}

/* The names in use, as the keys of a new object. */
static json_t *names_of(const json_t *layers) {
    json_t *names = json_object();
    for (size_t i = 0; names && i < json_array_size(layers); i++) {
        const char *name = entry_name(json_array_get(layers, i));
        if (!name || json_object_set_new(names, name, json_true()) == 0) continue;
        json_decref(names);
        return NULL;
    }
    return names;
}

json_t *shorthand_input_layer(const json_t *layers, json_t *batch_shape, const char *dtype) {
    json_t *names = names_of(layers);
    char name[32] = "input_layer";
    for (int i = 1; json_object_get(names, name); i++)
        snprintf(name, sizeof name, "input_layer_%d", i);
    json_t *entry = json_pack("{ss ss s{so ss ss} sn}", "module", "keras.layers", "class_name",
                              "InputLayer", "config", "batch_shape", batch_shape, "dtype", dtype,
                              "name", names ? name : NULL, "registered_name");
    json_decref(names);
    return entry;
}

/* Removes a layer's own ways of giving its input's shape, and gives that with the batch axis. */
static json_t *take_input_shape(json_t *config, bool has_input_dim) {
    static const char *const fields[] = {"batch_input_shape", "input_shape", "input_dim"};
    for (int i = 0; i < COUNT_OF(fields) - !has_input_dim; i++) {
        json_t *given = json_untuple(json_object_get(config, fields[i]));
        if (!given || json_is_null(given)) continue;
        json_t *shape = i == 0 ? json_array() : json_pack("[n]");
        if ((json_is_array(given) ? json_array_extend : json_array_append)(shape, given) != 0) {
            json_decref(shape);
            return NULL; /* the field stays, and is reported */
        }
        json_object_del(config, fields[i]);
        return shape;
    }
    return NULL;
}

static void add_input_layer(Config *config, json_t *layers) {
    json_t *first = json_array_get(layers, 0), *built = config_take(config, "build_input_shape");
    if (json_has_class(first, "InputLayer")) return;
    json_t *shape =
        take_input_shape(json_object_get(first, "config"), json_has_class(first, "Dense"));
    if (!shape) shape = json_incref(built);
    const bool text =
        json_has_class(first, "TextVectorization") || json_has_class(first, "StringLookup");
    const char *dtype = text                                     ? "string"
                        : json_has_class(first, "IntegerLookup") ? "int64"
                                                                 : "float32";
    if (shape && json_array_insert_new(layers, 0, shorthand_input_layer(layers, shape, dtype)) != 0)
        problems_need(config->problems, NULL);
}

void shorthand_expand_layers(Config *config, json_t *layers, bool sequential) {
    Problems *problems = config->problems;
    if (sequential) add_input_layer(config, layers);
    json_t *names = names_of(layers), *counts = json_object();
    for (size_t i = 0; problems_need(problems, names) && i < json_array_size(layers); i++) {
        json_t *entry = json_array_get(layers, i);
        if (!json_has_class(entry, NULL)) continue;
        const char *name = entry_name(entry);
        if (!name) {
            const char *stem = snake_case(problems->arena, object_name(entry) ?: "layer");
            do name = numbered_name(problems, counts, stem);
            while (name && json_object_get(names, name));
            if (!name || json_object_set_new(names, name, json_true()) != 0) break;
        }
        Config outer = config_open(problems, "", entry);
        if (!config_take(&outer, "config")) config_set(&outer, "config", json_object());
        Config inner = config_open(problems, "", json_object_get(entry, "config"));
        if (json_is_object(inner.json) && !config_take(&inner, "name"))
            config_set(&inner, "name", json_string(name));
        if (!sequential && !config_take(&outer, "name"))
            config_set(&outer, "name", json_string(name));
    }
    json_decref(names);
    json_decref(counts);
}

/* A tensor from "name", or from [name, node, output] with perhaps an empty object of arguments. */
static json_t *tensor_from(json_t *given) {
    const char *name = json_string_value(given);
    json_int_t node = 0, output = 0;
    if (!name && json_unpack(given, "[sII!]", &name, &node, &output) != 0 &&
        json_unpack(given, "[sII{!}!]", &name, &node, &output) != 0)
        return NULL;
    return json_pack("{ss s{s[sII]}}", "class_name", "__keras_tensor__", "config", "keras_history",
                     name, node, output);
}

/* A call from one such tensor, or a list of them. */
static json_t *call_from(json_t *given) {
    json_t *input = tensor_from(given);
    if (!input && json_array_size(given) == 1) {
        input = tensor_from(json_array_get(given, 0));
    } else if (!input && json_array_size(given) > 1) {
        input = json_array();
        for (size_t i = 0; input && i < json_array_size(given); i++)
            input = json_with(input, tensor_from(json_array_get(given, i)));
        if (!input) return NULL;
    }
    return json_pack("{s[o] s{}}", "args", input, "kwargs");
}

/* What is not understood stays as it is, for the reader to report. */
void shorthand_expand_calls(Config *entry) {
    json_t *calls = config_take(entry, "inbound_nodes");
    if (!calls) {
        config_set(entry, "inbound_nodes", json_array());
    } else if (json_is_string(calls) || json_is_string(json_array_get(calls, 0))) {
        json_t *one = json_pack("[o]", call_from(calls));
        if (one) config_set(entry, "inbound_nodes", one);
    } else {
        for (size_t i = 0; i < json_array_size(calls); i++) {
            json_t *call = json_array_get(calls, i);
            if (json_is_array(call) && (call = call_from(call))) json_array_set_new(calls, i, call);
        }
    }
}
