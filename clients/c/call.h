/* Blocking calls that send and receive protobuf-c messages. Only call.c and access.c know gRPC's C
 * core. A Call belongs to one thread at a time. */
#ifndef CLIENTS_C_CALL_H
#define CLIENTS_C_CALL_H

#include <fitd.h>
#include <protobuf-c/protobuf-c.h>

#include "common/arena.h"

typedef struct {
    const ProtobufCServiceDescriptor *service;
    const char *name;
} Method;

#define METHOD(service, name) ((Method){&fitd__v1__##service##_service__descriptor, name})

typedef struct Call Call;

/* Sends `request` as the only message, or leaves the sending to call_send if that is NULL. Whether
 * or not this succeeds, the caller destroys `*call`. */
MUST_CHECK Status call_create(fitd_client *client, Method method, const void *request, Call **call);
MUST_CHECK Status call_send(Call *call, const void *message, bool last);

/* For replies that are on the wire also messages of that type. */
void call_read_as(Call *call, const ProtobufCMessageDescriptor *type);

/* Unpacks the next message into `arena`. After the last, `*message` is NULL and the result is the
 * call's own. */
MUST_CHECK Status call_receive(Call *call, Arena *arena, void **message);

/* The same for a call that has exactly one reply. */
MUST_CHECK Status call_receive_only(Call *call, Arena *arena, void **message);

/* Whether call_receive has something to return within that time. */
bool call_wait(Call *call, double seconds);

/* Whether fitd_client_interrupt has been called. */
bool call_interrupted(fitd_client *client);

/* Whether the server has ever answered this client. One that has not is never waited for. */
bool call_has_reached(fitd_client *client);
double call_reconnect_seconds(const fitd_client *client);

/* Waits for a server that is away, between the tries of one call. Zero it at first, and after
 * progress. */
typedef struct {
    double deadline, tried; /* by `clock_seconds` */
} Patience;

/* Tells whether to try again. If so, it has paused and freed `*status`. */
bool call_again(fitd_client *client, Patience *patience, Status *status);

/* Cancels the call if it is still going. */
void call_destroy(Call *call);

MUST_CHECK Status call_unary(fitd_client *client, Method method, const void *request, Arena *arena,
                             void **reply);

/* For a reply that breaks the API's promises. */
MUST_CHECK Status bad_reply(const char *what);

/* Copies a caller's size-tagged struct over `ours`, whichever version of it is newer. */
MUST_CHECK Status sized_copy(void *ours, size_t our_size, const void *theirs, const char *type);

/* A fitd_error is a Status under its public name. */
static inline fitd_error *as_error(Status status) {
    return (fitd_error *)status;
}

static inline Status as_status(const fitd_error *error) {
    return (Status)error;
}

#endif
