#include "engine/data/file.h"

#include <assert.h>
#include <endian.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/checked.h"
#include "common/json.h"
#include "engine/data/strings.h"

#if BYTE_ORDER != LITTLE_ENDIAN
#error "datasets are little-endian, and are mapped as they are"
#endif

enum { VERSION = 1, ALIGNMENT = 256 };

typedef struct {
    char magic[8];
    uint32_t version, description_bytes;
} Header;

static const char magic[] = "fitddata";

int dataset_tensor_count(const Dataset *dataset) {
    return dataset->x.count + dataset->y.count + dataset->sample_weight.count;
}

typedef struct {
    const char *name;
    Columns columns;
    int index;
} Place;

static Place place_of(const Dataset *dataset, int index) {
    if (index < dataset->x.count) return (Place){"x", dataset->x, index};
    index -= dataset->x.count;
    if (index < dataset->y.count) return (Place){"y", dataset->y, index};
    return (Place){"sample_weight", dataset->sample_weight, index - dataset->y.count};
}

const HostTensor *dataset_tensor(const Dataset *dataset, int index) {
    const Place place = place_of(dataset, index);
    return &place.columns.tensors[place.index];
}

Status dataset_tensor_context(Status status, const Dataset *dataset, int index) {
    const Place place = place_of(dataset, index);
    return status_context(status, "%s[%d]", place.name, place.index);
}

int64_t host_tensor_bytes(const HostTensor *tensor) {
    const int64_t count = shape_elements(tensor->shape);
    if (tensor->dtype != DTYPE_STRING || !tensor->data) return count * dtype_size(tensor->dtype);
    const Bytes last = string_at(tensor, count - 1);
    return last.data + last.size - (const uint8_t *)tensor->data;
}

HostTensor host_tensor_rows(const HostTensor *tensor, int64_t first, int64_t count) {
    HostTensor part = *tensor;
    const int64_t width = shape_elements(part.shape) / part.shape.dims[0];
    part.data = (char *)part.data + first * width * dtype_size(part.dtype);
    part.shape.dims[0] = count;
    return part;
}

static double half_value(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double size = exponent == 31  ? (fraction ? NAN : INFINITY)
                        : exponent == 0 ? ldexp(fraction, -24)
                                        : ldexp(fraction + 1024, exponent - 25);
    return bits >> 15 ? -size : size;
}

double host_tensor_number(const HostTensor *tensor, int64_t index) {
    const void *data = tensor->data;
    switch (tensor->dtype) {
    case DTYPE_F32: return ((const float *)data)[index];
    case DTYPE_F64: return ((const double *)data)[index];
    case DTYPE_F16: return half_value(((const uint16_t *)data)[index]);
    case DTYPE_I8: return ((const int8_t *)data)[index];
    case DTYPE_I16: return ((const int16_t *)data)[index];
    case DTYPE_I32: return ((const int32_t *)data)[index];
    case DTYPE_I64: return (double)((const int64_t *)data)[index];
    case DTYPE_U16: return ((const uint16_t *)data)[index];
    case DTYPE_U32: return ((const uint32_t *)data)[index];
    case DTYPE_U64: return (double)((const uint64_t *)data)[index];
    default: return ((const uint8_t *)data)[index];
    }
}

bool host_dtype_from_name(const char *name, DType *dtype) {
    if (strcmp(name, dtype_name(DTYPE_STRING)) != 0) return dtype_from_name(name, dtype);
    *dtype = DTYPE_STRING;
    return true;
}

static Status check_tensor(Columns columns, int index, int64_t rows, int64_t *total) {
    const HostTensor *tensor = &columns.tensors[index];
    const Shape shape = tensor->shape;
    if (strlen(tensor->name) > DATASET_MAX_NAME)
        return INVALID("its name is longer than %d bytes", DATASET_MAX_NAME);
    for (int i = 0; *tensor->name && i < index; i++)
        if (strcmp(columns.tensors[i].name, tensor->name) == 0)
            return INVALID("the name \"%s\" is used twice", tensor->name);
    if (shape.rank == 0) return INVALID("it needs a shape, whose first size counts its rows");
    for (int i = 0; i < shape.rank; i++)
        if (shape.dims[i] < 1)
            return INVALID("every size of its shape must be positive, and one is %" PRId64,
                           shape.dims[i]);
    if (shape.dims[0] > INT32_MAX)
        return INVALID("it has %" PRId64 " rows, and the limit is %d", shape.dims[0], INT32_MAX);
    if (shape.dims[0] != rows)
        return INVALID("it has %" PRId64 " rows, and x[0] has %" PRId64, shape.dims[0], rows);
    int64_t bytes;
    if (!shape_checked_bytes(shape, tensor->dtype, &bytes) || !checked_add(*total, bytes, total))
        return INVALID("its shape %s is too large", shape_text(shape).text);
    return OK;
}

Status dataset_check(Dataset *dataset, int64_t *bytes) {
    Status status = OK;
    if (dataset->x.count == 0) return INVALID("the data has no input tensor x");
    dataset->rows = dataset->x.tensors[0].shape.dims[0];
    *bytes = 0;
    for (int i = 0; i < dataset_tensor_count(dataset); i++) {
        const Place place = place_of(dataset, i);
        status = check_tensor(place.columns, place.index, dataset->rows, bytes);
        if (!status && i >= dataset->x.count && dataset_tensor(dataset, i)->dtype == DTYPE_STRING)
            status = INVALID("it holds strings, and only inputs can; number the classes");
        TRY(dataset_tensor_context(status, dataset, i));
    }
done:
    return status;
}

Status elements_check(DType dtype, const void *bytes, int64_t count) {
    const uint8_t *elements = bytes;
    for (int64_t i = 0; dtype == DTYPE_BOOL && i < count; i++)
        if (elements[i] > 1) return INVALID("a bool must be 0 or 1, not %d", elements[i]);
    return OK;
}

/* Writing. jansson's functions take NULL for a part that could not be made, and then fail too. */

static json_t *columns_to_json(Columns columns) {
    json_t *list = json_array();
    for (int i = 0; i < columns.count; i++) {
        const HostTensor *tensor = &columns.tensors[i];
        json_t *shape = json_array();
        for (int k = 0; k < tensor->shape.rank; k++)
            shape = json_with(shape, json_integer(tensor->shape.dims[k]));
        list = json_with(list, json_pack("{ss ss so}", "name", tensor->name, "dtype",
                                         dtype_name(tensor->dtype), "shape", shape));
    }
    return list;
}

static json_t *with_origin(json_t *description, const DatasetOrigin *origin) {
    if (!origin) return description;
    json_t *skipped = json_array();
    for (const Skipped *s = origin->skipped; s < origin->skipped + origin->skipped_count; s++)
        skipped = json_with(skipped, json_pack("[ss]", s->name, s->reason));
    json_t *more = json_pack("{so so sI sI}", "options", read_options_to_json(&origin->options),
                             "skipped", skipped, "skipped_total", (json_int_t)origin->skipped_total,
                             "path_bytes", (json_int_t)origin->path_bytes);
    if (json_object_update_new(description, more) == 0) return description;
    json_decref(description);
    return NULL;
}

static Status put(DatasetWriter *writer, const void *bytes, int64_t count) {
    writer->position += count;
    return writer->sink(writer->context, bytes, count);
}

Status dataset_writer_start(DatasetWriter *writer, const Dataset *dataset, ByteSink *sink,
                            void *context) {
    Status status = OK;
    *writer = (DatasetWriter){.dataset = dataset, .sink = sink, .context = context};
    json_t *json =
        json_pack("{so so}", "x", columns_to_json(dataset->x), "y", columns_to_json(dataset->y));
    const Columns weights = dataset->sample_weight;
    if (weights.count &&
        json_object_set_new(json, "sample_weight", columns_to_json(weights)) != 0) {
        json_decref(json);
        return status_out_of_memory();
    }
    json = with_origin(json, dataset->origin);
    char *description = json_dumps(json, JSON_COMPACT);
    TRY(allocated(description));
    Header header = {.version = VERSION, .description_bytes = (uint32_t)strlen(description)};
    memcpy(header.magic, magic, sizeof header.magic);
    TRY(put(writer, &header, sizeof header));
    TRY(put(writer, description, header.description_bytes));
done:
    free(description);
    json_decref(json);
    return status;
}

Status dataset_writer_append(DatasetWriter *writer, const void *bytes, int64_t count) {
    static const char padding[ALIGNMENT];
    Status status = OK;
    const Dataset *dataset = writer->dataset;
    for (const char *at = bytes; count > 0;) {
        if (writer->left == 0) {
            assert(writer->next < dataset_tensor_count(dataset));
            writer->left = host_tensor_bytes(dataset_tensor(dataset, writer->next++));
            TRY(put(writer, padding, round_up(writer->position, ALIGNMENT) - writer->position));
        }
        int64_t piece = min_i64(count, writer->left);
        TRY(elements_check(dataset_tensor(dataset, writer->next - 1)->dtype, at, piece));
        TRY(put(writer, at, piece));
        writer->left -= piece;
        count -= piece;
        at += piece;
    }
done:
    return status;
}

Status dataset_writer_finish(DatasetWriter *writer) {
    const DatasetOrigin *origin = writer->dataset->origin;
    return origin && origin->paths ? put(writer, origin->paths, origin->path_bytes) : OK;
}

Status dataset_write(const Dataset *dataset, ByteSink *sink, void *context) {
    DatasetWriter writer;
    Status status = dataset_writer_start(&writer, dataset, sink, context);
    for (int i = 0; !status && i < dataset_tensor_count(dataset); i++) {
        const HostTensor *tensor = dataset_tensor(dataset, i);
        status = dataset_writer_append(&writer, tensor->data, host_tensor_bytes(tensor));
    }
    return status ? status : dataset_writer_finish(&writer);
}

/* Reading */

static Status damaged(void) {
    return status_new(STATUS_DATA_LOSS, "the dataset's file is damaged");
}

typedef struct {
    const char *bytes;
    int64_t size, position;
    Arena *arena;
} Reading;

static Status read_columns(Reading *file, json_t *list, Columns *columns) {
    if (!json_is_array(list) || json_array_size(list) > DATASET_MAX_TENSORS) return damaged();
    HostTensor *tensors = ARENA_NEW(file->arena, HostTensor, json_array_size(list));
    if (!tensors) return status_out_of_memory();
    *columns = (Columns){tensors, (int)json_array_size(list)};
    for (int i = 0; i < columns->count; i++) {
        HostTensor *tensor = &tensors[i];
        const char *name, *dtype;
        json_t *shape;
        if (json_unpack(json_array_get(list, (size_t)i), "{ss ss so}", "name", &name, "dtype",
                        &dtype, "shape", &shape) != 0 ||
            !host_dtype_from_name(dtype, &tensor->dtype) || json_array_size(shape) > MAX_RANK)
            return damaged();
        tensor->shape.rank = (int)json_array_size(shape);
        for (int k = 0; k < tensor->shape.rank; k++)
            tensor->shape.dims[k] = json_integer_value(json_array_get(shape, (size_t)k));
        int64_t start = round_up(file->position, ALIGNMENT), bytes;
        if (!shape_checked_bytes(tensor->shape, tensor->dtype, &bytes) ||
            bytes > file->size - start)
            return damaged();
        tensor->data = (char *)file->bytes + start;
        if (tensor->dtype == DTYPE_STRING && !strings_are_sound(tensor, file->size - start))
            return damaged();
        file->position = start + host_tensor_bytes(tensor);
        tensor->name = arena_printf(file->arena, "%s", name);
        if (!tensor->name) return status_out_of_memory();
    }
    return OK;
}

static Status read_origin(Reading *file, json_t *json, Dataset *dataset) {
    const json_t *options = json_object_get(json, "options"),
                 *list = json_object_get(json, "skipped");
    if (!options) return OK;
    DatasetOrigin *origin = ARENA_NEW(file->arena, DatasetOrigin, 1);
    Skipped *skipped = ARENA_NEW(file->arena, Skipped, json_array_size(list));
    if (!origin || !skipped) return status_out_of_memory();
    dataset->origin = origin;
    origin->skipped = skipped;
    origin->skipped_total = json_integer_value(json_object_get(json, "skipped_total"));
    for (; (size_t)origin->skipped_count < json_array_size(list); skipped++) {
        json_t *pair = json_array_get(list, (size_t)origin->skipped_count++);
        if (json_unpack(pair, "[ss]", &skipped->name, &skipped->reason) != 0) return damaged();
        *skipped = (Skipped){arena_printf(file->arena, "%s", skipped->name),
                             arena_printf(file->arena, "%s", skipped->reason)};
        if (!skipped->name || !skipped->reason) return status_out_of_memory();
    }
    origin->path_bytes = json_integer_value(json_object_get(json, "path_bytes"));
    if (origin->path_bytes != file->size - file->position) return damaged();
    if (origin->path_bytes && file->bytes[file->size - 1]) return damaged();
    if (origin->path_bytes) origin->paths = file->bytes + file->position;
    file->position = file->size;
    return read_options_from_json(options, file->arena, &origin->options);
}

Status dataset_read(const void *bytes, int64_t size, Arena *arena, Dataset *dataset) {
    Status status = OK;
    const Header *header = bytes;
    *dataset = (Dataset){0};
    if (size < (int64_t)sizeof *header || memcmp(header->magic, magic, sizeof header->magic) != 0)
        return damaged();
    if (header->version != VERSION)
        return status_new(STATUS_FAILED_PRECONDITION,
                          "the dataset's file has version %" PRIu32 ", and this server reads %d",
                          header->version, VERSION);
    Reading file = {bytes, size, (int64_t)sizeof *header + header->description_bytes, arena};
    if (file.position > size) return damaged();
    json_t *json = json_loadb((const char *)(header + 1), header->description_bytes, 0, NULL);
    TRY(read_columns(&file, json_object_get(json, "x"), &dataset->x));
    TRY(read_columns(&file, json_object_get(json, "y"), &dataset->y));
    json_t *weights = json_object_get(json, "sample_weight");
    if (weights) TRY(read_columns(&file, weights, &dataset->sample_weight));
    TRY(read_origin(&file, json, dataset));
    int64_t total;
    Status invalid = dataset_check(dataset, &total);
    if (invalid || file.position != size) status = damaged();
    status_free(invalid);
done:
    json_decref(json);
    return status;
}

Status dataset_file_open(const char *path, DatasetFile **opened) {
    Status status = OK;
    struct stat info = {0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    *opened = NULL;
    if (descriptor < 0) return status_from_errno("cannot open the dataset");
    DatasetFile *file = calloc(1, sizeof *file);
    TRY(allocated(file));
    if (fstat(descriptor, &info) != 0) TRY(status_from_errno("cannot read the dataset"));
    if (info.st_size < (off_t)sizeof(Header)) TRY(damaged());
    void *mapping = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (mapping == MAP_FAILED) TRY(status_from_errno("cannot map the dataset"));
    file->mapping = mapping;
    file->mapped_bytes = (size_t)info.st_size;
    TRY(dataset_read(mapping, info.st_size, &file->arena, &file->dataset));
    file->dataset.file = (Mapping){mapping, file->mapped_bytes};
    *opened = file;
    file = NULL;
done:
    close(descriptor);
    dataset_file_close(file);
    return status;
}

void dataset_file_close(DatasetFile *file) {
    if (!file) return;
    if (file->mapping) munmap(file->mapping, file->mapped_bytes);
    arena_clear(&file->arena);
    free(file);
}

void dataset_let_pages_go(Mapping file, int64_t bytes, int64_t *read) {
    enum { RESIDENT_BYTES = 8 << 20 };
    if ((*read += bytes) < RESIDENT_BYTES || !file.start) return;
    *read = 0;
    madvise(file.start, file.bytes, MADV_DONTNEED);
}

int scratch_file_open(const char *directory) {
    if (!directory) return memfd_create("spool", MFD_CLOEXEC);
    char *path;
    if (asprintf(&path, "%s/draft-XXXXXX", directory) < 0) return -1;
    const int descriptor = mkostemp(path, O_CLOEXEC);
    if (descriptor >= 0) unlink(path);
    free(path);
    return descriptor;
}
