/* The choice and the placing of ranks, on made-up machines. */
#include "common/checked.h"
#include "engine/cluster/topology.h"
#include "tests/unit/engine/made_up_root.h"

static Topology t;

/* `sizes` has the cores of each domain, and ends in 0. */
static void make_up(const int *sizes) {
    t = (Topology){0};
    for (; *sizes; sizes++, t.domain_count++) {
        for (int i = 0; i < *sizes; i++, t.core_count++) {
            t.cpus[t.core_count] = t.core_count;
            t.domains[t.core_count] = t.domain_count;
        }
    }
}

static void ranks_divide_a_node_evenly(void **state) {
    (void)state;
    static const struct {
        int sizes[9], limit, ranks, threads;
    } machines[] = {
        {{2}, 2, 1, 2},         {{13}, 26, 1, 13},
        {{14}, 14, 2, 7},       {{16}, 32, 2, 8},
        {{6, 6}, 24, 1, 12},    {{13, 13}, 52, 2, 13},
        {{18, 18}, 72, 4, 9},   {{24, 24}, 96, 6, 8},
        {{28, 28}, 112, 8, 7},  {{12, 12, 12, 12, 12, 12, 12, 12}, 192, 8, 12},
        {{16, 8, 3}, 27, 3, 8}, /* what an affinity mask has left */
        {{28, 28}, 20, 2, 7},   /* a cgroup's quota */
        {{28, 28}, 10, 1, 10},
    };
    for (int i = 0; i < COUNT_OF(machines); i++) {
        make_up(machines[i].sizes);
        const Choice choice = topology_choose(&t, machines[i].limit);
        assert_int_equal(choice.ranks, machines[i].ranks);
        assert_int_equal(choice.threads, machines[i].threads);
        assert_non_null(strstr(choice.reason, "physical cores"));
    }
}

static void no_rank_spans_two_nodes(void **state) {
    (void)state;
    int load[MAX_CORES] = {0}, owners[MAX_CORES];
    make_up((int[]){6, 6, 0});
    assert_int_equal(topology_most_threads(&t, 3, 12), 3);
    assert_int_equal(topology_most_threads(&t, 2, 8), 4);
    assert_int_equal(topology_most_threads(&t, 13, 24), 0);
    assert_false(topology_place(&t, load, 3, 4, owners));
    assert_true(topology_place(&t, load, 3, 3, owners));
    assert_memory_equal(owners, ((int[]){0, 0, 0, 2, 2, 2, 1, 1, 1, -1, -1, -1}), 12 * sizeof(int));
}

static void ranks_avoid_the_cores_of_other_jobs(void **state) {
    (void)state;
    int load[MAX_CORES] = {1, 1, 1, 0, 0, 1, 0, 0, 0, 0}, owners[MAX_CORES];
    make_up((int[]){4, 6, 0});
    assert_true(topology_place(&t, load, 2, 2, owners));
    assert_memory_equal(owners, ((int[]){-1, -1, -1, -1, 0, -1, 0, 1, 1, -1}), 10 * sizeof(int));
}

static void write_cpu_file(const char *root, int cpu, const char *name, const char *format, int a,
                           int b) {
    char path[128], text[32];
    snprintf(path, sizeof path, "sys/devices/system/cpu/cpu%d/%s", cpu, name);
    snprintf(text, sizeof text, format, a, b);
    write_file(root, path, text);
}

/* Two sockets, of two nodes, of two cores, of two hardware threads. */
static void only_physical_cores_count(void **state) {
    const char *root = *state;
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (int cpu = 0; cpu < 16; cpu++) {
        char node[32];
        const int core = cpu % 8;
        snprintf(node, sizeof node, "node%d/cpulist", core / 2);
        write_cpu_file(root, cpu, node, "%d-%d\n", core, core);
        write_cpu_file(root, cpu, "topology/thread_siblings_list", "%d,%d\n", core, core + 8);
        write_cpu_file(root, cpu, "topology/physical_package_id", "%d\n", core / 4, 0);
        if (cpu != 0 && core != 7) CPU_SET(cpu, &allowed);
    }
    topology_read(root, &allowed, &t);
    assert_int_equal(t.core_count, 7);
    assert_int_equal(t.domain_count, 4);
    assert_memory_equal(t.cpus, ((int[]){1, 2, 3, 4, 5, 6, 8}), 7 * sizeof(int));
    assert_memory_equal(t.domains, ((int[]){0, 1, 1, 2, 2, 3, 0}), 7 * sizeof(int));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_divide_a_node_evenly),
        cmocka_unit_test(no_rank_spans_two_nodes),
        cmocka_unit_test(ranks_avoid_the_cores_of_other_jobs),
        WITH_ROOT(only_physical_cores_count),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
