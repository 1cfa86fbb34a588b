/* One prediction of a call, whichever protocol asked for it. A stored model is served by its
 * resident. What does not suit one, being JSON or large, is an urgent job of the pool. For the
 * steps of a call. */
#ifndef SERVER_SERVICES_PREDICTION_H
#define SERVER_SERVICES_PREDICTION_H

#include "server/services/services.h"

typedef struct Prediction Prediction;

typedef struct {
    Columns outputs;
    OutputNames names;
} Predicted;

/* Takes over the call's scratch arena, into which the recipe points, and keeps it until the
 * release. With a stored model and inline data it never waits. `*prediction` is set whatever the
 * outcome, perhaps to NULL. */
MUST_CHECK Status prediction_start(RpcCall *call, const Recipe *recipe, Prediction **prediction);

/* For the step that started it, and each later one. `*result` is NULL while it is under way, and
 * the call is then woken. A result lasts until the release. */
MUST_CHECK Status prediction_poll(Prediction *prediction, const Predicted **result);

/* Cancels it if it is under way. Accepts NULL, and never waits. */
void prediction_release(Prediction *prediction);

/* Fails if outputs with elements of that size, or of their own if it is 0, exceed one message. */
MUST_CHECK Status prediction_check_size(const RpcCall *call, Columns outputs, int element_bytes);

#endif
