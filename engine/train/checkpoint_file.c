#include "engine/train/checkpoint_file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

enum { VERSION = 1, BUFFER_BYTES = 64 << 10 };

typedef struct {
    char magic[8];
    uint32_t version;
} Header;

static const Header header = {{'f', 'i', 't', 'd', 'c', 'k', 'p', 't'}, VERSION};

typedef struct {
    const char *name, *bytes;
    int64_t size;
} Record;

struct Checkpoint {
    Arena arena;
    Record *records; /* by name */
    size_t count;
    Mapping file;
};

#define DAMAGED(...) status_new(STATUS_DATA_LOSS, __VA_ARGS__)

/* Reading */

static int compare_records(const void *a, const void *b) {
    return strcmp(((const Record *)a)->name, ((const Record *)b)->name);
}

static Status list_records(Checkpoint *checkpoint, const char *at, const char *end) {
    while (at < end) {
        Record *record = ARENA_PUSH(&checkpoint->arena, checkpoint->records, checkpoint->count);
        if (!record) return status_out_of_memory();
        record->name = at;
        at += strnlen(at, (size_t)(end - at));
        if ((size_t)(end - at) < 1 + sizeof record->size) return DAMAGED("a record is cut short");
        memcpy(&record->size, at + 1, sizeof record->size);
        record->bytes = at += 1 + sizeof record->size;
        if (record->size < 0 || record->size > end - at) return DAMAGED("a record is cut short");
        at += record->size;
    }
    if (!checkpoint->count) return DAMAGED("it has no records");
    qsort(checkpoint->records, checkpoint->count, sizeof(Record), compare_records);
    return OK;
}

Status checkpoint_parse(const void *bytes, int64_t size, Checkpoint **parsed) {
    Header found;
    uint32_t crc;
    *parsed = NULL;
    if (size < (int64_t)(sizeof found + sizeof crc)) return DAMAGED("it is cut short");
    const char *end = (const char *)bytes + size - sizeof crc;
    memcpy(&found, bytes, sizeof found);
    memcpy(&crc, end, sizeof crc);
    if (memcmp(found.magic, header.magic, sizeof found.magic) != 0)
        return DAMAGED("it is no checkpoint");
    if (found.version != VERSION)
        return DAMAGED("it has version %" PRIu32 ", and this fitd reads %d", found.version,
                       VERSION);
    if (crc != crc32_z(0, bytes, (size_t)size - sizeof crc))
        return DAMAGED("its checksum is wrong");

    Checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (!checkpoint) return status_out_of_memory();
    Status status = list_records(checkpoint, (const char *)bytes + sizeof found, end);
    if (status)
        checkpoint_close(checkpoint);
    else
        *parsed = checkpoint;
    return status;
}

Status checkpoint_open(const char *path, Checkpoint **checkpoint) {
    Status status = OK;
    struct stat about;
    void *mapping = MAP_FAILED;
    *checkpoint = NULL;
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return status_from_errno("cannot open it");
    if (fstat(file, &about) != 0) TRY(status_from_errno("cannot open it"));
    if (about.st_size == 0) TRY(DAMAGED("it is empty"));
    mapping = mmap(NULL, (size_t)about.st_size, PROT_READ, MAP_SHARED, file, 0);
    if (mapping == MAP_FAILED) TRY(status_from_errno("cannot map it"));
    status = checkpoint_parse(mapping, about.st_size, checkpoint);
    if (*checkpoint)
        (*checkpoint)->file = (Mapping){mapping, (size_t)about.st_size};
    else
        munmap(mapping, (size_t)about.st_size);
done:
    close(file);
    return status;
}

Status checkpoint_copy(const Checkpoint *checkpoint, ByteSink *sink, void *context) {
    return sink(context, checkpoint->file.start, (int64_t)checkpoint->file.bytes);
}

void checkpoint_close(Checkpoint *checkpoint) {
    if (!checkpoint) return;
    if (checkpoint->file.start) munmap(checkpoint->file.start, checkpoint->file.bytes);
    arena_clear(&checkpoint->arena);
    free(checkpoint);
}

/* Writing */

static void emit(Transfer *t, const void *bytes, int64_t count) {
    if (t->status || !count) return;
    t->crc = (uint32_t)crc32_z(t->crc, bytes, (size_t)count);
    t->status = t->sink(t->context, bytes, count);
}

static void flush(Transfer *t) {
    emit(t, t->buffer, t->buffered);
    t->buffered = 0;
}

/* Small records go to the sink together. */
static void put(Transfer *t, const void *bytes, int64_t count) {
    if (!t->buffer) {
        transfer_note(t, allocated(t->buffer = ARENA_NEW(&t->arena, char, BUFFER_BYTES)));
        emit(t, &header, sizeof header);
    }
    if (t->buffered + count > BUFFER_BYTES) flush(t);
    if (count > BUFFER_BYTES || !t->buffer) {
        emit(t, bytes, count);
    } else {
        memcpy(t->buffer + t->buffered, bytes, (size_t)count);
        t->buffered += count;
    }
}

/* Both ways */

void transfer_note(Transfer *t, Status status) {
    if (t->status)
        status_free(status);
    else
        t->status = status;
}

Status transfer_finish(Transfer *t) {
    if (t->mode == TRANSFER_SAVE) {
        flush(t);
        emit(t, &(uint32_t){t->crc}, sizeof t->crc);
    }
    arena_clear(&t->arena);
    return t->status;
}

static const char *prefix_of(const Transfer *t) {
    return t->prefix ? t->prefix : "";
}

const void *transfer_record(Transfer *t, const char *name, const void *bytes, int64_t *size) {
    if (t->status) return NULL;
    const Record wanted = {.name = arena_printf(&t->arena, "%s%s", prefix_of(t), name)};
    if (!wanted.name) {
        t->status = status_out_of_memory();
        return NULL;
    }
    if (t->mode == TRANSFER_SAVE) {
        put(t, wanted.name, (int64_t)strlen(wanted.name) + 1);
        put(t, size, sizeof *size);
        put(t, bytes, *size);
        return t->status ? NULL : bytes;
    }
    const Record *record = bsearch(&wanted, t->checkpoint->records, t->checkpoint->count,
                                   sizeof wanted, compare_records);
    if (!record) {
        t->status = DAMAGED("it lacks %s", wanted.name);
        return NULL;
    }
    *size = record->size;
    return record->bytes;
}

const void *transfer_sized(Transfer *t, const char *name, const void *bytes, int64_t size) {
    int64_t found = size;
    bytes = transfer_record(t, name, bytes, &found);
    if (found == size) return bytes;
    t->status =
        DAMAGED("its %s%s has %" PRId64 " bytes and not %" PRId64, prefix_of(t), name, found, size);
    return NULL;
}

void transfer_bytes(Transfer *t, const char *name, void *bytes, int64_t size) {
    const void *stored = transfer_sized(t, name, bytes, size);
    if (stored && t->mode == TRANSFER_LOAD) memcpy(bytes, stored, (size_t)size);
}

int64_t transfer_integer(Transfer *t, const char *name, int64_t value, int64_t least,
                         int64_t most) {
    int64_t found;
    const void *stored = transfer_sized(t, name, &value, sizeof value);
    if (!stored || t->mode == TRANSFER_SAVE) return value;
    memcpy(&found, stored, sizeof found);
    if (found < least || found > most)
        t->status = DAMAGED("its %s%s is out of range", prefix_of(t), name);
    return t->mode == TRANSFER_LOAD && !t->status ? found : value;
}
