/* The files that a job's TensorBoard callback writes, as rows that go when the job does. A row is a
 * piece of one file. Any thread may call, and both functions wait for the disk. */
#ifndef SERVER_STORE_SUMMARIES_H
#define SERVER_STORE_SUMMARIES_H

#include "server/store/store.h"

typedef Fitd__V1__DownloadTensorBoardResponse Piece;

/* Adds `bytes` to the end of a file, unless the job has done so under that `key` before. */
MUST_CHECK Status store_summary_add(Store *store, const char *job_id, const char *path,
                                    const char *key, ProtobufCBinaryData bytes);
/* The job's first piece after that number, or NULL. */
MUST_CHECK Status store_summary_next(Store *store, const char *job_id, int64_t after, Arena *arena,
                                     Piece **piece);

#endif
