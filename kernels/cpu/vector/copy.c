/* Copies that broadcast, transpose or gather. */
#include "kernels/cpu/vector/vector.h"

INLINE void transpose_block(Lane *to, int64_t to_stride, const Lane *from, int64_t from_stride,
                            int rows, int columns) {
    Vec block[LANES];
    FOR_UNROLLED (i, LANES) {
        block[i] = i < columns ? vec_load_first(from + i * from_stride, rows) : (Vec){0};
    }
    vec_transpose(block);
    FOR_UNROLLED (i, LANES) {
        if (i < rows) vec_store_first(to + i * to_stride, block[i], columns);
    }
}

static void transpose(Lane *to, int64_t to_stride, const Lane *from, int64_t from_stride,
                      int64_t rows, int64_t columns) {
    for (int64_t c = 0; c < columns; c += LANES) {
        for (int64_t r = 0; r < rows; r += LANES) {
            Lane *y = to + r * to_stride + c;
            const Lane *x = from + c * from_stride + r;
            const int height = vec_count(rows - r), width = vec_count(columns - c);
            if (height == LANES && width == LANES)
                transpose_block(y, to_stride, x, from_stride, LANES, LANES);
            else
                transpose_block(y, to_stride, x, from_stride, height, width);
        }
    }
}

void matrix_copy(void *to, int64_t to_stride, Matrix from, int64_t rows, int64_t columns) {
    const int64_t step = from.column_stride, whole = columns / LANES * LANES;
    const int rest = (int)(columns - whole);
    if (from.row_stride == 1 && step != 0 && step != 1 && 4 * rows >= LANES) {
        transpose(to, to_stride, from.first, step, rows, columns);
        return;
    }
    for (int64_t r = 0; r < rows; r++) {
        const Lane *x = (const Lane *)from.first + r * from.row_stride;
        Lane *y = (Lane *)to + r * to_stride;
        if (step == 1) {
            for (int64_t c = 0; c < whole; c += LANES) vec_store(y + c, vec_load(x + c));
            if (rest) vec_store_first(y + whole, vec_load_first(x + whole, rest), rest);
        } else if (step == 0) {
            const Vec same = (Vec)vec_splat_int(x->i);
            for (int64_t c = 0; c < whole; c += LANES) vec_store(y + c, same);
            if (rest) vec_store_first(y + whole, same, rest);
        } else {
            for (int64_t c = 0; c < columns; c++) y[c] = x[c * step];
        }
    }
}
