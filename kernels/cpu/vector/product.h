/* The innermost step of every matrix product: a few rows of `a` times a panel of `b`, with the sums
 * in registers. Rows of `a` are read where they lie, one element at a time, so they may be strided,
 * transposed, or the windows of a convolution. */
#ifndef KERNELS_CPU_VECTOR_PRODUCT_H
#define KERNELS_CPU_VECTOR_PRODUCT_H

#include "kernels/cpu/vector/vector.h"

/* As large as the registers allow: 32 with AVX-512, and otherwise 16. */
enum {
    PRODUCT_ROWS = 6,
    PANEL_VECTORS = LANES == 16 ? 4 : 2,
    PANEL = PANEL_VECTORS * LANES, /* columns */
};

/* c[r][j] = activation(start + the sum over s and k of a[r][s * a_jump + k * a_step] times
 * b[(s * depth + k) * b_step + j]), where the start is the bias, c's old value, or both. */
typedef struct {
    const float *a[PRODUCT_ROWS];
    float *c[PRODUCT_ROWS]; /* written in order, so they may overlap */
    int64_t segments, a_jump, depth, a_step;
    const float *b; /* its rows are read in whole vectors, past `columns` if need be */
    int64_t b_step;
    int columns;       /* at most PANEL */
    bool accumulate;   /* whether c's old value takes part */
    const float *bias; /* may be NULL */
    float relu_cap;
} Product;

#define product_run PER_ISA(product_run)
#define panel_pack PER_ISA(panel_pack)

void product_run(const Product *product, int rows);

/* Copies `b` to rows that are padded with zeros to whole vectors, and gives their length. */
int64_t panel_pack(float *panel, Matrix b, int64_t rows, int columns);

/* How many of the `remaining` rows to take next. Too few rows leave the multipliers idle, so the
 * last two products share what is left. */
INLINE int product_rows(int64_t remaining) {
    return (int)(remaining <= PRODUCT_ROWS      ? remaining
                 : remaining < 2 * PRODUCT_ROWS ? (remaining + 1) / 2
                                                : PRODUCT_ROWS);
}

#endif
