/* The optimizer's part of a step. optimizers.c reads its config, and update.c builds the update. A
 * new optimizer is a function and a line in the table of the first, and its rule in
 * kernels/math/update.h. */
#ifndef ENGINE_STEP_OPTIMIZERS_H
#define ENGINE_STEP_OPTIMIZERS_H

#include "engine/keras/network.h"
#include "engine/step/step.h"

/* An option that is 0 is off. */
typedef struct {
    UpdateAttributes update;
    /* In Keras's file, each weight's first `interleaved` slots stand together. Every further slot
     * follows as a run over all weights. */
    int interleaved;
    double first_slot; /* its value before the first update; the others start at 0 */

    double learning_rate;
    bool scheduled;
    double clip_norm, clip_global_norm, clip_value;
    int32_t accumulation_steps;
    bool averages;
    double average_momentum;
    int32_t overwrite_frequency;
    Config config;
} Optimizer;

/* Reads `compile`'s optimizer. Gives false if there is none that it knows. */
bool optimizer_read(Lowering *lowering, Config *compile, Optimizer *optimizer);

/* Adds the gradients of `loss` and the update of every trainable weight, and fills in the step's
 * `learning_rate` and `averages`. */
void optimizer_build(Optimizer *optimizer, const Model *model, Lowering *lowering, Value *loss,
                     Step *step);

extern const Catalog optimizer_catalog;

#endif
