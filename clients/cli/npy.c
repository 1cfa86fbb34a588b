/* A header is the magic, two bytes of version, a length, and then a Python literal like
 * `{'descr': '<f4', 'fortran_order': False, 'shape': (3, 2), }`. */
#include "clients/cli/npy.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/checked.h"

#define NPY_MAGIC "\x93NUMPY"

enum { LENGTH_OFFSET = 8 }; /* after the signature and the version */

static const struct {
    const char *code, *name;
} dtypes[] = {
    {"f4", "float32"}, {"f8", "float64"}, {"f2", "float16"}, {"i1", "int8"},
    {"i2", "int16"},   {"i4", "int32"},   {"i8", "int64"},   {"u1", "uint8"},
    {"u2", "uint16"},  {"u4", "uint32"},  {"u8", "uint64"},  {"b1", "bool"},
};

size_t npy_header_format(const char *dtype, int rank, const int64_t *shape,
                         char bytes[NPY_MAX_HEADER_BYTES]) {
    enum { START = LENGTH_OFFSET + 2, ALIGNMENT = 64, ROOM = 64 };
    int type = 0;
    while (type < COUNT_OF(dtypes) && strcmp(dtype, dtypes[type].name) != 0) type++;
    if (type == COUNT_OF(dtypes)) return 0;
    int size =
        START + snprintf(bytes + START, ROOM, "{'descr': '<%s', 'fortran_order': False, 'shape': (",
                         dtypes[type].code);
    for (int i = 0; i < rank; i++) size += snprintf(bytes + size, ROOM, "%" PRId64 ",", shape[i]);
    size += snprintf(bytes + size, ROOM, ")}");
    while ((size + 1) % ALIGNMENT) bytes[size++] = ' ';
    bytes[size++] = '\n';
    memcpy(bytes, NPY_MAGIC "\1", LENGTH_OFFSET); /* with the terminator, version 1.0 */
    bytes[LENGTH_OFFSET] = (char)((size - START) & 0xff);
    bytes[LENGTH_OFFSET + 1] = (char)((size - START) >> 8);
    return (size_t)size;
}
