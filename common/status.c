#include "common/status.h"

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct Failure {
    StatusCode code;
    char *message;
    bool constant; /* marked, not known by address: a loaded module has its own copy of this file */
};

static struct Failure out_of_memory = {STATUS_RESOURCE_EXHAUSTED, "out of memory", true};

Status status_out_of_memory(void) {
    return &out_of_memory;
}

Status status_newv(StatusCode code, const char *format, va_list arguments) {
    Status status = calloc(1, sizeof *status);
    if (!status || vasprintf(&status->message, format, arguments) < 0) {
        free(status);
        return &out_of_memory;
    }
    status->code = code;
    return status;
}

Status status_new(StatusCode code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    Status status = status_newv(code, format, arguments);
    va_end(arguments);
    return status;
}

static Status with_context(Status status, const char *format, va_list arguments) {
    char *context;
    if (!status || vasprintf(&context, format, arguments) < 0) return status;
    Status wider = status_new(status->code, "%s: %s", context, status->message);
    free(context);
    status_free(status);
    return wider;
}

Status status_context(Status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    status = with_context(status, format, arguments);
    va_end(arguments);
    return status;
}

static StatusCode code_of_errno(int error) {
    switch (error) {
    case EDQUOT:
    case EFBIG:
    case EMFILE:
    case ENFILE:
    case ENOMEM:
    case ENOSPC: return STATUS_RESOURCE_EXHAUSTED;
    case ENOENT: return STATUS_NOT_FOUND;
    default: return STATUS_INTERNAL;
    }
}

Status status_from_errno(const char *format, ...) {
    int error = errno;
    char text[128];
    Status status = status_new(code_of_errno(error), "%s", strerror_r(error, text, sizeof text));
    va_list arguments;
    va_start(arguments, format);
    status = with_context(status, format, arguments);
    va_end(arguments);
    return status;
}

StatusCode status_code(Status status) {
    return status ? status->code : STATUS_OK;
}

const char *status_message(Status status) {
    return status ? status->message : "";
}

const char *status_code_name(StatusCode code) {
    static const char *const names[] = {
        "OK",
        "CANCELLED",
        "UNKNOWN",
        "INVALID_ARGUMENT",
        "DEADLINE_EXCEEDED",
        "NOT_FOUND",
        "ALREADY_EXISTS",
        "PERMISSION_DENIED",
        "RESOURCE_EXHAUSTED",
        "FAILED_PRECONDITION",
        "ABORTED",
        "OUT_OF_RANGE",
        "UNIMPLEMENTED",
        "INTERNAL",
        "UNAVAILABLE",
        "DATA_LOSS",
        "UNAUTHENTICATED",
    };
    return (size_t)code < sizeof names / sizeof *names ? names[code] : "UNKNOWN";
}

void status_free(Status status) {
    if (!status || status->constant) return;
    free(status->message);
    free(status);
}
