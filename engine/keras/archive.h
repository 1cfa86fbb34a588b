/* The content of a model file, in and out: a `.keras` archive, or bare JSON. It knows nothing of
 * layers. Weights pass through a helper process, since HDF5 is neither thread-safe nor hardened.
 *
 * Any thread may call, and reading and writing wait for the disk. */
#ifndef ENGINE_KERAS_ARCHIVE_H
#define ENGINE_KERAS_ARCHIVE_H

#include "common/arena.h"
#include "engine/data/dataset.h"

typedef struct {
    int64_t json_bytes;
    int64_t weight_bytes; /* in all, after unpacking */
    int json_depth;
    int nodes; /* layer calls, through all nested models */
} ModelLimits;

#define DEFAULT_MODEL_LIMITS ((ModelLimits){32 << 20, INT64_C(16) << 30, 128, 100000})

/* What a lookup layer keeps under its path: an asset, and a weight that is no variable of a job. */
#define VOCABULARY_FILE "vocabulary.txt"
#define IDF_WEIGHTS "idf_weights"

typedef struct {
    const char *name; /* within assets/ */
    Bytes content;    /* with a terminator after it */
} Asset;

typedef struct {
    Arena arena; /* owns all that the fields point to */
    const char *config;
    const char *keras_version; /* NULL if the file does not say */
    ReadOptions data; /* of its training data: metadata.json's "fitd", which Keras passes over */
    bool has_weights; /* false for bare JSON */
    /* Each is named by its path in model.weights.h5, like "layers/dense/vars/0". */
    HostTensor *weights;
    int weight_count;
    Asset *assets; /* only vocabularies are read */
    int asset_count;
    /* For writing: groups to make even if they hold no weight, like "layers/flatten/vars". */
    const char **groups;
    int group_count;
    /* For writing, in place of all else: a file that another process has written, to move. */
    const char *file;
} Archive;

/* Tells `.keras` from JSON by content. */
MUST_CHECK Status archive_read(const char *path, const ModelLimits *limits, Archive **archive);
/* The same as if it had no weights or assets, which is much quicker. */
MUST_CHECK Status archive_read_config(const char *path, const ModelLimits *limits,
                                      Archive **archive);
/* The size of the file's weights as its zip declares it, or 0, and the memory that reading takes:
 * for the HDF5 file, the helper's answer and the tensors. */
int64_t archive_weight_bytes(const char *path);
static inline int64_t archive_reading_bytes(int64_t weight_bytes) {
    return weight_bytes > INT64_MAX / 3 ? INT64_MAX : 3 * weight_bytes;
}
MUST_CHECK Status archive_from_json(const char *json, const ModelLimits *limits, Archive **archive);

/* Writes a `.keras` file over `path`. The same content gives the same bytes. */
MUST_CHECK Status archive_write(const Archive *archive, const char *path);

/* In an archive that was read. NULL if there is no such weight. */
const HostTensor *archive_find(const Archive *archive, const char *name);
/* Likewise. `data` is NULL if there is no such asset. */
Bytes archive_asset(const Archive *archive, const char *name);

/* An Archive is made with calloc. */
void archive_destroy(Archive *archive);

#endif
