/* The limits of made-up cgroups. */
#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include <cmocka.h>

#include "engine/pool/machine.h"

static int make_root(void **root) {
    *root = strdup(P_tmpdir "/fitd-machine-XXXXXX");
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

static void a_parent_group_limits_its_children(void **root) {
    int64_t memory = machine_memory(*root);
    int cores = machine_cores(*root);
    write_file(*root, "proc/self/cgroup", "0::/a/b\n");
    write_file(*root, "sys/fs/cgroup/a/b/memory.max", "max\n");
    write_file(*root, "sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
    assert_int_equal(machine_memory(*root), memory);
    assert_int_equal(machine_cores(*root), cores);

    write_file(*root, "sys/fs/cgroup/a/memory.max", "1048576\n");
    write_file(*root, "sys/fs/cgroup/cpu.max", "50000 100000\n");
    assert_int_equal(machine_memory(*root), 1048576);
    assert_int_equal(machine_cores(*root), 1);
}

static void the_first_version_counts_too(void **root) {
    write_file(*root, "proc/self/cgroup", "5:memory:/docker/x\n4:cpu,cpuacct:/\n");
    write_file(*root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
    write_file(*root, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "150000\n");
    write_file(*root, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    assert_int_equal(machine_memory(*root), 4096);
    assert_int_equal(machine_cores(*root), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_parent_group_limits_its_children, make_root, remove_root),
        cmocka_unit_test_setup_teardown(the_first_version_counts_too, make_root, remove_root),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
