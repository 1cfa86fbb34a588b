/* A dataset as one file, which is written front to back and read by mapping it.
 *
 *     8 bytes   "fitddata"
 *     4 bytes   the version, little-endian
 *     4 bytes   the size of the description, little-endian
 *     JSON      {"x":[{"name":"","dtype":"uint8","shape":[60000,28,28]}],"y":[...]}, and
 *               likewise "sample_weight" if there is any
 *     tensors   in that order, each row-major and little-endian, at the next multiple of 256 bytes;
 *               those of dtype "string" as strings.h has them
 *     paths     a folder's, each with a zero byte after it
 *
 * With an origin, the JSON also has "options", "skipped", "skipped_total" and "path_bytes".
 * The same dataset always gives the same bytes. */
#ifndef ENGINE_DATA_FILE_H
#define ENGINE_DATA_FILE_H

#include "common/arena.h"
#include "engine/data/dataset.h"

enum { DATASET_MAX_TENSORS = 1024, DATASET_MAX_NAME = 256 };

/* Checks that the tensors' names, types and shapes make a Dataset, and sets its `rows`. `bytes` is
 * the size of all the elements, which are not read. */
MUST_CHECK Status dataset_check(Dataset *dataset, int64_t *bytes);

/* These count through x, y and sample_weight. */
int dataset_tensor_count(const Dataset *dataset);
const HostTensor *dataset_tensor(const Dataset *dataset, int index);
/* Says in a failure which tensor it is about, like "y[0]". */
MUST_CHECK Status dataset_tensor_context(Status status, const Dataset *dataset, int index);
/* From the first element to the end of the last, or of its text if it is a string that has data. */
int64_t host_tensor_bytes(const HostTensor *tensor);
/* `count` rows from `first` on, where they lie. */
HostTensor host_tensor_rows(const HostTensor *tensor, int64_t first, int64_t count);
/* An element of a tensor of numbers. */
double host_tensor_number(const HostTensor *tensor, int64_t index);
/* As `dtype_from_name`, with "string". */
bool host_dtype_from_name(const char *name, DType *dtype);

/* Checks `count` bytes of a tensor's elements: not every byte is a bool. */
MUST_CHECK Status elements_check(DType dtype, const void *bytes, int64_t count);

typedef Status ByteSink(void *context, const void *bytes, int64_t count);

/* It holds nothing that must be freed. */
typedef struct {
    const Dataset *dataset;
    ByteSink *sink;
    void *context;
    int64_t position; /* in the file */
    int next;         /* the tensor after the one being written */
    int64_t left;     /* of the one being written */
} DatasetWriter;

/* Writes all that comes before the elements, for a checked dataset that outlives the writer. */
MUST_CHECK Status dataset_writer_start(DatasetWriter *writer, const Dataset *dataset,
                                       ByteSink *sink, void *context);
/* Takes the elements of all tensors in order, in pieces of any size, up to their total. */
MUST_CHECK Status dataset_writer_append(DatasetWriter *writer, const void *bytes, int64_t count);
MUST_CHECK Status dataset_writer_finish(DatasetWriter *writer);

/* All of the above, for a checked dataset that is in memory. */
MUST_CHECK Status dataset_write(const Dataset *dataset, ByteSink *sink, void *context);

/* From a file's bytes, aligned as malloc's are. The dataset points into them and into `arena`. */
MUST_CHECK Status dataset_read(const void *bytes, int64_t size, Arena *arena, Dataset *dataset);

typedef struct {
    Dataset dataset;
    Arena arena;
    void *mapping;
    size_t mapped_bytes;
} DatasetFile;

/* The dataset stays readable until it is closed, even if the file is deleted. */
MUST_CHECK Status dataset_file_open(const char *path, DatasetFile **file);
void dataset_file_close(DatasetFile *file);

/* A pass over a dataset calls this with the bytes that it has read, and so keeps only the last few
 * megabytes of its file resident. `read` starts at 0. */
void dataset_let_pages_go(Mapping file, int64_t bytes, int64_t *read);

/* A descriptor of a new, nameless file in the directory, or in memory if that is NULL; or -1. */
int scratch_file_open(const char *directory);

#endif
