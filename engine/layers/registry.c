#include <string.h>

#include "engine/layers/layer.h"

/* Each is defined at the end of its file. */
#define FAMILIES(X)                                                                                \
    X(core_layers)                                                                                 \
    X(embedding_layers)                                                                            \
    X(activation_layers)                                                                           \
    X(convolution_layers)                                                                          \
    X(pooling_layers)                                                                              \
    X(normalization_layers)                                                                        \
    X(dropout_layers)                                                                              \
    X(recurrent_layers)                                                                            \
    X(reshaping_layers)                                                                            \
    X(merging_layers)                                                                              \
    X(preprocessing_layers)                                                                        \
    X(lookup_layers)                                                                               \
    X(geometry_layers)                                                                             \
    X(color_layers)                                                                                \
    X(effect_layers)                                                                               \
    X(attention_layers)                                                                            \
    X(convnext_layers)                                                                             \
    X(inception_layers)                                                                            \
    X(elementwise_operations)                                                                      \
    X(nn_operations)                                                                               \
    X(reducing_operations)                                                                         \
    X(product_operations)                                                                          \
    X(shape_operations)                                                                            \
    X(indexing_operations)

#define X(name) extern const LayerFamily name;
FAMILIES(X)
#undef X

const LayerFamily *layer_family(int number) {
#define X(name) &(name),
    static const LayerFamily *const families[] = {FAMILIES(X)};
#undef X
    return number < COUNT_OF(families) ? families[number] : NULL;
}

const LayerClass *layer_find(const char *name, bool operation, const LayerFamily **family) {
    for (int i = 0; (*family = layer_family(i)); i++) {
        if ((strstr((*family)->module, "keras.src.ops") != NULL) != operation) continue;
        for (int k = 0; k < (*family)->count; k++)
            if (strcmp((*family)->classes[k].name, name) == 0) return &(*family)->classes[k];
    }
    return NULL;
}
