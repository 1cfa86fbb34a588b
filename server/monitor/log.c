#include "server/monitor/log.h"

#include <stdbool.h>
#include <stdio.h>
#include <time.h>

#include "server/rpc/message.h"

enum { LINE_BYTES = 4096 }; /* a pipe takes this much in one piece */

/* C0 and C1 controls, and the characters that break a line or change its direction. */
static bool is_control(const uint8_t *c) {
    if (c[0] == 0xc2) return c[1] < 0xa0;
    if (c[0] == 0xe2 && c[1] == 0x80) return c[2] >= 0xa8 && c[2] <= 0xae;
    if (c[0] == 0xe2 && c[1] == 0x81) return c[2] >= 0xa6 && c[2] <= 0xa9;
    return c[0] < ' ' || c[0] == 0x7f;
}

static void write_line(void *least, LogLevel level, const char *text) {
    if (level < *(const LogLevel *)least) return;
    struct timespec now;
    struct tm parts;
    clock_gettime(CLOCK_REALTIME, &now);
    char line[LINE_BYTES];
    size_t used = strftime(line, sizeof line, "%FT%T", gmtime_r(&now.tv_sec, &parts));
    used += (size_t)snprintf(line + used, sizeof line - used, ".%03ldZ %s ", now.tv_nsec / 1000000,
                             log_level_name(level));
    while (*text && used < sizeof line - sizeof "\\xff...\n") {
        int length = utf8_length(text);
        if (length == 0 || is_control((const uint8_t *)text))
            used += (size_t)snprintf(line + used, sizeof line - used, "\\x%02x", (uint8_t)*text++);
        else
            while (length--) line[used++] = *text++;
    }
    snprintf(line + used, sizeof line - used, "%s\n", *text ? "..." : "");
    fputs(line, stderr);
}

Logger stderr_logger(LogLevel *least) {
    return (Logger){write_line, least};
}
