/* A compiled step: a flat list of launches, with a place for every operand.
 *
 * A plan never changes, and holds offsets but no pointers and no weights, so all jobs with the same
 * graph share one. An instance (engine/runtime/instance.h) binds it to one job's memory. */
#ifndef ENGINE_COMPILE_PLAN_H
#define ENGINE_COMPILE_PLAN_H

#include "engine/graph/graph.h"
#include "kernels/device.h"

typedef enum {
    SPACE_NONE,     /* the operand has no memory */
    SPACE_STATE,    /* variables, at their offsets in the state table */
    SPACE_REPORT,   /* those with ROLE_REPORT */
    SPACE_WORK,     /* activations, gradients, packed weights and scratch, placed by lifetime */
    SPACE_CONSTANT, /* a copy of the plan's `constants` */
    SPACE_FEED,     /* the first feed; the others follow */
} Space;

typedef struct {
    int space;
    int64_t offset; /* in bytes */
} Place;

typedef struct {
    const Kernel *kernel;
    const char *scope;
    bool packs, runs; /* which of the kernel's `pack` and `launch` it calls */
    Place *operands;  /* inputs, then outputs */
    Place scratch, packed;
} Launch;

typedef struct {
    Arena arena;
    Kernel *kernels;
    /* The first `setup_count` launches read only weights that the step does not write. They fold
     * and pack them, and run again only when those may have changed. The rest are the step. */
    Launch *launches;
    int kernel_count, launch_count, setup_count;
    Place *outputs;
    int output_count;
    int64_t work_bytes;
    void *constants;
    int64_t constant_bytes;
} Plan;

/* Compiles for the entered stream's device and threads. Only `graph_destroy` can follow. */
MUST_CHECK Status plan_compile(Graph *g, Stream *stream, Plan **plan);
void plan_destroy(Plan *plan);

#endif
