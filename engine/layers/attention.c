/* Attention, and the EinsumDense layer that its projections are. */
#include <ctype.h>
#include <string.h>

#include "engine/operations/einsum.h"

/* EinsumDense */

static int64_t size_of(const Labels *labels, Shape shape, char label) {
    const char *place = strchr(labels->text, label);
    return place ? shape.dims[place - labels->text] : 0;
}

/* The equation has no ellipsis left, and `output` is the result's whole shape. */
static Value *apply_kernel(Call *c, Value *x, const Equation *e, Shape output) {
    Shape shape = SCALAR;
    c->fans = (Fans){1, 1};
    for (const char *p = e->terms[1].text; *p; p++) {
        const int64_t kept = size_of(&e->output, output, *p);
        const int64_t size = kept ?: size_of(&e->terms[0], value_shape(x), *p);
        if (!size) graph_fail(c->g, "nothing gives the size of the kernel's axis '%c'", *p);
        shape.dims[shape.rank++] = max_i64(size, 1);
        *(kept ? &c->fans.out : &c->fans.in) *= (double)size;
    }
    if (!x) shape = SHAPE(1, 1); /* only the fields are checked */
    Value *kernel = layer_weight(c, "kernel", shape, "glorot_uniform");
    c->fans = (Fans){0};
    return x && kernel ? einsum(c, e, (Operand[]){{.value = x, .rows = true}, {.value = kernel}})
                       : NULL;
}

/* `axes` has the labels along which the bias varies, and is NULL for no bias. */
static Value *apply_bias(Call *c, Value *y, const Labels *labels, const char *axes) {
    if (!axes) {
        layer_omit_weight(c, "bias");
        return y;
    }
    const Shape output = value_shape(y);
    Shape shape = SCALAR;
    for (int i = (int)strcspn(labels->text, axes); i < output.rank; i++)
        shape.dims[shape.rank++] = strchr(axes, labels->text[i]) ? output.dims[i] : 1;
    if (!y) shape = SHAPE(1, 1);
    operation_mixes_rows(c, strchr(axes, labels->text[0]));
    return graph_add(c->g, y, layer_weight(c, "bias", shape, "zeros"));
}

/* `partial` leaves out the batch axis and those of the ellipsis, and may have -1 for a size that
 * the input gives. */
static bool complete_output(Graph *g, const Equation *e, Shape input, Shape partial,
                            Shape *output) {
    *output = SCALAR;
    int used = 0;
    for (const char *p = e->output.text; *p; p++) {
        const int64_t given = size_of(&e->terms[0], input, *p);
        const bool listed = output->rank > 0 && *p > '9';
        const int64_t size = listed && used < partial.rank ? partial.dims[used] : -1;
        used += listed;
        if (size > 0 ? given && given != size : !given)
            return graph_fail(g, "output_shape does not suit axis '%c' of the equation", *p);
        output->dims[output->rank++] = given ?: size;
    }
    return used == partial.rank || graph_fail(g, "output_shape must have %d sizes", used);
}

/* A list of sizes, or one. */
static bool read_output_shape(Config *config, Shape *shape) {
    if (!json_is_integer(config_take(config, "output_shape")))
        return config_shape(config, "output_shape", shape);
    *shape = SHAPE(config_size(config, "output_shape", REQUIRED));
    return true;
}

static Value *einsum_dense(Call *c) {
    Graph *g = c->g;
    Shape input, partial = SCALAR, output = SCALAR;
    Value *x = layer_input(c, 1, MAX_RANK, &input);
    if (!config_take(c->config, "output_shape"))
        config_problem(c->config, "output_shape", "is required");
    read_output_shape(c->config, &partial);
    const char *bias_axes = config_string(c->config, "bias_axes", NULL);
    Equation e;
    bool valid =
        equation_read(c->config, "equation", config_string(c->config, "equation", NULL), 2, &e);
    if (valid && strchr(e.terms[1].text, '.')) {
        config_problem(c->config, "equation", "the kernel cannot have an ellipsis");
        valid = false;
    }
    if (valid && bias_axes &&
        (!*bias_axes || bias_axes[strspn(bias_axes, e.output.text)] || strchr(bias_axes, '.')))
        config_problem(c->config, "bias_axes", "must be letters of the equation's output");
    valid = valid && x &&
            equation_expand(g, &e, (int[]){input.rank, (int)strlen(e.terms[1].text)}) &&
            complete_output(g, &e, input, partial, &output);
    if (!valid) e = (Equation){0};
    Value *y = apply_kernel(c, valid ? x : NULL, &e, output);
    return layer_activate(c, "activation", "linear", apply_bias(c, y, &e.output, bias_axes));
}

/* What the attention layers share */

static Value *drop(Call *c, Value *weights) {
    Graph *g = c->g;
    const double rate = config_number(c->config, "dropout", 0, 0, 1);
    const uint32_t salt = layer_salt(c);
    if (!c->training || rate == 0) return weights;
    Value *draws = graph_random_uniform(g, value_shape(weights), salt);
    return graph_map3(g, FN_WHERE, graph_map2(g, FN_LESS, draws, graph_scalar(g, rate)),
                      graph_scalar(g, 0), graph_scale(g, weights, rate < 1 ? 1 / (1 - rate) : 0));
}

static bool read_switch(Call *c, int position, const char *name) {
    const json_t *json = layer_argument(c, position, name).json;
    if (json && !json_is_boolean(json)) config_problem(c->config, name, "must be true or false");
    return json_is_true(json);
}

/* How far each key lies after each query, as (1, queries, keys). */
static Value *distances(Graph *g, int64_t queries, int64_t keys) {
    const Shape shape = SHAPE(1, queries, keys);
    return graph_map2(g, FN_INT_SUBTRACT, graph_index(g, shape, 2), graph_index(g, shape, 1));
}

static Operand at_most(Graph *g, Value *x, int64_t limit) {
    return (Operand){.value = typed_map(g, FN_LESS_EQUAL, x, graph_integer(g, (int32_t)limit)),
                     .type = DTYPE_BOOL};
}

/* Narrows `mask` by `other`. Either may be absent. */
static void restrict_mask(Call *c, Operand *mask, Operand other) {
    if (!other.value) return;
    other.value = operand_cast(c->g, other, DTYPE_BOOL);
    if (mask->value) {
        operands_broadcast(c, (Operand[]){*mask, other}, 2, 0);
        other.value = graph_multiply(c->g, mask->value, other.value);
    }
    *mask = (Operand){.value = other.value, .type = DTYPE_BOOL, .rows = mask->rows || other.rows};
}

/* The mask that the call gives, or else the one that the tensor carries. */
static Operand either_mask(Operand given, const Tensor *tensor) {
    return given.value || !tensor || !tensor->mask ? given
                                                   : (Operand){.value = tensor->mask, .rows = true};
}

static Operand with_axis(Graph *g, Operand x, int axis) {
    x.value = insert_axis(g, x.value, axis);
    return x;
}

/* MultiHeadAttention */

/* Replaces the last `bound` axes by those of `added`, as the sublayer `group` does in Keras. */
static Value *project(Call *c, const char *group, Value *x, int bound, Shape added) {
    const Shape input = value_shape(x);
    const int kept = input.rank - bound;
    if (x && (int)max_i64(kept, bound) + added.rank > MAX_RANK)
        x = graph_fail(c->g, "a projection has more than %d axes", MAX_RANK);
    Equation e = {.count = 2};
    Shape output = SCALAR;
    for (int i = 0; x && i < input.rank + added.rank; i++) {
        const char label = (char)('a' + i);
        if (i < input.rank) e.terms[0].text[i] = label;
        if (i >= kept) e.terms[1].text[i - kept] = label;
        if (i >= kept && i < input.rank) continue;
        e.output.text[output.rank] = label;
        output.dims[output.rank++] = i < kept ? input.dims[i] : added.dims[i - input.rank];
    }
    layer_weight_group(c, group);
    Value *y = apply_kernel(c, x, &e, output);
    const char *bias_axes = e.output.text + (x ? kept : 0);
    return apply_bias(c, y, &e.output, config_bool(c->config, "use_bias", true) ? bias_axes : NULL);
}

static Value *regularized(Call *c, Value *y) {
    layer_regularize_activity(c, y);
    return y;
}

/* For projections of (..., heads, features). The scores have the axes that are not attended to,
 * then those of the queries, and then those of the keys. */
typedef struct {
    Labels queries, keys, scores;
    int attended;
    unsigned key_axes; /* among those of the scores */
} AttentionAxes;

static bool read_attention_axes(Call *c, int rank, AttentionAxes *a) {
    Integers axes = config_integers(c->config, "attention_axes", false);
    if (axes.count < 0)
        for (axes.count = 0; axes.count < rank - 2; axes.count++)
            axes.items[axes.count] = axes.count + 1;
    *a = (AttentionAxes){.attended = axes.count};
    if (rank + axes.count > MAX_RANK || rank == MAX_RANK)
        return graph_fail(c->g, "the scores would have more than %d axes", MAX_RANK);
    for (int i = 0; i <= rank; i++) a->queries.text[i] = a->keys.text[i] = (char)('a' + i);
    bool valid = axes.count > 0 && axes.count <= rank - 2;
    for (int i = 0; valid && i < axes.count; i++) {
        const int64_t axis = axes.items[i] + (axes.items[i] < 0 ? rank : 0);
        valid = axis > 0 && axis < rank - 1 && a->keys.text[axis] >= 'a';
        if (!valid) break;
        a->scores.text[rank - axes.count + i] = a->queries.text[axis];
        a->scores.text[rank + i] = a->keys.text[axis] = (char)('A' + axis);
    }
    if (!valid)
        return graph_fail(c->g, "attention_axes must lie between the batch and the features");
    for (int i = 0, next = 0; i < rank; i++)
        if (a->keys.text[i] >= 'a') a->scores.text[next++] = a->keys.text[i];
    for (int i = 0; i < MAX_RANK; i++)
        if (isupper(a->scores.text[i])) a->key_axes |= 1U << i;
    return true;
}

static Value *multiply(Call *c, Labels left, Value *a, Labels right, Value *b, Labels output) {
    const Operand operands[] = {{.value = a, .rows = true}, {.value = b, .rows = true}};
    return einsum(c, &(Equation){2, {left, right}, output}, operands);
}

enum { QUERY, VALUE, KEY, ROLES };

/* Which keys each query may see, with the axes of the scores, or NULL for all. */
static Value *read_attention_mask(Call *c, const Tensor *const *tensors, const Shape *shapes,
                                  int attended) {
    Graph *g = c->g;
    Operand mask = {0};
    layer_argument(c, 3, "query_mask"); /* Keras goes by the query's own */
    restrict_mask(c, &mask, with_axis(g, either_mask((Operand){0}, tensors[QUERY]), -1));
    restrict_mask(
        c, &mask,
        with_axis(g, either_mask(operand_optional(c, 4, "value_mask"), tensors[VALUE]), -2));
    restrict_mask(c, &mask,
                  with_axis(g, either_mask(operand_optional(c, 5, "key_mask"), tensors[KEY]), -2));
    const bool causal = read_switch(c, 9, "use_causal_mask");
    const int64_t window = config_size(c->config, "sliding_window", 0);
    Value *ahead =
        causal || window ? distances(g, shapes[QUERY].dims[1], shapes[VALUE].dims[1]) : NULL;
    if (causal || window) restrict_mask(c, &mask, at_most(g, ahead, causal ? 0 : window - 1));
    if (window)
        restrict_mask(
            c, &mask,
            at_most(g, typed_map(g, FN_MULTIPLY, ahead, graph_integer(g, -1)), window - 1));
    restrict_mask(c, &mask, operand_optional(c, 6, "attention_mask"));
    operands_broadcast(c, &mask, 1, 2 * attended + 1);
    while (mask.value && value_shape(mask.value).rank < shapes[QUERY].rank + attended)
        mask = with_axis(g, mask, -2 * attended - 1);
    return mask.value;
}

static Value *multi_head_attention(Call *c) {
    static const char *const names[] = {"query", "value", "key"};
    Graph *g = c->g;
    const Tensor *tensors[ROLES];
    Value *x[ROLES];
    Shape shapes[ROLES];
    for (int i = 0; i < ROLES; i++) {
        const Given given = layer_argument(c, i, names[i]);
        tensors[i] = given.count == 1 ? given.tensors : NULL;
        x[i] = i == KEY && !given.json ? x[VALUE] : operand_read(c, i, names[i]).value;
        x[i] = layer_expect(c, graph_cast(g, x[i], DTYPE_F32), i ? shapes->rank : 3,
                            i ? shapes->rank : MAX_RANK, &shapes[i]);
        operation_mixes_rows(c, given.json && !tensors[i]);
    }
    const int64_t heads = config_size(c->config, "num_heads", REQUIRED);
    const Shape keyed = SHAPE(heads, config_size(c->config, "key_dim", REQUIRED));
    const Shape valued = SHAPE(heads, config_size(c->config, "value_dim", keyed.dims[1]));
    const int rank = shapes[QUERY].rank;
    Shape output = SHAPE(shapes[QUERY].dims[rank - 1]);
    read_output_shape(c->config, &output);
    config_take(c->config, "flash_attention"); /* a way to the same result */
    const bool returns_scores = read_switch(c, 7, "return_attention_scores");
    AttentionAxes a;
    if (!read_attention_axes(c, rank, &a)) x[QUERY] = NULL;
    Value *mask = read_attention_mask(c, tensors, shapes, a.attended), *gate = NULL;

    Value *queries = regularized(c, project(c, "query_dense", x[QUERY], 1, keyed));
    Value *keys = regularized(c, project(c, "key_dense", x[KEY], 1, keyed));
    if (config_bool(c->config, "use_gate", false))
        gate = regularized(
            c, graph_map1(g, FN_SIGMOID, project(c, "_gate_dense", x[QUERY], 1, valued)));
    Value *values = regularized(c, project(c, "value_dense", x[VALUE], 1, valued));

    queries = graph_scale(g, queries, 1 / sqrt((double)keyed.dims[1]));
    Value *scores = multiply(c, a.queries, queries, a.keys, keys, a.scores);
    if (mask)
        scores = graph_map3(g, FN_WHERE, graph_broadcast(g, mask, value_shape(scores)), scores,
                            graph_scalar(g, -1e9));
    scores = softmax_over(g, scores, a.key_axes, false);
    /* A query that may see no key sees all alike on Keras's fast path, and none on the other. */
    const bool fast =
        rank == 3 && !returns_scores && json_number_value(config_take(c->config, "dropout")) == 0;
    if (mask && !fast) scores = graph_multiply(g, scores, mask);
    Value *y = multiply(c, a.scores, drop(c, scores), a.keys, values, a.queries);
    if (gate) y = graph_multiply(g, y, gate);

    if (returns_scores) layer_add_output(c, (Tensor){.value = scores});
    c->mask = tensors[QUERY] ? tensors[QUERY]->mask : NULL;
    return regularized(c, project(c, "output_dense", y, 2, output));
}

/* Attention and AdditiveAttention */

static Value *tanh_scores(Graph *g, Value *query, Value *key, Value *inner, Value *outer) {
    Value *sums = graph_add(g, insert_axis(g, query, -2), insert_axis(g, key, -3));
    Value *terms = graph_multiply(g, outer, graph_map1(g, FN_TANH, graph_multiply(g, inner, sums)));
    return terms ? graph_reduce(g, REDUCE_SUM, terms, 1U << (value_shape(terms).rank - 1), false)
                 : NULL;
}

static Value *luong_scores(Call *c, Value *query, Value *key, Shape shape) {
    Graph *g = c->g;
    const Fill one = {.kind = FILL_CONSTANT, .a = 1};
    Value *scale = config_bool(c->config, "use_scale", false)
                       ? layer_filled_weight(c, "scale", SCALAR, one)
                       : graph_scalar(g, 1);
    if (config_choice(c->config, "score_mode", "dot concat") == 1)
        return tanh_scores(g, query, key, scale,
                           layer_filled_weight(c, "concat_score_weight", SCALAR, one));
    key = move_axis(g, key, shape.rank - 1, shape.rank - 2);
    return graph_multiply(g, graph_matmul(g, query, key), scale);
}

static Value *additive_scores(Call *c, Value *query, Value *key, Shape shape) {
    Value *one = graph_scalar(c->g, 1), *scale = one;
    const int64_t width = shape.dims[shape.rank - 1];
    const double limit = sqrt(3.0 / (double)width); /* Glorot's */
    if (config_bool(c->config, "use_scale", true))
        scale = layer_filled_weight(c, "scale", SHAPE(width),
                                    (Fill){.kind = FILL_UNIFORM, .a = -limit, .b = limit});
    return tanh_scores(c->g, query, key, one, scale);
}

/* The variant tells the additive kind. */
static Value *attention(Call *c) {
    Graph *g = c->g;
    const bool valid = c->input_count == 2 || c->input_count == 3;
    if (!valid) graph_fail(g, "needs a list of a query, a value and perhaps a key");
    Value *x[ROLES];
    Shape shapes[ROLES];
    Operand masks[ROLES];
    int count;
    const Operand *given = operand_list(c, 1, "mask", &count);
    for (int i = 0; i < ROLES; i++) {
        const Tensor *tensor = valid ? &c->inputs[min_i64(i, c->input_count - 1)] : NULL;
        x[i] = layer_expect(c, tensor ? tensor->value : NULL, i ? shapes->rank : 2,
                            i ? shapes->rank : MAX_RANK, &shapes[i]);
        masks[i] = i < count ? given[i] : either_mask((Operand){0}, tensor);
    }
    const int rank = shapes->rank;
    operation_mixes_rows(c, rank == 2);
    Value *scores = (c->variant ? additive_scores : luong_scores)(c, x[QUERY], x[KEY], *shapes);

    const bool causal = read_switch(c, 4, "use_causal_mask");
    Operand mask = {0};
    const bool lacks_axis = causal || value_shape(masks[VALUE].value).rank == 2;
    restrict_mask(c, &mask, lacks_axis ? with_axis(g, masks[VALUE], -2) : masks[VALUE]);
    if (causal)
        restrict_mask(
            c, &mask,
            at_most(g, distances(g, shapes[QUERY].dims[rank - 2], shapes[KEY].dims[rank - 2]), 0));
    operands_broadcast(c, &mask, 1, rank);
    if (mask.value)
        scores = graph_map3(g, FN_WHERE, mask.value, scores, graph_shift(g, scores, -1e9));
    Value *weights = drop(c, graph_softmax(g, scores, value_shape(scores).rank - 1, false));
    if (read_switch(c, 3, "return_attention_scores"))
        layer_add_output(c, (Tensor){.value = weights});

    Value *y = graph_matmul(g, weights, x[VALUE]);
    if (!masks[QUERY].value) return y;
    operands_broadcast(c, &masks[QUERY], 1, rank - 1);
    c->mask = operand_cast(g, masks[QUERY], DTYPE_BOOL);
    return graph_map3(g, FN_WHERE, insert_axis(g, c->mask, -1), y, graph_scalar(g, 0));
}

static const LayerClass classes[] = {
    {"EinsumDense", einsum_dense, 0, 0},
    {"MultiHeadAttention", multi_head_attention, LAYER_STRIPS_MASKS | LAYER_REGULARIZES_ACTIVITY,
     0},
    {"Attention", attention, 0, false},
    {"AdditiveAttention", attention, 0, true},
};

const LayerFamily attention_layers = LAYER_FAMILY("Attention", classes);
