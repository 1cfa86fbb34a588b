/* Headers that NumPy would not write today. Those it does are in tests/system/test_fitctl.py. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "clients/cli/npy.h"
#include "common/checked.h"

/* From memory of the exact size, so that a sanitizer sees a read past it. */
static Status parse(const char *literal, size_t length, NpyHeader *header) {
    char *bytes = calloc(1, 12 + length);
    size_t size;
    memcpy(bytes, NPY_MAGIC "\2", sizeof NPY_MAGIC "\2");
    bytes[8] = (char)length;
    memcpy(bytes + 12, literal, length);
    Status status = npy_header_size(bytes, &size);
    if (!status) status = npy_header_parse(bytes, size, header);
    free(bytes);
    return status;
}

static void reads_another_writers_header_but_no_part_of_it(void **state) {
    (void)state;
    const char literal[] = "{\"shape\":(3L, 2L),\"fortran_order\":True,\"descr\":\">i2\"}";
    NpyHeader header = {0};
    assert_null(parse(literal, strlen(literal), &header));
    assert_string_equal(header.dtype, "int16");
    assert_true(header.big_endian && header.fortran_order && header.rank == 2 && header.count == 6);
    for (size_t length = 0; length < strlen(literal); length++) {
        Status status = parse(literal, length, &header);
        assert_int_equal(status_code(status), STATUS_INVALID_ARGUMENT);
        status_free(status);
    }
}

#define WITH_SHAPE(shape) "{'descr': '<f4', 'fortran_order': False, 'shape': " shape "}"

static void refuses_impossible_headers(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {WITH_SHAPE("(-1,)"), "damaged"},
        {WITH_SHAPE("(99999999999999999999,)"), "damaged"},
        {WITH_SHAPE("(0, 4294967296, 4294967296)"), "large"},
        {WITH_SHAPE("(1,1,1,1,1,1,1,1,1)"), "axes"},
        {WITH_SHAPE("(1,), 'more': 1"), "damaged"},
        {"{'descr': '<f4', 'shape': (1,)}", "damaged"},
        {"{'descr': '', 'fortran_order': False, 'shape': (1,)}", "damaged"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        NpyHeader header;
        Status status = parse(cases[i][0], strlen(cases[i][0]), &header);
        assert_non_null(strstr(status_message(status), cases[i][1]));
        status_free(status);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_another_writers_header_but_no_part_of_it),
        cmocka_unit_test(refuses_impossible_headers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
