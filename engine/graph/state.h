/* The one table of a job's state: everything that lasts from one step to the next.
 *
 * Lowering declares variables as it meets them, and each gets its offset at once, so all the graphs
 * of a job agree. Loading, export and whatever else saves or copies a job walk this table. It holds
 * no values: those are in the job's instance. One thread at a time; a zeroed table is empty. */
#ifndef ENGINE_GRAPH_STATE_H
#define ENGINE_GRAPH_STATE_H

#include <stdatomic.h>

#include "common/arena.h"
#include "kernels/tensor.h"

typedef enum {
    ROLE_WEIGHT,    /* named by its path in a `.keras` file, and in Keras's layout */
    ROLE_OPTIMIZER, /* likewise */
    ROLE_CURSOR,    /* the place in the data, and the keys of this epoch's randomness */
    ROLE_REPORT,    /* metric sums and latched faults: reset for each pass, and read in one copy */
    ROLE_CARRIED,   /* what a stateful layer hands from batch to batch; in no `.keras` file */
} Role;

typedef enum {
    FILL_CONSTANT,         /* a */
    FILL_UNIFORM,          /* from a to b */
    FILL_NORMAL,           /* mean a, deviation b */
    FILL_TRUNCATED_NORMAL, /* the same, drawn again beyond two deviations */
    FILL_ORTHOGONAL,       /* gain a, with all axes but the last as rows */
    FILL_IDENTITY,         /* gain a */
} FillKind;

/* A variable's first value, where no file gives one. */
typedef struct {
    FillKind kind;
    double a, b;
    bool seeded; /* whether `seed` takes the place of the job's seed and the variable's name */
    uint64_t seed;
    int64_t ones_begin, ones_count; /* elements that are 1 instead, as an LSTM's forget bias is */
} Fill;

typedef struct {
    const char *name;
    Role role;
    DType dtype; /* F32 or I32 */
    Shape shape;
    Fill fill;
    bool trainable;
    const char *label; /* a weight's for people, like "dense_1/kernel"; or NULL */
    /* Set by the table: */
    int number;
    int64_t offset; /* in bytes; reports have a block of their own */
    bool written;   /* by any of the job's graphs so far, of which training's comes first */
} Variable;

typedef struct {
    Arena arena;
    Variable **variables; /* in order of declaration */
    int count;
    int64_t bytes, report_bytes;
    Variable **by_name; /* a hash table */
    int by_name_size;
} StateTable;

/* Adds a copy of `wanted`, or finds the variable of that name, which must have the same shape. */
MUST_CHECK Status state_declare(StateTable *table, const Variable *wanted,
                                const Variable **variable);
const Variable *state_find(const StateTable *table, const char *name);
void state_clear(StateTable *table);

int64_t variable_bytes(const Variable *variable);
uint64_t variable_name_hash(const char *name);

/* So that an element's number is an I32. */
enum { MAX_ELEMENTS = INT32_MAX };

/* Whether a variable or a value can have this shape. */
MUST_CHECK Status shape_check(Shape shape);

/* Writes the variable's first value. */
MUST_CHECK Status variable_fill(const Variable *variable, uint64_t job_seed, void *values);

/* The same for an initializer that may take seconds. It starts zeroed, but for `interrupt`, which
 * may be NULL. While `done` comes back above 0, call again with the same arguments, or clear it. */
typedef struct {
    const atomic_bool *interrupt;
    int64_t done;
    double *basis;
} Filling;
MUST_CHECK Status variable_fill_some(const Variable *variable, uint64_t job_seed, void *values,
                                     Filling *filling);
void filling_clear(Filling *filling);

#endif
