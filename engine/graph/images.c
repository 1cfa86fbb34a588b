#include "engine/graph/images.h"

#include "common/checked.h"
#include "engine/graph/node.h"

/* The first two inputs of an op on images. */
typedef struct {
    Value *table, *rows;
    unsigned origins;
} Stored;

bool value_is_trained(const Value *x) {
    return x && x->node->origins & FROM_TRAINED;
}

Value *graph_row_keys(Graph *g, Value *rows, uint32_t salt) {
    Value *op = graph_integer(g, (int32_t)random_bits(g->draws++, salt));
    Value *noise = graph_variable(g, graph_cursor(g, CURSOR_NOISE_KEY));
    return graph_map2(g, FN_RANDOM_BITS, rows, graph_map2(g, FN_RANDOM_BITS, op, noise));
}

/* The op of that kind whose whole result `x` is, image for image, or NULL. */
static const Node *made_by(const Value *x, OpKind op) {
    const Node *node = x ? x->base->node : NULL;
    if (!node || node->kind != NODE_OP || node->op != op) return NULL;
    const Shape made = value_shape(node->outputs), shape = value_shape(x);
    const bool whole = x->offset == 0 && layout_is_dense(&x->layout) &&
                       shape_elements(shape) == shape_elements(made);
    return whole && shape.dims[0] == made.dims[0] ? node : NULL;
}

static Stored stored_by(const Node *node) {
    return (Stored){node->inputs[0], node->inputs[1], node->origins};
}

static bool has_bytes(const Node *node) {
    return node && value_dtype(node->inputs[0]) == DTYPE_U8;
}

static Stored stored(Graph *g, Value *x, bool may_be_bytes) {
    const Node *gather = made_by(x, OP_GATHER);
    if (gather && (has_bytes(gather) ? may_be_bytes : value_dtype(gather->inputs[0]) == DTYPE_F32))
        return stored_by(gather);
    if (!x) return (Stored){0};
    const Shape shape = value_shape(x);
    Value *table = graph_reshape(g, graph_dense(g, x),
                                 SHAPE(shape.dims[0], shape_elements(shape) / shape.dims[0]));
    return (Stored){table, graph_index(g, SHAPE(shape.dims[0]), 0), x->node->origins};
}

/* `spec` has the op, its attributes and its outputs. */
static Value *image_op(Graph *g, NodeSpec spec, Stored x, Value *third) {
    spec.kind = NODE_OP;
    spec.inputs = (Value *[]){x.table, x.rows, third};
    spec.input_count = spec.op == OP_HISTOGRAM ? 2 : 3;
    Value *y = node_add(g, &spec);
    /* Which rows a step takes changes nothing about each of them. */
    if (y) y->node->origins = x.origins | (third ? third->node->origins : 0);
    return y;
}

/* Levels */

static Value *histogram(Graph *g, Stored x, Shape images, int64_t bins, Value **totals) {
    const Shape shape = SHAPE(images.dims[0], bins, images.dims[3]);
    const NodeSpec spec = {
        .op = OP_HISTOGRAM, .shapes = (Shape[]){shape, shape}, .output_count = 2};
    Value *y = image_op(g, spec, x, NULL);
    const Shape spread = SHAPE(shape.dims[0], bins, 1, shape.dims[2]);
    if (totals) *totals = graph_reshape(g, y ? &y[1] : NULL, spread);
    return graph_reshape(g, y, spread);
}

Value *graph_histogram(Graph *g, Value *x, int64_t bins, Value **totals) {
    return histogram(g, stored(g, x, bins == BYTE_LEVELS), value_shape(x), bins, totals);
}

static Value *look_up(Graph *g, Stored x, Shape images, Value *values) {
    if (!x.table || !values) return NULL;
    const int64_t count = images.dims[0], *dims = values->layout.shape.dims;
    values = graph_dense(g, graph_broadcast(g, values, SHAPE(count, dims[1], 1, dims[3])));
    const Shape shape = SHAPE(count, shape_elements(images) / count);
    Value *y = image_op(g, (NodeSpec){.op = OP_LOOKUP, .shapes = &shape}, x,
                        graph_reshape(g, values, SHAPE(count, dims[1], dims[3])));
    return graph_reshape(g, y, images);
}

Value *graph_lookup(Graph *g, Value *x, Value *values) {
    Shape shape = value_shape(x);
    const Shape table = value_shape(values);
    if (shape.dims[0] < table.dims[0]) shape.dims[0] = table.dims[0];
    if (shape.dims[3] < table.dims[3]) shape.dims[3] = table.dims[3];
    x = graph_broadcast(g, x, shape);
    return look_up(g, stored(g, x, table.dims[1] == BYTE_LEVELS), shape, values);
}

/* The gather or lookup that made `x` from bytes, or NULL. */
static const Node *byte_reader(const Value *x) {
    const Node *gather = made_by(x, OP_GATHER), *lookup = made_by(x, OP_LOOKUP);
    if (!has_bytes(lookup)) return has_bytes(gather) ? gather : NULL;
    const int64_t channels = value_shape(lookup->inputs[2]).dims[2];
    return channels == 1 || channels == value_shape(x).dims[3] ? lookup : NULL;
}

Value *image_levels(Graph *g, Value *x) {
    const Node *reader = byte_reader(x);
    if (!reader) return x;
    if (reader->op == OP_GATHER)
        return graph_cast(g, graph_index(g, SHAPE(1, BYTE_LEVELS, 1, 1), 1), DTYPE_F32);
    const Shape shape = value_shape(reader->inputs[2]);
    return graph_reshape(g, reader->inputs[2], SHAPE(shape.dims[0], BYTE_LEVELS, 1, shape.dims[2]));
}

Value *image_with_levels(Graph *g, Value *x, Value *levels) {
    const Node *reader = byte_reader(x);
    return reader ? look_up(g, stored_by(reader), value_shape(x), levels) : levels;
}

/* A pixel's few channels would fill no vector, so runs of pixels are folded onto each other first.
 * A run that fits a tile keeps the reading in order. */
static Value *reduce_pixels(Graph *g, ReduceKind kind, Value *x) {
    enum { RUN_ELEMENTS = 512 };
    if (!x) return NULL;
    const Shape shape = value_shape(x);
    const int64_t pixels = shape.dims[1] * shape.dims[2];
    int64_t run = max_i64(RUN_ELEMENTS / shape.dims[3], 1);
    while (pixels % run) run--;
    x = graph_reshape(g, x, SHAPE(shape.dims[0], pixels / run, run, shape.dims[3]));
    return graph_reduce(g, kind, graph_reduce(g, kind, x, 1 << 1, true), 1 << 2, true);
}

Value *image_reduce(Graph *g, ReduceKind kind, Value *x) {
    const Node *reader = byte_reader(x);
    if (!reader) return reduce_pixels(g, kind, x);
    Value *counts = histogram(g, stored_by(reader), value_shape(x), BYTE_LEVELS, NULL);
    Value *levels = image_levels(g, x);
    Value *absent = graph_scalar(g, kind == REDUCE_MIN ? INFINITY : -INFINITY);
    Value *terms = kind == REDUCE_SUM ? graph_multiply(g, counts, levels)
                                      : graph_map3(g, FN_WHERE, counts, levels, absent);
    return graph_reduce(g, kind, terms, 1 << 1, true);
}

/* Resampling */

/* `first` applied to the places that `second` gives. */
static Value *compose_maps(Graph *g, Value *first, Value *second) {
    const Shape flat = value_shape(first), square = SHAPE(flat.dims[0], 2, 3);
    first = graph_reshape(g, first, square);
    second = graph_reshape(g, second, square);
    Value *sum =
        graph_multiply(g, first, graph_constant(g, DTYPE_F32, SHAPE(3), (float[]){0, 0, 1}));
    for (int i = 0; i < 2; i++)
        sum = graph_add(g, sum,
                        graph_multiply(g, graph_slice(g, first, 2, i, 1, 1),
                                       graph_slice(g, second, 1, i, 1, 1)));
    return graph_reshape(g, sum, flat);
}

/* `image_tap` as nodes, for one coordinate of the maps. Both results are (N, H', W', 1). */
static Value *tap_of(Graph *g, const Warp *warp, int coordinate, int64_t size, int tap,
                     Value **share) {
    const int64_t count = value_shape(warp->maps).dims[0];
    const ImageAxis axis = image_axis((int32_t)size, warp->edge);
    Value *maps = graph_reshape(g, warp->maps, SHAPE(count, 1, 1, 6));
    Value *place = graph_slice(g, maps, 3, 3 * coordinate + 2, 1, 1);
    for (int i = 0; i < 2; i++) {
        Value *along = graph_index(g, SHAPE(warp->height, warp->width, 1), 1 - i);
        Value *slope = graph_slice(g, maps, 3, 3 * coordinate + i, 1, 1);
        place = graph_add(g, place, graph_multiply(g, slope, along));
    }
    if (!warp->bilinear) {
        Value *half = graph_scale(g, graph_map1(g, FN_SIGN, place), 0.5);
        place = graph_cast(g, graph_cast(g, graph_add(g, place, half), DTYPE_I32), DTYPE_F32);
    }
    Value *pixel = graph_shift(g, graph_map1(g, FN_FLOOR, place), tap);
    Value *distance = graph_map1(g, FN_ABS, graph_subtract(g, place, pixel));
    Value *inside =
        graph_multiply(g, graph_map2(g, FN_LESS_EQUAL, graph_scalar(g, axis.least), pixel),
                       graph_map2(g, FN_LESS_EQUAL, pixel, graph_scalar(g, axis.most)));
    *share = graph_multiply(g, inside, graph_subtract(g, graph_scalar(g, 1), distance));
    Value *turns =
        graph_map1(g, FN_FLOOR, graph_scale(g, graph_shift(g, pixel, 0.5), axis.frequency));
    pixel = graph_subtract(g, pixel, graph_scale(g, turns, axis.period));
    pixel =
        graph_map2(g, FN_MINIMUM, pixel, graph_subtract(g, graph_scalar(g, axis.mirror), pixel));
    pixel = graph_map2(g, FN_INT_MAXIMUM, pixel, graph_integer(g, 0));
    return graph_map2(g, FN_INT_MINIMUM, pixel, graph_integer(g, axis.last));
}

static Value *count_on(Graph *g, Value *outer, int64_t size, Value *inner) {
    return graph_map2(g, FN_INT_ADD, inner,
                      graph_map2(g, FN_INT_MULTIPLY, outer, graph_integer(g, (int32_t)size)));
}

/* The op has no gradient, since it is nearly always the data that is resampled. This has. */
static Value *warp_by_taking(Graph *g, Value *x, const Warp *warp) {
    const Shape from = value_shape(x);
    const int64_t *dims = from.dims;
    Value *pixels = graph_reshape(g, x, SHAPE(dims[0] * dims[1] * dims[2], dims[3]));
    Value *image = graph_index(g, SHAPE(dims[0], 1, 1, 1), 0);
    const double fill = warp->edge == EDGE_CONSTANT ? warp->fill : 0;
    Value *y = graph_scalar(g, fill);
    for (int k = 0; k < (warp->bilinear ? 4 : 1); k++) {
        Value *across, *column = tap_of(g, warp, 0, dims[2], k % 2, &across);
        Value *down, *row = tap_of(g, warp, 1, dims[1], k / 2, &down);
        Value *ids = count_on(g, count_on(g, image, dims[1], row), dims[2], column);
        Value *taken =
            graph_take(g, pixels, graph_reshape(g, ids, SHAPE(dims[0], warp->height, warp->width)));
        y = graph_add(
            g, y, graph_multiply(g, graph_multiply(g, across, down), graph_shift(g, taken, -fill)));
    }
    return y;
}

Value *graph_warp(Graph *g, Value *x, Warp warp) {
    if (!x || !warp.maps) return NULL;
    if (value_is_trained(x)) return warp_by_taking(g, x, &warp);
    const Shape from = value_shape(x);
    const Shape shape = SHAPE(from.dims[0], warp.height, warp.width, from.dims[3]);
    WarpAttributes with = {(int32_t)from.dims[1], (int32_t)from.dims[2], warp.edge, warp.bilinear,
                           warp.edge == EDGE_CONSTANT ? warp.fill : 0};
    const Node *earlier = warp.composes ? made_by(x, OP_WARP) : NULL;
    const WarpAttributes *was = earlier ? earlier->attributes : NULL;
    const bool composes = was && shape_equal(value_shape(earlier->outputs), from) &&
                          (was->edge == EDGE_UNREACHED || with.edge == EDGE_UNREACHED ||
                           (was->edge == with.edge && was->fill == with.fill));
    if (composes) {
        const WarpAttributes *edged = with.edge == EDGE_UNREACHED ? was : &with;
        with = (WarpAttributes){was->height, was->width, edged->edge,
                                was->bilinear || with.bilinear, edged->fill};
        warp.maps = compose_maps(g, earlier->inputs[2], warp.maps);
    }
    return image_op(g, (NodeSpec){.op = OP_WARP, .attributes = &with, .shapes = &shape},
                    composes ? stored_by(earlier) : stored(g, x, true), graph_dense(g, warp.maps));
}
