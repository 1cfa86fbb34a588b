/* The innermost step of every matrix product: rows of `a` times one panel of `b`, a few rows at a
 * time with their sums in registers. `a` is read where it lies, one element at a time, so it may be
 * strided, transposed, or the windows of a convolution. */
#ifndef KERNELS_CPU_VECTOR_PRODUCT_H
#define KERNELS_CPU_VECTOR_PRODUCT_H

#include "kernels/cpu/vector/vector.h"

/* As large as the registers allow: there are 32 with AVX-512, and otherwise 16. */
enum {
    PRODUCT_ROWS = 6,
    NARROW_ROWS = 8, /* for one vector of columns, where fewer sums would wait for each other */
    PANEL_VECTORS = LANES == 16 ? 4 : 2,
    PANEL = PANEL_VECTORS * LANES, /* columns */
};

/* Memory that is needed soon. A product is bound by arithmetic, so with each k it asks for the next
 * cache line, and they arrive meanwhile. Each of `groups` groups of rows
 * starts `jump` bytes after the one before. It may overshoot, since nothing is read. */
typedef struct {
    uintptr_t next;
    int64_t jump, groups;
} Ahead;

/* For floats in a row, and products whose depth is about `depth`. */
INLINE Ahead ahead_along(const float *first, int64_t count, int64_t depth) {
    const int64_t jump = depth * CACHE_LINE;
    return (Ahead){(uintptr_t)first, jump, ceil_div(count * (int64_t)sizeof *first, jump)};
}

/* c[r * c_row + j] = activation(start + the sum over s and k of
 *                               a[r * a_row + s * a_jump + k * a_step] * b[s * b_jump + k * b_step
 * + j])
 *
 * s counts `segments`, and k counts `depth`. The start is the bias, c's old value, both or 0. */
typedef struct {
    int64_t rows, segments, depth; /* the depth is at least 1 */
    int columns;                   /* at most PANEL */
    const float *a;
    int64_t a_row, a_jump, a_step;
    const float *b; /* its rows are read in whole vectors, past `columns` if need be */
    int64_t b_jump, b_step;
    float *c;
    int64_t c_row;
    bool accumulate;   /* whether c's old value takes part */
    const float *bias; /* may be NULL */
    float relu_cap;
    Ahead *ahead; /* the product moves them on, and does each after the one before */
    int ahead_count;
} Product;

#define product_run PER_ISA(product_run)
#define panel_pack PER_ISA(panel_pack)

void product_run(const Product *product);

/* Copies `b` to rows that are padded with zeros to whole vectors, and gives their length. */
int64_t panel_pack(float *panel, Matrix b, int64_t rows, int columns);

/* How many of a matrix's `columns` are in the panel that starts at `first`. */
INLINE int panel_columns(int64_t columns, int64_t first) {
    return (int)min_i64(PANEL, columns - first);
}

#endif
