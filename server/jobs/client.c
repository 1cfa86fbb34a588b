/* A job's calls to its client, and the answers. The job never blocks on one: it asks, leaves its
 * worker, and looks again when the pool is told to wake it or its time is up. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/clock.h"
#include "server/jobs/run.h"
#include "server/rpc/message.h"

/* Long enough for a client to mend a broken connection. */
#define ABSENCE_SECONDS 5.0

enum { MAX_ANSWER_LOGS = 256 };

/* Tells whether anyone will hear it. The call is open before its event can be seen. */
static bool open_call(Run *run, const Notice *notice, int64_t sequence) {
    Client *client = &run->client;
    pthread_mutex_lock(&run->jobs->lock);
    arena_clear(&client->arena);
    client->answer = (Answer){.gone = client->gone};
    client->open = !client->gone;
    client->sequence = sequence;
    client->deadline = clock_seconds() + notice->timeout;
    client->takes_learning_rate = notice->has_learning_rate;
    client->takes_logs = notice->hook == HOOK_EPOCH_END;
    const bool heard = !client->gone && !client->outdated;
    pthread_mutex_unlock(&run->jobs->lock);
    return heard;
}

Status client_ask(void *context, const Notice *notice) {
    Run *run = context;
    Status status = OK;
    Arena arena = {0};
    Draft *draft = NULL;
    JobChange change = {0};
    Fitd__V1__CallEvent call = FITD__V1__CALL_EVENT__INIT;
    call.callback = notice->callback;
    call.hook = hook_to_message(notice->hook);
    call.stop_training = notice->stop_training;
    call.learning_rate = notice->learning_rate;
    if (notice->has_learning_rate)
        call.learning_rate_option_case = FITD__V1__CALL_EVENT__LEARNING_RATE_OPTION_LEARNING_RATE;
    TRY(progress_to_message(notice->progress, &arena, &call.progress));
    if (notice->model) {
        TRY(run_draft_model(run, notice->model, &draft));
        TRY(run_add_model(run, draft, "call", &arena, &change));
        change.overwrites = notice->overwrites;
        call.model_id = draft->digest.text;
    }
    Google__Protobuf__Timestamp now = timestamp_now();
    Fitd__V1__Event event = journal_new_event(run->journal, &now);
    event.kind_case = FITD__V1__EVENT__KIND_CALL;
    event.call = &call;
    if (open_call(run, notice, event.sequence)) TRY(run_record(run, &event, change));
done:
    draft_destroy(draft);
    arena_clear(&arena);
    return status;
}

Answer client_hear(void *context) {
    Run *run = context;
    Client *client = &run->client;
    pthread_mutex_lock(&run->jobs->lock);
    const double now = clock_seconds();
    const double back_by = client->left_time > 0 ? client->left_time + ABSENCE_SECONDS : INFINITY;
    const char *reason = !client->open             ? NULL
                         : client->outdated        ? "the server restarted"
                         : now >= back_by          ? "the client has gone away"
                         : now >= client->deadline ? "the client did not answer in time"
                                                   : NULL;
    if (reason) {
        client->gone = client->answer.gone = true;
        client->open = false;
    }
    const Answer answer =
        client->open ? (Answer){.wait = fmin(client->deadline, back_by) - now} : client->answer;
    pthread_mutex_unlock(&run->jobs->lock);
    if (reason)
        log_printf(&run->listener.logger, LOG_WARNING,
                   "%s, so the job goes on without the client's callbacks", reason);
    return answer;
}

/* Under the lock. */
static void wake(Run *run) {
    if (run->queued && run->jobs->pool) pool_wake(run->jobs->pool, run->ticket);
}

void jobs_count_answerer(Jobs *jobs, const char *id, int change) {
    pthread_mutex_lock(&jobs->lock);
    Run *run = run_find(jobs, id);
    if (run) {
        run->client.watchers += change;
        run->client.left_time = run->client.watchers ? 0 : clock_seconds();
        if (run->client.open) wake(run);
    }
    pthread_mutex_unlock(&jobs->lock);
}

static Status take_answer(Client *client, const Fitd__V1__AnswerCallRequest *request) {
    if (request->learning_rate_option_case && !client->takes_learning_rate)
        return INVALID("learning_rate cannot be set, since the optimizer has a schedule");
    if (request->learning_rate_option_case && !(fabs(request->learning_rate) <= FLT_MAX))
        return INVALID("learning_rate must be a finite number, not %g", request->learning_rate);
    if (request->n_logs && !client->takes_logs)
        return INVALID("logs can be set only at an epoch's end");
    if (request->n_logs > MAX_ANSWER_LOGS)
        return INVALID("the answer has %zu logs, and the limit is %d", request->n_logs,
                       MAX_ANSWER_LOGS);
    arena_clear(&client->arena);
    LogEntry *logs = ARENA_NEW(&client->arena, LogEntry, request->n_logs);
    if (!logs) return status_out_of_memory();
    for (size_t i = 0; i < request->n_logs; i++) {
        const Fitd__V1__Metric *log = request->logs[i];
        if (!*log->name || strlen(log->name) > NAME_LIMIT)
            return INVALID("the name of logs[%zu] must have from 1 to %d bytes", i, NAME_LIMIT);
        logs[i] = (LogEntry){arena_printf(&client->arena, "%s", log->name), log->value};
        if (!logs[i].name) return status_out_of_memory();
    }
    client->answer = (Answer){.sets_stop_training = request->stop_training_option_case,
                              .stop_training = request->stop_training,
                              .sets_learning_rate = request->learning_rate_option_case,
                              .learning_rate = request->learning_rate,
                              .logs = logs,
                              .log_count = (int)request->n_logs};
    client->open = false;
    return OK;
}

Status jobs_answer(Jobs *jobs, const Fitd__V1__AnswerCallRequest *request) {
    pthread_mutex_lock(&jobs->lock);
    Run *run = run_find(jobs, request->job_id);
    Status status = run && run->client.open && run->client.sequence == request->sequence
                        ? take_answer(&run->client, request)
                        : status_new(STATUS_FAILED_PRECONDITION,
                                     "job %s does not wait for an answer to event %" PRId64,
                                     request->job_id, request->sequence);
    if (!status) wake(run);
    pthread_mutex_unlock(&jobs->lock);
    return status;
}
