/* The ranks of this mpiexec, as Peers. It is the only code that calls MPI, from one thread. */
#ifndef SERVER_WORKER_WORLD_H
#define SERVER_WORKER_WORLD_H

#include "kernels/peers.h"

typedef struct {
    Peers peers; /* all but its `meet` comes from `world_open` */
    /* Set before that: */
    bool crowded;                /* ranks share cores, so one that waits gives way at once */
    double timeout;              /* for an exchange */
    void (*alive)(Peers *peers); /* called often while this rank works, or waits for others */

    struct Exchange *exchanges; /* that are on their way */
    int exchange_count, capacity;
    double tested; /* when they were last moved on */
} World;

MUST_CHECK Status world_open(World *world);
/* All ranks call it, if they end in good order. */
void world_close(World *world);

#endif
