/* Where the server may listen, given how it is protected. */
#ifndef SERVER_ADDRESS_H
#define SERVER_ADDRESS_H

#include "common/log.h"
#include "server/flags.h"

typedef struct {
    char text[256];
} Host;

/* Checks --listen and --metrics-listen, and the flags of TLS and tokens that go with them. */
MUST_CHECK Status address_check(const Flags *flags, Host *host);
/* Logs what is allowed, but unsafe. */
void address_warn(const Flags *flags, const Host *host, const Logger *logger);

#endif
