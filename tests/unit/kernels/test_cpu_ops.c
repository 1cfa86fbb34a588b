/* Runs every case on the CPU against the reference. The argument names an instruction set. */
#include <float.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include <cmocka.h>

#include "common/checked.h"
#include "kernels/check/build.h"
#include "kernels/cpu/cpu.h"
#include "tests/reference/reference.h"

enum { SKIPPED = 77 };

static Status check_case(Stream *stream, const CheckCase *c) {
    Status status = OK;
    Arena arena = {0};
    CheckData wanted, first, second;
    const OpSpec spec = check_spec(c);
    TRY(check_data(&arena, c, &wanted));
    TRY(check_data(&arena, c, &first));
    TRY(check_data(&arena, c, &second));
    reference_run(&spec, wanted.inputs, wanted.outputs);
    TRY(check_run(stream, c, &first, NULL));
    TRY(check_compare(c, &first, &wanted, 1));
    TRY(check_run(stream, c, &second, NULL));
    TRY(status_context(check_compare(c, &second, &first, 0), "on a second run"));
done:
    arena_clear(&arena);
    return status;
}

static void check_all(Device *device, int threads) {
    Arena arena = {0};
    CheckCase *cases = NULL;
    Stream *stream = NULL;
    int count = 0, failures = 0;
    bool seen[OP_KIND_COUNT] = {0};
    assert_null(check_cases(&arena, &cases, &count));
    assert_null(device->ops->stream_create(device, threads, &stream));
    assert_null(device->ops->enter(stream));
    for (int i = 0; i < count; i++) {
        Status status = check_case(stream, &cases[i]);
        if (status) print_error("case %d: %s\n", i, status_message(status));
        failures += status != OK;
        status_free(status);
        seen[cases[i].kind] = true;
    }
    device->ops->leave(stream);
    device->ops->stream_destroy(stream);
    arena_clear(&arena);
    assert_int_equal(failures, 0);
    /* Exchanges take several processes, so tests/system has them. */
    seen[OP_EXCHANGE_BEGIN] = seen[OP_EXCHANGE_END] = true;
    for (int kind = 0; kind < OP_KIND_COUNT; kind++) assert_true(seen[kind]);
}

static void one_thread(void **device) {
    check_all(*device, 1);
}

static void two_threads(void **device) {
    check_all(*device, 2);
}

/* Shares are uneven, and some are empty. */
static void five_threads(void **device) {
    check_all(*device, 5);
}

/* Sweeps the floats' bit patterns, but for the denormals, which are flushed. */
static Status sweep(Stream *stream, Fn fn) {
    const Shape shape = SHAPE(1 << 18);
    const uint32_t step = 16381;
    Status status = OK;
    Arena arena = {0};
    CaseList list = {.arena = &arena};
    CheckCase *c = case_map(&list, fn_name(fn), fn, layout_dense(DTYPE_F32, shape));
    case_floats(&c->inputs, shape, FILL_JUNK);
    c->tolerance = 3 * FLT_EPSILON;
    CheckData got, wanted;
    TRY(check_data(&arena, c, &got));
    TRY(check_data(&arena, c, &wanted));
    for (uint32_t i = 0; i < shape.dims[0]; i++) {
        const float x = math_from_bits(i * step);
        got.inputs[0][i] = isnormal(x) ? x : 0;
        wanted.outputs[0][i] = reference_function(fn, got.inputs[0][i], 0, 0);
    }
    TRY(check_run(stream, c, &got, NULL));
    TRY(check_compare(c, &got, &wanted, 1));
done:
    arena_clear(&arena);
    return status;
}

static void elementary_functions(void **state) {
    static const Fn functions[] = {FN_EXP,      FN_EXPM1, FN_LOG, FN_LOG1P, FN_TANH, FN_SIGMOID,
                                   FN_SOFTPLUS, FN_ERF,   FN_SIN, FN_COS,   FN_TAN};
    Device *device = *state;
    Stream *stream = NULL;
    assert_null(device->ops->stream_create(device, 1, &stream));
    assert_null(device->ops->enter(stream));
    for (int i = 0; i < COUNT_OF(functions); i++)
        assert_string_equal(status_message(sweep(stream, functions[i])), status_message(OK));
    device->ops->leave(stream);
    device->ops->stream_destroy(stream);
}

int main(int argc, char **argv) {
    Device *device = NULL;
    Status status = cpu_device_create(argc > 1 ? argv[1] : NULL, &device);
    if (status) {
        const bool absent = status_code(status) == STATUS_FAILED_PRECONDITION;
        puts(status_message(status));
        status_free(status);
        return absent ? SKIPPED : 1;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(one_thread, device),
        cmocka_unit_test_prestate(two_threads, device),
        cmocka_unit_test_prestate(five_threads, device),
        cmocka_unit_test_prestate(elementary_functions, device),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    device_destroy(device);
    return failures;
}
