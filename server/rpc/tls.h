/* The server's side of TLS. For rpc.c. */
#ifndef SERVER_RPC_TLS_H
#define SERVER_RPC_TLS_H

#include <grpc/credentials.h>

#include "server/rpc/rpc.h"

/* Those of plain text if there is no certificate. gRPC would only fail to listen with a wrong file,
 * so this checks each, and names it. */
MUST_CHECK Status tls_credentials_create(const TlsFiles *files,
                                         grpc_server_credentials **credentials);

#endif
