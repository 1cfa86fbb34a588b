#include "engine/cluster/team.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/checked.h"
#include "common/clock.h"
#include "engine/train/loop.h"

#define POLL_SECONDS 0.01
/* How long an interrupt waits for the execution to end. The ranks then stop unwatched. */
#define HALT_SECONDS 1.0
/* For how long a silent rank can hold up a pause, a cancel or the server's end. */
#define STOP_SECONDS 20.0

struct Team {
    Job *job;
    TeamOptions options;
    json_t *order;
    bool answered; /* some rank has, ever */
    int restarts;

    /* Of the ranks that run now: */
    Mpiexec *mpiexec;
    double *heard; /* from each, by `clock_seconds` */
    bool resting, waiting, finished;
    bool serving; /* rank 0 writes a file, and the others are silent */
    bool told_to_yield, told_to_halt;

    /* An entry for each thing that the listener has heard since the checkpoint: a question's is its
     * answer, or false before that. Ranks that start again say the same things, in the same order.
     */
    json_t *history;
    size_t repeated;
};

static TeamPath path_of(const Team *team, const char *name) {
    return team_path(team->options.mpiexec.prefix, name);
}

static void command(Team *team, const char *kind) {
    mpiexec_send(team->mpiexec, json_pack("{ss}", "kind", kind));
}

static void reset_clocks(Team *team) {
    for (int i = 0; i < team->options.mpiexec.ranks; i++) team->heard[i] = clock_seconds();
}

/* Messages */

static Status parcel_as_archive(const Team *team, Archive **archive) {
    *archive = calloc(1, sizeof **archive);
    if (!*archive) return status_out_of_memory();
    (*archive)->file = arena_printf(&(*archive)->arena, "%s", path_of(team, TEAM_PARCEL).text);
    return allocated((*archive)->file);
}

static Status take_notice(const Team *team, const json_t *message, Arena *arena) {
    Status status = OK;
    const JobListener *listener = &team->job->listener;
    Archive *model = NULL;
    Notice notice;
    TRY(notice_from_json(json_object_get(message, "notice"), arena, &notice));
    if (message_integer(message, "model")) TRY(parcel_as_archive(team, &model));
    notice.model = model;
    TRY((message_is(message, "ask") ? listener->ask : listener->checkpoint)(listener->context,
                                                                            &notice));
done:
    archive_destroy(model);
    return status;
}

static Status take_progress(const Team *team, const json_t *message, Arena *arena) {
    const JobListener *listener = &team->job->listener;
    Progress progress;
    Status status = progress_from_json(json_object_get(message, "progress"), arena, &progress);
    if (!status)
        (message_is(message, "epoch") ? listener->epoch : listener->batch)(listener->context,
                                                                           &progress);
    return status;
}

/* An epoch, a ModelCheckpoint's model, or a question. */
static Status take_once(Team *team, const json_t *message, Arena *arena) {
    if (team->repeated++ < json_array_size(team->history)) return OK;
    if (json_array_append_new(team->history, json_false()) != 0) return status_out_of_memory();
    return (message_is(message, "epoch") ? take_progress : take_notice)(team, message, arena);
}

/* A job that was saved while it waited asks again when it resumes. */
static Status take_checkpoint(Team *team) {
    const JobListener *listener = &team->job->listener;
    if (rename(path_of(team, TEAM_PARCEL).text, path_of(team, TEAM_CHECKPOINT).text) != 0)
        return status_from_errno("cannot take the checkpoint of rank 0");
    for (; team->repeated > team->waiting; team->repeated--) json_array_remove(team->history, 0);
    /* The listener takes a checkpoint to follow all that it has heard. */
    if (team->repeated == json_array_size(team->history))
        listener->save(listener->context, team->job);
    return OK;
}

/* A rank that cannot reach the others counts as dead. Any other failure would only come again. */
static Status take_failure(const json_t *message, bool *lost) {
    const StatusCode code = (StatusCode)message_integer(message, "code");
    const int rank = (int)message_integer(message, "rank");
    const char *text = message_text(message, "text");
    *lost = code == STATUS_UNAVAILABLE;
    if (code == STATUS_INVALID_ARGUMENT || code == STATUS_ABORTED)
        return status_new(code, "%s", text); /* the data or a callback, alike on every rank */
    return status_new(*lost ? STATUS_ABORTED : code, "rank %d: %s", rank, text);
}

static Status take_message(Team *team, const json_t *message, bool *lost) {
    Status status = OK;
    Arena arena = {0};
    const JobListener *listener = &team->job->listener;
    const int64_t rank = message_integer(message, "rank");
    team->answered = true;
    if (message_is(message, "failed")) {
        TRY(take_failure(message, lost));
    } else if (message_is(message, "log")) {
        log_printf(&listener->logger, (LogLevel)message_integer(message, "level"), "%s",
                   message_text(message, "text"));
    } else if (message_is(message, "batch")) {
        TRY(take_progress(team, message, &arena));
    } else if (message_is(message, "rest")) {
        team->resting = true;
        team->waiting = message_integer(message, "wait");
        team->finished = message_integer(message, "finished");
    } else if (message_is(message, "executed") && listener->executed) {
        listener->executed(listener->context, message_integer(message, "steps"),
                           json_number_value(json_object_get(message, "seconds")));
    } else if (message_is(message, "summaries")) {
        Summaries all; /* the listener knows those that come again */
        TRY(summaries_read(message, path_of(team, TEAM_PARCEL).text, &arena, &all));
        listener->summarize(listener->context, &all);
    } else if (message_is(message, "saved")) {
        TRY(take_checkpoint(team));
    } else if (message_is(message, "epoch") || json_object_get(message, "notice")) {
        TRY(take_once(team, message, &arena));
    }
    if (message_integer(message, "waits")) command(team, "taken");
    if (rank >= 0 && rank < team->options.mpiexec.ranks) team->heard[rank] = clock_seconds();
done:
    arena_clear(&arena);
    return status;
}

/* Takes one message, if one comes soon. `lost` tells a dead or stalled rank from other failures. */
static Status listen_once(Team *team, double timeout, bool *lost) {
    json_t *message = NULL;
    Status status = mpiexec_receive(team->mpiexec, POLL_SECONDS, &message);
    *lost = status;
    if (message) status = take_message(team, message, lost);
    json_decref(message);
    if (status || message) return status;
    int rank = 0;
    for (int i = 1; !team->serving && i < team->options.mpiexec.ranks; i++)
        if (team->heard[i] < team->heard[rank]) rank = i;
    *lost = clock_seconds() - team->heard[rank] > timeout;
    if (!*lost) return OK;
    return status_new(STATUS_ABORTED, "rank %d stalled for %g seconds", rank, timeout);
}

/* Starting and ending */

static Status write_to_file(void *file, const void *bytes, int64_t count) {
    if (fwrite(bytes, 1, (size_t)count, file) == (size_t)count) return OK;
    return status_from_errno("cannot write it");
}

static Status hand_checkpoint_over(const Team *team) {
    Job *job = team->job;
    FILE *file = fopen(path_of(team, TEAM_CHECKPOINT).text, "we");
    if (!file) return status_from_errno("cannot make it");
    Status status = checkpoint_copy(job->checkpoint, write_to_file, file);
    if (fclose(file) != 0 && !status) status = status_from_errno("cannot write it");
    checkpoint_close(job->checkpoint);
    job->checkpoint = NULL;
    return status;
}

static void log_traffic(const Job *job) {
    const Plan *plan = job->passes[0].full.plan;
    int64_t bytes[] = {[EXCHANGE_SUM] = 0, [EXCHANGE_GATHER] = 0};
    int count = 0;
    for (const Kernel *k = plan->kernels; k < plan->kernels + plan->kernel_count; k++) {
        if (k->spec.kind != OP_EXCHANGE_BEGIN) continue;
        bytes[*(const ExchangeKind *)k->spec.attributes] +=
            shape_elements(k->spec.inputs->shape) * dtype_size(k->spec.inputs->dtype);
        count++;
    }
    log_printf(&job->listener.logger, LOG_INFO,
               "%" PRId64
               " processes share each batch; in a step's %d exchanges each gives %" PRId64
               " bytes to sum and %" PRId64 " to gather",
               job->options.num_processes, count, bytes[EXCHANGE_SUM], bytes[EXCHANGE_GATHER]);
}

static Status begin(Team *team) {
    Job *job = team->job;
    job->stage = STAGE_EXECUTE; /* for whoever asks whether it has started */
    job->listener.started(job->listener.context, &job->options, job->stream->device);
    log_traffic(job);
    model_drop_weights(job->model);
    if (json_dump_file(team->order, path_of(team, TEAM_ORDER).text, JSON_COMPACT) != 0)
        return status_from_errno("cannot write the order for the ranks");
    return job->checkpoint ? status_context(hand_checkpoint_over(team), "the ranks' checkpoint")
                           : OK;
}

static Status start_ranks(Team *team) {
    team->resting = team->waiting = team->told_to_yield = team->told_to_halt = false;
    team->repeated = 0;
    reset_clocks(team);
    return mpiexec_start(&team->options.mpiexec, &team->mpiexec);
}

static void stop_ranks(Team *team, bool sound) {
    mpiexec_stop(team->mpiexec, sound);
    team->mpiexec = NULL;
}

/* Takes `failure` over. Gives OK if the next advance is to start the ranks again. */
static Status recover(Team *team, Status failure, bool lost) {
    stop_ranks(team, false);
    if (!lost) return failure;
    Status status = OK;
    const bool saved = access(path_of(team, TEAM_CHECKPOINT).text, F_OK) == 0;
    if (!team->answered)
        status = status_new(STATUS_FAILED_PRECONDITION,
                            "the job's processes did not start (%s); the server's log has what "
                            "mpiexec said",
                            status_message(failure));
    else if (team->restarts == team->options.restarts)
        status = status_new(STATUS_ABORTED, "%s, and no restart is left (--max-rank-restarts %d)",
                            status_message(failure), team->restarts);
    else
        log_printf(&team->job->listener.logger, LOG_WARNING,
                   "%s, so the job restarts from its %s (restart %d of %d)",
                   status_message(failure), saved ? "checkpoint" : "start", ++team->restarts,
                   team->options.restarts);
    status_free(failure);
    return status;
}

Status team_create(Job *job, const TeamOptions *options, json_t *order, Team **created) {
    Status status = OK;
    Team *team = calloc(1, sizeof *team);
    if (!team) {
        json_decref(order);
        options->release(options->context);
        return status_out_of_memory();
    }
    *team = (Team){job, *options, order, .history = json_array(),
                   .heard = calloc((size_t)options->mpiexec.ranks, sizeof *team->heard)};
    TRY(allocated(order));
    TRY(allocated(team->history));
    TRY(allocated(team->heard));
    *created = team;
    team = NULL;
done:
    team_destroy(team);
    return status;
}

void team_destroy(Team *team) {
    if (!team) return;
    stop_ranks(team, true);
    static const char *const names[] = {TEAM_ORDER, TEAM_PARCEL, TEAM_CHECKPOINT};
    for (int i = 0; i < COUNT_OF(names); i++) unlink(path_of(team, names[i]).text);
    team->options.release(team->options.context);
    json_decref(team->order);
    json_decref(team->history);
    free(team->heard);
    free(team);
}

/* Advancing */

/* Ends a rest, unless the answer that the ranks wait for is yet to come. */
static Status go_on(Team *team, double *wait) {
    const JobListener *listener = &team->job->listener;
    json_t *answer = team->waiting ? json_array_get(team->history, team->repeated - 1) : NULL;
    if (json_is_false(answer)) {
        const Answer heard = listener->hear(listener->context);
        *wait = heard.wait;
        if (*wait > 0) return OK;
        answer = answer_to_json(&heard);
        if (json_array_set_new(team->history, team->repeated - 1, answer) != 0)
            return status_out_of_memory();
    }
    mpiexec_send(team->mpiexec, json_pack("{ss sO*}", "kind", "go", "answer", answer));
    team->resting = team->waiting = team->told_to_yield = team->told_to_halt = false;
    reset_clocks(team);
    return OK;
}

static void tell_once(Team *team, const char *kind, bool *told) {
    if (!*told) command(team, kind);
    *told = true;
}

static Status run_ranks(Team *team, Turn *turn, bool *lost) {
    Status status = OK;
    double halt_by = INFINITY;
    reset_clocks(team);
    if (team->resting) TRY(go_on(team, &turn->wait));
    while (turn->wait == 0 && clock_seconds() < halt_by) {
        if (atomic_load(&turn->wanted)) tell_once(team, "yield", &team->told_to_yield);
        if (atomic_load(&turn->interrupt)) {
            tell_once(team, "halt", &team->told_to_halt);
            halt_by = fmin(halt_by, clock_seconds() + HALT_SECONDS);
        }
        TRY(listen_once(team, team->options.timeout, lost));
        if (!team->resting) continue;
        turn->finished = team->finished;
        if (team->finished || atomic_load(&turn->interrupt) || atomic_load(&turn->wanted)) break;
        TRY(go_on(team, &turn->wait));
    }
done:
    return status;
}

Status team_advance(Team *team, Turn *turn) {
    Status status = job_has_started(team->job) ? OK : begin(team);
    turn->finished = team->finished;
    while (!status && !turn->finished) {
        bool lost = false;
        if (!team->mpiexec) TRY(start_ranks(team));
        status = run_ranks(team, turn, &lost);
        if (!status) break;
        status = recover(team, status, lost);
        if (atomic_load(&turn->interrupt)) break;
    }
done:
    team->job->wait = turn->wait;
    return status;
}

/* Brings the ranks to rest, and has rank 0 write a file. False if they have failed meanwhile. */
static bool ask_for_file(Team *team, const char *kind) {
    Status status = OK;
    bool lost = false;
    if (team->finished) return true; /* and the model is in the file */
    if (!team->mpiexec) return false;
    reset_clocks(team);
    if (!team->resting) tell_once(team, "halt", &team->told_to_halt);
    while (!team->resting) TRY(listen_once(team, fmin(team->options.timeout, STOP_SECONDS), &lost));
    if (team->finished) return true;
    command(team, kind);
    team->serving = true;
    for (team->resting = false; !team->resting;)
        TRY(listen_once(team, team->options.timeout, &lost));
done:
    team->serving = false;
    if (!status) return true;
    stop_ranks(team, false);
    log_printf(&team->job->listener.logger, LOG_WARNING, "the ranks did not stop in order: %s",
               status_message(status));
    status_free(status); /* if it matters, it comes again when they go on */
    return false;
}

/* Without the ranks, the last checkpoint stands. */
Status team_suspend(Team *team) {
    ask_for_file(team, "save");
    return OK;
}

Status team_export(Team *team, Archive **archive) {
    if (ask_for_file(team, "export")) return parcel_as_archive(team, archive);
    Job *job = team->job;
    Status status = checkpoint_open(path_of(team, TEAM_CHECKPOINT).text, &job->checkpoint);
    return status ? status_context(status, "the last checkpoint") : checkpoint_export(job, archive);
}

Status team_write_checkpoint(const Team *team, ByteSink *sink, void *context) {
    Checkpoint *checkpoint = NULL;
    Status status = checkpoint_open(path_of(team, TEAM_CHECKPOINT).text, &checkpoint);
    if (!status) status = checkpoint_copy(checkpoint, sink, context);
    checkpoint_close(checkpoint);
    return status;
}
