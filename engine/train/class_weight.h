/* Keras's `class_weight`, as sample weights that a step works out from its targets. */
#ifndef ENGINE_TRAIN_CLASS_WEIGHT_H
#define ENGINE_TRAIN_CLASS_WEIGHT_H

#include "engine/step/step.h"
#include "engine/train/options.h"

/* Gives the batch its weights, which go in `arena`. */
MUST_CHECK Status class_weight_apply(Numbers class_weight, Graph *g, Arena *arena, Batch *batch);

#endif
