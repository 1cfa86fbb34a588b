/* How a request wants its files read, from the API's messages to the engine's terms and back. What
 * is made lives in the arena that is passed, or the call's scratch, and may point into its source.
 */
#ifndef SERVER_SERVICES_READING_H
#define SERVER_SERVICES_READING_H

#include "engine/data/import.h"
#include "server/services/services.h"

/* Checks them too. `message` may be NULL. */
MUST_CHECK Status options_from_message(const Fitd__V1__ReadOptions *message, ReadOptions *options);
MUST_CHECK Status options_to_message(const ReadOptions *options, Arena *arena,
                                     Fitd__V1__ReadOptions **message);

/* With the server's limits, and cancelled along with the call. */
ImportSpec import_spec_of(RpcCall *call);

/* The options of the model's training data, with the images or columns that it takes. */
MUST_CHECK Status options_of_model(RpcCall *call, const ModelSource *source, ReadOptions *like);

/* Reads files that came in a request, for the recipe's model and use. Large images wait for their
 * turn, as in `rpc_take_turn`. */
MUST_CHECK Status dataset_from_files(RpcCall *call, const Fitd__V1__Files *message,
                                     const Recipe *recipe, const Dataset **dataset);

#endif
