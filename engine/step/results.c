/* What the host takes from a step. */
#include <inttypes.h>
#include <string.h>

#include "engine/step/step.h"

Status step_keep_outputs(const Step *step, Graph *g, int64_t size, int64_t rows, Arena *arena,
                         HostTensor **outputs) {
    *outputs = ARENA_NEW(arena, HostTensor, step->output_count);
    if (!*outputs) return status_out_of_memory();
    for (int i = 0; i < step->output_count; i++) {
        const NamedValue *output = &step->outputs[i];
        Shape shape = value_shape(output->value);
        if (shape.rank == 0 || shape.dims[0] != size)
            return INVALID("output \"%s\" does not have a row for each row of the input: its shape "
                           "is %s",
                           output->name, shape_text(shape).text);
        shape.dims[0] = rows;
        (*outputs)[i] = (HostTensor){output->name, value_dtype(output->value), shape, NULL};
        graph_output(g, output->value);
    }
    return OK;
}

Status step_check_outputs(const Step *step, const HostTensor *outputs, const HostTensor *others) {
    for (int i = 0; i < step->output_count; i++) {
        Shape shape = others[i].shape;
        shape.dims[0] = outputs[i].shape.dims[0];
        if (!shape_equal(outputs[i].shape, shape))
            return INVALID("the rows of output \"%s\" change their shape with the size of the "
                           "batch, so choose a batch_size that divides the number of rows",
                           outputs[i].name);
    }
    return OK;
}

Status step_check_faults(const Step *step, const char *reports, int64_t first_row) {
    for (const Fault *f = step->faults; f < step->faults + step->fault_count; f++) {
        int32_t row;
        memcpy(&row, reports + f->row->offset, sizeof row);
        if (row != INT32_MAX) return INVALID("row %" PRId64 ": %s", first_row + row, f->message);
    }
    return OK;
}
