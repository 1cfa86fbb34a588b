#include "clients/cli/data.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/checked.h"

enum { PIECE_BYTES = 1 << 20 };

/* What follows "x" and "y" in the names of a .npz's arrays, in order of preference. */
static const char *const suffixes[][4] = {
    [PART_TRAINING] = {"", "_train"},
    [PART_HELD_OUT] = {"_test"},
    [PART_TESTING] = {"", "_test", "_train"},
    [PART_PREDICTING] = {"", "_test", "_train"},
};

bool names_file(const char *name) {
    return strpbrk(name, "./") || access(name, F_OK) == 0;
}

static bool file_starts_with(const char *path, const char *start) {
    char head[8] = "";
    struct stat about; /* opening a pipe would block */
    FILE *file = stat(path, &about) == 0 && S_ISREG(about.st_mode) ? fopen(path, "rbe") : NULL;
    if (!file) return false;
    bool matches = fread(head, 1, strlen(start), file) > 0 && strcmp(head, start) == 0;
    fclose(file);
    return matches;
}

/* The length of a member's name without ".npy", or 0 if it is not an array. */
static int array_name_length(const char *member) {
    const char *dot = member ? strrchr(member, '.') : NULL;
    return dot && strcmp(dot, ".npy") == 0 ? (int)(dot - member) : 0;
}

bool data_is_file(const char *path) {
    zip_t *zip = file_starts_with(path, "PK") ? zip_open(path, ZIP_RDONLY, NULL) : NULL;
    if (!zip) return file_starts_with(path, NPY_MAGIC);
    bool arrays = array_name_length(zip_get_name(zip, 0, 0)) > 0;
    zip_discard(zip);
    return arrays;
}

static Status array_read(Array *array, void *bytes, size_t size) {
    int64_t count = array->member ? zip_fread(array->member, bytes, size)
                                  : (int64_t)fread(bytes, 1, size, array->file);
    if (count == (int64_t)size) return OK;
    if (array->member && count < 0)
        return INVALID("it is damaged (%s)", zip_file_strerror(array->member));
    return array->file && ferror(array->file) ? status_from_errno("cannot read it")
                                              : INVALID("it is cut off");
}

static int64_t array_bytes(const Array *array) {
    return array->header.count * array->header.element_bytes;
}

/* `size` is that of the whole file or member. */
static Status array_start(Array *array, int64_t size) {
    Status status = OK;
    char header[NPY_MAX_HEADER_BYTES];
    size_t header_size;
    TRY(array_read(array, header, NPY_PREFIX_BYTES));
    TRY(npy_header_size(header, &header_size));
    TRY(array_read(array, header + NPY_PREFIX_BYTES, header_size - NPY_PREFIX_BYTES));
    TRY(npy_header_parse(header, header_size, &array->header));
    int64_t present = size - (int64_t)header_size;
    if (present != array_bytes(array))
        TRY(INVALID("it %s: its shape takes %" PRId64 " bytes, and it has %" PRId64,
                    present < array_bytes(array) ? "is cut off" : "holds more than one array",
                    array_bytes(array), present));
    if (array->header.rank == 0) TRY(INVALID("it is a single number, with no rows"));
    if (array->header.count == 0) TRY(INVALID("it is empty"));
done:
    return status_context(status, "%s", array->label);
}

static Status open_npy(const char *path, Array *array) {
    struct stat about;
    array->label = path;
    if (stat(path, &about) != 0) return status_from_errno("cannot read %s", path);
    if (!S_ISREG(about.st_mode)) return INVALID("%s is not a .npy or .npz file", path);
    array->file = fopen(path, "rbe");
    if (!array->file) return status_from_errno("cannot read %s", path);
    if (!file_starts_with(path, NPY_MAGIC)) return INVALID("%s is not a .npy or .npz file", path);
    return array_start(array, about.st_size);
}

static int64_t find_member(zip_t *zip, char side, const char *suffix) {
    char name[32];
    snprintf(name, sizeof name, "%c%s.npy", side, suffix);
    int64_t index = zip_name_locate(zip, name, 0);
    return index >= 0 ? index : zip_name_locate(zip, name, ZIP_FL_NOCASE);
}

static Status open_member(Session *session, const char *path, zip_t *zip, int64_t index,
                          Array *array) {
    zip_stat_t about;
    if (zip_stat_index(zip, (uint64_t)index, 0, &about) == 0)
        array->member = zip_fopen_index(zip, (uint64_t)index, 0);
    if (!array->member) return INVALID("cannot read %s: %s", path, zip_strerror(zip));
    array->label = arena_printf(&session->arena, "%.*s of %s", array_name_length(about.name),
                                about.name, path);
    if (!array->label) return status_out_of_memory();
    return array_start(array, (int64_t)(about.size & INT64_MAX));
}

/* The names of all arrays, or of those that no part would take. */
static Text member_names(zip_t *zip, bool only_strays) {
    Text names = {0};
    for (int64_t i = 0; i < zip_get_num_entries(zip, 0); i++) {
        bool known = false;
        for (const char *const *suffix = suffixes[PART_TESTING]; *suffix; suffix++)
            known |= i == find_member(zip, 'x', *suffix) || i == find_member(zip, 'y', *suffix);
        const char *name = zip_get_name(zip, (uint64_t)i, 0);
        if (array_name_length(name) && !(known && only_strays))
            text_append(&names, "%s%.*s", *names.text ? ", " : "", array_name_length(name), name);
    }
    return names;
}

static Status open_npz(Session *session, const char *path, Part part, Data *data) {
    Status status = OK;
    zip_t *zip = data->zip = zip_open(path, ZIP_RDONLY, NULL);
    if (!zip) return INVALID("%s is cut off or damaged", path);
    const char *const *suffix = suffixes[part];
    while (*suffix && find_member(zip, 'x', *suffix) < 0) suffix++;
    if (!*suffix && part == PART_HELD_OUT) return OK;
    if (!*suffix) {
        Text names = member_names(zip, false);
        return INVALID("%s has no array named x or x_train; it holds %s. Write it with "
                       "numpy.savez(path, x=x, y=y)",
                       path, *names.text ? names.text : "no arrays");
    }

    TRY(open_member(session, path, zip, find_member(zip, 'x', *suffix), &data->x));
    int64_t y = part == PART_PREDICTING ? -1 : find_member(zip, 'y', *suffix);
    if (y >= 0) TRY(open_member(session, path, zip, y, &data->y));
    if (part == PART_HELD_OUT) return OK;
    Text strays = member_names(zip, true);
    if (*strays.text)
        terminal_line(&session->terminal, stderr, "Not using %s of %s", strays.text, path);
    if (**suffix && part != PART_TRAINING)
        terminal_line(&session->terminal, stderr, "Using %s", data->x.label);
done:
    return status;
}

static Status find_stored(Session *session, const char *id, Data *data) {
    fitd_dataset *dataset;
    Status status = checked(fitd_get_dataset(session->client, id, &dataset));
    fitd_free(dataset);
    data->id = id;
    if (status_code(status) != STATUS_NOT_FOUND) return status;
    status_free(status);
    return status_new(STATUS_NOT_FOUND, "there is no file or stored dataset named \"%s\"", id);
}

Status data_open(Session *session, const char *name, const char *y, Part part, Data *data) {
    Status status = OK;
    *data = (Data){0};
    bool stored = !names_file(name), npz = !stored && file_starts_with(name, "PK");
    if (y && (stored || npz))
        return INVALID("%s brings its own targets, so %s cannot go with it", name, y);
    if (part == PART_HELD_OUT && !npz) return OK;
    if (stored) return find_stored(session, name, data);
    TRY(npz ? open_npz(session, name, part, data) : open_npy(name, &data->x));
    if (y) TRY(open_npy(y, &data->y));
    if (data->y.label && data->x.header.shape[0] != data->y.header.shape[0])
        TRY(INVALID("%s has %" PRId64 " rows, but %s has %" PRId64, data->x.label,
                    data->x.header.shape[0], data->y.label, data->y.header.shape[0]));
done:
    return status;
}

void data_close(Data *data) {
    Array *arrays[] = {&data->x, &data->y};
    for (int i = 0; i < COUNT_OF(arrays); i++) {
        if (arrays[i]->file) fclose(arrays[i]->file);
        if (arrays[i]->member) zip_fclose(arrays[i]->member);
    }
    if (data->zip) zip_discard(data->zip);
    *data = (Data){0};
}

/* The read that finds a member's end is the one that compares its checksum. */
static Status array_finish(Array *array) {
    char extra;
    if (!array->member || zip_fread(array->member, &extra, 1) == 0) return OK;
    return INVALID("it is damaged (%s)", zip_file_strerror(array->member));
}

typedef struct {
    char *bytes;
    size_t size;
} Mapping;

/* Fortran order is read out of order, so the elements are mapped, at the end of `mapping`. Those of
 * a zip's member go to a temporary file first. */
static Status array_map(Array *array, char *piece, Mapping *mapping) {
    Status status = OK;
    FILE *temporary = array->file ? NULL : tmpfile(), *file = array->file ? array->file : temporary;
    if (!file) TRY(status_from_errno("cannot make a temporary file"));
    for (int64_t left = array->member ? array_bytes(array) : 0; left > 0; left -= PIECE_BYTES) {
        size_t size = (size_t)min_i64(left, PIECE_BYTES);
        TRY(array_read(array, piece, size));
        if (fwrite(piece, 1, size, file) != size || fflush(file) != 0)
            TRY(status_from_errno("cannot unpack it to a temporary file"));
    }
    size_t size = (size_t)(array_bytes(array) + (array->file ? ftello(file) : 0));
    char *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fileno(file), 0);
    if (bytes == MAP_FAILED) TRY(status_from_errno("cannot map it"));
    *mapping = (Mapping){bytes, size};
done:
    if (temporary) fclose(temporary);
    return status;
}

typedef struct {
    Terminal *terminal;
    fitd_upload *upload;
    char *piece;
    int64_t sent, total;
    double began;
} Transfer;

static Status array_send(Array *array, Transfer *transfer) {
    Status status = OK, sending = OK;
    const NpyHeader *header = &array->header;
    Mapping mapping = {0};
    if (header->fortran_order) TRY(array_map(array, transfer->piece, &mapping));
    for (int64_t first = 0, count; first < header->count && !sending; first += count) {
        count = min_i64(header->count - first, PIECE_BYTES / header->element_bytes);
        size_t size = (size_t)(count * header->element_bytes);
        if (mapping.bytes)
            npy_gather(header, mapping.bytes + mapping.size - array_bytes(array), first, count,
                       transfer->piece);
        else
            TRY(array_read(array, transfer->piece, size));
        npy_normalize(header, transfer->piece, count);
        sending = checked(fitd_upload_write(transfer->upload, transfer->piece, size));
        transfer->sent += (int64_t)size;
        terminal_bar(transfer->terminal, (Bar){"Upload", " MiB", (double)(transfer->sent >> 20),
                                               (double)(transfer->total >> 20),
                                               seconds_now() - transfer->began, .only_live = true});
    }
    if (!sending) TRY(array_finish(array));
done:
    if (mapping.bytes) munmap(mapping.bytes, mapping.size);
    return sending ? sending : status_context(status, "%s", array->label);
}

static fitd_tensor describe(const NpyHeader *header) {
    fitd_tensor tensor = {.dtype = FITD_FLOAT32, .rank = header->rank};
    while (header->dtype && fitd_dtype_size(tensor.dtype) &&
           strcmp(fitd_dtype_name(tensor.dtype), header->dtype) != 0)
        tensor.dtype++;
    memcpy(tensor.shape, header->shape, sizeof tensor.shape);
    return tensor;
}

Status data_upload(Session *session, Data *data, uint32_t flags) {
    if (data->id || !data->x.label) return OK;
    Status status = OK;
    fitd_dataset *dataset = NULL;
    Transfer transfer = {&session->terminal, .piece = malloc(PIECE_BYTES), .began = seconds_now()};
    fitd_tensor x = describe(&data->x.header), y = describe(&data->y.header);
    bool has_y = data->y.label;
    fitd_data description =
        FITD_DATA(.x = &x, .x_count = 1, .y = has_y ? &y : NULL, .y_count = has_y);
    TRY(allocated(transfer.piece));
    TRY(checked(fitd_upload_create(session->client, &description, flags, &transfer.upload)));
    transfer.total = array_bytes(&data->x) + array_bytes(&data->y);
    TRY(array_send(&data->x, &transfer));
    if (has_y) TRY(array_send(&data->y, &transfer));
    TRY(checked(fitd_upload_finish(transfer.upload, &dataset)));
    data->id = arena_printf(&session->arena, "%s", dataset->id);
    TRY(allocated(data->id));
done:
    terminal_clear_bar(&session->terminal);
    fitd_upload_destroy(transfer.upload);
    fitd_free(dataset);
    free(transfer.piece);
    return status;
}
