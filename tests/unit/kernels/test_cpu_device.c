/* What the CPU device promises besides its kernels, and that the checks catch a bad kernel. */
#include <dirent.h>
#include <float.h>
#include <string.h>
#include <unistd.h>

#include "common/checked.h"
#include "kernels/check/build.h"
#include "tests/unit/support.h"

static int open_stream(void **state) {
    Device *device = NULL;
    Stream *stream = NULL;
    assert_null(cpu_device_create(NULL, &device));
    assert_null(device->ops->stream_create(device, 3, &stream));
    *state = stream;
    return 0;
}

static int close_stream(void **state) {
    Stream *stream = *state;
    Device *device = stream->device;
    device->ops->stream_destroy(stream);
    device_destroy(device);
    return 0;
}

static void unknown_instruction_set(void **state) {
    (void)state;
    Device *device = NULL;
    assert_fails(cpu_device_create("mmx", &device), STATUS_INVALID_ARGUMENT, "\"mmx\"");
    assert_null(device);
}

static void denormals_are_flushed_until_leaving(void **state) {
    Stream *stream = *state;
    const Shape shape = SHAPE(1 << 16); /* enough for every thread to take part */
    Arena arena = {0};
    CaseList list = {.arena = &arena};
    CheckCase *c = case_map(&list, "through a denormal", FN_LOAD, layout_dense(DTYPE_F32, shape));
    case_floats(&c->inputs, shape, FILL_POSITIVE);
    c->attributes.program = (Program){5,
                                      {{FN_LOAD, .immediate.i = 0},
                                       {FN_CONSTANT, .immediate.f = 0x1p-65F},
                                       {FN_MULTIPLY, {0, 1}, {0}},
                                       {FN_MULTIPLY, {2, 1}, {0}},
                                       {FN_SIGN, {3}, {0}}}};
    CheckData data;
    assert_null(check_data(&arena, c, &data));
    assert_null(stream->device->ops->enter(stream));
    assert_null(check_run(stream, c, &data, NULL));
    stream->device->ops->leave(stream);
    for (int64_t i = 0; i < shape.dims[0]; i++) assert_true(data.outputs[0][i] == 0);
    volatile float least = FLT_MIN;
    assert_true(least / 2 > 0);
    arena_clear(&arena);
}

static int count_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    int entries = 0;
    while (tasks && readdir(tasks)) entries++;
    if (tasks) closedir(tasks);
    return entries - 2;
}

static void leaving_ends_the_team(void **state) {
    Stream *stream = *state;
    assert_null(stream->device->ops->enter(stream));
    assert_true(count_threads() >= stream->threads);
    stream->device->ops->leave(stream);
    /* A thread stays in the list for a moment after it has been joined. */
    for (int tries = 0; tries < 5000 && count_threads() > 1; tries++) usleep(1000);
    assert_int_equal(count_threads(), 1);
}

/* Hidden from ASan, which would stop the program before the guard bytes are looked at. */
__attribute__((no_sanitize("address"))) static Status write_past_the_end(Stream *stream,
                                                                         const Call *call) {
    (void)stream;
    ((float *)call->outputs[0])[shape_elements(call->kernel->spec.outputs->shape)] = 0;
    return OK;
}

static Status write_to_the_input(Stream *stream, const Call *call) {
    (void)stream;
    *(float *)call->inputs[0] += 1;
    return OK;
}

static Status write_nothing(Stream *stream, const Call *call) {
    (void)stream, (void)call;
    return OK;
}

static void bad_kernels_are_caught(void **state) {
    static const KernelImpl bad[] = {{"wrote outside an output", .launch = write_past_the_end},
                                     {"changed an input", .launch = write_to_the_input},
                                     {"output 0 has nan at offset 0", .launch = write_nothing}};
    Stream *stream = *state;
    const DeviceOps *good = stream->device->ops;
    Arena arena = {0};
    CaseList list = {.arena = &arena};
    const CheckCase *c = case_softmax(&list, SHAPE(3, 5), false);
    CheckData wanted, got;
    assert_null(good->enter(stream));
    assert_null(check_data(&arena, c, &wanted));
    assert_null(check_run(stream, c, &wanted, NULL));
    for (int i = 0; i < COUNT_OF(bad); i++) {
        DeviceOps ops = *good;
        const KernelImpl *const only[] = {&bad[i], NULL};
        ops.kernels[OP_SOFTMAX] = only;
        assert_null(check_data(&arena, c, &got));
        stream->device->ops = &ops;
        Status status = check_run(stream, c, &got, NULL);
        stream->device->ops = good;
        assert_fails(status ? status : check_compare(c, &got, &wanted, 1), STATUS_INTERNAL,
                     bad[i].name);
    }
    good->leave(stream);
    arena_clear(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(unknown_instruction_set),

        cmocka_unit_test(denormals_are_flushed_until_leaving),
        cmocka_unit_test(leaving_ends_the_team),
        cmocka_unit_test(bad_kernels_are_caught),
    };
    return cmocka_run_group_tests(tests, open_stream, close_stream);
}
