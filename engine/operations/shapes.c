/* Operations that rearrange, repeat, join and split. */
#include <inttypes.h>

#include "engine/operations/operand.h"

static Value *first_operand(Call *c) {
    return operand_read(c, 0, "x").value;
}

/* The axes of a list as bits, where each may occur once. */
static unsigned axis_bits(Graph *g, Integers list, int rank) {
    unsigned axes = 0;
    for (int i = 0; i < list.count; i++) axes |= 1U << layer_axis(g, list.items[i], rank);
    if (__builtin_popcount(axes) < list.count) graph_fail(g, "an axis is listed twice");
    return axes;
}

static Value *reshape(Call *c) {
    Graph *g = c->g;
    Value *x = first_operand(c);
    const Integers sizes = config_integers(c->config, "newshape", true);
    const Shape from = value_shape(x);
    Shape shape = SCALAR;
    int open = -1;
    int64_t known = 1;
    for (; shape.rank < sizes.count; shape.rank++) {
        const int64_t size = shape.dims[shape.rank] = sizes.items[shape.rank];
        if (size == -1 && open < 0) {
            open = shape.rank;
        } else if (size < 1 || !checked_mul(known, size, &known)) {
            config_problem(c->config, "newshape", "sizes must be positive, but for one -1");
            return NULL;
        }
    }
    if (open >= 0) shape.dims[open] = max_i64(shape_elements(from) / known, 1);
    operation_mixes_rows(c, open != 0 || shape.dims[0] != from.dims[0]);
    return graph_reshape(g, x, shape);
}

static Value *ravel(Call *c) {
    Value *x = first_operand(c);
    operation_mixes_rows(c, shape_elements(value_shape(x)) != value_shape(x).dims[0]);
    return flatten_all(c->g, x);
}

static Value *expand_dims(Call *c) {
    Value *x = first_operand(c);
    const Integers list = config_integers(c->config, "axis", true);
    const unsigned axes = axis_bits(c->g, list, value_shape(x).rank + list.count);
    operation_mixes_rows(c, axes & 1);
    for (int i = 0; axes >> i; i++)
        if (axes >> i & 1) x = insert_axis(c->g, x, i);
    return x;
}

static Value *squeeze(Call *c) {
    Value *x = first_operand(c);
    const Shape from = value_shape(x);
    const Integers list = config_integers(c->config, "axis", false);
    const unsigned axes = axis_bits(c->g, list, from.rank);
    operation_mixes_rows(c, axes & 1);
    Shape shape = SCALAR;
    for (int i = 0; i < from.rank; i++) {
        /* A batch of one row keeps its axis, as the rest of the model expects. */
        const bool dropped = list.count < 0 ? i > 0 && from.dims[i] == 1 : axes >> i & 1;
        if (!dropped) shape.dims[shape.rank++] = from.dims[i];
    }
    return graph_reshape(c->g, x, shape);
}

static Value *broadcast_to(Call *c) {
    Value *x = first_operand(c);
    Shape shape = SCALAR;
    if (!config_take(c->config, "shape")) config_problem(c->config, "shape", "is required");
    config_shape(c->config, "shape", &shape);
    const Shape from = value_shape(x);
    operation_mixes_rows(c, shape.rank != from.rank || shape.dims[0] >= 0);
    for (int i = 1; i <= shape.rank; i++) {
        int64_t *size = &shape.dims[shape.rank - i];
        if (*size < 0) *size = i <= from.rank ? from.dims[from.rank - i] : 1;
    }
    return graph_broadcast(c->g, x, shape);
}

static Value *permute(Call *c, Value *x, const int *order) {
    operation_mixes_rows(c, order[0] != 0);
    return graph_transpose(c->g, x, order);
}

static Value *transpose(Call *c) {
    Value *x = first_operand(c);
    const int rank = value_shape(x).rank;
    const Integers axes = config_integers(c->config, "axes", false);
    if (axes.count >= 0 && axes.count != rank)
        return graph_fail(c->g, "axes must list all %d axes", rank);
    int order[MAX_RANK] = {0};
    for (int i = 0; i < rank; i++)
        order[i] = axes.count < 0 ? rank - 1 - i : layer_axis(c->g, axes.items[i], rank);
    return permute(c, x, order);
}

static Value *swap_axes(Call *c) {
    Value *x = first_operand(c);
    const int rank = value_shape(x).rank;
    const int a =
        layer_axis(c->g, config_int(c->config, "axis1", REQUIRED, -MAX_RANK, MAX_RANK), rank);
    const int b =
        layer_axis(c->g, config_int(c->config, "axis2", REQUIRED, -MAX_RANK, MAX_RANK), rank);
    int order[MAX_RANK];
    for (int i = 0; i < MAX_RANK; i++) order[i] = i == a ? b : i == b ? a : i;
    return permute(c, x, order);
}

static Value *move_axes(Call *c) {
    Graph *g = c->g;
    Value *x = first_operand(c);
    const int rank = value_shape(x).rank;
    const Integers from = config_integers(c->config, "source", true);
    const Integers to = config_integers(c->config, "destination", true);
    if (from.count != to.count) return graph_fail(g, "source and destination differ in length");
    const unsigned moved = axis_bits(g, from, rank), taken = axis_bits(g, to, rank);
    int order[MAX_RANK] = {0};
    for (int i = 0; i < from.count; i++)
        order[layer_axis(g, to.items[i], rank)] = layer_axis(g, from.items[i], rank);
    for (int i = 0, next = 0; i < rank; i++) {
        if (taken >> i & 1) continue;
        while (moved >> next & 1) next++;
        order[i] = next++;
    }
    return permute(c, x, order);
}

static Value *flip(Call *c) {
    Value *x = first_operand(c);
    const Shape shape = value_shape(x);
    const Integers list = config_integers(c->config, "axis", false);
    const unsigned axes = list.count < 0 ? ALL_AXES : axis_bits(c->g, list, shape.rank);
    operation_mixes_rows(c, axes & 1);
    for (int i = 0; i < shape.rank; i++)
        if (axes >> i & 1) x = graph_slice(c->g, x, i, shape.dims[i] - 1, shape.dims[i], -1);
    return x;
}

static Value *roll(Call *c) {
    Graph *g = c->g;
    Value *x = first_operand(c);
    const Shape shape = value_shape(x);
    const Integers shifts = config_integers(c->config, "shift", true);
    Integers axes = config_integers(c->config, "axis", false);
    if (axes.count < 0) {
        x = flatten_all(g, x);
        axes = (Integers){1, {0}};
    }
    if (shifts.count != axes.count && shifts.count != 1 && axes.count != 1)
        return graph_fail(g, "shift and axis differ in length");
    for (int i = 0; x && shape.rank > 0 && i < max_i64(shifts.count, axes.count); i++) {
        const int axis = layer_axis(g, axes.items[axes.count > 1 ? i : 0], value_shape(x).rank);
        const int64_t size = value_shape(x).dims[axis];
        const int64_t shift = (shifts.items[shifts.count > 1 ? i : 0] % size + size) % size;
        operation_mixes_rows(c, axis == 0);
        if (shift == 0) continue;
        Value *parts[] = {graph_slice(g, x, axis, size - shift, shift, 1),
                          graph_slice(g, x, axis, 0, size - shift, 1)};
        x = graph_concatenate(g, parts, 2, axis);
    }
    return graph_reshape(g, x, shape);
}

/* Repeats a whole axis, or else each of its elements. */
static Value *repeat_axis(Call *c, Value *x, int axis, int64_t times, bool whole) {
    Graph *g = c->g;
    if (!x || times == 1) return x;
    operation_mixes_rows(c, axis == 0);
    Shape shape = value_shape(x);
    int64_t outer = 1;
    for (int i = 0; i < axis + !whole; i++) outer *= shape.dims[i];
    const int64_t inner = shape_elements(shape) / outer;
    x = graph_broadcast(g, graph_reshape(g, x, SHAPE(outer, 1, inner)), SHAPE(outer, times, inner));
    shape.dims[axis] *= times;
    return graph_reshape(g, x, shape);
}

static Value *repeat(Call *c) {
    Value *x = first_operand(c);
    const int axis = operation_axis(c, &x, FLATTEN);
    const int64_t times = config_size(c->config, "repeats", REQUIRED);
    operation_mixes_rows(c, axis == 0);
    return value_shape(x).rank ? repeat_axis(c, x, axis, times, false) : NULL;
}

static Value *tile(Call *c) {
    Value *x = first_operand(c);
    const Integers times = config_integers(c->config, "repeats", true);
    operation_mixes_rows(c, times.count > value_shape(x).rank);
    while (x && value_shape(x).rank < times.count) x = insert_axis(c->g, x, 0);
    for (int i = 0; i < times.count; i++) {
        if (times.items[i] < 1) {
            config_problem(c->config, "repeats", "must be 1 or more");
            return NULL;
        }
        x = repeat_axis(c, x, value_shape(x).rank - times.count + i, times.items[i], true);
    }
    return x;
}

/* Joining */

enum { CONCATENATE, STACK, HORIZONTAL };

static Value *join_operands(Call *c, Operand *x, int count, int kind) {
    Graph *g = c->g;
    Value **parts = NEW(c->lowering, Value *, count + 1);
    const bool flat = json_is_null(json_object_get(c->config->json, "axis"));
    const int64_t wanted = kind == HORIZONTAL
                               ? value_shape(x->value).rank > 1
                               : config_int(c->config, "axis", 0, -MAX_RANK, MAX_RANK);
    if (!parts) return NULL;
    operands_promote(g, x, count);
    for (int i = 0; i < count; i++) {
        parts[i] = flat ? flatten_all(g, x[i].value) : x[i].value;
        if (kind == STACK) parts[i] = insert_axis(g, parts[i], (int)wanted);
        if (!parts[i]) return graph_fail(g, "item %d of the list is missing", i);
        operation_mixes_rows(c, !x[i].rows);
    }
    const int axis = layer_axis(g, wanted, value_shape(*parts).rank);
    operation_mixes_rows(c, axis == 0);
    return graph_concatenate(g, parts, count, axis);
}

static Value *join(Call *c) {
    int count;
    Operand *x = operand_list(c, 0, c->variant == STACK ? "x" : "xs", &count);
    if (!count) config_problem(c->config, "args", "the call must give a list of tensors");
    return x ? join_operands(c, x, count, c->variant) : NULL;
}

static Value *append(Call *c) {
    Operand x[] = {operand_read(c, 0, "x1"), operand_read(c, 1, "x2")};
    if (!config_take(c->config, "axis")) config_set(c->config, "axis", json_null());
    return join_operands(c, x, 2, CONCATENATE);
}

/* Splitting */

enum { MAX_PARTS = 4096 };

/* Adds part `i` to the outputs, and gives the first. */
static Value *add_part(Call *c, int64_t i, Value *first, Value *part) {
    if (i > 0) layer_add_output(c, (Tensor){.value = part});
    return i > 0 ? first : part;
}

/* The variant tells whether equal parts may differ by one. */
static Value *split(Call *c) {
    const char *field = "indices_or_sections";
    Graph *g = c->g;
    Value *x = first_operand(c), *first = NULL;
    const int axis = config_axis(g, c->config, "axis", 0, value_shape(x).rank);
    const int64_t size = value_shape(x).dims[axis];
    const json_t *cuts = config_take(c->config, field);
    const int64_t count = json_is_array(cuts)
                              ? (int64_t)json_array_size(cuts) + 1
                              : config_int(c->config, field, REQUIRED, 1, MAX_PARTS);
    operation_mixes_rows(c, axis == 0);
    if (!json_is_array(cuts) && !c->variant && size % count)
        return graph_fail(g, "%" PRId64 " elements do not make %" PRId64 " equal parts", size,
                          count);
    for (int64_t i = 0, start = 0; i < count; i++) {
        const json_t *cut = json_array_get(cuts, (size_t)i);
        int64_t end = start + size / count + (i < size % count);
        if (json_is_array(cuts)) end = cut ? json_integer_value(cut) : size;
        if (cut && (!json_is_integer(cut) || end <= start)) {
            config_problem(c->config, field, "must be positive integers in rising order");
            return NULL;
        }
        first = add_part(c, i, first, graph_slice(g, x, axis, start, end - start, 1));
        start = end;
    }
    return first;
}

static Value *unstack(Call *c) {
    Graph *g = c->g;
    Value *x = first_operand(c), *first = NULL;
    const int axis = config_axis(g, c->config, "axis", 0, value_shape(x).rank);
    const int64_t count = value_shape(x).dims[axis];
    if (config_size(c->config, "num", count) != count || count > MAX_PARTS)
        return graph_fail(g, "the axis must have `num` elements, and at most %d", MAX_PARTS);
    operation_mixes_rows(c, axis == 0);
    for (int64_t i = 0; i < count; i++)
        first = add_part(c, i, first, remove_axis(g, graph_slice(g, x, axis, i, 1, 1), axis));
    return first;
}

static const LayerClass classes[] = {
    {"Reshape", reshape, 0, 0},
    {"Ravel", ravel, 0, 0},
    {"ExpandDims", expand_dims, 0, 0},
    {"Squeeze", squeeze, 0, 0},
    {"BroadcastTo", broadcast_to, 0, 0},
    {"Transpose", transpose, 0, 0},
    {"Swapaxes", swap_axes, 0, 0},
    {"Moveaxis", move_axes, 0, 0},
    {"Flip", flip, 0, 0},
    {"Roll", roll, 0, 0},
    {"Repeat", repeat, 0, 0},
    {"Tile", tile, 0, 0},
    {"Concatenate", join, 0, CONCATENATE},
    {"Stack", join, 0, STACK},
    {"Hstack", join, 0, HORIZONTAL},
    {"Append", append, 0, 0},
    {"Split", split, 0, false},
    {"ArraySplit", split, 0, true},
    {"Unstack", unstack, 0, 0},
};

const LayerFamily shape_operations = OPERATION_FAMILY("Reshaping, joining and splitting", classes);
