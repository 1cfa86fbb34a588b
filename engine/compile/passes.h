/* The compiler's passes, in their order. They allocate in the graph, and note failures there. */
#ifndef ENGINE_COMPILE_PASSES_H
#define ENGINE_COMPILE_PASSES_H

#include "engine/graph/node.h"

/* Finds the nodes that are live and those that vary, and counts each value's reads. */
void graph_analyze(Graph *g);

/* The value that owns the memory in which `value` lies. */
Value *value_storage(Value *value);
/* Whether `value` is all of its storage, in order. */
bool value_is_flat(Value *value);
/* Whether `storage` is a variable that a node strictly between the two writes. */
bool written_between(const Value *storage, const Node *first, const Node *last);

/* Moves scales, biases and ReLUs into the products, convolutions and normalizations before them. */
void graph_absorb(Graph *g);

/* An operand, before it has an address. */
typedef struct {
    Value *storage; /* NULL for a DTYPE_INDEX */
    int64_t offset; /* in elements */
    Layout layout;
} Access;

/* A launch, before it has a kernel. */
typedef struct {
    const Node *node;
    OpKind op;
    const void *attributes;
    Access *operands; /* inputs, then outputs */
    int input_count, output_count;
} Task;

/* Gathers pointwise nodes into programs, and lists what is left to launch, in order. */
Task *graph_fuse(Graph *g, int *count);

/* Memory that is in use from one launch to another, both included. */
typedef struct {
    int64_t bytes;
    int first, last;
    int64_t offset;
} Buffer;

/* Gives each buffer with bytes an offset, so that two in use together never overlap. */
MUST_CHECK Status buffers_place(Buffer *buffers, int count, int64_t *total_bytes);

#endif
