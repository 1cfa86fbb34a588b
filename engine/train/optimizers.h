/* The optimizer's part of a step. A new optimizer is a function and a line in the table of
 * optimizers.c, and its rule in kernels/math/update.h. */
#ifndef ENGINE_TRAIN_OPTIMIZERS_H
#define ENGINE_TRAIN_OPTIMIZERS_H

#include "engine/keras/network.h"

/* Reads `compile`'s optimizer, and adds the gradients of `loss` and the update of every trainable
 * weight. Where `loss` is NULL it only checks the config. */
void optimizer_build(const Model *model, Lowering *lowering, Config *compile, Value *loss);

extern const Catalog optimizer_catalog;

#endif
