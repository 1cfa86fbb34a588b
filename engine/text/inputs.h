/* Finds a model's inputs in a dataset. Any thread may call. */
#ifndef ENGINE_TEXT_INPUTS_H
#define ENGINE_TEXT_INPUTS_H

#include "engine/keras/model.h"

/* A tensor of the dataset, or one column of a table that is stored as a matrix. */
typedef struct {
    HostTensor tensor;
    int64_t stride; /* from one element to the next: 1, or that matrix's width */
} Input;

static inline int64_t input_row_elements(const Input *input) {
    return shape_elements(input->tensor.shape) / input->tensor.shape.dims[0];
}

/* Whether the data is such a matrix, and the model takes its columns one by one. */
bool inputs_are_columns(const Model *model, const Dataset *data);

/* Gives one for each input of a model that has layers, with strings where it takes strings. */
MUST_CHECK Status inputs_match(const Model *model, const Dataset *data, Arena *arena,
                               Input **inputs);

#endif
