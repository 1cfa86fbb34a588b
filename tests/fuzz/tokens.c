/* The file of tokens. */
#include "server/access/tokens.h"

#include "tests/fuzz/fuzz.h"

Status fuzz_tokens(Bytes input) {
    TokenList list = {0};
    Status status = token_list_parse((const char *)input.data, (size_t)input.size, &list);
    token_list_clear(&list);
    return status;
}
