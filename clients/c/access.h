/* How a client proves who it is, and checks who the server is. For call.c, after `grpc_init`. */
#ifndef CLIENTS_C_ACCESS_H
#define CLIENTS_C_ACCESS_H

#include <fitd.h>
#include <grpc/credentials.h>
#include <grpc/grpc.h>

#include "common/status.h"

/* The caller releases its value, which is empty if there is no token, whatever the outcome. */
MUST_CHECK Status access_header(const fitd_client_options *options, grpc_metadata *header);
MUST_CHECK Status access_credentials(const fitd_client_options *options,
                                     grpc_channel_credentials **credentials);

#endif
