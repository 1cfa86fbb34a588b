/* The archive's side of the helper process: between an HDF5 file in memory and `Archive.weights`.
 * Any thread may call. */
#ifndef ENGINE_KERAS_ARCHIVE_WEIGHTS_H
#define ENGINE_KERAS_ARCHIVE_WEIGHTS_H

#include <stdio.h>

#include "engine/keras/archive.h"

/* An empty file in memory, for the caller to close. */
MUST_CHECK Status memory_file_create(FILE **file);

/* Adds the weights of `hdf5` to `archive`, sorted by name. They may take `limit` bytes. */
MUST_CHECK Status archive_weights_decode(FILE *hdf5, int64_t limit, Archive *archive);

/* Fills `hdf5`, which was empty. */
MUST_CHECK Status archive_weights_encode(const Archive *archive, FILE *hdf5);

#endif
