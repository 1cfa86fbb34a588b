/* fitctl: runs one command with a client, and turns its outcome into output and an exit status. */
#include <signal.h>
#include <stdlib.h>

#include "clients/cli/arguments.h"
#include "common/checked.h"

enum { EXIT_USAGE = 2 };

Status checked(fitd_error *error) {
    if (!error) return OK;
    Status status = status_new((StatusCode)fitd_error_code(error), "%s", fitd_error_message(error));
    fitd_error_free(error);
    return status;
}

Text server_flag_text(const Session *session) {
    Text text = {0};
    if (session->server) text_append(&text, " --server %s", session->server);
    const fitd_client_options *c = &session->connection;
    if (c->token) text_append(&text, " --token TOKEN");
    if (c->tls) text_append(&text, " --tls");
    if (c->tls_ca) text_append(&text, " --tls-ca %s", c->tls_ca);
    if (c->tls_client_cert) text_append(&text, " --tls-client-cert %s", c->tls_client_cert);
    if (c->tls_client_key) text_append(&text, " --tls-client-key %s", c->tls_client_key);
    return text;
}

/* A signal handler can reach nothing but globals. */
static fitd_client *_Atomic running_client;
static volatile sig_atomic_t caught_signal;

static void interrupt(int signal_number) {
    fitd_client *client = running_client;
    caught_signal = signal_number;
    if (client) fitd_client_interrupt(client);
}

bool is_interrupted(void) {
    return caught_signal != 0;
}

static void say_server_lost(void *terminal) {
    terminal_line(terminal, stderr, "Lost the server; waiting for it to come back");
}

/* The first signal ends the command in order, leaving no partial file. A second ends it at once. */
static Status run(Session *session, const Command *command) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    session->connection.size = sizeof session->connection;
    session->connection.address = session->server;
    session->connection.server_lost = say_server_lost;
    session->connection.context = &session->terminal;
    Status status = checked(fitd_client_create(&session->connection, &session->client));
    if (status) return status;
    running_client = session->client;
    struct sigaction old, action = {.sa_handler = interrupt, .sa_flags = SA_RESETHAND | SA_RESTART};
    for (int i = 0; i < COUNT_OF(signals); i++)
        if (sigaction(signals[i], NULL, &old) == 0 && old.sa_handler != SIG_IGN) /* nohup */
            sigaction(signals[i], &action, NULL);
    status = command->run(session);
    running_client = NULL;
    fitd_client_destroy(session->client);
    return status;
}

int main(int argc, char **argv) {
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);
    Session session = {.request = {.size = sizeof session.request}, .terminal = terminal_detect()};
    const Command *command = NULL;
    Status status = arguments_parse(&session, argc, argv + (argc > 0), &command);
    int failure = status ? EXIT_USAGE : EXIT_FAILURE;
    if (!status && session.json && !session.help) status = terminal_use_json(&session.terminal);
    if (!status && session.version) {
        printf("fitctl %s\n", fitd_version());
        terminal_json(&session.terminal, json_pack("{ss}", "version", fitd_version()));
    } else if (!status && (session.help || !command)) {
        arguments_print_help(&session, command);
    } else if (!status) {
        status = run(&session, command);
    }
    if (!status && terminal_has_failed(&session.terminal))
        status = status_new(STATUS_INTERNAL, "cannot write to standard output");

    if (status && !caught_signal) {
        terminal_line(&session.terminal, stderr, "fitctl: %s", status_message(status));
        terminal_json(&session.terminal, json_pack("{s{ss so}}", "error", "code",
                                                   status_code_name(status_code(status)), "message",
                                                   json_of_text(status_message(status))));
    }
    if (failure == EXIT_USAGE)
        fprintf(stderr, "See `fitctl %s%s--help`.\n", command ? command->name : "",
                command ? " " : "");
    int exit_status = status ? failure : EXIT_SUCCESS;
    status_free(status);
    arena_clear(&session.arena);
    /* A shell stops its script only if the program died of the signal. */
    if (caught_signal) raise(caught_signal);
    return exit_status;
}
