/* What the compiler saves, the plan cache and the memory planner. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/checked.h"
#include "engine/compile/cache.h"
#include "engine/compile/passes.h"
#include "engine/runtime/instance.h"
#include "tests/unit/support.h"

typedef struct {
    Stream *stream;
    StateTable table;
    Graph *g;
} Fixture;

static int set_up(void **state) {
    Fixture *f = *state = calloc(1, sizeof *f);
    f->stream = cpu_stream_open(1);
    assert_ok(graph_create(&f->table, &f->g));
    return 0;
}

static int tear_down(void **state) {
    Fixture *f = *state;
    graph_destroy(f->g);
    state_clear(&f->table);
    cpu_stream_close(f->stream);
    free(f);
    return 0;
}

static const Variable *declare(Fixture *f, const char *name, Role role, Shape shape) {
    return graph_declare(f->g, &(Variable){.name = name, .role = role, .shape = shape});
}

static Value *weight(Fixture *f, const char *name, Shape shape) {
    return graph_variable(f->g, declare(f, name, ROLE_WEIGHT, shape));
}

/* Something that may change from step to step, as data does. */
static Value *data(Fixture *f, Shape shape) {
    return graph_variable(f->g, declare(f, "x", ROLE_OPTIMIZER, shape));
}

static void assert_step(Fixture *f, const char *expected) {
    Plan *plan;
    char names[256] = "";
    assert_ok(plan_compile(f->g, f->stream, &plan));
    for (int i = plan->setup_count, at = 0; i < plan->launch_count; i++)
        at += snprintf(names + at, sizeof names - (size_t)at, "%s%s", at ? " " : "",
                       op_name(plan->launches[i].kernel->spec.kind));
    plan_destroy(plan);
    assert_string_equal(names, expected);
}

static const Window three = {2, {3, 3}, {1, 1}, {1, 1}, {0}, {0}};

static void frozen_normalization_folds_into_the_convolution(void **state) {
    Fixture *f = *state;
    Graph *g = f->g;
    Value *x =
        graph_conv(g, data(f, SHAPE(1, 8, 8, 4)), weight(f, "k", SHAPE(3, 3, 4, 6)), three, 1);
    x = graph_add(g, x, weight(f, "bias", SHAPE(6)));
    Value *scale = graph_map1(g, FN_SQRT, weight(f, "variance", SHAPE(6)));
    Value *shift = graph_multiply(g, weight(f, "mean", SHAPE(6)), scale);
    graph_output(g, graph_relu(g, graph_add(g, graph_multiply(g, x, scale), shift), 6));
    assert_step(f, "conv map");
}

static void normalization_takes_its_relu_both_ways(void **state) {
    Fixture *f = *state;
    Graph *g = f->g;
    Value *x = data(f, SHAPE(8, 4)), *one = graph_scalar(g, 1), *dx;
    Value *y = graph_batch_norm(g, x, one, one, declare(f, "mean", ROLE_WEIGHT, SHAPE(4)),
                                declare(f, "variance", ROLE_WEIGHT, SHAPE(4)), 1e-3, 0.9);
    y = graph_matmul(g, graph_relu(g, y, 6), weight(f, "k", SHAPE(4, 3)));
    graph_gradients(g, graph_reduce(g, REDUCE_SUM, graph_multiply(g, y, y), ALL_AXES, false), &x, 1,
                    &dx);
    graph_output(g, dx);
    assert_step(f, "batch_norm matmul map matmul batch_norm_grad map");
}

static void pointwise_work_fuses_into_a_reduction(void **state) {
    Fixture *f = *state;
    Value *x = graph_shift(f->g, data(f, SHAPE(4, 6)), 1);
    Value *flat =
        graph_reshape(f->g, graph_multiply(f->g, x, graph_map1(f->g, FN_SIGMOID, x)), SHAPE(24));
    graph_accumulate(f->g, REDUCE_SUM, declare(f, "sum", ROLE_REPORT, SCALAR), flat);
    assert_step(f, "reduce");
}

static void a_write_from_outside_refreshes_the_setup(void **state) {
    Fixture *f = *state;
    const Variable *w = declare(f, "w", ROLE_WEIGHT, SCALAR);
    Value *root = graph_map1(f->g, FN_SQRT, graph_variable(f->g, w));
    graph_output(f->g, root);
    Plan *plan;
    Instance *instance;
    Routine *routine;
    assert_ok(plan_compile(f->g, f->stream, &plan));
    assert_int_equal(plan->setup_count, 1);
    assert_ok(instance_create(f->stream, &f->table, plan->work_bytes, &instance));
    assert_ok(routine_create(instance, plan, NULL, 1, &routine));
    atomic_bool stop = true, go = false;
    for (int i = 2; i <= 3; i++) {
        int64_t finished;
        float got = 0;
        assert_ok(instance_write(instance, w, &(float){(float)(i * i)}));
        assert_ok(routine_run(routine, 1, &stop, &finished));
        assert_int_equal(finished, 0);
        assert_ok(routine_run(routine, 1, &go, &finished));
        assert_ok(routine_download(routine, 0, &got, sizeof got));
        assert_float_equal(got, i, 0);
    }
    routine_destroy(routine);
    instance_destroy(instance);
    plan_destroy(plan);
}

/* The bias is made after the product that absorbs it, and its only other reader could fuse it. */
static void an_absorbed_bias_is_stored_for_its_product(void **state) {
    Fixture *f = *state;
    Graph *g = f->g;
    const Variable *x = declare(f, "x", ROLE_OPTIMIZER, SHAPE(1, 2));
    Value *kernel = graph_constant(g, DTYPE_F32, SHAPE(2, 2), (float[]){1, 0, 0, 1});
    Value *product = graph_matmul(g, graph_variable(g, x), kernel);
    Value *bias = graph_scale(g, graph_constant(g, DTYPE_F32, SHAPE(1, 2), (float[]){1, 2}), 10);
    graph_output(g, graph_add(g, product, bias));
    graph_output(g, graph_multiply(g, graph_variable(g, x), bias));
    Plan *plan;
    Instance *instance;
    Routine *routine;
    atomic_bool go = false;
    int64_t finished;
    float got[2] = {0};
    assert_ok(plan_compile(g, f->stream, &plan));
    assert_ok(instance_create(f->stream, &f->table, plan->work_bytes, &instance));
    assert_ok(routine_create(instance, plan, NULL, 1, &routine));
    assert_ok(instance_write(instance, x, (float[]){3, 4}));
    assert_ok(routine_run(routine, 1, &go, &finished));
    assert_ok(routine_download(routine, 0, got, sizeof got));
    assert_memory_equal(got, ((float[]){13, 24}), sizeof got);
    routine_destroy(routine);
    instance_destroy(instance);
    plan_destroy(plan);
}

static int64_t compiles_after(Fixture *f, PlanCache *cache, double factor, int64_t size) {
    graph_destroy(f->g);
    state_clear(&f->table);
    assert_ok(graph_create(&f->table, &f->g));
    graph_output(f->g, graph_scale(f->g, data(f, SHAPE(size)), factor));
    const Plan *plan;
    assert_ok(plan_cache_acquire(cache, f->g, f->stream, &plan));
    plan_cache_release(cache, plan);
    return plan_cache_compiles(cache);
}

static void the_cache_keeps_the_latest_plans(void **state) {
    PlanCache *cache;
    assert_ok(plan_cache_create(2, &cache));
    assert_int_equal(compiles_after(*state, cache, 2, 4), 1);
    assert_int_equal(compiles_after(*state, cache, 2, 4), 1);
    assert_int_equal(compiles_after(*state, cache, 3, 4), 2);
    assert_int_equal(compiles_after(*state, cache, 2, 4), 2);
    assert_int_equal(compiles_after(*state, cache, 2, 5), 3);
    assert_int_equal(compiles_after(*state, cache, 2, 4), 3);
    assert_int_equal(compiles_after(*state, cache, 3, 4), 4);
    plan_cache_destroy(cache);
}

static void buffers_in_use_together_never_overlap(void **state) {
    (void)state;
    enum { COUNT = 300 };
    Buffer buffers[COUNT];
    int64_t total, sum = 0;
    for (uint32_t i = 0; i < COUNT; i++) {
        int first = (int)(random_bits(i, 1) % 100);
        buffers[i] = (Buffer){1 + random_bits(i, 2) % 9000, first,
                              first + (int)(random_bits(i, 3) % 12), -1};
        sum += buffers[i].bytes;
    }
    assert_ok(buffers_place(buffers, COUNT, &total));
    for (const Buffer *a = buffers; a < buffers + COUNT; a++) {
        assert_true(a->offset >= 0 && a->offset + a->bytes <= total);
        assert_int_equal(a->offset % DEVICE_ALIGNMENT, 0);
        for (const Buffer *b = buffers; b < a; b++)
            assert_true(a->last < b->first || b->last < a->first ||
                        a->offset + a->bytes <= b->offset || b->offset + b->bytes <= a->offset);
    }
    assert_true(total < sum / 4);
}

#define WITH_DEVICE(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_DEVICE(frozen_normalization_folds_into_the_convolution),
        WITH_DEVICE(normalization_takes_its_relu_both_ways),
        WITH_DEVICE(pointwise_work_fuses_into_a_reduction),
        WITH_DEVICE(a_write_from_outside_refreshes_the_setup),
        WITH_DEVICE(an_absorbed_bias_is_stored_for_its_product),
        WITH_DEVICE(the_cache_keeps_the_latest_plans),
        cmocka_unit_test(buffers_in_use_together_never_overlap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
