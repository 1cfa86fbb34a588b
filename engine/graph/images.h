/* Builders for batches of images, which are F32 of shape (N, H, W, C).
 *
 * Where a batch comes straight from a dataset, these ops reach past the gather and read the dataset
 * itself. Where it comes from bytes, a change of colour that treats each element by itself needs to
 * be worked out only for the 256 levels that a byte has: take `image_levels`, change those, and
 * give them back to `image_with_levels`. However long a run of such changes is, it then takes one
 * pass over the pixels, from the stored bytes to the result. */
#ifndef ENGINE_GRAPH_IMAGES_H
#define ENGINE_GRAPH_IMAGES_H

#include "engine/graph/graph.h"

/* What each level has become so far, with a shape that broadcasts to (N, 256, 1, C); or else `x`
 * itself. */
Value *image_levels(Graph *g, Value *x);
Value *image_with_levels(Graph *g, Value *x, Value *levels);

/* Over each image and channel, to (N, 1, 1, C). */
Value *image_reduce(Graph *g, ReduceKind kind, Value *x);

/* OP_HISTOGRAM's outputs, as (N, bins, 1, C). */
Value *graph_histogram(Graph *g, Value *x, int64_t bins, Value **totals);
/* OP_LOOKUP, with `values` of shape (N, bins, 1, C or 1), to which x's last axis broadcasts. */
Value *graph_lookup(Graph *g, Value *x, Value *values);

typedef struct {
    Value *maps;           /* (N, 6), as for OP_WARP */
    int64_t height, width; /* of the result */
    Edge edge;
    bool bilinear;
    float fill;
    /* If `x` was just resampled with the same edge, whether to read that one's source instead. */
    bool composes;
} Warp;
Value *graph_warp(Graph *g, Value *x, Warp warp);

/* Whether a gradient may have to pass through `x`. */
bool value_is_trained(const Value *x);

/* For each of a dataset's `rows`, an I32 key to a stream of draws that is new in each epoch. */
Value *graph_row_keys(Graph *g, Value *rows, uint32_t salt);

#endif
