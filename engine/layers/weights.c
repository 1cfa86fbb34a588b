/* A layer's weights, with their regularizers and constraints. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "engine/layers/layer.h"

typedef struct {
    char initializer[64], regularizer[64], constraint[64];
} Fields;

static Fields fields_of(const char *name) {
    Fields f;
    if (strcmp(name, "recurrent_kernel") == 0) name = "recurrent";
    snprintf(f.initializer, sizeof f.initializer, "%s_initializer", name);
    snprintf(f.regularizer, sizeof f.regularizer, "%s_regularizer", name);
    snprintf(f.constraint, sizeof f.constraint, "%s_constraint", name);
    return f;
}

static Fill read_fill(Call *c, const char *field, Shape shape, const char *fallback) {
    json_t *given = config_take(c->config, field);
    json_t *object = given ? json_incref(given) : json_string(fallback);
    Fill fill = {0};
    if (problems_need(c->lowering->problems, object))
        fill = initializer_read(c->config, field, object, shape, c->fans, !c->lowering->file);
    json_decref(object);
    fill.ones_begin = c->ones_begin;
    fill.ones_count = c->ones_count;
    return fill;
}

static bool suits_limit_and_file(Call *c, const char *name, const Variable *wanted) {
    Lowering *lowering = c->lowering;
    int64_t bytes;
    if (!shape_checked_bytes(wanted->shape, DTYPE_F32, &bytes) ||
        bytes > lowering->weight_limit - lowering->weight_bytes) {
        config_problem(c->config, "",
                       "a %s of shape %s takes the weights past the limit of %" PRId64 " bytes",
                       name, shape_text(wanted->shape).text, lowering->weight_limit);
        lowering->problems->too_large = true;
        return false;
    }
    lowering->weight_bytes += bytes;
    if (!lowering->file) return true;
    const HostTensor *stored = archive_find(lowering->file, wanted->name);
    if (stored && shape_equal(stored->shape, wanted->shape)) return true;
    if (stored)
        config_problem(c->config, "", "the %s needs shape %s, but the file's %s has shape %s", name,
                       shape_text(wanted->shape).text, wanted->name,
                       shape_text(stored->shape).text);
    else
        config_problem(c->config, "", "the file lacks the %s, %s", name, wanted->name);
    return false;
}

/* NULL where the call has gone wrong, as then the shape may be wrong too. */
/* Two kinds of weight are known by their options, which Keras names otherwise. */
static const char *keras_name(const Call *c, const char *name) {
    if (strcmp(name, "pointwise") == 0) return "pointwise_kernel";
    if (strcmp(name, "depthwise") != 0) return name;
    return json_object_get(c->config->json, "filters") ? "depthwise_kernel" : "kernel";
}

static Weight *declare(Call *c, const char *name, Variable wanted) {
    Lowering *lowering = c->lowering;
    LayerState *state = c->state;
    const int place = c->weights_seen++;
    lowering_take_error(lowering, c->config->layer, "",
                        c->blind || lowering->problems->total > c->problems_before);
    if (c->blind || lowering->problems->total > c->problems_before) return NULL;

    if (!c->path) {
        graph_fail(c->g, "a layer with weights belongs in the model, and not in `augment`");
        return NULL;
    }
    if (place < state->weight_count) { /* an earlier call of a shared layer made it */
        const Shape shape = state->weights[place].variable->shape;
        if (shape_equal(shape, wanted.shape)) return &state->weights[place];
        graph_fail(c->g, "one call needs a %s of shape %s, and another %s", name,
                   shape_text(shape).text, shape_text(wanted.shape).text);
        return NULL;
    }
    wanted.role = ROLE_WEIGHT;
    wanted.dtype = DTYPE_F32;
    wanted.name = arena_printf(lowering->arena, "%s/%s%svars/%d", c->path, c->group,
                               *c->group ? "/" : "", place - c->group_start);
    wanted.label = arena_printf(lowering->arena, "%s/%s%s%s", c->config->layer, c->group,
                                *c->group ? "/" : "", keras_name(c, name));
    if (!problems_need(lowering->problems, (void *)wanted.name)) return NULL;
    if (!suits_limit_and_file(c, name, &wanted)) return NULL;
    const Variable *variable = graph_declare(c->g, &wanted);
    if (!variable) return NULL;
    Weight *weight = PUSH(lowering, state->weights, state->weight_count);
    const char *kind = problems_need(lowering->problems, arena_printf(lowering->arena, "%s", name));
    if (weight)
        *weight =
            (Weight){.variable = variable, .value = graph_variable(c->g, variable), .kind = kind};
    return weight;
}

Value *layer_weight(Call *c, const char *name, Shape shape, const char *initializer) {
    const Fields f = fields_of(name);
    const Fill fill = read_fill(c, f.initializer, shape, initializer);
    const bool is_new = c->weights_seen >= c->state->weight_count;
    Weight *weight =
        declare(c, name, (Variable){.shape = shape, .fill = fill, .trainable = c->trainable});
    Value *value = weight ? weight->value : NULL;

    json_t *regularizer = config_take(c->config, f.regularizer);
    json_t *constraint = config_take(c->config, f.constraint);
    if (regularizer && is_new && !c->regularizes_itself) {
        Value *penalty = regularizer_apply(c->g, c->config, f.regularizer, regularizer, value);
        if (c->trainable) lowering_add_penalty(c->lowering, penalty);
    }
    if (constraint && is_new) { /* only to check it: nothing reads the result */
        constraint_apply(c->g, c->config, f.constraint, constraint, value);
        if (weight) weight->constraint = constraint;
    }
    return value;
}

Value *layer_filled_weight(Call *c, const char *name, Shape shape, Fill fill) {
    const Weight *weight =
        declare(c, name, (Variable){.shape = shape, .fill = fill, .trainable = c->trainable});
    return weight ? weight->value : NULL;
}

const Variable *layer_statistic(Call *c, const char *name, Shape shape, const char *initializer) {
    const Fill fill =
        initializer ? read_fill(c, fields_of(name).initializer, shape, initializer) : (Fill){0};
    const Weight *weight = declare(c, name, (Variable){.shape = shape, .fill = fill});
    return weight ? weight->variable : NULL;
}

void layer_omit_weight(Call *c, const char *name) {
    const Fields f = fields_of(name);
    config_take(c->config, f.initializer);
    config_take(c->config, f.regularizer);
    config_take(c->config, f.constraint);
}

void layer_weight_group(Call *c, const char *group) {
    c->group = group;
    c->group_start = c->weights_seen;
}

Value *layer_add_bias(Call *c, Value *x, int64_t size) {
    if (config_bool(c->config, "use_bias", true))
        return graph_add(c->g, x, layer_weight(c, "bias", SHAPE(size), "zeros"));
    layer_omit_weight(c, "bias");
    return x;
}

/* A regularizer, which gives a scalar, or a constraint, which gives the new weights. */
typedef struct {
    const char *names;
    Value *(*apply)(Graph *g, Config *c, Value *x);
} WeightRule;

static Value *apply_rule(const Catalog *catalog, Graph *g, Config *c, const char *field,
                         json_t *object, Value *x) {
    Config inner;
    const WeightRule *rule = config_object(c, field, object, catalog, &inner);
    Value *result = rule ? rule->apply(g, &inner, x) : NULL;
    config_finish(&inner);
    return result;
}

Value *regularizer_l1_l2(Graph *g, Value *x, double l1, double l2) {
    Value *terms = graph_scale(g, graph_multiply(g, x, x), l2);
    if (l1 != 0) terms = graph_add(g, terms, graph_scale(g, graph_map1(g, FN_ABS, x), l1));
    return graph_reduce(g, REDUCE_SUM, terms, ALL_AXES, false);
}

static Value *l1(Graph *g, Config *c, Value *x) {
    return regularizer_l1_l2(g, x, config_number(c, "l1", 0.01, 0, INFINITY), 0);
}

static Value *l2(Graph *g, Config *c, Value *x) {
    return regularizer_l1_l2(g, x, 0, config_number(c, "l2", 0.01, 0, INFINITY));
}

static Value *l1_l2(Graph *g, Config *c, Value *x) {
    const double first = config_number(c, "l1", 0, 0, INFINITY);
    return regularizer_l1_l2(g, x, first, config_number(c, "l2", 0, 0, INFINITY));
}

/* The mean absolute cosine between two different rows, or columns. */
static Value *orthogonality(Graph *g, Config *c, Value *x) {
    const double factor = config_number(c, "factor", 0.01, 0, INFINITY);
    const bool columns = config_choice(c, "mode", "rows columns") == 1;
    if (value_shape(x).rank != 2) return graph_fail(g, "OrthogonalRegularizer needs a matrix");
    x = unit_length(g, move_axis(g, x, columns, 0), 1U << 1, KERAS_EPSILON);
    const int64_t size = value_shape(x).dims[0];
    if (size < 2) return graph_fail(g, "OrthogonalRegularizer needs two vectors or more");
    Value *cosines = graph_matmul(g, x, move_axis(g, x, 1, 0));
    Value *diagonal = graph_map2(g, FN_INT_EQUAL, graph_index(g, SHAPE(size, size), 0),
                                 graph_index(g, SHAPE(size, size), 1));
    cosines = graph_map3(g, FN_WHERE, diagonal, graph_scalar(g, 0), graph_map1(g, FN_ABS, cosines));
    return graph_scale(g, graph_reduce(g, REDUCE_SUM, cosines, ALL_AXES, false),
                       factor / (double)(size * (size - 1)));
}

static const WeightRule regularizers[] = {
    {"L1 l1", l1},
    {"L2 l2", l2},
    {"L1L2 l1l2", l1_l2},
    {"OrthogonalRegularizer orthogonal_regularizer", orthogonality},
};

const Catalog regularizer_catalog = CATALOG("keras.regularizers", regularizers);

Value *regularizer_apply(Graph *g, Config *c, const char *field, json_t *object, Value *x) {
    return apply_rule(&regularizer_catalog, g, c, field, object, x);
}

static Value *non_neg(Graph *g, Config *c, Value *w) {
    (void)c;
    return graph_relu(g, w, INFINITY);
}

/* Moves each norm by a share `rate` of its way into the range. */
static Value *limit_norm(Graph *g, Config *c, Value *w, double low, double high, double rate) {
    const unsigned axes =
        config_is_null(c, "axis") ? ALL_AXES : config_axes(g, c, "axis", 0, value_shape(w).rank);
    Value *norm =
        graph_map1(g, FN_SQRT, graph_reduce(g, REDUCE_SUM, graph_multiply(g, w, w), axes, true));
    Value *wanted = graph_map2(g, FN_MAXIMUM, norm, graph_scalar(g, low));
    wanted = graph_map2(g, FN_MINIMUM, wanted, graph_scalar(g, high));
    if (rate != 1)
        wanted = graph_add(g, graph_scale(g, wanted, rate), graph_scale(g, norm, 1 - rate));
    return graph_multiply(g, w, graph_divide(g, wanted, graph_shift(g, norm, KERAS_EPSILON)));
}

static Value *max_norm(Graph *g, Config *c, Value *w) {
    return limit_norm(g, c, w, 0, config_number(c, "max_value", 2, 0, INFINITY), 1);
}

static Value *unit_norm(Graph *g, Config *c, Value *w) {
    return limit_norm(g, c, w, 1, 1, 1);
}

static Value *min_max_norm(Graph *g, Config *c, Value *w) {
    const double low = config_real(c, "min_value", 0), high = config_real(c, "max_value", 1);
    return limit_norm(g, c, w, low, high, config_real(c, "rate", 1));
}

static const WeightRule constraints[] = {
    {"NonNeg non_neg", non_neg},
    {"MaxNorm max_norm", max_norm},
    {"UnitNorm unit_norm", unit_norm},
    {"MinMaxNorm min_max_norm", min_max_norm},
};

const Catalog constraint_catalog = CATALOG("keras.constraints", constraints);

Value *constraint_apply(Graph *g, Config *c, const char *field, json_t *object, Value *x) {
    return apply_rule(&constraint_catalog, g, c, field, object, x);
}
