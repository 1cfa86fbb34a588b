/* Log lines. Whoever has something to say is handed a Logger; the program decides where lines go.
 * A NULL Logger drops them. Any thread may call, so `write` must allow that. */
#ifndef COMMON_LOG_H
#define COMMON_LOG_H

#include "common/status.h"

typedef enum { LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERROR } LogLevel;

typedef struct {
    void (*write)(void *context, LogLevel level, const char *line);
    void *context;
} Logger;

void log_printf(const Logger *logger, LogLevel level, const char *format, ...) PRINTF_LIKE(3, 4);
const char *log_level_name(LogLevel level); /* "warning" */

#endif
