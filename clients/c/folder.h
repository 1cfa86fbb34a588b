/* Files and folders of this machine as the bytes of an upload. A folder becomes a tar with no dates
 * or owners, so the same files always give the same bytes. */
#ifndef CLIENTS_C_FOLDER_H
#define CLIENTS_C_FOLDER_H

#include <stdint.h>

#include "common/status.h"

/* Takes the next bytes. */
typedef Status Sink(void *context, const void *bytes, size_t size);

/* Passes on a file, or a folder without its hidden files. */
MUST_CHECK Status path_read(const char *path, Sink *sink, void *context);

#endif
