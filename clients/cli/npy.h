/* The header of NumPy's .npy format, for writing results. The server reads the format. */
#ifndef CLIENTS_CLI_NPY_H
#define CLIENTS_CLI_NPY_H

#include <stddef.h>
#include <stdint.h>

enum { NPY_MAX_HEADER_BYTES = 1024 };

/* For row-major, little-endian elements. Returns its size, or 0 for an unknown dtype. */
size_t npy_header_format(const char *dtype, int rank, const int64_t *shape,
                         char bytes[NPY_MAX_HEADER_BYTES]);

#endif
