/* Building JSON arrays, for the programs that link jansson. Each function gives NULL if memory runs
 * out, and passes a NULL on, as `json_pack`'s "o" does. */
#ifndef COMMON_JSON_H
#define COMMON_JSON_H

#include <jansson.h>

/* Takes both over, and gives the array. */
static inline json_t *json_with(json_t *array, json_t *item) {
    if (json_array_append_new(array, item) == 0) return array;
    json_decref(array);
    return NULL;
}

/* Also NULL if a text is not UTF-8. */
static inline json_t *json_string_array(const char *const *texts, int count) {
    json_t *array = json_array();
    for (int i = 0; array && i < count; i++) array = json_with(array, json_string(texts[i]));
    return array;
}

#endif
