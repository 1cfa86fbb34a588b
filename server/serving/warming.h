/* Gets a model ready to be published. Any thread may call, and both wait for the disk and the pool.
 */
#ifndef SERVER_SERVING_WARMING_H
#define SERVER_SERVING_WARMING_H

#include <fitd/v1/serving.pb-c.h>

#include "server/serving/resident.h"

/* Checks that the model has weights and can predict, loads it, and runs it on a batch of the inputs
 * that it declares. That tells a version's `inputs`, `outputs` and `mixes_rows`, which it sets. */
MUST_CHECK Status warm_for_inputs(Resident *resident, const ResidentOptions *options, Arena *arena,
                                  Fitd__V1__ModelVersion *version);

/* Prepares each batch size and shape that another model has been asked for lately, as far as they
 * suit this one and there is room. */
void warm_like(Resident *resident, Resident *other);

#endif
