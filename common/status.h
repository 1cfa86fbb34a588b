/* The result of a function that can fail: NULL for success, or a code and a message for a person.
 *
 * Whoever receives a failure owns it, and either passes it up or frees it. Context is added on the
 * way up, so the reader sees `layer "a": units must be positive`. Any thread may call. */
#ifndef COMMON_STATUS_H
#define COMMON_STATUS_H

#include <stdarg.h>
#include <stddef.h>

#define MUST_CHECK __attribute__((warn_unused_result))
#define PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))

/* gRPC's codes, by their numbers. */
typedef enum {
    STATUS_OK = 0,
    STATUS_CANCELLED = 1,
    STATUS_UNKNOWN = 2,
    STATUS_INVALID_ARGUMENT = 3,
    STATUS_DEADLINE_EXCEEDED = 4,
    STATUS_NOT_FOUND = 5,
    STATUS_ALREADY_EXISTS = 6,
    STATUS_PERMISSION_DENIED = 7,
    STATUS_RESOURCE_EXHAUSTED = 8,
    STATUS_FAILED_PRECONDITION = 9,
    STATUS_ABORTED = 10,
    STATUS_OUT_OF_RANGE = 11,
    STATUS_UNIMPLEMENTED = 12,
    STATUS_INTERNAL = 13,
    STATUS_UNAVAILABLE = 14,
    STATUS_DATA_LOSS = 15,
    STATUS_UNAUTHENTICATED = 16,
} StatusCode;

typedef struct Failure *Status;

#define OK ((Status)NULL)

MUST_CHECK __attribute__((returns_nonnull)) Status status_new(StatusCode code, const char *format,
                                                              ...) PRINTF_LIKE(2, 3);
MUST_CHECK __attribute__((returns_nonnull)) Status status_newv(StatusCode code, const char *format,
                                                               va_list arguments) PRINTF_LIKE(2, 0);

/* A failure for the current errno, whose text follows the message. */
MUST_CHECK __attribute__((returns_nonnull)) Status status_from_errno(const char *format, ...)
    PRINTF_LIKE(1, 2);

/* Allocates nothing. */
MUST_CHECK __attribute__((returns_nonnull)) Status status_out_of_memory(void);

/* Puts "context: " before a failure's message. Takes `status` over; success stays success. */
MUST_CHECK Status status_context(Status status, const char *format, ...) PRINTF_LIKE(2, 3);

StatusCode status_code(Status status);
const char *status_message(Status status);
const char *status_code_name(StatusCode code); /* "INVALID_ARGUMENT" */
void status_free(Status status);

#define INVALID(...) status_new(STATUS_INVALID_ARGUMENT, __VA_ARGS__)

/* The one propagation macro. The function declares `Status status = OK` and ends in `done:`. */
#define TRY(expression)                                                                            \
    do {                                                                                           \
        status = (expression);                                                                     \
        if (status) goto done;                                                                     \
    } while (0)

/* For TRY(allocated(pointer)). */
MUST_CHECK static inline Status allocated(const void *pointer) {
    return pointer ? OK : status_out_of_memory();
}

#endif
