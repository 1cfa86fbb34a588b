/* fitctl's command line. One table lists the commands and another the options, and parsing and
 * help both come from them. */
#ifndef CLIENTS_CLI_ARGUMENTS_H
#define CLIENTS_CLI_ARGUMENTS_H

#include "clients/cli/fitctl.h"

typedef struct {
    const char *name, *operands;
    int least, most; /* operands */
    int option_sets;
    Status (*run)(Session *session);
    const char *summary, *example;
} Command;

/* Fills the session from `arguments`, which end with NULL. `*found` is set as soon as a command is
 * named, even if a later word is wrong. Only --help and --version succeed without one. */
MUST_CHECK Status arguments_parse(Session *session, int count, char **arguments,
                                  const Command **found);

/* With no command, the list of them. */
void arguments_print_help(Session *session, const Command *command);

#endif
