/* A directory that stands for the root of a machine. It is a test's state. */
#ifndef TESTS_UNIT_ENGINE_MADE_UP_ROOT_H
#define TESTS_UNIT_ENGINE_MADE_UP_ROOT_H

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "tests/unit/support.h"

static int make_root(void **root) {
    *root = strdup(P_tmpdir "/fitd-root-XXXXXX");
    return mkdtemp(*root) ? 0 : -1;
}

static int remove_one(const char *path, const struct stat *about, int type, struct FTW *place) {
    (void)about, (void)type, (void)place;
    return remove(path);
}

static int remove_root(void **root) {
    int result = nftw(*root, remove_one, 8, FTW_DEPTH); // NOLINT(concurrency-mt-unsafe)
    free(*root);
    return result;
}

static void write_file(const char *root, const char *name, const char *text) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root) + 1; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = 0;
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

#define WITH_ROOT(test) cmocka_unit_test_setup_teardown(test, make_root, remove_root)

#endif
