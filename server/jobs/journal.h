/* An unfinished job's events, on their way from the one thread that makes them to any number of
 * watchers. Stored events go through the store, and the journal only says how far they reach. Batch
 * events are in a ring here. The maker never waits for a watcher. */
#ifndef SERVER_JOBS_JOURNAL_H
#define SERVER_JOBS_JOURNAL_H

#include <sys/queue.h>

#include "engine/train/job.h"
#include "server/store/store.h"

typedef struct Journal Journal;

/* Its first event gets the number after `sequence`. The caller has the one reference. */
MUST_CHECK Status journal_create(const char *job_id, int64_t sequence, Journal **journal);
Journal *journal_retain(Journal *journal);
void journal_release(Journal *journal);

/* For the maker: an event of no kind yet, with the next number. */
Fitd__V1__Event journal_new_event(Journal *journal, Google__Protobuf__Timestamp *time);
/* For the maker: the number of its latest event. */
int64_t journal_sequence(const Journal *journal);
/* For the maker: that event is now in the store. */
void journal_announce(Journal *journal, const Fitd__V1__Event *event);
/* For the maker. Only a job's first batch allocates, and every batch has the same log names. */
void journal_batch(Journal *journal, const Progress *progress);
/* For the maker: nothing follows. */
void journal_end(Journal *journal);

/* Sets `progress` to the latest batch, if there has been one and it is further on. */
MUST_CHECK Status journal_progress(Journal *journal, Arena *arena, Fitd__V1__BatchEvent **progress);

MUST_CHECK Status metrics_from_logs(const Progress *progress, Arena *arena,
                                    Fitd__V1__Metric ***metrics, size_t *count);
MUST_CHECK Status progress_to_message(const Progress *progress, Arena *arena,
                                      Fitd__V1__BatchEvent **made);

/* One reader of one job's events, in one thread at a time. */
typedef struct Watcher {
    const char *job_id;
    int64_t sequence; /* of the last event that it has seen */
    /* Called by the maker when there is more to read. It must not wait. */
    void (*wake)(void *context);
    void *context;
    /* Private: */
    Journal *journal;
    LIST_ENTRY(Watcher) link;
} Watcher;

/* Takes a reference over. With no journal, a watcher reads what is stored and then ends. */
void watcher_attach(Watcher *watcher, Journal *journal);
/* After this, `wake` is not called. */
void watcher_detach(Watcher *watcher);

/* `event` is NULL if there is none now, and `ended` then tells whether none will come. */
MUST_CHECK Status watcher_next(Watcher *watcher, Store *store, Arena *arena,
                               Fitd__V1__Event **event, bool *ended);

#endif
