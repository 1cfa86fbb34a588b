/* What this process may use, by the affinity mask, the machine, and cgroups of either version. */
#ifndef ENGINE_POOL_MACHINE_H
#define ENGINE_POOL_MACHINE_H

#include <stdint.h>

/* `root` goes before /proc and /sys: "" but in tests. */
int machine_cores(const char *root);
int64_t machine_memory(const char *root);

#endif
