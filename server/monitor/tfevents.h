/* Summaries in the format of TensorBoard's event files, as Keras writes them. Any thread may call.
 * A file is its header and then any number of records. Times are seconds since 1970. */
#ifndef SERVER_MONITOR_TFEVENTS_H
#define SERVER_MONITOR_TFEVENTS_H

#include <protobuf-c/protobuf-c.h>

#include "common/arena.h"
#include "engine/train/callbacks/summary.h"

MUST_CHECK Status tfevents_header(double time, Arena *arena, ProtobufCBinaryData *bytes);
/* A record for each summary. */
MUST_CHECK Status tfevents_records(const Summaries *summaries, double time, Arena *arena,
                                   ProtobufCBinaryData *bytes);

#endif
