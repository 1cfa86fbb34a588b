/* The layers that a job puts between its data and its model, and what they do to the labels. */
#ifndef ENGINE_STEP_AUGMENT_H
#define ENGINE_STEP_AUGMENT_H

#include "engine/layers/layer.h"
#include "engine/step/step.h"

/* Runs the model's augmentation, if it has any, on the one input that holds images. */
void augment_inputs(Model *model, Lowering *lowering, Tensor *inputs, int count, bool training);

/* `x`, which has a row for each image, mixed as the images were. */
Value *augment_mix(const Lowering *lowering, Value *x);
/* Of I32 `labels`, that of the image with the greater share. */
Value *augment_choose(const Lowering *lowering, Value *labels);

/* The labels that go with the images, for augmentation that runs alone. */
Value *augment_labels(const Model *model, Lowering *lowering, const Batch *batch);

#endif
