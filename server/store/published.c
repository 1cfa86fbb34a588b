#include "server/store/published.h"

#include <inttypes.h>

#include "server/store/database.h"

Fitd__V1__ModelVersion *published_version(const Fitd__V1__PublishedModel *model, int64_t version) {
    for (size_t i = 0; model && i < model->n_versions; i++)
        if (model->versions[i]->version == version) return model->versions[i];
    return NULL;
}

typedef struct {
    Arena *arena;
    PublishedRow *rows;
    int count;
} Listing;

static Status read_row(Store *store, sqlite3_stmt *row, void *context) {
    Listing *list = context;
    Cell cell = {list->arena, &fitd__v1__published_model__descriptor, NULL};
    PublishedRow *place = ARENA_PUSH(list->arena, list->rows, list->count);
    Status status = place ? sql_read_cell(store, row, &cell) : status_out_of_memory();
    if (status) return status;
    *place = (PublishedRow){sql_text(row, 1, list->arena), cell.value};
    return allocated(place->owner);
}

Status store_published_list(Store *store, Arena *arena, PublishedRow **rows, int *count) {
    Listing list = {.arena = arena};
    db_lock(store);
    Status status =
        sql_query(store, "SELECT info, owner FROM published ORDER BY name", NULL, read_row, &list);
    *rows = list.rows;
    *count = list.count;
    return db_unlock(store, status);
}

/* An admin may publish another user's model. */
static Status hold_model(Store *store, const char *holder, const char *caller, const char *id) {
    Cell owner = {&store->arena, NULL, NULL};
    Status status = sql_query(
        store, "SELECT owner FROM models WHERE id = ? ORDER BY owner != ?, number LIMIT 1",
        VALUES(TEXT(id), TEXT(caller)), sql_read_cell, &owner);
    if (status) return status;
    if (!owner.value) return status_new(STATUS_NOT_FOUND, "model \"%s\" has been deleted", id);
    return db_hold(store, holder, owner.value, id, "published");
}

/* Holds, or lets go of, the files of the versions that `others` lacks. */
static Status hold_versions(Store *store, const char *caller, const Fitd__V1__PublishedModel *model,
                            const Fitd__V1__PublishedModel *others, bool holds) {
    Status status = OK;
    for (size_t i = 0; model && i < model->n_versions; i++) {
        const Fitd__V1__ModelVersion *v = model->versions[i];
        if (published_version(others, v->version)) continue;
        const char *holder = arena_printf(&store->arena, "%s:%" PRId64, model->name, v->version);
        TRY(allocated(holder));
        TRY(holds ? hold_model(store, holder, caller, v->model_id)
                  : db_let_go(store, holder, NULL));
    }
done:
    return status;
}

Status store_published_put(Store *store, const char *caller, const Fitd__V1__PublishedModel *old,
                           const PublishedRow *row) {
    Status status = OK;
    const Fitd__V1__PublishedModel *info = row ? row->info : NULL;
    TRY(db_begin(store, true));
    TRY(hold_versions(store, caller, info, old, true));
    TRY(hold_versions(store, caller, old, info, false));
    if (old)
        TRY(sql_execute(store, "DELETE FROM published WHERE name = ?", VALUES(TEXT(old->name))));
    if (row)
        TRY(sql_execute(store, "INSERT INTO published (name, owner, info) VALUES (?, ?, ?)",
                        VALUES(TEXT(info->name), TEXT(row->owner), MESSAGE(info))));
    TRY(db_expire(store));
done:
    return db_end(store, status);
}
