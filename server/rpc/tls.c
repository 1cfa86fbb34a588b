#include "server/rpc/tls.h"

#include <grpc/grpc_security.h>
#include <openssl/pem.h>

#include "server/access/text_file.h"

/* Gives the file's first certificate. */
static Status read_certificates(const char *path, Arena *arena, TextFile *file, X509 **first) {
    Status status = text_file_read(path, arena, file);
    if (status) return status;
    BIO *text = BIO_new_mem_buf(file->text, (int)file->size);
    *first = text ? PEM_read_bio_X509(text, NULL, NULL, NULL) : NULL;
    BIO_free(text);
    return *first ? OK : INVALID("%s has no certificate in PEM form", path);
}

static Status read_key(const char *path, const X509 *certificate, Arena *arena, TextFile *file) {
    Status status = text_file_read(path, arena, file);
    if (status) return status;
    BIO *text = BIO_new_mem_buf(file->text, (int)file->size);
    /* With no password at all, OpenSSL would ask for one at the terminal. */
    EVP_PKEY *key = text ? PEM_read_bio_PrivateKey(text, NULL, NULL, "") : NULL;
    if (!key)
        status = INVALID("%s has no unencrypted private key in PEM form", path);
    else if (X509_check_private_key(certificate, key) != 1)
        status = INVALID("%s is not the key of the certificate", path);
    EVP_PKEY_free(key);
    BIO_free(text);
    return status;
}

Status tls_credentials_create(const TlsFiles *files, grpc_server_credentials **credentials) {
    if (!files->certificate)
        return allocated(*credentials = grpc_insecure_server_credentials_create());
    Status status = OK;
    Arena arena = {0};
    TextFile chain = {0}, key = {0}, authorities = {0};
    X509 *own = NULL, *authority = NULL;
    TRY(read_certificates(files->certificate, &arena, &chain, &own));
    TRY(read_key(files->key, own, &arena, &key));
    if (files->client_ca)
        TRY(read_certificates(files->client_ca, &arena, &authorities, &authority));
    *credentials = grpc_ssl_server_credentials_create_ex(
        authorities.text, &(grpc_ssl_pem_key_cert_pair){key.text, chain.text}, 1,
        authority ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                  : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
        NULL);
    TRY(allocated(*credentials));
done:
    X509_free(authority);
    X509_free(own);
    arena_clear(&arena);
    return status;
}
