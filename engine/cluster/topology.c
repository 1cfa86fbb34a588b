#include "engine/cluster/topology.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/checked.h"

/* The first number in one of a CPU's files. */
static int read_number(const char *root, int cpu, const char *name, int otherwise) {
    char path[PATH_MAX], line[32];
    snprintf(path, sizeof path, "%s/sys/devices/system/cpu/cpu%d/topology/%s", root, cpu, name);
    FILE *file = fopen(path, "re");
    if (!file) return otherwise;
    const int number = fgets(line, sizeof line, file) ? (int)strtol(line, NULL, 10) : otherwise;
    fclose(file);
    return number;
}

static int read_node(const char *root, int cpu) {
    char pattern[PATH_MAX];
    glob_t found = {0};
    snprintf(pattern, sizeof pattern, "%s/sys/devices/system/cpu/cpu%d/node[0-9]*", root, cpu);
    int node = 0;
    if (glob(pattern, 0, NULL, &found) == 0) // NOLINT(concurrency-mt-unsafe): it has no tilde
        node = (int)strtol(strrchr(found.gl_pathv[0], '/') + strlen("/node"), NULL, 10);
    globfree(&found);
    return node;
}

/* The place of `key` in the list, to which it is added if it is new. */
static int number_of(int64_t key, int64_t *keys, int *count) {
    for (int i = 0; i < *count; i++)
        if (keys[i] == key) return i;
    keys[*count] = key;
    return (*count)++;
}

void topology_read(const char *root, const cpu_set_t *allowed, Topology *t) {
    int64_t cores[MAX_CORES], domains[MAX_CORES];
    *t = (Topology){0};
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, allowed)) continue;
        const int known = t->core_count,
                  first = read_number(root, cpu, "thread_siblings_list", cpu);
        if (number_of(first, cores, &t->core_count) < known) continue;
        const int64_t socket = read_number(root, cpu, "physical_package_id", 0);
        t->cpus[known] = cpu;
        t->domains[known] =
            number_of(socket * INT32_MAX + read_node(root, cpu), domains, &t->domain_count);
    }
}

void topology_read_own(Topology *topology) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) CPU_ZERO(&allowed);
    topology_read("", &allowed, topology);
}

static int domain_size(const Topology *t, int domain) {
    int size = 0;
    for (int i = 0; i < t->core_count; i++) size += t->domains[i] == domain;
    return size;
}

static int ranks_that_fit(const Topology *t, int threads, int limit) {
    int ranks = 0;
    for (int d = 0; d < t->domain_count; d++) ranks += domain_size(t, d) / threads;
    return (int)min_i64(ranks, limit / threads);
}

int topology_most_threads(const Topology *t, int ranks, int limit) {
    int threads = t->core_count / ranks;
    while (threads && ranks_that_fit(t, threads, limit) < ranks) threads--;
    return threads;
}

Choice topology_choose(const Topology *t, int limit) {
    int smallest = INT_MAX, threads = LEAST_CORES_OF_A_RANK;
    for (int d = 0; d < t->domain_count; d++) {
        const int size = domain_size(t, d);
        if (size >= threads && size < smallest) smallest = size;
    }
    while (smallest < INT_MAX && smallest % threads) threads++;
    Choice c = {ranks_that_fit(t, threads, limit), threads, ""};
    const int usable = (int)min_i64(t->core_count, limit);
    if (c.ranks > 1) {
        snprintf(c.reason, sizeof c.reason,
                 "there are %d physical cores in %d NUMA nodes, and %d is the least number from %d "
                 "on that divides a node's %d",
                 usable, t->domain_count, threads, LEAST_CORES_OF_A_RANK, smallest);
        return c;
    }
    c = (Choice){1, usable, ""};
    snprintf(c.reason, sizeof c.reason,
             "the %d physical cores do not divide into groups of %d or more within NUMA nodes",
             usable, LEAST_CORES_OF_A_RANK);
    return c;
}

/* Gives the rank the domain's free cores with the least load, and adds that up. -1 if too few. */
static int take_cores(const Topology *t, const int *load, int domain, int rank, int threads,
                      int *owners) {
    int total = 0;
    for (int taken = 0; taken < threads; taken++) {
        int best = -1;
        for (int i = 0; i < t->core_count; i++)
            if (t->domains[i] == domain && owners[i] < 0 && (best < 0 || load[i] < load[best]))
                best = i;
        if (best < 0) return -1;
        owners[best] = rank;
        total += load[best];
    }
    return total;
}

/* Among equals, ranks go round the domains, which have a cache and memory channels each. */
bool topology_place(const Topology *t, const int *load, int ranks, int threads, int *owners) {
    for (int i = 0; i < t->core_count; i++) owners[i] = -1;
    for (int rank = 0; rank < ranks; rank++) {
        int best = -1, least = INT_MAX, trial[MAX_CORES];
        for (int k = 0; k < t->domain_count; k++) {
            const int domain = (rank + k) % t->domain_count;
            memcpy(trial, owners, (size_t)t->core_count * sizeof *owners);
            const int total = take_cores(t, load, domain, rank, threads, trial);
            if (total >= 0 && total < least) best = domain, least = total;
        }
        if (best < 0) return false;
        take_cores(t, load, best, rank, threads, owners);
    }
    return true;
}
