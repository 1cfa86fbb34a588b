/* Values that a step works out and does not keep, computed again by a small plan with memory of its
 * own. The job's state stays as it is. For the thread that has entered the instance's stream. */
#ifndef ENGINE_TRAIN_PROBE_H
#define ENGINE_TRAIN_PROBE_H

#include "engine/train/instance.h"
#include "engine/train/step.h"

/* The rate of the step's schedule after so many of the optimizer's steps. */
MUST_CHECK Status probe_schedule(Instance *instance, const Step *step, int32_t steps, float *rate);

#endif
