#include "server/worker/rank.h"

#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "engine/train/checkpoint.h"

enum { POLL_MILLISECONDS = 100, BLAME_MILLISECONDS = 5000, MAX_UNTAKEN_MESSAGES = 64 };

static bool leads(const Rank *r) {
    return r->world.peers.rank == 0;
}

/* Takes `fields` over. */
static Status say(Rank *r, const char *kind, json_t *fields) {
    if (json_object_set_new(fields, "kind", json_string(kind)) == 0 &&
        json_object_set_new(fields, "rank", json_integer(r->world.peers.rank)) == 0)
        return message_send(r->output, fields);
    json_decref(fields);
    return status_out_of_memory();
}

static void note(Rank *r, Status status) {
    if (r->failure)
        status_free(status);
    else
        r->failure = status;
}

/* At rest nobody listens, and beats would pile up. */
static void beat(Peers *peers) {
    Rank *r = (Rank *)peers;
    if (r->resting || clock_seconds() < r->beat_time) return;
    r->beat_time = clock_seconds() + fmin(r->world.timeout / 8, 1);
    note(r, say(r, "beat", json_object()));
}

/* Commands */

/* Obeys those that only set a flag, and gives the next of the others. That is NULL if the input has
 * ended, or if none has come and it is not to `wait`. */
static Status next_command(Rank *r, bool wait, json_t **command) {
    for (*command = NULL;;) {
        const char *line = lines_next(&r->input);
        if (line) {
            json_t *json = json_loads(line, 0, NULL);
            if (message_is(json, "yield"))
                atomic_store(&r->turn.wanted, true);
            else if (message_is(json, "halt"))
                r->halted = true;
            else
                return allocated(*command = json);
            json_decref(json);
            continue;
        }
        r->halted |= r->input.descriptor < 0;
        if (r->input.descriptor < 0) return OK;
        struct pollfd event = {r->input.descriptor, POLLIN, 0};
        const bool ready = poll(&event, 1, !wait ? 0 : r->resting ? -1 : POLL_MILLISECONDS) > 0;
        Status status = ready ? lines_fill(&r->input) : OK;
        if (status || (!ready && !wait)) return status;
        beat(&r->world.peers);
    }
}

/* So the job never runs ahead of what the server has stored, and the one file can be used again. */
static Status say_and_wait(Rank *r, const char *kind, json_t *fields) {
    json_t *taken = NULL;
    if (json_object_set_new(fields, "waits", json_integer(1)) != 0) {
        json_decref(fields);
        return status_out_of_memory();
    }
    Status status = say(r, kind, fields);
    if (!status) status = next_command(r, true, &taken);
    json_decref(taken);
    r->untaken = 0;
    return status;
}

/* For what may come at every step, and must not pile up in mpiexec. */
static void report(Rank *r, const char *kind, json_t *fields) {
    note(r, (++r->untaken < MAX_UNTAKEN_MESSAGES ? say : say_and_wait)(r, kind, fields));
}

static Status meet(Peers *peers, bool *yields) {
    Rank *r = (Rank *)peers;
    json_t *none = NULL;
    beat(peers);
    if (leads(r)) note(r, next_command(r, false, &none));
    json_decref(none);
    Status status = r->failure;
    r->failure = OK;
    *yields |= r->halted;
    return status ? status : peers->broadcast(peers, yields, sizeof *yields);
}

/* The listener */

/* The server's own job has said all that comes up while one is made. */
static void on_log(void *context, LogLevel level, const char *line) {
    Rank *r = context;
    if (!leads(r) || !r->running) return;
    note(r, say(r, "log", json_pack("{si so}", "level", level, "text", text_to_json(line))));
}

static void on_batch(void *r, const Progress *progress) {
    report(r, "batch", json_pack("{so}", "progress", progress_to_json(progress)));
}

static void on_executed(void *r, int64_t steps, double seconds) {
    report(r, "executed", json_pack("{sI sf}", "steps", (json_int_t)steps, "seconds", seconds));
}

static void on_epoch(void *r, const Progress *progress) {
    note(r, say_and_wait(r, "epoch", json_pack("{so}", "progress", progress_to_json(progress))));
}

static Status write_model(const Rank *r, const Archive *model) {
    return archive_write(model, team_path(r->prefix, TEAM_PARCEL).text);
}

static Status pass_notice(Rank *r, const char *kind, const Notice *notice) {
    if (!leads(r)) return OK;
    Status status = notice->model ? write_model(r, notice->model) : OK;
    if (status) return status;
    return say_and_wait(
        r, kind,
        json_pack("{so si}", "notice", notice_to_json(notice), "model", notice->model != NULL));
}

static Status on_checkpoint(void *r, const Notice *notice) {
    return pass_notice(r, "checkpoint", notice);
}

static Status on_ask(void *context, const Notice *notice) {
    Rank *r = context;
    r->answered = false;
    return pass_notice(r, "ask", notice);
}

/* Every question leads to a rest, so that all ranks hear the answer at the same place. */
static Answer on_hear(void *context) {
    const Rank *r = context;
    return r->answered ? r->answer : (Answer){.wait = 1};
}

typedef struct {
    Rank *rank;
    FILE *file;
} Saving;

static Status save_bytes(void *context, const void *bytes, int64_t count) {
    const Saving *saving = context;
    beat(&saving->rank->world.peers);
    if (fwrite(bytes, 1, (size_t)count, saving->file) == (size_t)count) return OK;
    return status_from_errno("cannot write it");
}

/* The job goes on without a checkpoint that fails, and the one before stands. */
static void on_save(void *context, Job *job) {
    Rank *r = context;
    const TeamPath path = team_path(r->prefix, TEAM_PARCEL);
    Saving saving = {r, fopen(path.text, "we")};
    Status status = saving.file ? checkpoint_write(job, save_bytes, &saving)
                                : status_from_errno("cannot make it");
    if (saving.file && fclose(saving.file) != 0 && !status)
        status = status_from_errno("cannot write it");
    if (status) {
        unlink(path.text);
        log_printf(&(Logger){on_log, r}, LOG_WARNING, "no checkpoint was saved: %s",
                   status_message(status));
    } else {
        note(r, say_and_wait(r, "saved", json_object()));
    }
    status_free(status);
}

static void on_summaries(void *context, const Summaries *all) {
    Rank *r = context;
    json_t *json = NULL;
    Status status = summaries_write(all, team_path(r->prefix, TEAM_PARCEL).text, &json);
    if (status)
        log_printf(&(Logger){on_log, r}, LOG_WARNING, "TensorBoard: some summaries are lost: %s",
                   status_message(status));
    else
        note(r, say_and_wait(r, "summaries", json));
    status_free(status);
}

JobListener rank_listener(Rank *r, bool saves, double save_seconds) {
    return (JobListener){
        .context = r,
        .peers = &r->world.peers,
        .batch = leads(r) ? on_batch : NULL,
        .epoch = leads(r) ? on_epoch : NULL,
        .executed = leads(r) ? on_executed : NULL,
        .logger = {on_log, r},
        .checkpoint = on_checkpoint,
        .ask = on_ask,
        .hear = on_hear,
        .save = leads(r) && saves ? on_save : NULL,
        .summarize = leads(r) ? on_summaries : NULL,
        .save_seconds = save_seconds,
    };
}

/* Running */

static Status export(const Rank *r, Job *job) {
    Archive *archive = NULL;
    Status status = job_export(job, &archive);
    if (!status) status = write_model(r, archive);
    archive_destroy(archive);
    return status_context(status, "cannot save the model");
}

/* Rank 0 serves the team until that says `go`. `*line` stays NULL if it never does. */
static Status serve(Rank *r, Job *job, char **line) {
    Status status = OK;
    json_t *command = NULL;
    for (;;) {
        TRY(say(r, "rest",
                json_pack("{si si}", "wait", r->turn.wait > 0, "finished", r->turn.finished)));
        if (r->turn.finished) break;
        json_decref(command);
        r->resting = true;
        TRY(next_command(r, true, &command));
        r->resting = false;
        if (!command || message_is(command, "go")) break;
        TRY(message_is(command, "save") ? job_suspend(job) : export(r, job));
    }
    if (command) TRY(allocated(*line = json_dumps(command, JSON_COMPACT)));
done:
    json_decref(command);
    return status;
}

/* Gives every rank the next `go`, or NULL. */
static Status rest(Rank *r, Job *job) {
    Status status = OK;
    Peers *peers = &r->world.peers;
    char *line = NULL;
    if (leads(r)) TRY(serve(r, job, &line));
    int64_t size = line ? (int64_t)strlen(line) : 0;
    r->resting = true;
    TRY(peers->broadcast(peers, &size, sizeof size));
    r->resting = r->halted = false;
    json_decref(r->go);
    r->go = NULL;
    if (!size) goto done;
    if (!line) TRY(allocated(line = malloc((size_t)size)));
    TRY(peers->broadcast(peers, line, size));
    TRY(allocated(r->go = json_loadb(line, (size_t)size, 0, NULL)));
    const json_t *answer = json_object_get(r->go, "answer");
    r->answered = answer;
    arena_clear(&r->arena);
    TRY(answer_from_json(answer, &r->arena, &r->answer));
done:
    free(line);
    return status;
}

Status rank_run(Rank *r, Job *job, bool exports) {
    Status status = OK;
    r->running = true;
    do {
        r->turn = (Turn){0};
        TRY(job_advance(job, &r->turn));
        if (r->failure) return r->failure;
        if (r->turn.finished && exports && leads(r)) TRY(export(r, job));
        TRY(rest(r, job));
    } while (r->go);
done:
    return status;
}

void rank_init(Rank *r, int number, const char *prefix) {
    *r = (Rank){.world = {.peers = {number, .meet = meet}, .alive = beat},
                .prefix = prefix,
                .input.descriptor = STDIN_FILENO};
    r->output = leads(r) ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0) : STDERR_FILENO;
    dup2(STDERR_FILENO, STDOUT_FILENO);
    beat(&r->world.peers);
}

void rank_fail(Rank *r, Status failure) {
    /* An exchange mostly fails because another rank has died. Then mpiexec names that one. */
    if (status_code(failure) == STATUS_UNAVAILABLE) poll(NULL, 0, BLAME_MILLISECONDS);
    status_free(say(r, "failed",
                    json_pack("{si so}", "code", status_code(failure), "text",
                              text_to_json(status_message(failure)))));
    status_free(failure);
}
