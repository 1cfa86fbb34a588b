/* Opens the devices that the flags ask for. No other code of the server knows the back ends. */
#ifndef SERVER_DEVICES_H
#define SERVER_DEVICES_H

#include "common/log.h"
#include "kernels/device.h"
#include "server/flags.h"

enum { MAX_DEVICES = 16 };

typedef struct {
    Device *items[MAX_DEVICES];
    int count;
} Devices;

/* `devices` starts zeroed, and `devices_close` follows, whatever the outcome. */
MUST_CHECK Status devices_open(const Flags *flags, const Logger *logger, Devices *devices);
void devices_close(Devices *devices);

/* Compares each GPU with the CPU, in place of serving. */
MUST_CHECK Status devices_selftest(const Flags *flags, const Logger *logger);

/* Fails once any device needs a new process. */
MUST_CHECK Status devices_health(const Devices *devices);

#endif
