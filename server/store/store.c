#include "server/store/store.h"

#include <inttypes.h>
#include <pthread.h>
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/checked.h"
#include "server/rpc/message.h"

enum {
    APPLICATION_ID = 0x66697464, /* "fitd" */
    DEFAULT_PAGE = 100,
    LARGEST_PAGE = 1000,
    PAGE_BYTES = 1 << 20,
};

/* Each script takes the database from the format of its index to the next. */
static const char *const migrations[] = {
    /* A model's or dataset's id is its file's name. `number` orders the listings. The row stays
     * until the Unix time `keep_until`, and then for as long as a job holds it. */
    "CREATE TABLE models (number INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT NOT NULL,"
    "  id TEXT NOT NULL, info BLOB NOT NULL, keep_until INTEGER NOT NULL, UNIQUE (id, owner));"
    "CREATE TABLE datasets (number INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT NOT NULL,"
    "  id TEXT NOT NULL, info BLOB NOT NULL, keep_until INTEGER NOT NULL, UNIQUE (id, owner));"
    "CREATE TABLE jobs (number INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT NOT NULL,"
    "  id TEXT NOT NULL UNIQUE, info BLOB NOT NULL, description TEXT NOT NULL,"
    "  finished INTEGER NOT NULL DEFAULT 0, cancelled INTEGER NOT NULL DEFAULT 0,"
    "  restarts INTEGER NOT NULL DEFAULT 0, epochs INTEGER NOT NULL DEFAULT 0);"
    "CREATE INDEX models_by_owner ON models (owner, number);"
    "CREATE INDEX datasets_by_owner ON datasets (owner, number);"
    "CREATE INDEX jobs_by_owner ON jobs (owner, number);"
    "CREATE TABLE events (job TEXT NOT NULL, sequence INTEGER NOT NULL, owner TEXT NOT NULL,"
    "  event BLOB NOT NULL, PRIMARY KEY (job, sequence)) WITHOUT ROWID;"
    /* A job holds a 'stored' input and the model of a 'call' until it ends, and its 'inline'
     * inputs, checkpoints and 'result' until it is deleted. */
    "CREATE TABLE holds (job TEXT NOT NULL, file TEXT NOT NULL, role TEXT NOT NULL,"
    "  owner TEXT NOT NULL, PRIMARY KEY (job, file, role)) WITHOUT ROWID;"
    "CREATE INDEX holds_by_file ON holds (file);"
    /* Which dataset came of an upload, by a digest of its bytes and of how they were read. */
    "CREATE TABLE uploads (owner TEXT NOT NULL, digest TEXT NOT NULL, dataset TEXT NOT NULL,"
    "  PRIMARY KEY (owner, digest)) WITHOUT ROWID;"
    "CREATE INDEX uploads_by_dataset ON uploads (dataset);"
    "CREATE TRIGGER forget_uploads AFTER DELETE ON datasets BEGIN"
    "  DELETE FROM uploads WHERE dataset = old.id AND owner = old.owner; END;",
};

static const struct {
    const char *name, *noun;
    const ProtobufCMessageDescriptor *info;
} tables[] = {
    [TABLE_MODELS] = {"models", "model", &fitd__v1__model__descriptor},
    [TABLE_DATASETS] = {"datasets", "dataset", &fitd__v1__dataset__descriptor},
    [TABLE_JOBS] = {"jobs", "job", &fitd__v1__job__descriptor},
};

/* The lock covers the database and the names in files/, so they change together. */
struct Store {
    Files *files;
    sqlite3 *database;
    pthread_mutex_t lock;
    Arena arena;      /* cleared with each unlock */
    Digest *suspects; /* files that may have lost their last row in this transaction */
    int suspect_count;
};

/* Statements */

typedef struct {
    enum { VALUE_INTEGER, VALUE_TEXT, VALUE_MESSAGE } type;
    int64_t integer;
    const void *pointer; /* NULL binds SQL's NULL */
} Value;

#define INTEGER(value) ((Value){VALUE_INTEGER, value, NULL})
#define TEXT(value) ((Value){VALUE_TEXT, 0, value})
#define MESSAGE(value) ((Value){VALUE_MESSAGE, 0, value})
#define VALUES(...) ((const Value[]){__VA_ARGS__})

typedef struct {
    char text[256];
} Sql;

/* Puts a table's name in place of the @. */
static Sql on_table(Table table, const char *pattern) {
    Sql sql;
    const char *at = strchr(pattern, '@');
    snprintf(sql.text, sizeof sql.text, "%.*s%s%s", (int)(at - pattern), pattern,
             tables[table].name, at + 1);
    return sql;
}

static Status checked(const Store *store, int result) {
    StatusCode code = STATUS_INTERNAL;
    switch (result) {
    case SQLITE_OK:
    case SQLITE_ROW:
    case SQLITE_DONE: return OK;
    case SQLITE_FULL:
    case SQLITE_NOMEM: code = STATUS_RESOURCE_EXHAUSTED; break;
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB: code = STATUS_DATA_LOSS; break;
    default: break;
    }
    return status_new(code, "the database failed: %s", sqlite3_errmsg(store->database));
}

static Status bind(Store *store, sqlite3_stmt *statement, int index, Value value) {
    if (value.type == VALUE_INTEGER)
        return checked(store, sqlite3_bind_int64(statement, index, value.integer));
    if (value.type == VALUE_TEXT || !value.pointer)
        return checked(store, sqlite3_bind_text(statement, index, value.pointer, -1, NULL));
    size_t size = protobuf_c_message_get_packed_size(value.pointer);
    uint8_t *bytes = arena_alloc(&store->arena, 1, size);
    if (!bytes) return status_out_of_memory();
    protobuf_c_message_pack(value.pointer, bytes);
    return checked(store, sqlite3_bind_blob64(statement, index, bytes, size, NULL));
}

typedef Status RowReader(Store *store, sqlite3_stmt *row, void *context);

/* Runs one statement, with a value for each of its parameters. `read` may be NULL. */
static Status query(Store *store, const char *sql, const Value *values, RowReader *read,
                    void *context) {
    Status status = OK;
    sqlite3_stmt *statement = NULL;
    TRY(checked(store, sqlite3_prepare_v2(store->database, sql, -1, &statement, NULL)));
    for (int i = 0; values && i < sqlite3_bind_parameter_count(statement); i++)
        TRY(bind(store, statement, i + 1, values[i]));
    int result;
    while ((result = sqlite3_step(statement)) == SQLITE_ROW)
        if (read) TRY(read(store, statement, context));
    status = checked(store, result);
done:
    sqlite3_finalize(statement);
    return status;
}

static Status execute(Store *store, const char *sql, const Value *values) {
    return query(store, sql, values, NULL, NULL);
}

static Status read_integer(Store *store, sqlite3_stmt *row, void *integer) {
    (void)store;
    *(int64_t *)integer = sqlite3_column_int64(row, 0);
    return OK;
}

/* The first column of a row: a message if there is a `type`, or else text. */
typedef struct {
    Arena *arena;
    const ProtobufCMessageDescriptor *type;
    void *value; /* stays NULL if there is no row */
} Cell;

static const char *column_text(sqlite3_stmt *row, int column, Arena *arena) {
    const unsigned char *text = sqlite3_column_text(row, column);
    return text ? arena_printf(arena, "%s", text) : NULL;
}

static Status read_cell(Store *store, sqlite3_stmt *row, void *context) {
    (void)store;
    Cell *cell = context;
    if (!cell->type) return allocated(cell->value = (void *)column_text(row, 0, cell->arena));
    const void *bytes = sqlite3_column_blob(row, 0);
    cell->value =
        message_unpack(cell->type, bytes, (size_t)sqlite3_column_bytes(row, 0), cell->arena);
    return cell->value ? OK
                       : status_new(STATUS_DATA_LOSS, "a stored %s is damaged", cell->type->name);
}

/* Transactions */

static Status suspect(Store *store, const char *digest) {
    Digest *entry = ARENA_PUSH(&store->arena, store->suspects, store->suspect_count);
    if (entry) snprintf(entry->text, sizeof entry->text, "%s", digest);
    return allocated(entry);
}

static Status read_suspect(Store *store, sqlite3_stmt *row, void *context) {
    (void)context;
    const char *digest = column_text(row, 0, &store->arena);
    return digest ? suspect(store, digest) : status_out_of_memory();
}

static bool is_used(void *store, const char *digest) {
    int64_t used = 1; /* where the database cannot tell, the file stays */
    status_free(query(store,
                      "SELECT EXISTS (SELECT 1 FROM models WHERE id = ?1) OR EXISTS (SELECT 1 FROM"
                      " datasets WHERE id = ?1) OR EXISTS (SELECT 1 FROM holds WHERE file = ?1)",
                      VALUES(TEXT(digest)), read_integer, &used));
    return used;
}

static void lock(Store *store) {
    pthread_mutex_lock(&store->lock);
}

static Status unlock(Store *store, Status status) {
    store->suspects = NULL;
    store->suspect_count = 0;
    arena_clear(&store->arena);
    pthread_mutex_unlock(&store->lock);
    return status;
}

/* `end` follows, whatever the outcome. A transaction that lets go of a file must sync, or a power
 * cut could bring back a row whose file is gone. */
static Status begin(Store *store, bool sync) {
    lock(store);
    const char *sql =
        sync ? "PRAGMA synchronous = FULL; BEGIN" : "PRAGMA synchronous = NORMAL; BEGIN";
    return checked(store, sqlite3_exec(store->database, sql, NULL, NULL, NULL));
}

static Status end(Store *store, Status status) {
    if (!status) status = execute(store, "COMMIT", NULL);
    if (!sqlite3_get_autocommit(store->database)) status_free(execute(store, "ROLLBACK", NULL));
    for (int i = 0; i < store->suspect_count; i++)
        if (!is_used(store, store->suspects[i].text))
            files_remove(store->files, store->suspects[i].text);
    return unlock(store, status);
}

static Status install(Store *store, Draft *draft) {
    Status status = suspect(store, draft->digest.text); /* its row may never come */
    return status ? status : draft_install(store->files, draft);
}

static Status expire(Store *store) {
    Status status = OK;
    for (Table table = TABLE_MODELS; !status && table <= TABLE_DATASETS; table++) {
        Sql sql = on_table(table, "DELETE FROM @ AS t WHERE keep_until < ? AND NOT EXISTS (SELECT 1"
                                  " FROM holds WHERE file = t.id AND holds.owner = t.owner"
                                  " AND role != 'inline') RETURNING id");
        status = query(store, sql.text, VALUES(INTEGER(time(NULL))), read_suspect, NULL);
    }
    return status;
}

/* Opening */

static Status migrate(Store *store) {
    Status status = OK;
    int64_t application = 0, format = 0, objects = 0;
    TRY(query(store, "PRAGMA application_id", NULL, read_integer, &application));
    TRY(query(store, "PRAGMA user_version", NULL, read_integer, &format));
    TRY(query(store, "SELECT count(*) FROM sqlite_schema", NULL, read_integer, &objects));
    if (format < 0 || (objects && application != APPLICATION_ID))
        return status_new(STATUS_FAILED_PRECONDITION, "its database is not fitd's");
    if (format > COUNT_OF(migrations))
        return status_new(STATUS_FAILED_PRECONDITION,
                          "it has format %" PRId64
                          " from a newer fitd, and this one reads up to %d",
                          format, COUNT_OF(migrations));
    TRY(execute(store, "PRAGMA journal_mode = WAL", NULL));
    for (; format < COUNT_OF(migrations); format++) {
        const char *script = arena_printf(
            &store->arena,
            "BEGIN; %s PRAGMA application_id = %d; PRAGMA user_version = %" PRId64 "; COMMIT",
            migrations[format], APPLICATION_ID, format + 1);
        TRY(allocated(script));
        TRY(checked(store, sqlite3_exec(store->database, script, NULL, NULL, NULL)));
    }
done:
    return status;
}

Status store_open(const char *directory, Store **opened) {
    Status status = OK;
    Store *store = *opened = calloc(1, sizeof *store);
    if (!store) return status_out_of_memory();
    pthread_mutex_init(&store->lock, NULL);
    TRY(files_open(directory, &store->files));
    int result = sqlite3_open(files_database_path(store->files).text, &store->database);
    TRY(checked(store, result));
    TRY(checked(store, sqlite3_busy_timeout(store->database, 5000))); /* a backup may be reading */
    TRY(migrate(store));
    TRY(files_sweep(store->files, is_used, store));
done:
    if (status) {
        store_close(store);
        *opened = NULL;
    }
    return status_context(status, "data directory %s", directory);
}

void store_close(Store *store) {
    if (!store) return;
    sqlite3_close(store->database);
    files_close(store->files);
    arena_clear(&store->arena);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

const Files *store_files(const Store *store) {
    return store->files;
}

/* Any table */

static Status get(Store *store, Table table, const char *owner, const char *id, Arena *arena,
                  void *info) {
    if (!*id) return INVALID("the %s's id is missing", tables[table].noun);
    Cell cell = {arena, tables[table].info, NULL};
    Status status =
        query(store, on_table(table, "SELECT info FROM @ WHERE id = ? AND owner = ?").text,
              VALUES(TEXT(id), TEXT(owner)), read_cell, &cell);
    if (info) memcpy(info, (const void *)&cell.value, sizeof cell.value);
    if (status || cell.value) return status;
    return status_new(STATUS_NOT_FOUND, "there is no %s \"%s\"", tables[table].noun, id);
}

Status store_get(Store *store, Table table, const char *owner, const char *id, Arena *arena,
                 void *info) {
    lock(store);
    return unlock(store, get(store, table, owner, id, arena, info));
}

typedef struct {
    Page *page;
    Cell cell;
    size_t size;
    int64_t bytes, last;
    bool more;
} Listing;

static Status read_listed(Store *store, sqlite3_stmt *row, void *context) {
    Listing *listing = context;
    listing->more = listing->page->count == listing->size || listing->bytes > PAGE_BYTES;
    if (listing->more) return OK;
    Status status = read_cell(store, row, &listing->cell);
    listing->page->infos[listing->page->count++] = listing->cell.value;
    listing->bytes += sqlite3_column_bytes(row, 0);
    listing->last = sqlite3_column_int64(row, 1);
    return status;
}

Status store_list(Store *store, Table table, const char *owner, int32_t size, const char *token,
                  Arena *arena, Page *page) {
    char *rest = "";
    int64_t before = *token ? strtoll(token, &rest, 10) : INT64_MAX;
    if (*rest || before < 1) return INVALID("page_token is not one that this server gave");
    if (size < 0) return INVALID("page_size must not be negative, and is %" PRId32, size);
    int64_t count = size ? min_i64(size, LARGEST_PAGE) : DEFAULT_PAGE;
    *page = (Page){ARENA_NEW(arena, void *, count), 0, ""};
    if (!page->infos) return status_out_of_memory();

    Listing listing = {page, {arena, tables[table].info, NULL}, .size = (size_t)count};
    Sql sql = on_table(table, "SELECT info, number FROM @ WHERE owner = ? AND number < ?"
                              " ORDER BY number DESC LIMIT ?");
    lock(store);
    Status status = query(store, sql.text, VALUES(TEXT(owner), INTEGER(before), INTEGER(count + 1)),
                          read_listed, &listing);
    if (!status && listing.more)
        status = allocated(page->next_token = arena_printf(arena, "%" PRId64, listing.last));
    return unlock(store, status);
}

static Status add(Store *store, Table table, const char *owner, Draft *draft, const void *info,
                  int64_t keep_until) {
    Sql sql = on_table(table, "INSERT INTO @ (owner, id, info, keep_until) VALUES (?, ?, ?, ?)"
                              " ON CONFLICT DO UPDATE SET keep_until = max(keep_until, ?4)");
    Status status = install(store, draft);
    if (status) return status;
    return execute(
        store, sql.text,
        VALUES(TEXT(owner), TEXT(draft->digest.text), MESSAGE(info), INTEGER(keep_until)));
}

Status store_add(Store *store, Table table, const char *owner, Draft *draft,
                 const ProtobufCMessage *info, int64_t keep_until, Arena *arena, void *stored) {
    Status status = OK;
    TRY(begin(store, true));
    TRY(add(store, table, owner, draft, info, keep_until));
    TRY(get(store, table, owner, draft->digest.text, arena, stored));
    TRY(expire(store));
done:
    return end(store, status);
}

Status store_upload_note(Store *store, const char *owner, const char *digest, const char *id) {
    Status status = OK;
    TRY(begin(store, false));
    TRY(execute(store,
                "INSERT OR REPLACE INTO uploads (owner, digest, dataset)"
                " SELECT owner, ?, id FROM datasets WHERE id = ? AND owner = ?",
                VALUES(TEXT(digest), TEXT(id), TEXT(owner))));
done:
    return end(store, status);
}

Status store_upload_find(Store *store, const char *owner, const char *digest, int64_t keep_until,
                         Arena *arena, Fitd__V1__Dataset **info) {
    Status status = OK;
    Cell cell = {arena, &fitd__v1__dataset__descriptor, NULL};
    TRY(begin(store, true));
    TRY(query(store,
              "UPDATE datasets SET keep_until = max(keep_until, ?3) WHERE owner = ?1 AND id ="
              " (SELECT dataset FROM uploads WHERE owner = ?1 AND digest = ?2) RETURNING info",
              VALUES(TEXT(owner), TEXT(digest), INTEGER(keep_until)), read_cell, &cell));
done:
    *info = cell.value;
    return end(store, status);
}

static Status release_file(Store *store, Table table, const char *owner, const char *id) {
    Cell job = {&store->arena, NULL, NULL};
    Status status = query(store,
                          "SELECT CASE role WHEN 'result' THEN 'the result of' WHEN 'stored'"
                          " THEN 'needed by the unfinished' ELSE 'a checkpoint of' END"
                          " || ' job ' || job FROM holds"
                          " WHERE file = ? AND owner = ? AND role != 'inline' LIMIT 1",
                          VALUES(TEXT(id), TEXT(owner)), read_cell, &job);
    if (status || !job.value) return status ? status : suspect(store, id);
    return status_new(STATUS_FAILED_PRECONDITION, "the %s is %s", tables[table].noun,
                      (const char *)job.value);
}

static Status release_job(Store *store, const Fitd__V1__Job *job) {
    Status status = OK;
    if (!job_state_is_final(job->state))
        return status_new(STATUS_FAILED_PRECONDITION, "job %s is unfinished; cancel it first",
                          job->id);
    TRY(execute(store, "DELETE FROM events WHERE job = ?", VALUES(TEXT(job->id))));
    TRY(query(store, "DELETE FROM holds WHERE job = ? RETURNING file", VALUES(TEXT(job->id)),
              read_suspect, NULL));
    TRY(expire(store)); /* the result stays if it is an upload too, or another job holds it */
done:
    return status;
}

Status store_delete(Store *store, Table table, const char *owner, const char *id) {
    Status status = OK;
    void *info = NULL;
    TRY(begin(store, true));
    TRY(get(store, table, owner, id, &store->arena, (void *)&info));
    TRY(table == TABLE_JOBS ? release_job(store, info) : release_file(store, table, owner, id));
    TRY(execute(store, on_table(table, "DELETE FROM @ WHERE id = ? AND owner = ?").text,
                VALUES(TEXT(id), TEXT(owner))));
done:
    return end(store, status);
}

/* Jobs */

static Status hold(Store *store, const JobChange *change, const char *file, const char *role) {
    return execute(
        store, "INSERT OR IGNORE INTO holds (job, file, role, owner) VALUES (?, ?, ?, ?)",
        VALUES(TEXT(change->event->job_id), TEXT(file), TEXT(role), TEXT(change->owner)));
}

static Status add_event(Store *store, const JobChange *change) {
    const Fitd__V1__Event *event = change->event;
    return execute(
        store, "INSERT INTO events (job, sequence, owner, event) VALUES (?, ?, ?, ?)",
        VALUES(TEXT(event->job_id), INTEGER(event->sequence), TEXT(change->owner), MESSAGE(event)));
}

Status store_job_add(Store *store, const JobChange *first, const JobInput *inputs,
                     int input_count) {
    Status status = OK;
    TRY(begin(store, true));
    for (const JobInput *input = inputs; input < inputs + input_count; input++) {
        /* A stored input may have been deleted since the job was checked. */
        TRY(input->draft ? install(store, input->draft)
                         : get(store, input->table, first->owner, input->id, &store->arena, NULL));
        TRY(hold(store, first, input->id, input->draft ? "inline" : "stored"));
    }
    TRY(execute(store, "INSERT INTO jobs (owner, id, info, description) VALUES (?, ?, ?, ?)",
                VALUES(TEXT(first->owner), TEXT(first->info->id), MESSAGE(first->info),
                       TEXT(first->description))));
    TRY(add_event(store, first));
done:
    return end(store, status);
}

Status store_job_change(Store *store, const JobChange *change) {
    Status status = OK;
    const Fitd__V1__Event *event = change->event;
    bool finished = change->info && job_state_is_final(change->info->state);
    int64_t epochs = event->kind_case == FITD__V1__EVENT__KIND_EPOCH ? event->epoch->epoch + 1 : 0;
    TRY(begin(store, finished || change->model));
    TRY(add_event(store, change));
    TRY(execute(store,
                "UPDATE jobs SET info = coalesce(?, info), description = coalesce(?, description),"
                " finished = ?, epochs = max(epochs, ?) WHERE id = ?",
                VALUES(MESSAGE(change->info), TEXT(change->description), INTEGER(finished),
                       INTEGER(epochs), TEXT(event->job_id))));
    if (change->overwrites)
        TRY(execute(store, "DELETE FROM holds WHERE job = ? AND role = ?",
                    VALUES(TEXT(event->job_id), TEXT(change->role))));
    if (change->model) {
        TRY(add(store, TABLE_MODELS, change->owner, change->model, change->model_info, 0));
        TRY(hold(store, change, change->model->digest.text, change->role));
    }
    if (finished)
        TRY(execute(store, "DELETE FROM holds WHERE job = ? AND role IN ('stored', 'call')",
                    VALUES(TEXT(event->job_id))));
    if (finished || change->overwrites) TRY(expire(store));
done:
    return end(store, status);
}

Status store_job_cancel(Store *store, const char *owner, const char *id) {
    Status status = OK;
    TRY(begin(store, true));
    TRY(execute(store, "UPDATE jobs SET cancelled = 1 WHERE id = ? AND owner = ? AND NOT finished",
                VALUES(TEXT(id), TEXT(owner))));
done:
    return end(store, status);
}

Status store_job_description(Store *store, const char *id, Arena *arena, const char **description) {
    Cell cell = {arena, NULL, NULL};
    lock(store);
    Status status = query(store, "SELECT description FROM jobs WHERE id = ?", VALUES(TEXT(id)),
                          read_cell, &cell);
    *description = cell.value ? cell.value : "";
    return unlock(store, status);
}

Status store_job_event(Store *store, const char *id, int64_t after, Arena *arena,
                       Fitd__V1__Event **event) {
    Cell cell = {arena, &fitd__v1__event__descriptor, NULL};
    lock(store);
    Status status = query(
        store, "SELECT event FROM events WHERE job = ? AND sequence > ? ORDER BY sequence LIMIT 1",
        VALUES(TEXT(id), INTEGER(after)), read_cell, &cell);
    *event = cell.value;
    return unlock(store, status);
}

typedef struct {
    Arena *arena;
    UnfinishedJob *jobs;
    int count;
} Unfinished;

static Status read_unfinished(Store *store, sqlite3_stmt *row, void *context) {
    (void)store;
    Unfinished *list = context;
    UnfinishedJob *job = ARENA_PUSH(list->arena, list->jobs, list->count);
    if (!job) return status_out_of_memory();
    *job = (UnfinishedJob){column_text(row, 0, list->arena), column_text(row, 1, list->arena),
                           sqlite3_column_int64(row, 2), sqlite3_column_int64(row, 3),
                           sqlite3_column_int(row, 4)};
    return job->owner && job->id ? OK : status_out_of_memory();
}

Status store_jobs_restart(Store *store, Arena *arena, UnfinishedJob **jobs, int *count) {
    Status status = OK;
    Unfinished list = {.arena = arena};
    TRY(begin(store, true));
    TRY(expire(store));
    TRY(execute(store, "UPDATE jobs SET restarts = restarts + 1 WHERE NOT finished", NULL));
    TRY(query(store,
              "SELECT owner, id, restarts, epochs, cancelled FROM jobs WHERE NOT finished"
              " ORDER BY number",
              NULL, read_unfinished, &list));
done:
    *jobs = list.jobs;
    *count = list.count;
    return end(store, status);
}
