/* cmocka, and what several of the unit tests need. */
#ifndef TESTS_UNIT_SUPPORT_H
#define TESTS_UNIT_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "kernels/cpu/cpu.h"

static inline void assert_ok(Status status) {
    assert_string_equal(status_message(status), "");
}

/* Frees the status, whose message must have `part`. */
static inline void assert_fails(Status status, StatusCode code, const char *part) {
    if (!strstr(status_message(status), part))
        fail_msg("\"%s\" lacks \"%s\"", status_message(status), part);
    assert_int_equal(status_code(status), code);
    status_free(status);
}

/* An entered stream, on a CPU device of its own. */
static inline Stream *cpu_stream_open(int threads) {
    Device *device = NULL;
    Stream *stream = NULL;
    assert_ok(cpu_device_create(NULL, &device));
    assert_ok(device->ops->stream_create(device, threads, &stream));
    assert_ok(device->ops->enter(stream));
    return stream;
}

static inline void cpu_stream_close(Stream *stream) {
    Device *device = stream->device;
    device->ops->leave(stream);
    device->ops->stream_destroy(stream);
    device_destroy(device);
}

#endif
