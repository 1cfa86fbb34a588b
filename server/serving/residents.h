/* The models that are loaded, by their files, and the account of their memory. Pinned ones stay.
 * The others are a cache, which is bounded and gives way to jobs. Any thread may call. */
#ifndef SERVER_SERVING_RESIDENTS_H
#define SERVER_SERVING_RESIDENTS_H

#include "server/serving/resident.h"

typedef struct Residents Residents;

/* It sets the options' `hold` itself. */
MUST_CHECK Status residents_create(const ResidentOptions *options, Residents **residents);
/* Before the pool is destroyed. Every query fails from then on. */
void residents_stop(Residents *all);
/* After the pool is destroyed, and all references are released. */
void residents_destroy(Residents *all);

/* Gives a new reference, and never waits. */
MUST_CHECK Status residents_find(Residents *all, const char *file, Resident **resident);
/* `change` is 1 or -1. Taking a pin away may wait for the device. */
void residents_pin(Residents *all, Resident *resident, int change);

#endif
