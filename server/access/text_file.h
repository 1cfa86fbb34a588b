/* The operator's small files: tokens, certificates and keys. Any thread may call. */
#ifndef SERVER_ACCESS_TEXT_FILE_H
#define SERVER_ACCESS_TEXT_FILE_H

#include <stdbool.h>

#include "common/arena.h"

typedef struct {
    const char *text; /* it has no NUL before its end */
    size_t size;
} TextFile;

MUST_CHECK Status text_file_read(const char *path, Arena *arena, TextFile *file);

/* Waits for other editors of the file, and holds them off until `descriptor` is closed. A file that
 * it creates is empty, and only its owner may read it. */
MUST_CHECK Status text_file_lock(const char *path, bool create, int *descriptor);
/* A reader finds all of the old text or all of the new. The file keeps its owner and its mode. */
MUST_CHECK Status text_file_replace(const char *path, const char *text);

#endif
