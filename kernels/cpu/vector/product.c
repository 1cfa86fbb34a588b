#include "kernels/cpu/vector/product.h"

typedef Vec Sums[NARROW_ROWS][PANEL_VECTORS];

/* What the next group of rows asks for. */
INLINE Ahead take_ahead(const Product *p) {
    for (Ahead *a = p->ahead; a < p->ahead + p->ahead_count; a++) {
        if (a->groups <= 0) continue;
        const Ahead taken = *a;
        a->next += (uintptr_t)a->jump;
        a->groups--;
        return taken;
    }
    return (Ahead){0};
}

INLINE void add_products(const Product *p, const float *a, Sums sums, int rows, int vectors,
                         bool fetch, Ahead ahead) {
    const int64_t a_row = p->a_row, a_step = p->a_step, b_step = p->b_step;
    for (int64_t s = 0; s < p->segments; s++) {
        const float *from = a + s * p->a_jump, *b = p->b + s * p->b_jump;
        int64_t left = p->depth;
        do {
            Vec across[PANEL_VECTORS];
            FOR_UNROLLED (v, vectors) across[v] = vec_load(b + v * LANES);
            FOR_UNROLLED (r, rows) {
                const Vec down = vec_splat(from[r * a_row]);
                FOR_UNROLLED (v, vectors) sums[r][v] = vec_fma(down, across[v], sums[r][v]);
            }
            if (fetch) __builtin_prefetch((const void *)ahead.next, 0, 2);
            ahead.next += CACHE_LINE;
            from += a_step;
            b += b_step;
        } while (--left);
    }
}

/* `last` is the number of columns in the last vector. */
INLINE void store_sums(float *c, int64_t c_row, Sums sums, int rows, int vectors, int last) {
    FOR_UNROLLED (r, rows)
        FOR_UNROLLED (v, vectors) {
            vec_store_first(c + r * c_row + v * LANES, sums[r][v], v == vectors - 1 ? last : LANES);
        }
}

/* Does the rows from `begin` to `end`, `rows` at a time. */
INLINE void multiply(const Product *p, int64_t begin, int64_t end, int rows, int vectors) {
    const int last = p->columns - (vectors - 1) * LANES;
    for (int64_t row = begin; row < end; row += rows) {
        float *c = p->c + row * p->c_row;
        Sums sums;
        FOR_UNROLLED (v, vectors) {
            const int n = v == vectors - 1 ? last : LANES;
            const Vec start = p->bias ? vec_load_first(p->bias + v * LANES, n) : (Vec){0};
            FOR_UNROLLED (r, rows) sums[r][v] = start;
        }
        const Ahead ahead = take_ahead(p);
        if (ahead.groups)
            add_products(p, p->a + row * p->a_row, sums, rows, vectors, true, ahead);
        else
            add_products(p, p->a + row * p->a_row, sums, rows, vectors, false, ahead);
        if (p->accumulate)
            FOR_UNROLLED (r, rows)
                FOR_UNROLLED (v, vectors) {
                    sums[r][v] += vec_load_first(c + r * p->c_row + v * LANES,
                                                 v == vectors - 1 ? last : LANES);
                }
        if (p->relu_cap != 0)
            FOR_UNROLLED (r, rows)
                FOR_UNROLLED (v, vectors) {
                    sums[r][v] = vec_activate(sums[r][v], p->relu_cap);
                }
        if (last == LANES)
            store_sums(c, p->c_row, sums, rows, vectors, LANES);
        else
            store_sums(c, p->c_row, sums, rows, vectors, last);
    }
}

#define EACH_HEIGHT(X, vectors)                                                                    \
    X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors)
#if LANES == 16
#define EACH_SIZE(X)                                                                               \
    EACH_HEIGHT(X, 1) X(7, 1) X(8, 1) EACH_HEIGHT(X, 2) EACH_HEIGHT(X, 3) EACH_HEIGHT(X, 4)
#else
#define EACH_SIZE(X) EACH_HEIGHT(X, 1) X(7, 1) X(8, 1) EACH_HEIGHT(X, 2)
#endif

typedef void Multiplier(const Product *p, int64_t begin, int64_t end);

#define X(rows, vectors)                                                                           \
    static void multiply_##rows##_##vectors(const Product *p, int64_t begin, int64_t end) {        \
        multiply(p, begin, end, rows, vectors);                                                    \
    }
EACH_SIZE(X)
#undef X

#define X(rows, vectors) [(vectors) - 1][(rows) - 1] = multiply_##rows##_##vectors,
static Multiplier *const multipliers[PANEL_VECTORS][NARROW_ROWS] = {EACH_SIZE(X)};
#undef X

INLINE void run_groups(const Product *p, int64_t most) {
    Multiplier *const *by_height = multipliers[(p->columns - 1) / LANES];
    /* Too few rows leave the multipliers idle, so a small remainder shares with the group before.
     */
    int64_t rest = p->rows % most;
    if (rest && rest <= most / 2 && p->rows > most) rest += most;
    const int64_t whole = p->rows - rest, half = rest > most ? rest / 2 : 0;
    if (whole) by_height[most - 1](p, 0, whole);
    if (half) by_height[half - 1](p, whole, whole + half);
    if (rest) by_height[rest - half - 1](p, whole + half, p->rows);
}

void product_run(const Product *p) {
    if (p->columns <= LANES)
        run_groups(p, NARROW_ROWS);
    else
        run_groups(p, PRODUCT_ROWS);
}

int64_t panel_pack(float *panel, Matrix b, int64_t rows, int columns) {
    const int64_t width = round_up(columns, LANES);
    for (int64_t r = 1; width != columns && r <= rows; r++)
        vec_store(panel + r * width - LANES, (Vec){0});
    matrix_copy(panel, width, b, rows, columns);
    return width;
}
