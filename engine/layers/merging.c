/* Layers that take a list of tensors. */
#include "engine/layers/layer.h"

/* Keras lines shapes up by adding axes just after the batch's. */
static Value *with_rank(Graph *g, Value *x, int rank) {
    const Shape shape = value_shape(x);
    if (shape.rank == rank || shape.rank == 0) return x;
    Shape wider = {.rank = rank, .dims = {shape.dims[0]}};
    for (int i = 1; i < rank; i++) {
        const int axis = i - (rank - shape.rank);
        wider.dims[i] = axis > 0 ? shape.dims[axis] : 1;
    }
    return graph_reshape(g, x, wider);
}

/* Combines the inputs with the Fn in the variant. */
static Value *fold(Call *c) {
    Graph *g = c->g;
    if (c->input_count < 2) return graph_fail(g, "needs a list of two inputs or more");
    int rank = 0;
    for (int i = 0; i < c->input_count; i++) {
        rank = (int)max_i64(rank, value_shape(c->inputs[i].value).rank);
        if (c->inputs[i].mask) return graph_fail(g, "a masked input is not supported");
    }
    Value *y = with_rank(g, c->inputs[0].value, rank);
    for (int i = 1; i < c->input_count; i++)
        y = graph_map2(g, (Fn)c->variant, y, with_rank(g, c->inputs[i].value, rank));
    return y;
}

static const LayerClass classes[] = {
    {"Add", fold, 0, FN_ADD},
};

const LayerFamily merging_layers = LAYER_FAMILY("Merging", classes);
