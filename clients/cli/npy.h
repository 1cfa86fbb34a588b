/* NumPy's .npy format. It depends only on common/, does no input or output, and trusts no byte. */
#ifndef CLIENTS_CLI_NPY_H
#define CLIENTS_CLI_NPY_H

#include <stdbool.h>
#include <stdint.h>

#include "common/status.h"

#define NPY_MAGIC "\x93NUMPY"

enum { NPY_MAX_RANK = 8, NPY_PREFIX_BYTES = 12, NPY_MAX_HEADER_BYTES = 1 << 14 };

typedef struct {
    const char *dtype; /* "float32"; a constant string */
    int element_bytes;
    bool big_endian, fortran_order;
    int rank;
    int64_t shape[NPY_MAX_RANK];
    int64_t count; /* of elements, whose bytes fit in an int64_t too */
} NpyHeader;

/* From a file's first bytes, the size of its whole header: no less than the prefix, and no more
 * than the maximum. The elements follow it. */
MUST_CHECK Status npy_header_size(const char prefix[NPY_PREFIX_BYTES], size_t *size);

/* `bytes` are the whole header, of the size that npy_header_size gave. */
MUST_CHECK Status npy_header_parse(const char *bytes, size_t size, NpyHeader *header);

/* The header for row-major, little-endian elements. Returns its size, or 0 for an unknown dtype. */
size_t npy_header_format(const char *dtype, int rank, const int64_t *shape,
                         char bytes[NPY_MAX_HEADER_BYTES]);

/* From all the `elements` of an array in Fortran order, copies those that are at positions `first`
 * to `first + count` in row-major order. */
void npy_gather(const NpyHeader *header, const char *elements, int64_t first, int64_t count,
                char *out);

/* Makes elements little-endian, and bools 0 or 1, in place. */
void npy_normalize(const NpyHeader *header, char *elements, int64_t count);

#endif
