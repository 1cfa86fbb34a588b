/* Compares a GPU with the CPU. It runs on the calling thread, and starts no other. */
#ifndef ENGINE_SELFTEST_SELFTEST_H
#define ENGINE_SELFTEST_SELFTEST_H

#include "common/log.h"
#include "kernels/cuda/cuda.h"

/* One short fit that has every kind of op, as CUDA graphs. `tf32` is how `gpu` was opened. */
MUST_CHECK Status selftest_quickly(Device *gpu, bool tf32, Device *cpu);

/* Every op case and a few fits, on each of the module's GPUs, with TF32 off and then on. It logs a
 * line for each part and for each failure, and fails at the end if anything did. */
MUST_CHECK Status selftest_fully(const CudaModule *module, Device *cpu, const Logger *logger);

#endif
