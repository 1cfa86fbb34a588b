#include "server/access/command.h"

#include <stdlib.h>
#include <string.h>

#include "server/access/tokens.h"

enum { EXIT_USAGE = 2 };

static const char usage[] =
    "Usage: fitd token add NAME --role admin|train|predict --tokens FILE\n"
    "       fitd token remove NAME --tokens FILE\n"
    "       fitd token list --tokens FILE\n\n"
    "add prints a new token, once: the file keeps only its hash. A running server follows the\n"
    "file. What a user owns goes by NAME, so remove and add replace a lost token.\n"
    "--tokens is also FITD_TOKENS.\n";

typedef struct {
    const char *action, *name, *role, *tokens;
    bool help;
} Command;

static bool is(const char *text, const char *word) {
    return text && strcmp(text, word) == 0;
}

/* Takes "--option value" or "--option=value". */
static bool take(char *const **arguments, const char *option, const char **value) {
    const char *given = **arguments;
    const size_t length = strlen(option);
    if (strncmp(given, option, length) != 0) return false;
    if (given[length] == '=')
        *value = given + length + 1;
    else if (!given[length] && (*arguments)[1])
        *value = *++*arguments;
    else
        return false;
    return true;
}

static Status parse(char *const *arguments, Command *c) {
    *c = (Command){.tokens = getenv("FITD_TOKENS")}; // NOLINT(concurrency-mt-unsafe): no threads
    for (; *arguments; arguments++) {
        if (take(&arguments, "--role", &c->role) || take(&arguments, "--tokens", &c->tokens))
            continue;
        if ((c->help = is(*arguments, "--help"))) return OK;
        if (**arguments == '-' || c->name) return INVALID("%s does not belong here", *arguments);
        *(c->action ? &c->name : &c->action) = *arguments;
    }
    const bool adds = is(c->action, "add"), lists = is(c->action, "list");
    if (!adds && !lists && !is(c->action, "remove")) return INVALID("say add, remove or list");
    if (lists == !!c->name) return INVALID("%s takes %s NAME", c->action, lists ? "no" : "a");
    if (adds != !!c->role) return INVALID("%s takes %s --role", c->action, adds ? "a" : "no");
    return c->tokens && *c->tokens ? OK : INVALID("--tokens FILE is missing");
}

static Status run(const Command *c) {
    if (is(c->action, "list")) return tokens_print(c->tokens, stdout);
    if (is(c->action, "remove")) return tokens_remove(c->tokens, c->name);
    Token token;
    Status status = tokens_add(c->tokens, c->name, c->role, &token);
    if (!status && (puts(token.text) < 0 || fflush(stdout) != 0))
        status = status_from_errno("cannot print %s's token; remove it, and add it again", c->name);
    return status;
}

int token_command(char *const *arguments) {
    Command command;
    Status status = parse(arguments, &command);
    const int failure = status ? EXIT_USAGE : EXIT_FAILURE;
    if (command.help) fputs(usage, stdout);
    if (!status && !command.help) status = run(&command);
    if (!status) return EXIT_SUCCESS;
    fprintf(stderr, "fitd: %s\n%s", status_message(status),
            failure == EXIT_USAGE ? "Try fitd token --help.\n" : "");
    status_free(status);
    return failure;
}
