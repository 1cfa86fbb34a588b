/* Where the running program is, and how it starts another. Any thread may call. */
#ifndef COMMON_PROGRAM_H
#define COMMON_PROGRAM_H

#include <limits.h>
#include <sys/types.h>

#include "common/status.h"

MUST_CHECK Status program_path(char path[PATH_MAX]);
/* The path of `name`, which is relative to the program's directory and need not exist. */
MUST_CHECK Status program_neighbour(const char *name, char path[PATH_MAX]);

/* Either keeps Ctrl-C at the parent's terminal from a child. */
typedef enum { OWN_GROUP, OWN_SESSION } Detachment;

/* Starts `arguments[0]` with no signal blocked or ignored, and with no descriptor but `streams`,
 * which become its standard input, output and error. Returns an errno. */
MUST_CHECK int program_spawn(char *const *arguments, char *const *environment, const int streams[3],
                             Detachment detachment, pid_t *child);

#endif
