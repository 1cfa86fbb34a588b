/* The server's own log. Each message becomes a line on stderr, as text or JSON, and the latest are
 * kept for readers. Control characters are escaped, so a user's text can neither start a line nor
 * steer a terminal. Any thread may call. */
#ifndef SERVER_MONITOR_LOG_H
#define SERVER_MONITOR_LOG_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>
#include <time.h>

#include "common/arena.h"
#include "common/log.h"

typedef struct ServerLog ServerLog;

/* Messages below `least` are dropped, unless a reader waits for them. NULL without memory. */
ServerLog *server_log_create(LogLevel least, bool json);
/* After the last reader has left. */
void server_log_destroy(ServerLog *log);

Logger server_log_logger(ServerLog *log);
/* For what scripts wait for: it drops nothing. */
Logger server_log_announcer(ServerLog *log);
/* Tells the readers that they need wait for no more. */
void server_log_end(ServerLog *log);

typedef struct {
    int64_t sequence;
    struct timespec time;
    LogLevel level;
    char *message;
} LogLine;

typedef struct LogReader {
    LogLevel least;
    /* Called when there is more to read. It must neither wait nor log. */
    void (*wake)(void *context);
    void *context;
    /* Private: */
    ServerLog *log;
    int64_t next;
    LIST_ENTRY(LogReader) link;
} LogReader;

/* It starts with the oldest line that is kept. */
void log_reader_attach(LogReader *reader, ServerLog *log);
/* After this, `wake` is not called. It accepts a reader that was never attached. */
void log_reader_detach(LogReader *reader);
/* Copies out some of the lines that it has not seen. `ended` tells whether the log has. */
MUST_CHECK Status log_reader_take(LogReader *reader, Arena *arena, LogLine **lines, int *count,
                                  bool *ended);

#endif
