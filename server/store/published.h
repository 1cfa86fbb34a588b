/* The rows of published names. Each of a name's versions holds its model's file. */
#ifndef SERVER_STORE_PUBLISHED_H
#define SERVER_STORE_PUBLISHED_H

#include <fitd/v1/serving.pb-c.h>

#include "server/store/store.h"

typedef struct {
    const char *owner;
    const Fitd__V1__PublishedModel *info;
} PublishedRow;

/* Of all owners. */
MUST_CHECK Status store_published_list(Store *store, Arena *arena, PublishedRow **rows, int *count);

/* Replaces `old` with `row`, either of which may be NULL. It holds the caller's own copy of a new
 * version's model, if there is one. */
MUST_CHECK Status store_published_put(Store *store, const char *caller,
                                      const Fitd__V1__PublishedModel *old, const PublishedRow *row);

/* NULL if it has no such version. */
Fitd__V1__ModelVersion *published_version(const Fitd__V1__PublishedModel *model, int64_t version);

#endif
