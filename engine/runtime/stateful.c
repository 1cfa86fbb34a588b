#include "engine/runtime/stateful.h"

#include <stdlib.h>

bool stateful_has_state(const StateTable *table) {
    for (int i = 0; i < table->count; i++)
        if (table->variables[i]->role == ROLE_CARRIED) return true;
    return false;
}

Status stateful_reset(const StateTable *table, Instance *instance) {
    Status status = OK;
    for (int i = 0; !status && i < table->count; i++) {
        const Variable *variable = table->variables[i];
        if (variable->role != ROLE_CARRIED) continue;
        void *zeros = calloc(1, (size_t)variable_bytes(variable));
        status = zeros ? instance_write(instance, variable, zeros) : status_out_of_memory();
        free(zeros);
    }
    return status;
}
