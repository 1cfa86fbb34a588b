/* The recurrent ops' part of `reference_run`. */
#ifndef TESTS_REFERENCE_RECURRENT_H
#define TESTS_REFERENCE_RECURRENT_H

#include "kernels/ops.h"

void reference_recurrent(const OpSpec *spec, double *const *inputs, double *const *outputs);
void reference_recurrent_grad(const OpSpec *spec, double *const *inputs, double *const *outputs);

#endif
