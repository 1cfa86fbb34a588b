#include "engine/graph/state.h"

#include <string.h>

#include "common/checked.h"
#include "kernels/device.h"

/* Reports lie close together, since the host reads them all after each execution. */
enum { REPORT_ALIGNMENT = 16 };

uint64_t variable_name_hash(const char *name) {
    uint64_t hash = 0xcbf29ce484222325U; /* FNV-1a */
    for (; *name; name++) hash = (hash ^ (unsigned char)*name) * 0x100000001b3U;
    return hash;
}

/* Where the name is, or would go. */
static Variable **slot_of(const StateTable *table, const char *name) {
    for (uint64_t i = variable_name_hash(name);; i++) {
        Variable **slot = &table->by_name[i % (uint64_t)table->by_name_size];
        if (!*slot || strcmp((*slot)->name, name) == 0) return slot;
    }
}

static Status make_room(StateTable *table) {
    if (2 * table->count < table->by_name_size) return OK;
    int size = 4 * table->count + 61;
    Variable **by_name = ARENA_NEW(&table->arena, Variable *, size);
    if (!by_name) return status_out_of_memory();
    table->by_name = by_name;
    table->by_name_size = size;
    for (int i = 0; i < table->count; i++)
        *slot_of(table, table->variables[i]->name) = table->variables[i];
    return OK;
}

Status shape_check(Shape shape) {
    int64_t bytes;
    for (int i = 0; i < shape.rank; i++)
        if (shape.dims[i] == 0)
            return INVALID("a tensor of shape %s would be empty", shape_text(shape).text);
    for (int i = 0; i < shape.rank; i++)
        if (shape.dims[i] < 0) return INVALID("a tensor would have a negative size on axis %d", i);
    if (!shape_checked_bytes(shape, DTYPE_U8, &bytes) || bytes > MAX_ELEMENTS)
        return status_new(STATUS_RESOURCE_EXHAUSTED,
                          "a tensor of shape %s is over the limit of %d elements",
                          shape_text(shape).text, MAX_ELEMENTS);
    return OK;
}

Status state_declare(StateTable *table, const Variable *wanted, const Variable **variable) {
    Status status = OK;
    TRY(shape_check(wanted->shape));
    TRY(make_room(table));
    Variable **slot = slot_of(table, wanted->name);
    if (!*slot) {
        Variable *added = arena_copy(&table->arena, wanted, sizeof *wanted);
        TRY(allocated(added));
        TRY(allocated(added->name = arena_printf(&table->arena, "%s", wanted->name)));
        if (wanted->label)
            TRY(allocated(added->label = arena_printf(&table->arena, "%s", wanted->label)));
        added->number = table->count;
        Variable **listed = ARENA_PUSH(&table->arena, table->variables, table->count);
        TRY(allocated(listed));
        *slot = *listed = added;

        bool report = added->role == ROLE_REPORT;
        int64_t *end = report ? &table->report_bytes : &table->bytes;
        added->offset = *end;
        *end += round_up(variable_bytes(added), report ? REPORT_ALIGNMENT : DEVICE_ALIGNMENT);
    }
    if (!shape_equal((*slot)->shape, wanted->shape))
        TRY(INVALID("%s has shape %s, and is now needed with shape %s", wanted->name,
                    shape_text((*slot)->shape).text, shape_text(wanted->shape).text));
    *variable = *slot;
done:
    return status;
}

const Variable *state_find(const StateTable *table, const char *name) {
    return table->by_name ? *slot_of(table, name) : NULL;
}

void state_clear(StateTable *table) {
    arena_clear(&table->arena);
    *table = (StateTable){0};
}

int64_t variable_bytes(const Variable *variable) {
    return shape_elements(variable->shape) * dtype_size(variable->dtype);
}
