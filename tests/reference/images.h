/* The image ops' part of `reference_run`. */
#ifndef TESTS_REFERENCE_IMAGES_H
#define TESTS_REFERENCE_IMAGES_H

#include "kernels/ops.h"

void reference_warp(const OpSpec *spec, double *const *inputs, double *const *outputs);
void reference_histogram(const OpSpec *spec, double *const *inputs, double *const *outputs);
void reference_lookup(const OpSpec *spec, double *const *inputs, double *const *outputs);

#endif
