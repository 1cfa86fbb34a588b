/* Learning-rate schedules, as graph nodes on the optimizer's count of steps. A new one is a
 * function and a line in the table of schedules.c. */
#ifndef ENGINE_STEP_SCHEDULES_H
#define ENGINE_STEP_SCHEDULES_H

#include "engine/keras/config.h"

/* Reads the schedule in the optimizer's `learning_rate`, and gives its rate after `steps`, an I32
 * scalar. Where that is NULL it only checks the config. */
Value *schedule_build(Graph *g, Config *optimizer, Value *steps);

extern const Catalog schedule_catalog;

#endif
