/* Layers that prepare numbers, and have nothing to train. */
#include "engine/layers/layer.h"

static Value *rescaling(Call *c) {
    Shape shape;
    Value *x = layer_input(c, 0, MAX_RANK, &shape);
    json_t *scale = config_take(c->config, "scale"), *offset = config_take(c->config, "offset");
    if (!scale) config_problem(c->config, "scale", "is required");
    if (scale) x = graph_multiply(c->g, x, layer_constant(c, "scale", scale));
    if (!offset) config_set(c->config, "offset", json_real(0)); /* Keras cannot load it without. */
    if (!offset || (json_is_number(offset) && json_number_value(offset) == 0)) return x;
    return graph_add(c->g, x, layer_constant(c, "offset", offset));
}

/* The axes that have statistics of their own. There may be none. */
static unsigned kept_axes(Call *c, int rank) {
    const json_t *list = config_take(c->config, "axis");
    if (config_is_null(c->config, "axis") || (json_is_array(list) && !json_array_size(list)))
        return 0;
    const unsigned axes = config_axes(c->g, c->config, "axis", -1, rank);
    if (axes & 1) graph_fail(c->g, "the batch axis cannot have statistics of its own");
    return axes;
}

/* Lines a statistic's axes up with the last of the kept ones. */
static Value *along_kept_axes(Graph *g, Value *statistic, Shape input, unsigned axes) {
    Shape given = value_shape(statistic), shape = input;
    int left = given.rank;
    bool suits = true;
    for (int i = input.rank - 1; i >= 0; i--) {
        shape.dims[i] = axes >> i & 1 && left ? given.dims[--left] : 1;
        suits = suits && (shape.dims[i] == 1 || shape.dims[i] == input.dims[i]);
    }
    if (left || !suits)
        return graph_fail(g, "statistics of shape %s do not suit an input of shape %s",
                          shape_text(given).text, batch_text(input).text);
    return graph_reshape(g, statistic, shape);
}

static Value *normalization(Call *c) {
    Graph *g = c->g;
    Shape shape, kept = SCALAR;
    Value *x = layer_input(c, 1, MAX_RANK, &shape), *mean = NULL, *variance = NULL;
    const unsigned axes = kept_axes(c, shape.rank);
    for (int i = 0; i < shape.rank; i++)
        if (axes >> i & 1) kept.dims[kept.rank++] = shape.dims[i];

    json_t *given_mean = config_take(c->config, "mean");
    json_t *given_variance = config_take(c->config, "variance");
    if (given_mean && given_variance) {
        mean = layer_constant(c, "mean", given_mean);
        variance = layer_constant(c, "variance", given_variance);
        if (!shape_equal(value_shape(mean), value_shape(variance)))
            graph_fail(g, "mean and variance must have the same shape");
    } else if (given_mean || given_variance) {
        config_problem(c->config, given_mean ? "variance" : "mean", "is required beside the %s",
                       given_mean ? "mean" : "variance");
    } else if (c->lowering->has_weights) {
        mean = graph_variable(g, layer_statistic(c, "mean", kept, NULL));
        variance = graph_variable(g, layer_statistic(c, "variance", kept, NULL));
        layer_statistic(c, "count", SCALAR, NULL);
    } else {
        config_problem(c->config, "mean",
                       "adapted statistics are weights, which JSON does not hold; send a .keras "
                       "file, give mean and variance, or " ADAPT_ADVICE);
    }
    mean = along_kept_axes(g, mean, shape, axes);
    Value *deviation = graph_map1(g, FN_SQRT, along_kept_axes(g, variance, shape, axes));
    deviation = graph_map2(g, FN_MAXIMUM, deviation, graph_scalar(g, KERAS_EPSILON));
    if (config_bool(c->config, "invert", false))
        return graph_add(g, graph_multiply(g, x, deviation), mean);
    return graph_divide(g, graph_subtract(g, x, mean), deviation);
}

typedef enum { MULTI_HOT, ONE_HOT, COUNT } Encoding;

/* A number outside 0 to `depth` - 1 sets nothing. `weights` may be NULL. */
static Value *encode(Call *c, Encoding encoding, Value *x, int64_t depth, Value *weights) {
    Graph *g = c->g;
    Shape shape;
    x = layer_expect(c, x, encoding == ONE_HOT ? 1 : 2, MAX_RANK - 1, &shape);
    if (encoding == MULTI_HOT) x = graph_cast(g, x, DTYPE_I32);
    const bool has_room = encoding == ONE_HOT && shape.rank > 1 && shape.dims[shape.rank - 1] == 1;
    const int rank = shape.rank + !has_room;
    Value *hot = graph_map2(g, value_dtype(x) == DTYPE_I32 ? FN_INT_EQUAL : FN_EQUAL,
                            mask_expand(g, x, rank), graph_index(g, SHAPE(depth), 0));
    if (encoding == ONE_HOT) return hot;
    if (weights)
        hot = graph_multiply(g, hot, mask_expand(g, graph_broadcast(g, weights, shape), rank));
    return graph_reduce(g, encoding == COUNT ? REDUCE_SUM : REDUCE_MAX, hot, 1U << 1, false);
}

static Value *category_encoding(Call *c) {
    Shape shape;
    Value *x = layer_input(c, 1, MAX_RANK, &shape) ? c->inputs->value : NULL;
    const int64_t depth = config_size(c->config, "num_tokens", REQUIRED);
    const Encoding encoding =
        (Encoding)(config_choice(c->config, "output_mode", "multi_hot one_hot count binary") % 3);
    config_refuse(c->config, "sparse");
    const Given given = layer_argument(c, 1, "count_weights");
    if (given.json && encoding != COUNT)
        config_problem(c->config, "count_weights", "needs the output_mode \"count\"");
    Value *weights = given.count ? given.tensors->value : NULL;
    if (given.json && !given.count) weights = layer_constant(c, "count_weights", given.json);
    return encode(c, encoding, x, depth, weights);
}

static bool is_ascending(const json_t *list) {
    double before = -INFINITY;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        if (!json_is_number(item) || json_number_value(item) < before) return false;
        before = json_number_value(item);
    }
    return json_array_size(list) > 0;
}

static Value *discretization(Call *c) {
    Graph *g = c->g;
    Shape shape;
    Value *x = layer_input(c, 1, MAX_RANK - 1, &shape);
    const int mode = config_choice(c->config, "output_mode", "int multi_hot one_hot count");
    config_refuse(c->config, "sparse");
    config_take(c->config, "num_bins"); /* these two serve only `adapt` */
    config_take(c->config, "epsilon");
    json_t *boundaries = config_take(c->config, "bin_boundaries");
    if (!is_ascending(boundaries)) {
        config_problem(c->config, "bin_boundaries",
                       "must be a list of ascending numbers; give one, or " ADAPT_ADVICE);
        return NULL;
    }
    /* Counted from the top, which puts a NaN in the last bin. */
    const int64_t count = (int64_t)json_array_size(boundaries);
    Value *below = graph_map2(g, FN_LESS, mask_expand(g, x, shape.rank + 1),
                              layer_constant(c, "bin_boundaries", boundaries));
    Value *bin = graph_subtract(g, graph_scalar(g, (double)count),
                                graph_reduce(g, REDUCE_SUM, below, 1U << shape.rank, false));
    bin = graph_cast(g, bin, DTYPE_I32);
    return mode == 0 ? bin : encode(c, (Encoding)(mode - 1), bin, count + 1, NULL);
}

static const LayerClass classes[] = {
    {"Rescaling", rescaling, LAYER_KEEPS_MASK, 0},
    {"Normalization", normalization, LAYER_KEEPS_MASK, 0},
    {"CategoryEncoding", category_encoding, 0, 0},
    {"Discretization", discretization, LAYER_LACKS_TRAINABLE, 0},
};

const LayerFamily preprocessing_layers = LAYER_FAMILY("Preprocessing", classes);
