#include "common/log.h"

#include <stdio.h>
#include <stdlib.h>

void log_printf(const Logger *logger, LogLevel level, const char *format, ...) {
    if (!logger || !logger->write) return;
    char *line;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&line, format, arguments);
    va_end(arguments);
    if (length < 0) return;
    logger->write(logger->context, level, line);
    free(line);
}

const char *log_level_name(LogLevel level) {
    static const char *const names[] = {"debug", "info", "warning", "error"};
    return names[level];
}
