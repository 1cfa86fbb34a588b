#include "engine/step/augment.h"

#include "engine/keras/forward.h"

/* The one input of that rank, or -1 if there is none, or -2 if there are several. */
static int find_input(const Tensor *inputs, int count, int rank) {
    int found = -1;
    for (int i = 0; i < count; i++)
        if (value_shape(inputs[i].value).rank == rank) found = found == -1 ? i : -2;
    return found;
}

void augment_inputs(Model *model, Lowering *lowering, Tensor *inputs, int count, bool training) {
    Graph *g = lowering->g;
    if (!model->augmenter || !model->augmenter->network) return;
    int place = find_input(inputs, count, 4);
    const bool grey = place == -1; /* such images often come without an axis for the channel */
    if (grey) place = find_input(inputs, count, 3);
    if (place < 0 && !lowering->problems->total)
        problems_add(lowering->problems, "", "augment",
                     "needs exactly one input of shape (rows, height, width, channels), and the "
                     "data has %s",
                     place == -1 ? "none" : "several");
    Tensor x = {.value = place < 0 ? NULL : mask_expand(g, inputs[place].value, 4)};
    lowering->mixes_labels = true;
    const Tensor *y = layers_forward(model, lowering, model->augmenter, &x, training);
    lowering->mixes_labels = false;
    if (place < 0) return;

    if (lowering->mix_count && count > 1)
        problems_add(lowering->problems, "", "augment",
                     "MixUp and CutMix need a model whose only input is the images");
    Value *images = graph_cast(g, y ? y->value : NULL, DTYPE_F32);
    const Shape shape = value_shape(images);
    if (grey && shape.rank == 4 && shape.dims[3] == 1)
        images = graph_reshape(g, images, SHAPE(shape.dims[0], shape.dims[1], shape.dims[2]));
    inputs[place].value = images;
    lowering_take_error(lowering, "", "augment", lowering->problems->total > 0);
}

Value *augment_mix(const Lowering *lowering, Value *x) {
    Graph *g = lowering->g;
    const Shape shape = value_shape(x);
    if (lowering->mix_count && shape.rank > 2)
        return graph_fail(g, "MixUp and CutMix mix a label for each image, and not one of shape %s",
                          batch_text(shape).text);
    for (int i = 0; i < lowering->mix_count; i++) {
        const Mix *mix = &lowering->mixes[i];
        x = graph_cast(g, x, DTYPE_F32);
        Value *other = graph_take(g, x, mix->partners);
        x = graph_add(
            g, other,
            graph_multiply(g, mask_expand(g, mix->own, shape.rank), graph_subtract(g, x, other)));
    }
    return x;
}

Value *augment_choose(const Lowering *lowering, Value *labels) {
    Graph *g = lowering->g;
    for (int i = 0; i < lowering->mix_count; i++) {
        const Mix *mix = &lowering->mixes[i];
        Value *lesser = graph_map2(g, FN_LESS, mix->own, graph_scalar(g, 0.5));
        labels = graph_map3(g, FN_INT_WHERE, mask_expand(g, lesser, value_shape(labels).rank),
                            graph_take(g, labels, mix->partners), labels);
    }
    return labels;
}

static Value *one_hot(Lowering *lowering, Value *labels, int classes) {
    Graph *g = lowering->g;
    labels = graph_reshape(g, labels, SHAPE(value_shape(labels).dims[0], 1));
    Value *hot = graph_map2(g, FN_EQUAL, labels, graph_index(g, SHAPE(classes), 0));
    Value *found = graph_reduce(g, REDUCE_MAX, hot, 1 << 1, false);
    lowering_add_fault(lowering, graph_subtract(g, graph_scalar(g, 1), found),
                       "a label is out of range: there are %d classes, numbered from 0 to %d",
                       classes, classes - 1);
    return hot;
}

Value *augment_labels(const Model *model, Lowering *lowering, const Batch *batch) {
    Graph *g = lowering->g;
    if (batch->y_count != 1)
        return graph_fail(g, "the data needs one column of labels (y), and has %d", batch->y_count);
    Value *labels = batch->y->value;
    const Shape shape = value_shape(labels);
    const bool one_each = shape_elements(shape) == shape.dims[0];
    int classes = model->augment.class_count;
    if (classes && !one_each)
        return graph_fail(g, "class_count is for class numbers, and the labels have shape %s",
                          batch_text(shape).text);
    if (!classes && lowering->mix_count && one_each && value_dtype(labels) == DTYPE_I32) {
        classes = batch->classes;
        if (!classes)
            return graph_fail(g,
                              "class numbers are mixed as one-hot labels, which needs class_count");
    }
    return augment_mix(lowering, classes ? one_hot(lowering, labels, classes) : labels);
}
