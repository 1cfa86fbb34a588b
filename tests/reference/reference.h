/* Every op of kernels/ops.h in plain loops and double precision: the oracle for the back ends. It
 * shares no formula with them but the random hashes. */
#ifndef TESTS_REFERENCE_REFERENCE_H
#define TESTS_REFERENCE_REFERENCE_H

#include "kernels/ops.h"

/* An operand has a double for each element, whatever its dtype. Each pointer is to a first element,
 * and the layout's strides lead to the others. An INDEX input is not read. Outputs that the op
 * updates in place hold their old values. */
void reference_run(const OpSpec *spec, double *const *inputs, double *const *outputs);

/* One pointwise function, other than FN_LOAD and FN_CONSTANT. */
double reference_function(Fn fn, double a, double b, double c);

#endif
