/* Jobs of a model with stateful layers, where each row of a batch goes on from the state that the
 * same row of the batch before left. That state is in the variables with ROLE_CARRIED. */
#ifndef ENGINE_RUNTIME_STATEFUL_H
#define ENGINE_RUNTIME_STATEFUL_H

#include "engine/runtime/instance.h"

bool stateful_has_state(const StateTable *table);

/* Sets the state to zeros. */
MUST_CHECK Status stateful_reset(const StateTable *table, Instance *instance);

#endif
