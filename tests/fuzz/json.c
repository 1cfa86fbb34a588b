/* Mutations that keep JSON valid. */
#include <stdlib.h>
#include <string.h>

#include "common/checked.h"
#include "tests/fuzz/fuzz.h"

static const char odd_values[] =
    "[null, true, false, 0, 1, 2, 3, 4, 7, 8, 9, -1, -2, -9, 0.5, -0.5, 1e-30, 1e308, 65536,"
    " 2147483647, 2147483648, -2147483648, 4294967296, 1099511627776, 4611686018427387904,"
    " 9223372036854775807, -9223372036854775808, \"\", \"same\", \"causal\", \"int32\", \"bool\","
    " \"channels_first\", [], [null], [0], [-1], [1, 1], [2, 3], [0, 0, 0], [[]], [[1, 2]], {}]";

/* A value, and where it is. */
typedef struct {
    json_t *parent, *value;
    const char *key; /* NULL in an array */
    size_t index;
} Place;

typedef struct {
    unsigned seed;
    const char *key; /* if set, only members of that name count */
    size_t seen;
    Place place;
} Search;

static size_t draw(unsigned *seed, size_t count) {
    return (size_t)rand_r(seed) % count;
}

/* Leaves each place with the same chance. */
static void visit(Search *search, Place place) {
    const bool counts = !search->key || (place.key && strcmp(place.key, search->key) == 0);
    if (place.parent && counts && draw(&search->seed, ++search->seen) == 0) search->place = place;
    const char *key;
    json_t *value;
    size_t index;
    json_object_foreach(place.value, key, value) visit(search, (Place){place.value, value, key, 0});
    json_array_foreach(place.value, index, value)
        visit(search, (Place){place.value, value, NULL, index});
}

static Place pick(json_t *root, const char *key, unsigned *seed) {
    Search search = {.seed = (unsigned)rand_r(seed), .key = key};
    visit(&search, (Place){.value = root});
    return search.place;
}

/* Takes `value` over. */
static void put(Place place, json_t *value) {
    if (place.key)
        json_object_set_new(place.parent, place.key, value);
    else
        json_array_set_new(place.parent, place.index, value);
}

static void change(Place place, json_t *donor, unsigned *seed) {
    const size_t way = draw(seed, 8);
    const Place given = pick(donor, way < 2 ? place.key : NULL, seed);
    if (way < 3 && given.value) {
        put(place, json_deep_copy(given.value));
    } else if (way == 3 && given.key && place.key) {
        json_object_set_new(place.parent, given.key, json_deep_copy(given.value));
    } else if (way == 3 && !place.key) {
        json_array_insert_new(place.parent, place.index, json_deep_copy(place.value));
    } else if (way == 4) {
        place.key ? json_object_del(place.parent, place.key)
                  : json_array_remove(place.parent, place.index);
    } else {
        json_t *values = json_loads(odd_values, 0, NULL);
        put(place, json_incref(json_array_get(values, draw(seed, json_array_size(values)))));
        json_decref(values);
    }
}

size_t json_mutate(Bytes text, Bytes donor, uint8_t *out, size_t capacity, unsigned seed) {
    json_t *root = json_loadb((const char *)text.data, (size_t)text.size, 0, NULL);
    json_t *other = json_loadb((const char *)donor.data, (size_t)donor.size, 0, NULL);
    const Place place = pick(root, NULL, &seed);
    if (place.value) change(place, other, &seed);
    const bool fits = place.value && json_dumpb(root, NULL, 0, JSON_COMPACT) <= capacity;
    const size_t size = fits ? json_dumpb(root, (char *)out, capacity, JSON_COMPACT) : 0;
    json_decref(other);
    json_decref(root);
    return size;
}
