/* Operations that pick elements by their positions. */
#include <inttypes.h>
#include <string.h>

#include "engine/operations/operand.h"

static Value *add_integer(Graph *g, Value *x, int64_t term) {
    return graph_map2(g, FN_INT_ADD, x, graph_integer(g, (int32_t)term));
}

/* Slicing */

static const char *const slice_members[] = {"start", "stop", "step"};

static bool is_small_integer(const json_t *json) {
    return json_is_integer(json) && fabs(json_number_value(json)) <= 0x1p62;
}

static const json_t *slice_member(const json_t *slice, int i) {
    const json_t *member = json_object_get(json_object_get(slice, "config"), slice_members[i]);
    return json_is_null(member) ? NULL : member;
}

static bool is_slice(const json_t *key) {
    bool valid = json_has_class(key, "__slice__");
    for (int i = 0; i < COUNT_OF(slice_members); i++)
        valid &= !slice_member(key, i) || is_small_integer(slice_member(key, i));
    return valid && (!slice_member(key, 2) || json_integer_value(slice_member(key, 2)) != 0);
}

/* By Python's rules. */
static Value *apply_slice(Call *c, Value *x, int axis, const json_t *slice) {
    const int64_t size = value_shape(x).dims[axis];
    const int64_t step = slice_member(slice, 2) ? json_integer_value(slice_member(slice, 2)) : 1;
    const int64_t least = step > 0 ? 0 : -1, greatest = least + size;
    int64_t ends[] = {step > 0 ? least : greatest, step > 0 ? greatest : least};
    operation_mixes_rows(c, axis == 0 &&
                                (step != 1 || slice_member(slice, 0) || slice_member(slice, 1)));
    for (int i = 0; i < 2; i++) {
        const int64_t given = json_integer_value(slice_member(slice, i));
        if (slice_member(slice, i))
            ends[i] = min_i64(max_i64(given < 0 ? given + size : given, least), greatest);
    }
    const int64_t span = step > 0 ? ends[1] - ends[0] : ends[0] - ends[1];
    if (span <= 0) return graph_fail(c->g, "the slice of axis %d is empty", axis);
    return graph_slice(c->g, x, axis, ends[0], ceil_div(span, step > 0 ? step : -step), step);
}

static Value *get_item(Call *c) {
    Graph *g = c->g;
    Value *x = operand_read(c, 0, "x").value;
    const json_t *keys = layer_argument(c, 1, "key").json;
    const size_t count = json_is_array(keys) ? json_array_size(keys) : 1;
    int64_t elided = value_shape(x).rank, ellipses = 0;
    for (size_t i = 0; i < count; i++) {
        const json_t *key = json_is_array(keys) ? json_array_get(keys, i) : keys;
        if (is_small_integer(key) || is_slice(key)) {
            elided--;
        } else if (!json_is_null(key) && !(json_has_class(key, "__ellipsis__") && !ellipses++)) {
            config_problem(c->config, "key",
                           "may hold only integers, slices, None and one ellipsis");
            return NULL;
        }
    }
    if (elided < 0)
        return graph_fail(g, "too many indices for shape %s", batch_text(value_shape(x)).text);

    int axis = 0;
    for (size_t i = 0; x && i < count; i++) {
        const json_t *key = json_is_array(keys) ? json_array_get(keys, i) : keys;
        operation_mixes_rows(c, axis == 0 && !json_is_object(key));
        if (json_is_null(key)) {
            x = insert_axis(g, x, axis++);
        } else if (json_is_integer(key)) {
            const int64_t index = json_integer_value(key), size = value_shape(x).dims[axis];
            x = remove_axis(g, graph_slice(g, x, axis, index < 0 ? index + size : index, 1, 1),
                            axis);
        } else if (is_slice(key)) {
            x = apply_slice(c, x, axis++, key);
        } else {
            axis += (int)elided;
        }
    }
    return x;
}

/* A start that would take the slice past the end moves back, as in JAX. */
static Value *slice(Call *c) {
    Value *x = operand_read(c, 0, "inputs").value;
    const Shape from = value_shape(x);
    const Integers starts =
        integers_read(c->config, "start_indices", layer_argument(c, 1, "start_indices").json);
    Shape shape = SCALAR;
    config_shape(c->config, "shape", &shape);
    if (starts.count != from.rank || shape.rank != from.rank)
        return graph_fail(c->g, "start_indices and shape must have %d entries", from.rank);
    operation_mixes_rows(c, starts.items[0] != 0 || shape.dims[0] >= 0);
    for (int i = 0; i < from.rank; i++) {
        const int64_t size = from.dims[i],
                      start = starts.items[i] + (starts.items[i] < 0 ? size : 0);
        const int64_t count = shape.dims[i] < 0 ? size - start : shape.dims[i];
        x = graph_slice(c->g, x, i, max_i64(min_i64(start, size - count), 0), count, 1);
    }
    return x;
}

static Value *difference(Call *c) {
    Graph *g = c->g;
    const Operand x = operand_read(c, 0, "a");
    const int axis = config_axis(g, c->config, "axis", -1, value_shape(x.value).rank);
    const int64_t times = config_int(c->config, "n", 1, 0, 64);
    operation_mixes_rows(c, axis == 0);
    Value *y = x.value;
    for (int64_t i = 0; i < times; i++) {
        const int64_t count = value_shape(y).dims[axis] - 1;
        y = typed_map(g, FN_SUBTRACT, graph_slice(g, y, axis, 1, count, 1),
                      graph_slice(g, y, axis, 0, count, 1));
        y = value_as_type(g, y, x.type);
    }
    return y;
}

/* The variant tells the upper triangle. */
static Value *triangle(Call *c) {
    Graph *g = c->g;
    const int64_t k = config_int(c->config, "k", 0, -INT32_MAX, INT32_MAX);
    Shape shape;
    Value *x = layer_expect(c, operand_read(c, 0, "x").value, 2, MAX_RANK, &shape);
    operation_mixes_rows(c, shape.rank == 2);
    const Shape matrix = SHAPE(shape.dims[shape.rank - 2], shape.dims[shape.rank - 1]);
    Value *diagonal =
        typed_map(g, FN_SUBTRACT, graph_index(g, matrix, 1), graph_index(g, matrix, 0));
    Value *edge = graph_integer(g, (int32_t)k);
    Value *dropped =
        typed_map(g, FN_LESS, c->variant ? diagonal : edge, c->variant ? edge : diagonal);
    return typed_where(g, dropped, graph_integer(g, 0), x);
}

/* Taking */

/* Counts negative ones from the end. One out of range fails the job. */
static Value *check_indices(Call *c, Operand indices, int64_t size) {
    Graph *g = c->g;
    Value *ids = graph_cast(g, indices.value, DTYPE_I32), *zero = graph_integer(g, 0);
    ids = typed_where(g, typed_map(g, FN_LESS, ids, zero), add_integer(g, ids, size), ids);
    Value *bad = graph_add(g, typed_map(g, FN_LESS, ids, zero),
                           typed_map(g, FN_LESS, graph_integer(g, (int32_t)(size - 1)), ids));
    const Shape rows = value_shape(c->lowering->rows);
    if (!indices.rows || value_shape(bad).dims[0] != rows.dims[0])
        bad = graph_broadcast(g, graph_reduce(g, REDUCE_MAX, bad, ALL_AXES, false), rows);
    lowering_add_fault(c->lowering, bad,
                       "an index of \"%s\" is outside an axis of %" PRId64 " elements",
                       c->config->layer, size);
    return ids;
}

static Value *take_on_axis(Graph *g, Value *x, Value *ids, int axis) {
    const int added = value_shape(ids).rank;
    Value *y = x && ids ? graph_take(g, move_axis(g, x, axis, 0), ids) : NULL;
    for (int i = 0; y && i < added; i++) y = move_axis(g, y, 0, axis + added - 1);
    return y;
}

static Value *take(Call *c) {
    Operand x = operand_read(c, 0, "x");
    const Operand indices = operand_read(c, 1, "indices");
    const int axis = operation_axis(c, &x.value, FLATTEN);
    if (!value_shape(x.value).rank || !indices.value) return NULL;
    operation_mixes_rows(c, x.rows ? axis == 0 || indices.rows : axis != 0);
    Value *ids = check_indices(c, indices, value_shape(x.value).dims[axis]);
    return take_on_axis(c->g, x.value, ids, axis);
}

static Value *take_along_axis(Call *c) {
    Graph *g = c->g;
    Operand x[] = {operand_read(c, 0, "x"), operand_read(c, 1, "indices")};
    const int axis = operation_axis(c, &x->value, FLATTEN);
    const Shape shape = value_shape(x->value);
    if (!shape.rank || value_shape(x[1].value).rank != shape.rank)
        return graph_fail(g, "the indices must have %d axes", shape.rank);
    operation_mixes_rows(c, axis == 0);
    operands_broadcast(c, x, 2, 0);
    /* Where each line along the axis starts among all elements, and how far apart its own lie. */
    Value *places = graph_reshape(g, graph_index(g, SHAPE(shape_elements(shape)), 0), shape);
    int64_t stride = 1;
    for (int i = axis + 1; i < shape.rank; i++) stride *= shape.dims[i];
    Value *offsets = typed_map(g, FN_MULTIPLY, check_indices(c, x[1], shape.dims[axis]),
                               graph_integer(g, (int32_t)stride));
    places = typed_map(g, FN_ADD, graph_slice(g, places, axis, 0, 1, 1), offsets);
    return graph_take(g, flatten_all(g, x->value), places);
}

/* Padding */

enum { CONSTANT, REFLECT, SYMMETRIC };

static Value *mirror(Graph *g, Value *x, int axis, int64_t before, int64_t after, int mode) {
    const int64_t size = value_shape(x).dims[axis], edge = mode == SYMMETRIC;
    const int64_t period = max_i64(2 * (size - 1 + edge), 1), padded = before + size + after;
    if (!x || padded == size) return x;
    if (padded + period > INT32_MAX) return graph_fail(g, "the padded axis is too long");
    Value *phase = add_integer(g, graph_index(g, SHAPE(padded), 0), period - before % period);
    phase = graph_map2(g, FN_INT_REMAINDER, phase, graph_integer(g, (int32_t)period));
    Value *back = typed_map(g, FN_SUBTRACT, graph_integer(g, (int32_t)(period - edge)), phase);
    return take_on_axis(g, x, typed_map(g, FN_MINIMUM, phase, back), axis);
}

/* One width or pair for all axes, or a pair for each. Gives how many pairs there are. */
static size_t read_widths(Config *config, int64_t *before, int64_t *after) {
    json_t *all = config_take(config, "pad_width");
    const bool nested = json_is_array(json_untuple(json_array_get(all, 0)));
    const size_t count = nested ? json_array_size(all) : 1;
    for (size_t i = 0; i < MAX_RANK; i++) {
        const Integers pair =
            integers_read(config, "pad_width", nested ? json_array_get(all, i % count) : all);
        before[i] = pair.items[0];
        after[i] = pair.items[pair.count == 2];
        if (pair.count == 0) break;
        if (pair.count > 0 && pair.count <= 2 && before[i] >= 0 && after[i] >= 0) continue;
        config_problem(config, "pad_width", "must be widths of 0 or more, in pairs");
        return 0;
    }
    return count;
}

static Value *pad(Call *c) {
    Graph *g = c->g;
    int64_t before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    const size_t pairs = read_widths(c->config, before, after);
    const int mode = config_choice(c->config, "mode", "constant reflect symmetric");
    const Operand x = operand_read(c, 0, "x"), filler = operand_optional(c, 1, "constant_values");
    const Shape shape = value_shape(x.value);
    if (filler.value && (mode != CONSTANT || value_shape(filler.value).rank > 0))
        config_problem(c->config, "constant_values", "must be one number, with the mode constant");
    if (pairs != 1 && pairs != (size_t)shape.rank)
        return graph_fail(g, "pad_width must have a pair for each of %d axes", shape.rank);
    operation_mixes_rows(c, before[0] || after[0]);
    Value *y = mode == CONSTANT ? graph_pad(g, x.value, before, after) : x.value;
    for (int i = 0; mode != CONSTANT && i < shape.rank; i++)
        y = mirror(g, y, i, before[i], after[i], mode);
    if (!filler.value) return y;
    Value *inside = graph_pad(g, graph_broadcast(g, graph_scalar(g, 1), shape), before, after);
    return typed_where(g, inside, y, operand_cast(g, filler, x.type));
}

/* Patches */

enum { MAX_PATCH_SIZE = 1024 };

/* Puts the elements of each window along an axis side by side, as channels. */
static Value *unfold(Call *c, Value *x, int axis, int channels, int64_t size, int64_t stride,
                     int64_t dilation, bool same) {
    const int64_t length = value_shape(x).dims[axis], span = (size - 1) * dilation + 1;
    const int64_t count = ceil_div(same ? length : max_i64(length - span + 1, 0), stride);
    if (count < 1) return graph_fail(c->g, "a patch is larger than the image");
    if (size > MAX_PATCH_SIZE)
        return graph_fail(c->g, "a patch may have at most %d elements on a side", MAX_PATCH_SIZE);
    const int64_t padding = max_i64((count - 1) * stride + span - length, 0);
    int64_t before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    before[axis] = padding / 2;
    after[axis] = padding - padding / 2;
    if (padding) x = graph_pad(c->g, x, before, after);
    Value **parts = NEW(c->lowering, Value *, size);
    for (int64_t i = 0; parts && i < size; i++)
        parts[i] = graph_slice(c->g, x, axis, i * dilation, count, stride);
    return parts ? graph_concatenate(c->g, parts, (int)size, channels) : NULL;
}

static Value *extract_patches(Call *c) {
    const int axes = config_integers(c->config, "size", true).count == 3 ? 3 : 2;
    int32_t size[] = {1, 1, 1}, strides[3], dilation[] = {1, 1, 1};
    config_sizes(c->config, "size", axes, size);
    memcpy(strides, size, sizeof size);
    config_sizes(c->config, "strides", axes, strides);
    config_sizes(c->config, "dilation_rate", axes, dilation);
    const bool same = config_choice(c->config, "padding", "valid same"),
               first = layer_channels_first(c);
    Value *x = operand_read(c, 0, "images").value;
    const int rank = value_shape(x).rank, channels = first ? rank - axes - 1 : rank - 1;
    if (rank != axes + 1 && rank != axes + 2)
        return graph_fail(c->g, "the images must have %d or %d axes", axes + 1, axes + 2);
    operation_mixes_rows(c, rank == axes + 1);
    for (int i = axes - 1; x && i >= 0; i--)
        x = unfold(c, x, rank - axes - !first + i, channels, size[i], strides[i], dilation[i],
                   same);
    return x;
}

static const LayerClass classes[] = {
    {"GetItem", get_item, 0, 0},
    {"Slice", slice, 0, 0},
    {"Diff", difference, 0, 0},
    {"Tril", triangle, 0, false},
    {"Triu", triangle, 0, true},
    {"Take", take, 0, 0},
    {"TakeAlongAxis", take_along_axis, 0, 0},
    {"Pad", pad, 0, 0},
    {"ExtractPatches", extract_patches, 0, 0},
};

const LayerFamily indexing_operations = OPERATION_FAMILY("Indexing and padding", classes);
