/* Conversions between a check's doubles and an operand's own bytes. */
#ifndef KERNELS_CHECK_DATA_H
#define KERNELS_CHECK_DATA_H

#include "kernels/tensor.h"

/* The elements from an operand's lowest address to its highest, gaps included. */
typedef struct {
    int64_t before; /* how many lie below its first element */
    int64_t count;
} Span;

Span span_of(const Layout *layout);

void values_encode(DType dtype, const double *values, int64_t count, void *bytes);
void values_decode(DType dtype, const void *bytes, int64_t count, double *values);

#endif
