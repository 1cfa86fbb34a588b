/* Searching a row list; see kernels/ops.h. */
#ifndef KERNELS_MATH_ROWS_H
#define KERNELS_MATH_ROWS_H

#include "kernels/math/inline.h"

/* How many of the ascending `rows` are below `row`. */
MATH_INLINE int64_t rows_below(const int32_t *rows, int64_t count, int64_t row) {
    int64_t low = 0;
    while (low < count) {
        const int64_t middle = low + (count - low) / 2;
        if (rows[middle] < row)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

/* The place that has the row's values, or -1. */
MATH_INLINE int64_t rows_find(const int32_t *rows, int64_t count, int64_t row) {
    const int64_t place = rows_below(rows, count, row);
    return place < count && rows[place] == row ? place : -1;
}

MATH_INLINE int rows_is_first(const int32_t *rows, int64_t place) {
    return place == 0 || rows[place - 1] != rows[place];
}

#endif
