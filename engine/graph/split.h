/* A step whose batch is split over the ranks of a job. Each rank builds the graph for its own rows,
 * with the same exchanges in the same order, and all end each step with the same state.
 *
 * A rank's loss is what its rows would give as a batch of their own, and the batch's loss is the
 * mean of those, weighted by rows. A graph that is not split takes every function here too. */
#ifndef ENGINE_GRAPH_SPLIT_H
#define ENGINE_GRAPH_SPLIT_H

#include "engine/graph/graph.h"

/* One rank's rows of a batch. */
typedef struct {
    int ranks;
    int64_t whole, first, size;
    /* The batch has no row for this rank. It repeats the first, and adds nothing to any sum. */
    bool idle;
} Shard;

Shard shard_of(int64_t whole, int rank, int ranks);

/* Comes before the first node. `whole` is the same step, built for the whole batch, and lasts until
 * `graph_join`. Comparing with it shows where the batch axis lies in draws and in row lists. */
void graph_split(Graph *g, Shard shard, const Graph *whole);
/* Comes after the last node. It completes every exchange that is on its way. */
void graph_join(Graph *g);

/* Notes that the current scope works across rows in a way that cannot be split. */
void graph_keep_whole(Graph *g);
/* The first such scope, or NULL. */
const char *graph_kept_whole(const Graph *g);

bool graph_is_split(const Graph *g);
/* This rank's, of a batch of `whole` rows. */
Shard graph_shard(const Graph *g, int64_t whole);
/* This rank's part of the batch's rows, above 0 and up to 1. */
double graph_share(const Graph *g);

/* These wait for the other ranks where they stand. The first two have gradients. */
Value *graph_sum_ranks(Graph *g, Value *x);
Value *graph_mean_ranks(Graph *g, Value *x);     /* weighted by rows */
Value *graph_ids_of_ranks(Graph *g, Value *ids); /* those of the whole batch, in any shape */

/* `graph_accumulate` of all ranks' `x`: an F32 sum, or the minimum of an I32. It travels with the
 * gradients. */
void graph_tally(Graph *g, ReduceKind kind, const Variable *variable, Value *x);

#endif
