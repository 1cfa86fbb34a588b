/* Reads the JSON objects of a Keras config, and collects what is wrong with them.
 *
 * A getter never fails: it notes a Problem and gives a harmless value, so one reading finds every
 * problem. A Config remembers which fields were asked for, and `config_finish` reports the others,
 * so that no option is ignored by oversight. Reading also completes short forms in place, which
 * makes the same JSON fit for stock Keras. One thread at a time. */
#ifndef ENGINE_KERAS_CONFIG_H
#define ENGINE_KERAS_CONFIG_H

#include <jansson.h>
#include <math.h>

#include "common/checked.h"
#include "engine/keras/model.h"

typedef struct {
    Arena *arena;
    Problem *list;
    int count;
    int64_t total;  /* with those that were too many to keep */
    bool exhausted; /* memory ran out, which counts in `total` */
    bool too_large; /* a limit was passed */
} Problems;

/* `layer` must last as long as the list. */
void problems_add(Problems *problems, const char *layer, const char *field, const char *format, ...)
    PRINTF_LIKE(4, 5);
/* All of them as one failure, or OK. */
MUST_CHECK Status problems_status(const Problems *problems);

/* Gives `allocation` back, and notes it if it is NULL. */
static inline void *problems_need(Problems *problems, void *allocation) {
    if (allocation) return allocation;
    problems->exhausted = true;
    problems->total++;
    return NULL;
}

/* ARENA_NEW and ARENA_PUSH in the problems' arena, for whatever has a member `problems`. */
#define NEW(owner, Type, count)                                                                    \
    ((Type *)problems_need((owner)->problems,                                                      \
                           (void *)ARENA_NEW((owner)->problems->arena, Type, count)))
#define PUSH(owner, items, count)                                                                  \
    ((__typeof__(items))problems_need((owner)->problems,                                           \
                                      (void *)ARENA_PUSH((owner)->problems->arena, items, count)))

enum { MAX_FIELDS = 64 };

typedef struct {
    json_t *json; /* an object, or NULL for an empty one */
    Problems *problems;
    const char *layer;
    const char *within; /* the field that holds this object, or "" */
    bool wants_floats;  /* whether Keras refuses 1 for 1.0 here, as its optimizers do */
    const char *taken[MAX_FIELDS];
    int taken_count;
} Config;

Config config_open(Problems *problems, const char *layer, json_t *json);
/* Reports the fields that nobody asked for, but drops those that are null. */
void config_finish(Config *c);
void config_problem(Config *c, const char *field, const char *format, ...) PRINTF_LIKE(3, 4);
/* Takes `value` over. */
void config_set(Config *c, const char *field, json_t *value);

/* Getters. A field that is absent or null takes the fallback, and REQUIRED stands for none. */

#define REQUIRED INT64_MIN

/* NULL if the field is absent or null. Call it alone for a field that changes no result. */
json_t *config_take(Config *c, const char *field);
bool config_bool(Config *c, const char *field, bool fallback);
int64_t config_int(Config *c, const char *field, int64_t fallback, int64_t min, int64_t max);
/* A size of an axis: 1 or more. */
int64_t config_size(Config *c, const char *field, int64_t fallback);
double config_number(Config *c, const char *field, double fallback, double min, double max);
double config_real(Config *c, const char *field, double fallback); /* any number */
/* A list, a flat array as Keras writes one, or one number. Empty where it is absent or wrong. */
Numbers config_numbers(Config *c, const char *field, double min, double max);
const char *config_string(Config *c, const char *field, const char *fallback);
/* The place of the field's value among words parted by spaces. The first is the fallback. */
int config_choice(Config *c, const char *field, const char *choices);
/* `count` sizes, or one that stands for all of them. Gives false where the field is absent. */
bool config_sizes(Config *c, const char *field, int count, int32_t *sizes);
/* The same for integers from `min` on. */
bool config_ints(Config *c, const char *field, int count, int32_t min, int32_t *values);
/* Whether the field is there and null, where Keras tells that from its absence. */
bool config_is_null(Config *c, const char *field);
/* A list of sizes, with -1 for null. Gives false where the field is absent or wrong. */
bool config_shape(Config *c, const char *field, Shape *shape);
/* Refuses an option that is switched on. */
void config_refuse(Config *c, const char *field);
/* Reads `dtype`, which must be float32 or mixed_bfloat16, and gives whether it is the latter. */
bool config_dtype(Config *c);

/* The list inside Keras's form of a tuple, or else `json` itself. */
json_t *json_untuple(json_t *json);
/* Whether it is {"class_name": `name`, ...}, or has any class name if `name` is NULL. */
bool json_has_class(const json_t *json, const char *name);
/* Whether such an object is Keras's own, and not a user's that may have the same name. */
bool json_is_builtin(const json_t *json);

/* The built-in objects of one kind. Each entry starts with a string of the names that Keras knows
 * it by, parted by spaces, like "MeanSquaredError mean_squared_error mse". */
typedef struct {
    const char *module; /* "keras.losses" */
    const void *entries;
    int count;
    size_t entry_bytes;
} Catalog;

#define CATALOG(module, entries) {module, entries, COUNT_OF(entries), sizeof *(entries)}

/* The name in any of Keras's forms of an object: a string, a function or a class. NULL if none. */
const char *object_name(const json_t *object);
const void *catalog_find(const Catalog *catalog, const char *name);

/* Looks up `object`, which stands in `field` of `c`, and opens its own config, which the caller
 * finishes. Notes a problem and gives NULL if it is not in the catalog. */
const void *config_object(Config *c, const char *field, json_t *object, const Catalog *catalog,
                          Config *inner);
/* The part of that which follows the look-up. */
Config config_open_object(Config *c, const char *field, json_t *object, const char *module);

/* Keras's snake case: "PReLU" gives "p_re_lu". NULL if memory runs out. */
char *snake_case(Arena *arena, const char *name);
/* `name` the first time that `counts` meets it, and then name_1, name_2 and so on. */
const char *numbered_name(Problems *problems, json_t *counts, const char *name);

#endif
