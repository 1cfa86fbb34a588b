#include "server/jobs/journal.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/checked.h"
#include "server/rpc/message.h"

/* Sending takes cores that training could use, so however often a job yields, watchers hear of its
 * batches at most 200 times a second. */
enum { RING = 64, ANNOUNCE_NANOSECONDS = 5 * 1000 * 1000 };

typedef struct {
    int64_t sequence;
    Google__Protobuf__Timestamp time;
    Progress progress; /* its logs are in the journal's arena */
} Batch;

struct Journal {
    atomic_int references;
    Arena arena;
    char *job_id;

    /* For the maker: */
    int64_t sequence;
    int64_t announce_time;

    pthread_mutex_t lock;
    LIST_HEAD(, Watcher) watchers;
    int64_t stored;    /* no stored event has a higher number */
    int64_t announced; /* watchers read no further */
    bool ended;
    Batch *ring;
    LogEntry *logs; /* `log_count` for each place in the ring */
    int log_count;
    int64_t batches;     /* ever written */
    int64_t overwritten; /* the number of the last batch event that has left the ring */
};

Status journal_create(const char *job_id, int64_t sequence, Journal **created) {
    Journal *journal = calloc(1, sizeof *journal);
    if (!journal || !(journal->job_id = strdup(job_id))) {
        free(journal);
        return status_out_of_memory();
    }
    atomic_init(&journal->references, 1);
    pthread_mutex_init(&journal->lock, NULL);
    journal->sequence = journal->stored = journal->announced = sequence;
    *created = journal;
    return OK;
}

Journal *journal_retain(Journal *journal) {
    atomic_fetch_add(&journal->references, 1);
    return journal;
}

void journal_release(Journal *journal) {
    if (!journal || atomic_fetch_sub(&journal->references, 1) > 1) return;
    pthread_mutex_destroy(&journal->lock);
    arena_clear(&journal->arena);
    free(journal->job_id);
    free(journal);
}

Fitd__V1__Event journal_new_event(Journal *journal, Google__Protobuf__Timestamp *time) {
    Fitd__V1__Event event = FITD__V1__EVENT__INIT;
    event.job_id = journal->job_id;
    event.sequence = ++journal->sequence;
    event.time = time;
    return event;
}

int64_t journal_sequence(const Journal *journal) {
    return journal->sequence;
}

/* Under the lock. */
static void announce(Journal *journal) {
    journal->announced = journal->sequence;
    for (Watcher *w = LIST_FIRST(&journal->watchers); w; w = LIST_NEXT(w, link))
        w->wake(w->context);
}

void journal_announce(Journal *journal, const Fitd__V1__Event *event) {
    pthread_mutex_lock(&journal->lock);
    journal->stored = event->sequence;
    announce(journal);
    pthread_mutex_unlock(&journal->lock);
}

void journal_end(Journal *journal) {
    pthread_mutex_lock(&journal->lock);
    journal->ended = true;
    announce(journal);
    pthread_mutex_unlock(&journal->lock);
}

static bool make_ring(Journal *journal, const Progress *progress) {
    int count = journal->log_count = progress->log_count;
    journal->logs = ARENA_NEW(&journal->arena, LogEntry, RING * count);
    if (!journal->logs) return false;
    for (int i = 0; i < RING * count; i++) {
        journal->logs[i].name =
            i < count ? utf8_clean(progress->logs[i].name, TEXT_LIMIT, &journal->arena)
                      : journal->logs[i - count].name;
        if (!journal->logs[i].name) return false;
    }
    journal->ring = ARENA_NEW(&journal->arena, Batch, RING);
    return journal->ring != NULL;
}

void journal_batch(Journal *journal, const Progress *progress) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    int64_t now = clock.tv_sec * INT64_C(1000000000) + clock.tv_nsec;

    pthread_mutex_lock(&journal->lock);
    if (journal->ring || make_ring(journal, progress)) {
        int64_t place = journal->batches++ % RING;
        Batch *batch = &journal->ring[place];
        LogEntry *logs = journal->logs + place * journal->log_count;
        journal->overwritten = batch->sequence;
        *batch = (Batch){++journal->sequence, timestamp_now(), *progress};
        batch->progress.logs = logs;
        batch->progress.log_count = (int)min_i64(progress->log_count, journal->log_count);
        for (int i = 0; i < batch->progress.log_count; i++) logs[i].value = progress->logs[i].value;
        /* Validation may follow an epoch's last batch, and take long. */
        if (now >= journal->announce_time || progress->batch + 1 == progress->batches) {
            journal->announce_time = now + ANNOUNCE_NANOSECONDS;
            announce(journal);
        }
    }
    pthread_mutex_unlock(&journal->lock);
}

Status metrics_from_logs(const Progress *progress, Arena *arena, Fitd__V1__Metric ***metrics,
                         size_t *count) {
    Status status = OK;
    *count = (size_t)progress->log_count;
    *metrics = message_array(&fitd__v1__metric__descriptor, *count, arena);
    TRY(allocated((void *)*metrics));
    for (size_t i = 0; i < *count; i++) {
        (*metrics)[i]->value = progress->logs[i].value;
        TRY(allocated((*metrics)[i]->name = utf8_clean(progress->logs[i].name, TEXT_LIMIT, arena)));
    }
done:
    return status;
}

Status progress_to_message(const Progress *progress, Arena *arena, Fitd__V1__BatchEvent **made) {
    Fitd__V1__BatchEvent *message = *made = ARENA_NEW(arena, Fitd__V1__BatchEvent, 1);
    if (!message) return status_out_of_memory();
    fitd__v1__batch_event__init(message);
    message->epoch = progress->epoch;
    message->epochs = progress->epochs;
    message->batch = progress->batch;
    message->batches = progress->batches;
    message->seconds = progress->seconds;
    return metrics_from_logs(progress, arena, &message->logs, &message->n_logs);
}

Status journal_progress(Journal *journal, Arena *arena, Fitd__V1__BatchEvent **progress) {
    Status status = OK;
    pthread_mutex_lock(&journal->lock);
    const Progress *latest =
        journal->batches ? &journal->ring[(journal->batches - 1) % RING].progress : NULL;
    const Fitd__V1__BatchEvent *known = *progress;
    if (latest && (!known || latest->epoch > known->epoch ||
                   (latest->epoch == known->epoch && latest->batch > known->batch)))
        status = progress_to_message(latest, arena, progress);
    pthread_mutex_unlock(&journal->lock);
    return status;
}

void watcher_attach(Watcher *watcher, Journal *journal) {
    watcher->journal = journal;
    if (!journal) return;
    pthread_mutex_lock(&journal->lock);
    LIST_INSERT_HEAD(&journal->watchers, watcher, link);
    pthread_mutex_unlock(&journal->lock);
}

void watcher_detach(Watcher *watcher) {
    Journal *journal = watcher->journal;
    if (!journal) return;
    pthread_mutex_lock(&journal->lock);
    LIST_REMOVE(watcher, link);
    pthread_mutex_unlock(&journal->lock);
    watcher->journal = NULL;
    journal_release(journal);
}

/* Under the lock. Replaces `event` with a batch event in (after, last], if there is one: the first,
 * or the latest for a watcher that has missed some anyway. */
static Status find_batch(const Journal *journal, int64_t after, int64_t last, Arena *arena,
                         Fitd__V1__Event **event) {
    const Batch *found = NULL;
    for (int64_t i = max_i64(journal->batches - RING, 0); i < journal->batches; i++) {
        const Batch *batch = &journal->ring[i % RING];
        if (batch->sequence <= after || batch->sequence > last) continue;
        if (!found || after < journal->overwritten) found = batch;
    }
    if (!found) return OK;
    Fitd__V1__Event *made = *event = ARENA_NEW(arena, Fitd__V1__Event, 1);
    if (!made) return status_out_of_memory();
    fitd__v1__event__init(made);
    made->job_id = journal->job_id;
    made->sequence = found->sequence;
    made->time = arena_copy(arena, &found->time, sizeof found->time);
    made->kind_case = FITD__V1__EVENT__KIND_BATCH;
    return made->time ? progress_to_message(&found->progress, arena, &made->batch)
                      : status_out_of_memory();
}

Status watcher_next(Watcher *watcher, Store *store, Arena *arena, Fitd__V1__Event **event,
                    bool *ended) {
    Status status = OK;
    Journal *journal = watcher->journal;
    int64_t stored = INT64_MAX, last = 0;
    *event = NULL;
    *ended = true;
    if (journal) {
        pthread_mutex_lock(&journal->lock);
        stored = journal->stored;
        last = journal->announced;
        *ended = journal->ended;
        pthread_mutex_unlock(&journal->lock);
    }
    if (watcher->sequence < stored)
        TRY(store_job_event(store, watcher->job_id, watcher->sequence, arena, event));
    if (journal) {
        pthread_mutex_lock(&journal->lock);
        status = find_batch(journal, watcher->sequence, *event ? (*event)->sequence : last, arena,
                            event);
        pthread_mutex_unlock(&journal->lock);
    }
    if (!status && *event) watcher->sequence = (*event)->sequence;
done:
    return status;
}
