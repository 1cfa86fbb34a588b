#include "server/monitor/exporter.h"

#include <microhttpd.h>
#include <netdb.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_CONNECTIONS = 64, IDLE_SECONDS = 30 };

struct Exporter {
    ExporterOptions options;
    struct MHD_Daemon *daemon;
};

static enum MHD_Result reply(struct MHD_Connection *connection, unsigned code, const char *text) {
    struct MHD_Response *response =
        MHD_create_response_from_buffer(strlen(text), (void *)text, MHD_RESPMEM_MUST_COPY);
    if (!response) return MHD_NO;
    enum MHD_Result result = MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                                                     "text/plain; version=0.0.4; charset=utf-8");
    if (result) result = MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
    if (result) result = MHD_queue_response(connection, code, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result answer(void *context, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *body,
                              size_t *body_size, // NOLINT(readability-non-const-parameter)
                              void **state) {
    (void)version, (void)body, (void)body_size, (void)state;
    const ExporterOptions *options = &((const Exporter *)context)->options;
    if (strcmp(path, "/metrics") != 0)
        return reply(connection, MHD_HTTP_NOT_FOUND, "The metrics are at /metrics.\n");
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return reply(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "Use GET.\n");
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (!out) return MHD_NO;
    options->measure(options->context);
    Status status = metrics_print(options->metrics, out);
    const bool failed = status || ferror(out);
    enum MHD_Result result = fclose(out) || failed ? MHD_NO : reply(connection, MHD_HTTP_OK, text);
    status_free(status);
    free(text);
    return result;
}

static Status listen_on(const char *address, int *listener) {
    const char *colon = strrchr(address, ':'), *port = colon + 1;
    char host[NI_MAXHOST];
    const int brackets = *address == '[' && colon[-1] == ']';
    snprintf(host, sizeof host, "%.*s", (int)(colon - address) - 2 * brackets, address + brackets);
    struct addrinfo *found;
    const int error =
        getaddrinfo(host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error) return INVALID("cannot listen on %s: %s", address, gai_strerror(error));
    *listener = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    const bool listens =
        *listener >= 0 &&
        setsockopt(*listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(*listener, found->ai_addr, found->ai_addrlen) == 0 &&
        listen(*listener, MAX_CONNECTIONS) == 0;
    Status status = listens ? OK : status_from_errno("cannot listen on %s", address);
    freeaddrinfo(found);
    return status;
}

Status exporter_create(const ExporterOptions *options, Exporter **created) {
    Status status = OK;
    int listener = -1;
    Exporter *exporter = calloc(1, sizeof *exporter);
    TRY(allocated(exporter));
    exporter->options = *options;
    TRY(listen_on(options->address, &listener));
    exporter->daemon = MHD_start_daemon(
        MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, answer, exporter,
        MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_CONNECTION_LIMIT, (unsigned)MAX_CONNECTIONS,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_SECONDS, MHD_OPTION_END);
    if (!exporter->daemon) TRY(status_new(STATUS_INTERNAL, "cannot start the HTTP server"));
    log_printf(options->logger, LOG_INFO, "metrics are at http://%.*s:%d/metrics",
               (int)(strrchr(options->address, ':') - options->address), options->address,
               MHD_get_daemon_info(exporter->daemon, MHD_DAEMON_INFO_BIND_PORT)->port);
    *created = exporter;
    return OK;
done:
    if (listener >= 0) close(listener);
    free(exporter);
    return status_context(status, "--metrics-listen");
}

void exporter_destroy(Exporter *exporter) {
    if (exporter) MHD_stop_daemon(exporter->daemon);
    free(exporter);
}
