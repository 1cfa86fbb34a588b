#include "server/monitor/log.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/checked.h"
#include "server/rpc/message.h"

enum {
    LINE_BYTES = 4096, /* a pipe takes this much in one piece */
    KEPT_LINES = 1000,
    TAKEN_LINES = 100, /* at a time, so that they fit in a message */
};

struct ServerLog {
    LogLevel least;
    bool json;
    pthread_mutex_t lock;
    LogLine ring[KEPT_LINES];
    int64_t count; /* of the lines that have gone into it */
    LIST_HEAD(, LogReader) readers;
    bool ended;
};

/* C0 and C1 controls, and the characters that break a line or change its direction. */
static bool is_control(const uint8_t *c) {
    if (c[0] == 0xc2) return c[1] < 0xa0;
    if (c[0] == 0xe2 && c[1] == 0x80) return c[2] >= 0xa8 && c[2] <= 0xae;
    if (c[0] == 0xe2 && c[1] == 0x81) return c[2] >= 0xa6 && c[2] <= 0xa9;
    return c[0] < ' ' || c[0] == 0x7f;
}

/* Writes the character that starts `*text`, in at most 8 bytes, and steps over it. */
static int put_character(const char **text, bool json, char *out) {
    const uint8_t *c = (const uint8_t *)*text;
    const int length = utf8_length(*text);
    const bool plain = length > 0 && !is_control(c);
    *text += length > 0 && (plain || json) ? length : 1;
    if (plain) return sprintf(out, "%s%.*s", json && strchr("\"\\", *c) ? "\\" : "", length, c);
    if (!json) return sprintf(out, "\\x%02x", *c);
    const int code = length == 0   ? 0xfffd
                     : length == 3 ? 0x2000 | (c[1] & 0x3f) << 6 | (c[2] & 0x3f)
                                   : c[length - 1];
    return sprintf(out, "\\u%04x", code);
}

static void print_line(const LogLine *entry, bool json) {
    char time[32], line[LINE_BYTES];
    struct tm parts;
    strftime(time, sizeof time, "%FT%T", gmtime_r(&entry->time.tv_sec, &parts));
    int used = snprintf(line, sizeof line,
                        json ? "{\"time\": \"%s.%03ldZ\", \"level\": \"%s\", \"message\": \""
                             : "%s.%03ldZ %s ",
                        time, entry->time.tv_nsec / 1000000, log_level_name(entry->level));
    const char *text = entry->message;
    while (*text && used < LINE_BYTES - (int)sizeof "\\uffff...\"}\n")
        used += put_character(&text, json, line + used);
    snprintf(line + used, sizeof line - (size_t)used, "%s%s\n", *text ? "..." : "",
             json ? "\"}" : "");
    fputs(line, stderr);
}

static void record(ServerLog *log, LogLevel least, LogLevel level, const char *text) {
    LogLine line = {.level = level, .message = (char *)text};
    clock_gettime(CLOCK_REALTIME, &line.time);
    if (level >= least) print_line(&line, log->json);

    pthread_mutex_lock(&log->lock);
    bool wanted = level >= least;
    for (LogReader *r = LIST_FIRST(&log->readers); r; r = LIST_NEXT(r, link)) {
        if (level < r->least) continue;
        wanted = true;
        r->wake(r->context);
    }
    if (wanted && (line.message = strndup(text, LINE_BYTES))) {
        LogLine *slot = &log->ring[log->count++ % KEPT_LINES];
        free(slot->message);
        line.sequence = log->count;
        *slot = line;
    }
    pthread_mutex_unlock(&log->lock);
}

static void write_line(void *log, LogLevel level, const char *text) {
    record(log, ((ServerLog *)log)->least, level, text);
}

static void announce(void *log, LogLevel level, const char *text) {
    record(log, LOG_DEBUG, level, text);
}

Logger server_log_logger(ServerLog *log) {
    return (Logger){write_line, log};
}

Logger server_log_announcer(ServerLog *log) {
    return (Logger){announce, log};
}

ServerLog *server_log_create(LogLevel least, bool json) {
    ServerLog *log = calloc(1, sizeof *log);
    if (!log) return NULL;
    log->least = least;
    log->json = json;
    pthread_mutex_init(&log->lock, NULL);
    return log;
}

void server_log_end(ServerLog *log) {
    pthread_mutex_lock(&log->lock);
    log->ended = true;
    for (LogReader *r = LIST_FIRST(&log->readers); r; r = LIST_NEXT(r, link)) r->wake(r->context);
    pthread_mutex_unlock(&log->lock);
}

void server_log_destroy(ServerLog *log) {
    if (!log) return;
    for (int i = 0; i < KEPT_LINES; i++) free(log->ring[i].message);
    pthread_mutex_destroy(&log->lock);
    free(log);
}

void log_reader_attach(LogReader *reader, ServerLog *log) {
    reader->log = log;
    pthread_mutex_lock(&log->lock);
    LIST_INSERT_HEAD(&log->readers, reader, link);
    pthread_mutex_unlock(&log->lock);
}

void log_reader_detach(LogReader *reader) {
    if (!reader->log) return;
    pthread_mutex_lock(&reader->log->lock);
    LIST_REMOVE(reader, link);
    pthread_mutex_unlock(&reader->log->lock);
}

Status log_reader_take(LogReader *reader, Arena *arena, LogLine **lines, int *count, bool *ended) {
    ServerLog *log = reader->log;
    Status status = allocated(*lines = ARENA_NEW(arena, LogLine, TAKEN_LINES));
    *count = 0;
    pthread_mutex_lock(&log->lock);
    reader->next = max_i64(reader->next, log->count - KEPT_LINES);
    while (!status && reader->next < log->count && *count < TAKEN_LINES) {
        LogLine line = log->ring[reader->next++ % KEPT_LINES];
        if (line.level < reader->least) continue;
        status = allocated(line.message = utf8_clean(line.message, LINE_BYTES - 1, arena));
        (*lines)[(*count)++] = line;
    }
    *ended = log->ended;
    pthread_mutex_unlock(&log->lock);
    return status;
}
