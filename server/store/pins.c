/* When a file goes: once it has neither a row nor a pin. What is left here goes at the next start.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "server/store/database.h"

void store_pin(Store *store, const char *file, FilePin *pin) {
    if (!file) return;
    pin->store = store;
    snprintf(pin->file.text, sizeof pin->file.text, "%s", file);
    pthread_mutex_lock(&store->pin_lock);
    LIST_INSERT_HEAD(&store->pins, pin, link);
    pthread_mutex_unlock(&store->pin_lock);
}

void store_unpin(FilePin *pin) {
    if (!pin->store) return;
    pthread_mutex_lock(&pin->store->pin_lock);
    LIST_REMOVE(pin, link);
    pthread_mutex_unlock(&pin->store->pin_lock);
    pin->store = NULL;
}

static bool is_pinned(Store *store, const Digest *file) {
    pthread_mutex_lock(&store->pin_lock);
    const FilePin *pin = LIST_FIRST(&store->pins);
    while (pin && strcmp(pin->file.text, file->text) != 0) pin = LIST_NEXT(pin, link);
    pthread_mutex_unlock(&store->pin_lock);
    return pin != NULL;
}

static void spare(Store *store, const Digest *file) {
    for (int i = 0; i < store->spared_count; i++)
        if (strcmp(store->spared[i].text, file->text) == 0) return;
    Digest *grown = reallocarray(store->spared, (size_t)store->spared_count + 1, sizeof *grown);
    if (!grown) return;
    store->spared = grown;
    grown[store->spared_count++] = *file;
}

static void remove_unless_used(Store *store, const Digest *file) {
    if (!db_is_used(store, file->text)) files_remove(store->files, file->text);
}

void db_remove_unused(Store *store) {
    for (int i = store->spared_count - 1; i >= 0; i--) {
        if (is_pinned(store, &store->spared[i])) continue;
        remove_unless_used(store, &store->spared[i]);
        store->spared[i] = store->spared[--store->spared_count];
    }
    for (int i = 0; i < store->suspect_count; i++) {
        if (is_pinned(store, &store->suspects[i]))
            spare(store, &store->suspects[i]);
        else
            remove_unless_used(store, &store->suspects[i]);
    }
}
