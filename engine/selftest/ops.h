/* The part of the self-test that runs the op cases of kernels/check. */
#ifndef ENGINE_SELFTEST_OPS_H
#define ENGINE_SELFTEST_OPS_H

#include "common/log.h"
#include "kernels/device.h"

/* Logs each case that fails, and adds it to `failures`. With `tf32`, it runs only those that TF32
 * changes. It fails only where it cannot go on. */
MUST_CHECK Status selftest_ops(Device *gpu, bool tf32, Device *cpu, const Logger *logger,
                               int *failures);

#endif
