/* Files that h5py and Keras make are in tests/system/data/test_model_files.py. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/checked.h"
#include "engine/keras/archive.h"
#include "tests/unit/support.h"

enum { FILE_BYTES = 1 << 16 };

static int make_path(void **path) {
    *path = strdup(P_tmpdir "/fitd-archive-XXXXXX");
    return close(mkstemp(*path));
}

static int remove_path(void **path) {
    int result = unlink(*path);
    free(*path);
    return result;
}

static void save(const char *path, const char *bytes, size_t size) {
    FILE *file = fopen(path, "wb");
    assert_true(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

/* Writes a small model, and gives the file's content. */
static size_t write_sample(const char *path, char bytes[FILE_BYTES]) {
    HostTensor weights[] = {
        {"optimizer/vars/0", DTYPE_I32, SCALAR, (int32_t[]){7}},
        {"layers/dense/vars/0", DTYPE_F32, SHAPE(2, 3), (float[]){1, 2, 3, 4, 5, 6.5f}},
        {"layers/dense/vars/1", DTYPE_F32, SHAPE(0), NULL},
    };
    const char *groups[] = {"layers/flatten/vars", "layers/dense/vars", "layers"};
    Archive archive = {.config = "{\"a\": 1}",
                       .weights = weights,
                       .weight_count = COUNT_OF(weights),
                       .groups = groups,
                       .group_count = COUNT_OF(groups)};
    assert_ok(archive_write(&archive, path));
    FILE *file = fopen(path, "rb");
    size_t size = file ? fread(bytes, 1, FILE_BYTES, file) : 0;
    assert_true(file && fclose(file) == 0 && size < FILE_BYTES);
    return size;
}

static void reads_what_it_wrote(void **path) {
    char bytes[FILE_BYTES] = {0};
    write_sample(*path, bytes);
    Archive *archive;
    assert_ok(archive_read(*path, &DEFAULT_MODEL_LIMITS, &archive));
    assert_string_equal(archive->config, "{\"a\": 1}");
    assert_string_equal(archive->keras_version, "3.15.1");
    assert_true(archive->has_weights);
    assert_int_equal(archive->weight_count, 3);

    const HostTensor *kernel = archive_find(archive, "layers/dense/vars/0");
    assert_true(kernel->dtype == DTYPE_F32 && shape_equal(kernel->shape, SHAPE(2, 3)));
    assert_memory_equal(kernel->data, ((float[]){1, 2, 3, 4, 5, 6.5f}), 6 * sizeof(float));
    const HostTensor *count = archive_find(archive, "optimizer/vars/0");
    assert_true(count->dtype == DTYPE_I32 && count->shape.rank == 0);
    assert_int_equal(*(int32_t *)count->data, 7);
    assert_true(shape_equal(archive_find(archive, "layers/dense/vars/1")->shape, SHAPE(0)));
    assert_null(archive_find(archive, "layers/dense/vars/2"));
    archive_destroy(archive);
}

static void writes_the_same_bytes_later_and_elsewhere(void **path) {
    char first[FILE_BYTES], second[FILE_BYTES];
    size_t size = write_sample(*path, first);
    nanosleep(&(struct timespec){.tv_sec = 1}, NULL); /* HDF5 stamps whole seconds */
    setenv("TZ", "EAST-9", 1); // NOLINT(concurrency-mt-unsafe): there is one thread
    assert_int_equal(write_sample(*path, second), size);
    assert_memory_equal(first, second, size);
}

static void reads_json_with_a_bom(void **path) {
    const char text[] = "\xef\xbb\xbf {\"[[[\\\"[[[\": [1]}";
    ModelLimits limits = {.json_bytes = sizeof text - 1, .json_depth = 2};
    Archive *archives[2];
    save(*path, text, sizeof text - 1);
    assert_ok(archive_read(*path, &limits, &archives[0]));
    assert_ok(archive_from_json(text, &limits, &archives[1]));
    for (int i = 0; i < 2; i++) {
        assert_string_equal(archives[i]->config, text + 3);
        assert_false(archives[i]->has_weights);
        assert_null(archive_find(archives[i], "vars/0"));
        archive_destroy(archives[i]);
    }
}

static void names_the_limit(void **path) {
    char bytes[FILE_BYTES] = {0};
    write_sample(*path, bytes);
    Archive *archive;
    StatusCode code = STATUS_RESOURCE_EXHAUSTED;
    assert_fails(archive_read(*path, &(ModelLimits){7, 1 << 20, 9, 9}, &archive), code, "is 7");
    assert_fails(archive_read(*path, &(ModelLimits){99, 50, 9, 9}, &archive), code, "is 50");
    assert_fails(archive_from_json("{\"a\":[[]]}", &(ModelLimits){99, 0, 2, 9}, &archive), code,
                 "limit of 2");
    assert_null(archive);
}

static void says_what_another_file_is(void **path) {
    static const struct {
        const char *bytes;
        size_t size;
        const char *part;
    } cases[] = {
        {"", 0, "empty"},         {"\x89HDF\r\n\x1a\n", 8, "legacy .h5"},
        {"hello", 5, "neither"},  {"{}\0{}", 5, "zero byte"},
        {"PK\3\4", 4, "cut off"}, {"\xff\xfe{\0}\0", 6, "UTF-16"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Archive *archive;
        save(*path, cases[i].bytes, cases[i].size);
        assert_fails(archive_read(*path, &DEFAULT_MODEL_LIMITS, &archive), STATUS_INVALID_ARGUMENT,
                     cases[i].part);
    }
}

static void refuses_a_cut_or_changed_file(void **path) {
    char bytes[FILE_BYTES] = {0};
    size_t size = write_sample(*path, bytes);
    Archive *archive;
    for (size_t cut = 2; cut < size; cut += 997) {
        save(*path, bytes, cut);
        assert_fails(archive_read(*path, &DEFAULT_MODEL_LIMITS, &archive), STATUS_INVALID_ARGUMENT,
                     "cut off");
    }
    bytes[size / 2] ^= 1;
    save(*path, bytes, size);
    assert_fails(archive_read(*path, &DEFAULT_MODEL_LIMITS, &archive), STATUS_INVALID_ARGUMENT,
                 "model.weights.h5 is cut off or damaged");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_what_it_wrote),
        cmocka_unit_test(writes_the_same_bytes_later_and_elsewhere),
        cmocka_unit_test(reads_json_with_a_bom),
        cmocka_unit_test(names_the_limit),
        cmocka_unit_test(says_what_another_file_is),
        cmocka_unit_test(refuses_a_cut_or_changed_file),
    };
    return cmocka_run_group_tests(tests, make_path, remove_path);
}
