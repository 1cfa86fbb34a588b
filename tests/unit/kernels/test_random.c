#include <stdbool.h>

#include "common/checked.h"
#include "kernels/math/random.h"
#include "tests/unit/support.h"

/* Pearson's statistic must lie within five standard deviations of its mean, on either side. */
static void expect_even(const int *counts, int bins) {
    double total = 0, statistic = 0;
    for (int i = 0; i < bins; i++) total += counts[i];
    for (int i = 0; i < bins; i++) statistic += pow(counts[i] - total / bins, 2) / (total / bins);
    if (fabs(statistic - (bins - 1)) > 5 * sqrt(2.0 * (bins - 1)))
        fail_msg("chi-squared is %g for %d bins", statistic, bins);
}

/* Pairs of draws at neighbouring indices, under neighbouring keys, and with the two swapped. */
static void neighbours_are_uniform_and_independent(void **state) {
    (void)state;
    enum { SIDE = 16 };
    int counts[3][SIDE * SIDE] = {0};
    for (uint32_t i = 0; i < 400000; i += 2) {
        const float pairs[3][2] = {{random_uniform(i, 1), random_uniform(i + 1, 1)},
                                   {random_uniform(0, i), random_uniform(0, i + 1)},
                                   {random_uniform(i, 3), random_uniform(3, i)}};
        for (int k = 0; k < 3; k++) {
            for (int j = 0; j < 2; j++) assert_true(pairs[k][j] > 0 && pairs[k][j] < 1);
            counts[k][(int)(pairs[k][0] * SIDE) * SIDE + (int)(pairs[k][1] * SIDE)]++;
        }
    }
    for (int k = 0; k < 3; k++) expect_even(counts[k], SIDE * SIDE);
}

static void permutations_reach_every_place(void **state) {
    (void)state;
    enum { MOST = 4097 };
    static const uint32_t counts[] = {1, 2, 3, 15, 16, 17, 1000, 4096, MOST};
    for (int k = 0; k < COUNT_OF(counts); k++) {
        bool taken[MOST] = {0};
        for (uint32_t i = 0; i < counts[k]; i++) {
            const uint32_t place = random_permute(i, counts[k], (uint32_t)k);
            assert_true(place < counts[k] && !taken[place]);
            taken[place] = true;
        }
    }
    for (uint32_t i = 0; i < 1000; i++) assert_true(random_permute(i, INT32_MAX, 5) < INT32_MAX);
}

static void all_orders_of_five_are_equally_likely(void **state) {
    (void)state;
    int counts[120] = {0};
    for (uint32_t key = 0; key < 60000; key++) {
        int rank = 0; /* Lehmer's code */
        uint32_t order[5];
        for (uint32_t i = 0; i < 5; i++) order[i] = random_permute(i, 5, key);
        for (int i = 0; i < 5; i++) {
            rank *= 5 - i;
            for (int j = i + 1; j < 5; j++) rank += order[j] < order[i];
        }
        counts[rank]++;
    }
    expect_even(counts, COUNT_OF(counts));
}

static void neighbouring_rows_are_scattered(void **state) {
    (void)state;
    enum { ROWS = 60000, SIDE = 10, PER_BIN = ROWS / SIDE };
    int counts[SIDE * SIDE] = {0};
    for (uint32_t i = 0; i < ROWS / 8; i += 2)
        counts[random_permute(i, ROWS, 1) / PER_BIN * SIDE +
               random_permute(i + 1, ROWS, 1) / PER_BIN]++;
    expect_even(counts, COUNT_OF(counts));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(neighbours_are_uniform_and_independent),
        cmocka_unit_test(permutations_reach_every_place),
        cmocka_unit_test(all_orders_of_five_are_equally_likely),
        cmocka_unit_test(neighbouring_rows_are_scattered),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
