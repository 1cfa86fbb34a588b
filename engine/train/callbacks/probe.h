/* Values that a step works out and does not keep, computed again by a small plan with memory of its
 * own. The job's state stays as it is. For the thread that has entered the instance's stream. */
#ifndef ENGINE_TRAIN_CALLBACKS_PROBE_H
#define ENGINE_TRAIN_CALLBACKS_PROBE_H

#include "engine/train/pass.h"

/* The rate of the step's schedule after so many of the optimizer's steps. */
MUST_CHECK Status probe_schedule(Instance *instance, const Step *step, int32_t steps, float *rate);

/* The first few images of the pass's next batch, as its step will augment them: F32, with rows,
 * height, width and channels. Their data is NULL if they have more channels than a picture. */
MUST_CHECK Status probe_images(Instance *instance, Pass *pass, Model *model, StateTable *state,
                               Arena *arena, HostTensor *images);

#endif
