/* The other ranks of a job that runs in several processes. Whoever starts the ranks implements
 * this, so that no library here links MPI. It belongs to the thread that has entered the stream,
 * and all ranks make the same calls in the same order, but for `progress`. */
#ifndef KERNELS_PEERS_H
#define KERNELS_PEERS_H

#include "common/status.h"
#include "kernels/ops.h"

typedef struct Peers Peers;

struct Peers {
    int rank, count;
    /* OP_EXCHANGE_BEGIN and OP_EXCHANGE_END in host memory. `elements` are those of `x`. */
    Status (*begin)(Peers *peers, ExchangeKind kind, const void *x, void *y, int64_t elements);
    Status (*end)(Peers *peers, const void *y);
    /* Between two ops: moves on the exchanges that have begun. */
    Status (*progress)(Peers *peers);
    /* Gives every rank the bytes of rank 0. */
    Status (*broadcast)(Peers *peers, void *bytes, int64_t count);
    /* Between two stages of the job: makes `yields` what rank 0 decides, by its clock. */
    Status (*meet)(Peers *peers, bool *yields);
};

#endif
