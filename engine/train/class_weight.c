#include "engine/train/class_weight.h"

#include <math.h>

/* Each sample's class, with an axis of size 1 after the samples' own. */
static Value *classes_of(Graph *g, Value *target) {
    const Shape shape = value_shape(target);
    target = graph_cast(g, target, DTYPE_F32);
    if (shape.rank == 1) return graph_reshape(g, target, SHAPE(shape.dims[0], 1));
    if (shape.dims[shape.rank - 1] == 1) return target;
    return graph_reduce(g, REDUCE_ARGMAX, target, 1U << (shape.rank - 1), true);
}

/* Every sample is compared with every listed class, which costs no more than the loss does, and
 * lets a class have any number. */
Status class_weight_apply(Numbers class_weight, Graph *g, Arena *arena, Batch *batch) {
    if (batch->weight_count) return INVALID("give class_weight or sample_weight, not both");
    if (batch->y_count != 1)
        return INVALID("class_weight needs exactly one target, and the data has %d",
                       batch->y_count);
    const int count = class_weight.count / 2;
    float *classes = ARENA_NEW(arena, float, count), *weights = ARENA_NEW(arena, float, count);
    float *reaches = ARENA_NEW(arena, float, count);
    NamedValue *result = ARENA_NEW(arena, NamedValue, 1);
    if (!classes || !weights || !reaches || !result) return status_out_of_memory();
    const double *pair = class_weight.items;
    for (int i = 0; i < count; i++, pair += 2) {
        classes[i] = (float)pair[0];
        weights[i] = (float)pair[1];
        /* Targets are rounded, and a half goes to the even class. */
        reaches[i] = fmod(pair[0], 2) == 0 ? nextafterf(0.5F, 1) : 0.5F;
    }

    Value *own = classes_of(g, batch->y[0].value);
    if (!own) return graph_take_status(g);
    const unsigned last = 1U << (value_shape(own).rank - 1);
    Value *distance = graph_map1(
        g, FN_ABS, graph_subtract(g, own, graph_constant(g, DTYPE_F32, SHAPE(count), classes)));
    Value *matches =
        graph_map2(g, FN_LESS, distance, graph_constant(g, DTYPE_F32, SHAPE(count), reaches));
    Value *matched =
        graph_multiply(g, matches, graph_constant(g, DTYPE_F32, SHAPE(count), weights));
    *result = (NamedValue){
        "", graph_map3(g, FN_WHERE, graph_reduce(g, REDUCE_MAX, matches, last, false),
                       graph_reduce(g, REDUCE_SUM, matched, last, false), graph_scalar(g, 1))};
    batch->weights = result;
    batch->weight_count = 1;
    return status_context(graph_take_status(g), "class_weight");
}
