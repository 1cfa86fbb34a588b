/* Activation functions, and the layers that are nothing else. */
#include "engine/layers/layer.h"

static Value *above(Graph *g, Value *x, double level) {
    return graph_map2(g, FN_LESS, graph_scalar(g, level), x);
}

static Value *leak(Graph *g, Value *x, double slope) {
    Value *negative = graph_map2(g, FN_LESS, x, graph_scalar(g, 0));
    return graph_map3(g, FN_WHERE, negative, graph_scale(g, x, slope), x);
}

static Value *exponential_unit(Graph *g, Value *x, double alpha) {
    /* The branch not taken must stay finite, or its zero gradient turns into NaN. */
    Value *positive = above(g, x, 0);
    Value *safe = graph_map3(g, FN_WHERE, positive, graph_scalar(g, 0), x);
    return graph_map3(g, FN_WHERE, positive, x,
                      graph_scale(g, graph_map1(g, FN_EXPM1, safe), alpha));
}

static Value *clip(Graph *g, Value *x, double low, double high) {
    return graph_map2(g, FN_MINIMUM, graph_map2(g, FN_MAXIMUM, x, graph_scalar(g, low)),
                      graph_scalar(g, high));
}

static Value *softmax_along(Call *c, Value *x, int axis) {
    Value *y = graph_softmax(c->g, x, axis, false);
    c->activated = (Tensor){.value = y, .logits = {LOGITS_SOFTMAX, x, axis}};
    return y;
}

/* For a function that works along it. */
static int last_axis(Call *c, Value *x) {
    const int rank = value_shape(x).rank;
    if (rank == 1) c->lowering->mixes_rows = true;
    return layer_axis(c->g, -1, rank);
}

static Value *linear(Call *c, Value *x) {
    (void)c;
    return x;
}

static Value *relu(Call *c, Value *x) {
    return graph_relu(c->g, x, INFINITY);
}

static Value *relu6(Call *c, Value *x) {
    return graph_relu(c->g, x, 6);
}

static Value *leaky_relu(Call *c, Value *x) {
    return leak(c->g, x, 0.2);
}

static Value *elu(Call *c, Value *x) {
    return exponential_unit(c->g, x, 1);
}

static Value *selu(Call *c, Value *x) {
    return graph_scale(c->g, exponential_unit(c->g, x, 1.6732632423543772), 1.0507009873554805);
}

static Value *gelu(Call *c, Value *x) {
    Value *erf = graph_map1(c->g, FN_ERF, graph_scale(c->g, x, M_SQRT1_2));
    return graph_multiply(c->g, x, graph_scale(c->g, graph_shift(c->g, erf, 1), 0.5));
}

static Value *sigmoid(Call *c, Value *x) {
    Value *y = graph_map1(c->g, FN_SIGMOID, x);
    c->activated = (Tensor){.value = y, .logits = {.kind = LOGITS_SIGMOID, .value = x}};
    return y;
}

static Value *silu(Call *c, Value *x) {
    return graph_multiply(c->g, x, graph_map1(c->g, FN_SIGMOID, x));
}

static Value *hard_sigmoid(Call *c, Value *x) {
    return graph_scale(c->g, graph_relu(c->g, graph_shift(c->g, x, 3), 6), 1.0 / 6);
}

static Value *hard_silu(Call *c, Value *x) {
    return graph_multiply(c->g, x, hard_sigmoid(c, x));
}

static Value *softmax(Call *c, Value *x) {
    return softmax_along(c, x, last_axis(c, x));
}

static Value *log_softmax(Call *c, Value *x) {
    return graph_softmax(c->g, x, last_axis(c, x), true);
}

static Value *softplus(Call *c, Value *x) {
    return graph_map1(c->g, FN_SOFTPLUS, x);
}

static Value *softsign(Call *c, Value *x) {
    return graph_divide(c->g, x, graph_shift(c->g, graph_map1(c->g, FN_ABS, x), 1));
}

static Value *hyperbolic_tangent(Call *c, Value *x) {
    return graph_map1(c->g, FN_TANH, x);
}

static Value *exponential(Call *c, Value *x) {
    return graph_map1(c->g, FN_EXP, x);
}

static Value *mish(Call *c, Value *x) {
    return graph_multiply(c->g, x, hyperbolic_tangent(c, softplus(c, x)));
}

static Value *log_sigmoid(Call *c, Value *x) {
    return graph_map1(c->g, FN_NEGATE, softplus(c, graph_map1(c->g, FN_NEGATE, x)));
}

static Value *hard_tanh(Call *c, Value *x) {
    Graph *g = c->g;
    return graph_map3(g, FN_WHERE, above(g, graph_map1(g, FN_ABS, x), 1), graph_map1(g, FN_SIGN, x),
                      x);
}

static Value *hard_shrink(Call *c, Value *x) {
    Graph *g = c->g;
    return graph_map3(g, FN_WHERE, above(g, graph_map1(g, FN_ABS, x), 0.5), x, graph_scalar(g, 0));
}

static Value *soft_shrink(Call *c, Value *x) {
    Value *y = hard_shrink(c, x);
    return graph_subtract(c->g, y, graph_scale(c->g, graph_map1(c->g, FN_SIGN, y), 0.5));
}

static Value *tanh_shrink(Call *c, Value *x) {
    return graph_subtract(c->g, x, hyperbolic_tangent(c, x));
}

static Value *sparse_sigmoid(Call *c, Value *x) {
    return graph_scale(c->g, clip(c->g, graph_shift(c->g, x, 1), 0, 2), 0.5);
}

static Value *sparse_plus(Call *c, Value *x) {
    Value *root = sparse_sigmoid(c, x),
          *linear_part = graph_map2(c->g, FN_LESS_EQUAL, graph_scalar(c->g, 1), x);
    return graph_map3(c->g, FN_WHERE, linear_part, x, graph_multiply(c->g, root, root));
}

static Value *squareplus(Call *c, Value *x) {
    Value *root = graph_map1(c->g, FN_SQRT, graph_shift(c->g, graph_multiply(c->g, x, x), 4));
    return graph_scale(c->g, graph_add(c->g, x, root), 0.5);
}

static Value *glu(Call *c, Value *x) {
    Graph *g = c->g;
    const int axis = last_axis(c, x);
    const int64_t size = value_shape(x).dims[axis], half = size / 2;
    if (size % 2) return graph_fail(g, "glu needs a last axis of even size");
    return graph_multiply(g, graph_slice(g, x, axis, 0, half, 1),
                          graph_map1(g, FN_SIGMOID, graph_slice(g, x, axis, half, half, 1)));
}

typedef struct {
    const char *names;
    Value *(*apply)(Call *c, Value *x);
} ActivationFunction;

static const ActivationFunction activations[] = {
    {"linear", linear},
    {"relu", relu},
    {"relu6", relu6},
    {"leaky_relu", leaky_relu},
    {"elu", elu},
    {"celu", elu}, /* the same at its default alpha of 1 */
    {"selu", selu},
    {"gelu", gelu},
    {"sigmoid", sigmoid},
    {"silu swish", silu},
    {"hard_sigmoid", hard_sigmoid},
    {"hard_silu hard_swish", hard_silu},
    {"softmax", softmax},
    {"log_softmax", log_softmax},
    {"softplus", softplus},
    {"softsign", softsign},
    {"tanh", hyperbolic_tangent},
    {"exponential", exponential},
    {"mish", mish},
    {"log_sigmoid", log_sigmoid},
    {"hard_tanh", hard_tanh},
    {"hard_shrink", hard_shrink},
    {"soft_shrink", soft_shrink},
    {"tanh_shrink", tanh_shrink},
    {"sparse_sigmoid", sparse_sigmoid},
    {"sparse_plus", sparse_plus},
    {"squareplus", squareplus},
    {"glu", glu},
};

const Catalog activation_catalog = CATALOG("keras.activations", activations);

Value *activation_apply(Call *c, const char *name, Value *x) {
    const ActivationFunction *function = catalog_find(&activation_catalog, name);
    return function->apply(c, x);
}

/* As in Dense(activation=LeakyReLU(0.1)). Recursion is no deeper than the JSON. */
static Value *activate_with_layer(Call *c, const char *field, json_t *object,
                                  const LayerClass *layer_class, Value *x) {
    Config config = config_open_object(c->config, field, object, "keras.layers");
    Call inner = *c;
    inner.config = &config;
    inner.variant = layer_class->variant;
    inner.inputs = &(Tensor){.value = x};
    inner.input_count = 1;
    Value *y = layer_class->lower(&inner);
    c->activated = inner.activated;
    config_take(&config, "name");
    config_take(&config, "trainable");
    config_dtype(&config);
    config_finish(&config);
    return y;
}

Value *layer_activate(Call *c, const char *field, const char *fallback, Value *x) {
    json_t *object = config_take(c->config, field);
    if (!object && json_object_get(c->config->json, field)) return x;
    if (json_has_class(object, NULL) && json_is_builtin(object) && object_name(object)) {
        const LayerFamily *family;
        const LayerClass *layer_class = layer_find(object_name(object), false, &family);
        if (layer_class && layer_class->flags & LAYER_IS_ACTIVATION)
            return activate_with_layer(c, field, object, layer_class, x);
    }
    Config inner = {0};
    const ActivationFunction *function =
        object ? config_object(c->config, field, object, &activation_catalog, &inner)
               : catalog_find(&activation_catalog, fallback);
    config_finish(&inner);
    return function ? function->apply(c, x) : NULL;
}

static Value *any_input(Call *c) {
    Shape shape;
    return layer_input(c, 0, MAX_RANK, &shape);
}

static Value *activation_layer(Call *c) {
    if (!json_object_get(c->config->json, "activation"))
        config_problem(c->config, "activation", "is required");
    return layer_activate(c, "activation", "linear", any_input(c));
}

static Value *relu_layer(Call *c) {
    Graph *g = c->g;
    const double cap = config_number(c->config, "max_value", INFINITY, 0, INFINITY);
    const double slope = config_number(c->config, "negative_slope", 0, 0, INFINITY);
    const double threshold = config_number(c->config, "threshold", 0, 0, INFINITY);
    Value *x = any_input(c);
    if (slope != 0 && threshold == 0 && isinf(cap)) return leak(g, x, slope);
    Value *y = x;
    if (threshold != 0) y = graph_map3(g, FN_WHERE, above(g, x, threshold), x, graph_scalar(g, 0));
    y = cap > 0 ? graph_relu(g, y, cap) : graph_scale(g, y, 0);
    if (slope == 0) return y;
    Value *below = graph_relu(g, graph_subtract(g, graph_scalar(g, threshold), x), INFINITY);
    return graph_subtract(g, y, graph_scale(g, below, slope));
}

static Value *leaky_relu_layer(Call *c) {
    return leak(c->g, any_input(c), config_number(c->config, "negative_slope", 0.3, 0, INFINITY));
}

static Value *elu_layer(Call *c) {
    return exponential_unit(c->g, any_input(c), config_real(c->config, "alpha", 1));
}

static Value *prelu_layer(Call *c) {
    Graph *g = c->g;
    Shape shape, slopes = SCALAR;
    Value *x = layer_input(c, 1, MAX_RANK, &shape);
    const json_t *given = config_take(c->config, "shared_axes");
    const bool none = !given || (json_is_array(given) && !json_array_size(given));
    int32_t shared[MAX_RANK];
    const int count =
        none ? 0 : (int)min_i64(max_i64((int64_t)json_array_size(given), 1), MAX_RANK);
    if (count) config_sizes(c->config, "shared_axes", count, shared);
    for (int i = 0; i < count; i++) shape.dims[layer_axis(g, shared[i], shape.rank)] = 1;
    for (int i = 1; i < shape.rank; i++) slopes.dims[slopes.rank++] = shape.dims[i];
    Value *alpha = layer_weight(c, "alpha", slopes, "zeros");
    Value *below = graph_relu(g, graph_map1(g, FN_NEGATE, x), INFINITY);
    return graph_subtract(g, graph_relu(g, x, INFINITY), graph_multiply(g, below, alpha));
}

static Value *softmax_layer(Call *c) {
    Graph *g = c->g;
    Shape shape;
    Value *x = layer_input(c, 1, MAX_RANK, &shape), *y;
    const unsigned axes = config_axes(g, c->config, "axis", -1, shape.rank);
    if (axes & 1) c->lowering->mixes_rows = true;
    Value *kept = layer_input_mask(c) ? above(g, layer_input_mask(c), 0.5) : NULL;
    if (kept) x = graph_map3(g, FN_WHERE, kept, x, graph_scalar(g, -1e9));
    if (axes & (axes - 1)) {
        Value *top = graph_stop_gradient(g, graph_reduce(g, REDUCE_MAX, x, axes, true));
        y = graph_map1(g, FN_EXP, graph_subtract(g, x, top));
        y = graph_divide(g, y, graph_reduce(g, REDUCE_SUM, y, axes, true));
    } else {
        y = softmax_along(c, x, __builtin_ctz(axes));
    }
    return kept ? graph_multiply(g, y, kept) : y;
}

static const LayerClass classes[] = {
    {"Activation", activation_layer, LAYER_KEEPS_MASK | LAYER_IS_ACTIVATION, 0},
    {"ReLU", relu_layer, LAYER_KEEPS_MASK | LAYER_IS_ACTIVATION, 0},
    {"LeakyReLU", leaky_relu_layer, LAYER_KEEPS_MASK | LAYER_IS_ACTIVATION, 0},
    {"ELU", elu_layer, LAYER_KEEPS_MASK | LAYER_IS_ACTIVATION, 0},
    {"PReLU", prelu_layer, LAYER_KEEPS_MASK, 0},
    {"Softmax", softmax_layer, LAYER_KEEPS_MASK | LAYER_IS_ACTIVATION, 0},
};

const LayerFamily activation_layers = LAYER_FAMILY("Activation", classes);
