#include "clients/c/access.h"

#include <openssl/crypto.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NULL if it is unset or empty. */
static const char *setting(const char *given, const char *variable) {
    const char *value = given ? given : getenv(variable);
    return value && *value ? value : NULL;
}

Status access_header(const fitd_client_options *options, grpc_metadata *header) {
    static const char blanks[] = " \t\r\n"; /* as a token from a file has */
    const char *token = setting(options->token, "FITD_TOKEN");
    *header = (grpc_metadata){.key = grpc_slice_from_static_string("authorization"),
                              .value = grpc_empty_slice()};
    if (!token) return OK;
    token += strspn(token, blanks);
    int length = 0;
    while (token[length] > ' ' && token[length] <= '~') length++;
    if (token[(size_t)length + strspn(token + length, blanks)])
        return INVALID("the token has a character that no token has");
    char *value;
    if (asprintf(&value, "Bearer %.*s", length, token) < 0) return status_out_of_memory();
    header->value = grpc_slice_from_copied_string(value);
    free(value);
    return OK;
}

/* The caller frees `*text`, which stays NULL if there is no path. */
static Status read_pem(const char *path, char **text) {
    if (!path) return OK;
    FILE *file = fopen(path, "re");
    if (!file) return status_from_errno("cannot read %s", path);
    const bool is_pem =
        getdelim(text, &(size_t){0}, '\0', file) > 0 && strstr(*text, "-----BEGIN ");
    fclose(file);
    return is_pem ? OK : INVALID("%s is not a PEM file", path);
}

static Status wants_tls(const fitd_client_options *options, bool *wanted) {
    const char *text = setting(options->tls ? "1" : NULL, "FITD_TLS");
    *wanted = text && (strcmp(text, "1") == 0 || strcmp(text, "true") == 0);
    if (!text || *wanted || strcmp(text, "0") == 0 || strcmp(text, "false") == 0) return OK;
    return INVALID("FITD_TLS: \"%s\" is not true or false", text);
}

Status access_credentials(const fitd_client_options *options,
                          grpc_channel_credentials **credentials) {
    Status status = OK;
    char *roots = NULL, *chain = NULL, *key = NULL;
    bool tls = false;
    TRY(wants_tls(options, &tls));
    TRY(read_pem(setting(options->tls_ca, "FITD_TLS_CA"), &roots));
    TRY(read_pem(setting(options->tls_client_cert, "FITD_TLS_CLIENT_CERT"), &chain));
    TRY(read_pem(setting(options->tls_client_key, "FITD_TLS_CLIENT_KEY"), &key));
    if (!chain != !key) TRY(INVALID("a client's certificate and its key go together"));
    tls = tls || roots || chain;
    /* gRPC's threads may outlive `main`, so OpenSSL must not free its state under them. */
    if (tls) OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL);
    grpc_ssl_pem_key_cert_pair pair = {key, chain};
    *credentials = tls ? grpc_ssl_credentials_create(roots, chain ? &pair : NULL, NULL, NULL)
                       : grpc_insecure_credentials_create();
    TRY(allocated(*credentials));
done:
    free(key);
    free(chain);
    free(roots);
    return status;
}
