/* A fit's files for TensorBoard. Those of a fit with the callback are stored as it runs. Any other
 * fit pays nothing for them: its scalars are made from its epoch events when somebody asks. */
#ifndef SERVER_JOBS_SUMMARIES_H
#define SERVER_JOBS_SUMMARIES_H

#include "engine/train/callbacks/summary.h"
#include "server/store/summaries.h"

/* For one thread at a time. The caller sets the first three, and zeroes the rest. */
typedef struct {
    char job_id[64];
    int64_t create_time; /* the job's, in seconds since 1970 */
    int64_t after;       /* the number of the last piece that the caller has */
    /* Private, for making pieces from events: */
    int64_t sequence, number, sizes[2];
    SummaryFile file; /* the next that the event after `sequence` goes to */
} SummaryReader;

/* `piece` is NULL if there is none now. It waits for the disk. */
MUST_CHECK Status summary_reader_next(SummaryReader *reader, Store *store, Arena *arena,
                                      Piece **piece);

#endif
