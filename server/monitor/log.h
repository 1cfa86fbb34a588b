/* The server's own log: a line on stderr for each message, with the time and the level. Control
 * characters are escaped, so a user's text can neither start a line nor steer a terminal. */
#ifndef SERVER_MONITOR_LOG_H
#define SERVER_MONITOR_LOG_H

#include "common/log.h"

/* Drops messages below `least`, which outlives the logger. */
Logger stderr_logger(LogLevel *least);

#endif
