#include "server/devices.h"

#include <string.h>

#include "kernels/cpu/cpu.h"

Status devices_open(const Flags *flags, const Logger *logger, Devices *devices) {
    Status status = OK;
    if (strcmp(flags->device, "cuda") == 0)
        return status_new(STATUS_FAILED_PRECONDITION, "this build of fitd has no CUDA back end");
    const char *isa = strcmp(flags->cpu_isa, "auto") == 0 ? NULL : flags->cpu_isa;
    TRY(cpu_device_create(isa, &devices->items[0]));
    devices->count = 1;
    for (int i = 0; i < devices->count; i++)
        log_printf(logger, LOG_INFO, "device %s: %s", devices->items[i]->name,
                   devices->items[i]->description);
done:
    return status;
}

void devices_close(Devices *devices) {
    while (devices->count) device_destroy(devices->items[--devices->count]);
}

Status devices_health(const Devices *devices) {
    Status status = OK;
    for (int i = 0; !status && i < devices->count; i++) {
        Device *device = devices->items[i];
        if (device->ops->health)
            status = status_context(device->ops->health(device), "device %s", device->name);
    }
    return status;
}
