/* From the engine's records to an HDF5 file, in the oldest format as h5py writes it. Nothing in it
 * has a time stamp, so the same records give the same bytes. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "common/checked.h"
#include "common/pages.h"
#include "engine/keras/weights/helper.h"

enum { PIECE = 4 << 20 }; /* bytes that are held twice on their way in or out */

static hid_t must(hid_t result, const char *name) {
    if (result < 0) fail(STATUS_INTERNAL, "HDF5 cannot write \"%.200s\"", name);
    return result;
}

static hid_t timeless(hid_t property_class) {
    hid_t properties = must(H5Pcreate(property_class), "/");
    must(H5Pset_obj_track_times(properties, false), "/");
    return properties;
}

static const char *take(Input *rest, int64_t size) {
    if (size < 0 || size > rest->size) fail(STATUS_INTERNAL, "a record is cut off");
    rest->bytes += size;
    rest->size -= size;
    return rest->bytes - size;
}

typedef struct {
    hid_t file;
    hid_t links, groups, datasets; /* how each is created */
} Writer;

static void write_record(const Writer *writer, Input *rest) {
    WeightRecord record;
    memcpy(&record, take(rest, sizeof record), sizeof record);
    char *name = strndup(take(rest, record.name_bytes), (size_t)record.name_bytes);
    if (!name) fail(STATUS_RESOURCE_EXHAUSTED, "out of memory");

    Shape shape;
    int64_t bytes;
    if (record.dtype == RECORD_GROUP) {
        hid_t group = H5Gopen2(writer->file, name, H5P_DEFAULT);
        if (group < 0)
            group = H5Gcreate2(writer->file, name, writer->links, writer->groups, H5P_DEFAULT);
        must(H5Gclose(group), name);
    } else if (weight_record_shape(&record, &shape, &bytes)) {
        hsize_t dims[MAX_RANK];
        for (int i = 0; i < MAX_RANK; i++) dims[i] = (hsize_t)shape.dims[i];
        hid_t type = record.dtype == DTYPE_F32 ? H5T_NATIVE_FLOAT : H5T_NATIVE_INT32;
        hid_t space = shape.rank ? H5Screate_simple(shape.rank, dims, NULL) : H5Screate(H5S_SCALAR);
        hid_t dataset = H5Dcreate2(writer->file, name, type, space, writer->links, writer->datasets,
                                   H5P_DEFAULT);
        must(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, take(rest, bytes)), name);
        must(H5Dclose(dataset), name);
        H5Sclose(space);
    } else {
        fail(STATUS_INTERNAL, "\"%.200s\" is neither float32 nor int32", name);
    }
    free(name);
}

static const char *image; /* the closed file's bytes */

static herr_t keep_image(void *bytes, H5FD_file_image_op_t occasion, void *unused) {
    (void)occasion, (void)unused;
    image = bytes;
    return 0;
}

void write_weights(const Input *input) {
    allow_memory(input, input->size);
    hid_t access = must(H5Pcreate(H5P_FILE_ACCESS), "/");
    must(H5Pset_fapl_core(access, (size_t)min_i64(input->size / 2 + (1 << 20), PIECE), false), "/");
    must(H5Pset_file_image_callbacks(access,
                                     &(H5FD_file_image_callbacks_t){.image_free = keep_image}),
         "/");
    must(H5Pset_libver_bounds(access, H5F_LIBVER_EARLIEST, H5F_LIBVER_V18), "/");
    Writer writer = {
        .file = must(H5Fcreate("weights", H5F_ACC_TRUNC, timeless(H5P_FILE_CREATE), access), "/"),
        .links = must(H5Pcreate(H5P_LINK_CREATE), "/"),
        .groups = timeless(H5P_GROUP_CREATE),
        .datasets = timeless(H5P_DATASET_CREATE),
    };
    must(H5Pset_create_intermediate_group(writer.links, true), "/");
    int64_t freed = 0;
    for (Input rest = *input; rest.size;) {
        write_record(&writer, &rest);
        const int64_t used = (input->size - rest.size) / PIECE * PIECE;
        if (used > freed)
            fallocate(STDIN_FILENO, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, freed,
                      used - freed);
        freed = used;
    }

    must(H5Fflush(writer.file, H5F_SCOPE_LOCAL), "/");
    const int64_t size = must(H5Fget_file_image(writer.file, NULL, 0), "/");
    must(H5Fclose(writer.file), "/");
    if (!image) fail(STATUS_INTERNAL, "HDF5 did not close the file");
    for (int64_t at = 0; at < size; at += PIECE) {
        emit(image + at, min_i64(PIECE, size - at));
        pages_drop(image + at, min_i64(PIECE, size - at));
    }
}
