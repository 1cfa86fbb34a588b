/* `fitd token`, which edits a tokens file. It needs no server, and a running one follows it. */
#ifndef SERVER_ACCESS_COMMAND_H
#define SERVER_ACCESS_COMMAND_H

/* Takes the arguments after "token", which end in NULL, and gives the exit status. */
int token_command(char *const *arguments);

#endif
