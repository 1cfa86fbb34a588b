/* A checkpoint as a file of named records. Numbers are little-endian.
 *
 *     8 bytes   "fitdckpt"
 *     4 bytes   the version
 *     records   each a name with a zero byte after it, 8 bytes of size, and that many bytes
 *     4 bytes   the CRC-32 of all that comes before
 *
 * A Checkpoint never changes, and any thread may read it. A Transfer has one thread. */
#ifndef ENGINE_TRAIN_CHECKPOINT_FILE_H
#define ENGINE_TRAIN_CHECKPOINT_FILE_H

#include "engine/data/file.h"

typedef struct Checkpoint Checkpoint;

/* Both give DATA_LOSS for one that is damaged. The bytes outlive the checkpoint. */
MUST_CHECK Status checkpoint_parse(const void *bytes, int64_t size, Checkpoint **checkpoint);
MUST_CHECK Status checkpoint_open(const char *path, Checkpoint **checkpoint);
/* Gives the whole file of one that was opened. */
MUST_CHECK Status checkpoint_copy(const Checkpoint *checkpoint, ByteSink *sink, void *context);
void checkpoint_close(Checkpoint *checkpoint);

/* One walk over a job's state serves to save it, to check a file against it and to load it, so the
 * three cannot differ. After a failure, the functions below do nothing. */
typedef struct {
    enum { TRANSFER_SAVE, TRANSFER_CHECK, TRANSFER_LOAD } mode;
    const Checkpoint *checkpoint; /* unless it saves */
    ByteSink *sink;               /* if it does */
    void *context;
    const char *prefix; /* of the records' names, or NULL */
    Status status;
    /* Private: */
    Arena arena;
    char *buffer;
    int64_t buffered;
    uint32_t crc;
} Transfer;

/* Ends every walk, and gives its outcome. */
MUST_CHECK Status transfer_finish(Transfer *t);
/* Takes `status` over, and keeps it if it is the first failure. */
void transfer_note(Transfer *t, Status status);

/* Saves a record of `*size` bytes, or finds it and sets its size. Gives NULL after a failure. */
const void *transfer_record(Transfer *t, const char *name, const void *bytes, int64_t *size);
/* The same for a record of a known size. */
const void *transfer_sized(Transfer *t, const char *name, const void *bytes, int64_t size);
/* Saves or loads `bytes` in place. */
void transfer_bytes(Transfer *t, const char *name, void *bytes, int64_t size);
/* Gives what was loaded, or else `value`. */
int64_t transfer_integer(Transfer *t, const char *name, int64_t value, int64_t least, int64_t most);

/* For a field of a struct, whose name is the record's: an integer of any type, or a double. */
#define TRANSFER_INTEGER(t, object, field, least, most)                                            \
    ((object)->field =                                                                             \
         (__typeof__((object)->field))transfer_integer(t, #field, (object)->field, least, most))
#define TRANSFER_REAL(t, object, field) transfer_bytes(t, #field, &(object)->field, sizeof(double))

#endif
