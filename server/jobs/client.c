/* A job's calls to its client, and the answers. The job never blocks on one: it asks, leaves its
 * worker, and looks again when the pool is told to wake it or its time is up.
 *
 * Calls and answers meet in the store. So a call stays open through a restart, and a job that
 * repeats work finds the answers that it got before, while the client sees each call once. */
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

static void set_open(Run *run, bool open) {
    pthread_mutex_lock(&run->jobs->lock);
    run->client.open = open;
    pthread_mutex_unlock(&run->jobs->lock);
}

static Status find_call(Run *run, StoredCall *call) {
    Client *client = &run->client;
    arena_clear(&client->arena);
    return store_call_find(run->jobs->options.store, run->id, client->moment, &client->arena, call);
}

static Status record_call(Run *run, const Notice *notice) {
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
    TRY(run_record(run, &event, change));
done:
    draft_destroy(draft);
    arena_clear(&arena);
    return status;
}

Status client_ask(void *context, const Notice *notice) {
    Run *run = context;
    Client *client = &run->client;
    if (client->gone) return OK;
    client->moment = notice_moment(notice);
    client->deadline = clock_seconds() + notice->timeout;
    set_open(run, true);
    StoredCall earlier = {0};
    Status status = run->restarted ? find_call(run, &earlier) : OK;
    return status || earlier.sequence ? status : record_call(run, notice);
}

static Status read_answer(Arena *arena, const Fitd__V1__AnswerCallRequest *given, Answer *answer) {
    LogEntry *logs = ARENA_NEW(arena, LogEntry, given->n_logs);
    if (!logs) return status_out_of_memory();
    for (size_t i = 0; i < given->n_logs; i++)
        logs[i] = (LogEntry){given->logs[i]->name, given->logs[i]->value};
    *answer = (Answer){.sets_stop_training = given->stop_training_option_case,
                       .stop_training = given->stop_training,
                       .sets_learning_rate = given->learning_rate_option_case,
                       .learning_rate = given->learning_rate,
                       .logs = logs,
                       .log_count = (int)given->n_logs};
    return OK;
}

/* Gives the seconds that the open call may still wait. If there are none, it closes the call. */
static Status wait_or_close(Run *run, int64_t sequence, double *seconds) {
    Client *client = &run->client;
    pthread_mutex_lock(&run->jobs->lock);
    const double back_by = client->left_time > 0 ? client->left_time + ABSENCE_SECONDS : INFINITY;
    pthread_mutex_unlock(&run->jobs->lock);
    *seconds = fmax(fmin(client->deadline, back_by) - clock_seconds(), 0);
    if (*seconds > 0) return OK;
    bool was_open = false;
    Status status = store_call_close(run->jobs->options.store, run->id, sequence, NULL, &was_open);
    if (was_open)
        log_printf(&run->listener.logger, LOG_WARNING,
                   "the client %s, so the job goes on without the client's callbacks",
                   back_by < client->deadline ? "has gone away" : "did not answer in time");
    return status;
}

static Status hear(Run *run, Answer *answer) {
    Status status = OK;
    StoredCall call;
    TRY(find_call(run, &call));
    /* A job that cannot repeat its bits may come to a call that it never made, and skips it. */
    if (moment_compare(call.moment, run->client.moment) != 0) return OK;
    if (call.open) {
        TRY(wait_or_close(run, call.sequence, &answer->wait));
        if (answer->wait > 0) return OK;
        TRY(find_call(run, &call)); /* an answer may have come first */
    }
    answer->gone = !call.answer;
    if (call.answer) TRY(read_answer(&run->client.arena, call.answer, answer));
done:
    return status;
}

Answer client_hear(void *context) {
    Run *run = context;
    Answer answer = {.gone = run->client.gone};
    if (!answer.gone) run_require(run, hear(run, &answer));
    run->client.gone = answer.gone;
    if (answer.wait == 0) set_open(run, false);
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

static Status check_answer(const Fitd__V1__CallEvent *call,
                           const Fitd__V1__AnswerCallRequest *request) {
    if (request->learning_rate_option_case && !call->learning_rate_option_case)
        return INVALID("learning_rate cannot be set, since the optimizer has a schedule");
    if (request->learning_rate_option_case && !(fabs(request->learning_rate) <= FLT_MAX))
        return INVALID("learning_rate must be a finite number, not %g", request->learning_rate);
    if (request->n_logs && call->hook != FITD__V1__HOOK__HOOK_EPOCH_END)
        return INVALID("logs can be set only at an epoch's end");
    if (request->n_logs > MAX_ANSWER_LOGS)
        return INVALID("the answer has %zu logs, and the limit is %d", request->n_logs,
                       MAX_ANSWER_LOGS);
    for (size_t i = 0; i < request->n_logs; i++)
        if (!*request->logs[i]->name || strlen(request->logs[i]->name) > NAME_LIMIT)
            return INVALID("the name of logs[%zu] must have from 1 to %d bytes", i, NAME_LIMIT);
    return OK;
}

Status jobs_answer(Jobs *jobs, const Fitd__V1__AnswerCallRequest *request) {
    Status status = OK;
    Store *store = jobs->options.store;
    Arena arena = {0};
    Fitd__V1__Event *event = NULL;
    bool was_open = false;
    if (request->sequence > 0)
        TRY(store_job_event(store, request->job_id, request->sequence - 1, &arena, &event));
    if (event && event->kind_case == FITD__V1__EVENT__KIND_CALL) {
        TRY(check_answer(event->call, request));
        TRY(store_call_close(store, request->job_id, request->sequence, request, &was_open));
    }
    if (!was_open)
        TRY(status_new(STATUS_FAILED_PRECONDITION,
                       "job %s does not wait for an answer to event %" PRId64, request->job_id,
                       request->sequence));
    pthread_mutex_lock(&jobs->lock);
    Run *run = run_find(jobs, request->job_id);
    if (run && run->client.open) wake(run);
    pthread_mutex_unlock(&jobs->lock);
done:
    arena_clear(&arena);
    return status;
}
