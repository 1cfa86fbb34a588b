#include "kernels/cpu/vector/product.h"

INLINE void store_sums(const Product *p, Vec sums[PRODUCT_ROWS][PANEL_VECTORS], int rows,
                       int vectors) {
    const int last = p->columns - (vectors - 1) * LANES;
    const bool accumulate = p->accumulate;
    const float relu_cap = p->relu_cap;
    UNROLLED for (int r = 0; r < rows; r++) {
        float *c = p->c[r];
        UNROLLED for (int v = 0; v < vectors; v++, c += LANES) {
            const int n = v == vectors - 1 ? last : LANES;
            if (accumulate) sums[r][v] += vec_load_first(c, n);
            vec_store_first(c, vec_activate(sums[r][v], relu_cap), n);
        }
    }
}

INLINE void multiply(const Product *p, int rows, int vectors) {
    Vec sums[PRODUCT_ROWS][PANEL_VECTORS];
    UNROLLED for (int64_t v = 0; v < vectors; v++) {
        const int n = v == vectors - 1 ? p->columns - (int)v * LANES : LANES;
        const Vec start = p->bias ? vec_load_first(p->bias + v * LANES, n) : (Vec){0};
        UNROLLED for (int r = 0; r < rows; r++) sums[r][v] = start;
    }
    const float *b = p->b;
    const int64_t a_step = p->a_step, b_step = p->b_step;
    for (int64_t s = 0; s < p->segments; s++) {
        int64_t at = s * p->a_jump, left = p->depth;
        do {
            Vec across[PANEL_VECTORS];
            UNROLLED for (int64_t v = 0; v < vectors; v++) across[v] = vec_load(b + v * LANES);
            UNROLLED for (int r = 0; r < rows; r++) {
                const Vec a = vec_splat(p->a[r][at]);
                UNROLLED for (int v = 0; v < vectors; v++) {
                    sums[r][v] = vec_fma(a, across[v], sums[r][v]);
                }
            }
            at += a_step;
            b += b_step;
        } while (--left);
    }
    store_sums(p, sums, rows, vectors);
}

#define EACH_HEIGHT(X, vectors)                                                                    \
    X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors)
#if LANES == 16
#define EACH_SIZE(X) EACH_HEIGHT(X, 1) EACH_HEIGHT(X, 2) EACH_HEIGHT(X, 3) EACH_HEIGHT(X, 4)
#else
#define EACH_SIZE(X) EACH_HEIGHT(X, 1) EACH_HEIGHT(X, 2)
#endif

#define X(rows, vectors)                                                                           \
    static void multiply_##rows##_##vectors(const Product *p) {                                    \
        multiply(p, rows, vectors);                                                                \
    }
EACH_SIZE(X)
#undef X

#define X(rows, vectors) [(vectors) - 1][(rows) - 1] = multiply_##rows##_##vectors,
static void (*const multipliers[PANEL_VECTORS][PRODUCT_ROWS])(const Product *) = {EACH_SIZE(X)};
#undef X

void product_run(const Product *product, int rows) {
    multipliers[(product->columns - 1) / LANES][rows - 1](product);
}

int64_t panel_pack(float *panel, Matrix b, int64_t rows, int columns) {
    const int64_t width = round_up(columns, LANES);
    for (int64_t r = 1; width != columns && r <= rows; r++)
        vec_store(panel + r * width - LANES, (Vec){0});
    matrix_copy(panel, width, b, rows, columns);
    return width;
}
