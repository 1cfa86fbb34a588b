/* A host's exchanges are its peers' to make. */
#include "kernels/cpu/backend.h"

static Status begin(Stream *stream, const Call *call) {
    const OpSpec *spec = &call->kernel->spec;
    return stream->peers->begin(stream->peers, *(const ExchangeKind *)spec->attributes,
                                call->inputs[0], call->outputs[0],
                                shape_elements(spec->inputs[0].shape));
}

static Status end(Stream *stream, const Call *call) {
    return stream->peers->end(stream->peers, call->outputs[0]);
}

const KernelImpl cpu_exchange_begin = {"exchange_begin", .launch = begin};
const KernelImpl cpu_exchange_end = {"exchange_end", .launch = end};
