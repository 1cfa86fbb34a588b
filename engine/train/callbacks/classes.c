#include "engine/train/callbacks/classes.h"

#include <float.h>
#include <inttypes.h>
#include <string.h>

#include "common/text.h"

enum { DEFAULT_CLIENT_TIMEOUT = 600, MAX_CLIENT_TIMEOUT = 7 * 86400 };

#define SAY(c, level, format, ...)                                                                 \
    log_printf(&(c)->all->job.listener->logger, level, "%s: " format, (c)->kind->name, __VA_ARGS__)

/* Logs */

static const LogEntry *find_log(const Progress *progress, const char *name) {
    for (int i = 0; i < progress->log_count; i++)
        if (strcmp(progress->logs[i].name, name) == 0) return &progress->logs[i];
    return NULL;
}

Status callback_log_set(Callbacks *all, Progress *progress, const char *name, double value) {
    LogEntry *entry = (LogEntry *)find_log(progress, name);
    if (!entry) entry = ARENA_PUSH(&all->log_arena, all->logs, progress->log_count);
    if (!entry) return status_out_of_memory();
    progress->logs = all->logs;
    *entry = (LogEntry){arena_printf(&all->log_arena, "%s", name), value};
    return allocated(entry->name);
}

/* Monitoring */

static int natural_direction(const Step *step, const char *monitor) {
    const char *name = starts_with(monitor, "val_") ? monitor + 4 : monitor;
    for (int i = 0; i < step->report_count; i++) {
        if (strcmp(step->reports[i].name, name) != 0) continue;
        const char *suffix = strrchr(name, '_');
        return strcmp(suffix ? suffix + 1 : name, "loss") == 0 ? -1 : step->reports[i].direction;
    }
    return 0;
}

static void read_monitor(Callback *c, Config *config, bool compares) {
    static const int directions[] = {0, -1, 1};
    c->monitor = config_string(config, "monitor", "val_loss");
    c->direction = directions[config_choice(config, "mode", "auto min max")];
    if (!c->direction) c->direction = natural_direction(c->all->job.step, c->monitor);
    if (!c->direction && compares)
        config_problem(
            config, "mode",
            "must be min or max, since it is not known whether \"%s\" should fall or rise",
            c->monitor);
}

static const LogEntry *monitored(Callback *c, const Progress *progress) {
    const LogEntry *entry = find_log(progress, c->monitor);
    if (entry || c->state->warned) return entry;
    SAY(c, LOG_WARNING, "the logs of epoch %" PRId64 " have no \"%s\" to monitor",
        progress->epoch + 1, c->monitor);
    c->state->warned = true;
    return NULL;
}

/* Keras compares in float32. */
static bool beats(const Callback *c, double value, double other) {
    return (float)(c->direction * value - c->min_delta) > (float)(c->direction * other);
}

/* Tells whether `value` is the new best. */
static bool take_if_best(Callback *c, double value) {
    if (c->state->has_best && !beats(c, value, c->state->best)) return false;
    c->state->best = value;
    return c->state->has_best = true;
}

/* The learning rate */

static void need_settable_rate(Callback *c, Config *config) {
    if (!c->all->job.step->learning_rate)
        config_problem(config, "", "%s sets the learning rate, and the optimizer has a schedule",
                       c->kind->name);
}

static Status get_rate(const Callbacks *all, double *rate) {
    float value = 0;
    Status status = instance_read(all->instance, all->job.step->learning_rate, &value);
    *rate = value;
    return status;
}

static Status set_rate(const Callbacks *all, double rate) {
    return instance_write(all->instance, all->job.step->learning_rate, &(float){(float)rate});
}

static Status log_rate(Callback *c, Progress *progress) {
    double rate;
    Status status = get_rate(c->all, &rate);
    return status ? status : callback_log_set(c->all, progress, "learning_rate", rate);
}

/* EarlyStopping */

static void read_early_stopping(Callback *c, Config *config) {
    read_monitor(c, config, true);
    c->min_delta = fabs(config_real(config, "min_delta", 0));
    c->patience = config_int(config, "patience", 0, 0, INT64_MAX);
    c->baseline = config_real(config, "baseline", NAN);
    c->restore_best_weights = config_bool(config, "restore_best_weights", false);
    c->start_from_epoch = config_int(config, "start_from_epoch", 0, 0, INT64_MAX);
}

static Status copy_best_weights(Callback *c, bool restore) {
    Status status = OK;
    const StateTable *table = c->all->job.state;
    for (int i = 0; i < table->count; i++) {
        const Variable *variable = table->variables[i];
        if (variable->role != ROLE_WEIGHT) continue;
        char *kept = c->best_weights + variable->offset;
        TRY(restore ? instance_write(c->all->instance, variable, kept)
                    : instance_read(c->all->instance, variable, kept));
    }
    c->state->has_weights = true;
done:
    return status;
}

static Status stop_early(Callback *c, Progress *progress) {
    CallbackState *s = c->state;
    const LogEntry *current = monitored(c, progress);
    if (!current || progress->epoch < c->start_from_epoch) return OK;
    s->wait++;
    if (take_if_best(c, current->value)) {
        s->best_epoch = progress->epoch;
        if (isnan(c->baseline) || beats(c, current->value, c->baseline)) s->wait = 0;
        return c->restore_best_weights ? copy_best_weights(c, false) : OK;
    }
    if (s->wait < c->patience) return OK;
    s->stopped_epoch = progress->epoch;
    c->all->stop = true;
    SAY(c, LOG_INFO, "stopping after epoch %" PRId64, progress->epoch + 1);
    return OK;
}

static Status restore_best(Callback *c, Progress *progress) {
    (void)progress;
    if (!c->state->has_weights) return OK;
    SAY(c, LOG_INFO, "restoring the weights of epoch %" PRId64, c->state->best_epoch + 1);
    return copy_best_weights(c, true);
}

/* ReduceLROnPlateau */

static void read_plateau(Callback *c, Config *config) {
    read_monitor(c, config, true);
    need_settable_rate(c, config);
    c->min_delta = fabs(config_real(config, "min_delta", 1e-4));
    c->factor = config_number(config, "factor", 0.1, 0, 1);
    if (c->factor == 1) config_problem(config, "factor", "must be below 1");
    c->patience = config_int(config, "patience", 10, 0, INT64_MAX);
    c->cooldown = config_int(config, "cooldown", 0, 0, INT64_MAX);
    c->min_lr = config_number(config, "min_lr", 0, 0, FLT_MAX);
}

static Status reduce_on_plateau(Callback *c, Progress *progress) {
    Status status = OK;
    CallbackState *s = c->state;
    double rate;
    TRY(log_rate(c, progress));
    const LogEntry *current = monitored(c, progress);
    if (!current) return OK;
    if (s->cooldown_counter > 0) {
        s->cooldown_counter--;
        s->wait = 0;
    }
    if (take_if_best(c, current->value)) {
        s->wait = 0;
        return OK;
    }
    if (s->cooldown_counter > 0 || ++s->wait < c->patience) return OK;
    TRY(get_rate(c->all, &rate));
    if (rate <= (float)c->min_lr) return OK;
    rate = fmax(rate * c->factor, c->min_lr);
    SAY(c, LOG_INFO, "reducing the learning rate to %g after epoch %" PRId64, rate,
        progress->epoch + 1);
    s->cooldown_counter = c->cooldown;
    s->wait = 0;
    TRY(set_rate(c->all, rate));
done:
    return status;
}

/* LearningRateScheduler */

static void read_scheduler(Callback *c, Config *config) {
    const JobOptions *options = c->all->job.options;
    const int64_t epochs = max_i64(options->epochs - options->initial_epoch, 0);
    need_settable_rate(c, config);
    c->learning_rates = config_take(config, "learning_rates");
    bool valid =
        json_is_array(c->learning_rates) && json_array_size(c->learning_rates) <= (size_t)epochs;
    for (size_t i = 0; valid && i < json_array_size(c->learning_rates); i++) {
        const json_t *rate = json_array_get(c->learning_rates, i);
        valid = json_is_number(rate) && fabs(json_number_value(rate)) <= FLT_MAX;
    }
    if (!valid)
        config_problem(config, "learning_rates",
                       "must be a list of numbers, at most one for each of the %" PRId64 " epochs",
                       epochs);
}

static Status schedule_rate(Callback *c, Progress *progress) {
    const int64_t place = progress->epoch - c->all->job.options->initial_epoch;
    const json_t *rate = json_array_get(c->learning_rates, (size_t)place);
    if (!rate) return OK;
    SAY(c, LOG_DEBUG, "setting the learning rate to %g for epoch %" PRId64, json_number_value(rate),
        progress->epoch + 1);
    return set_rate(c->all, json_number_value(rate));
}

/* ModelCheckpoint */

static Status tell_listener(Callback *c, Status (*listen)(void *, const Notice *), Notice notice,
                            bool with_model) {
    const Trainee *job = &c->all->job;
    Archive *archive = NULL;
    Status status = with_model ? instance_export(c->all->instance, job->model, &archive) : OK;
    notice.callback = (int)(c - c->all->list);
    notice.hook = c->all->hook;
    notice.model = archive;
    if (!status) status = listen(job->listener->context, &notice);
    archive_destroy(archive);
    return status;
}

static void read_checkpoint(Callback *c, Config *config) {
    c->save_best_only = config_bool(config, "save_best_only", false);
    read_monitor(c, config, c->save_best_only);
    c->state->best = config_real(config, "initial_value_threshold", NAN);
    c->state->has_best = !isnan(c->state->best);
    c->overwrite = config_bool(config, "overwrite", false);
    if (json_is_string(config_take(config, "save_freq")))
        config_choice(config, "save_freq", "epoch");
    else
        c->save_freq = config_int(config, "save_freq", 0, 1, INT64_MAX);
}

/* Without the monitored value, Keras saves. */
static Status save(Callback *c, Progress *progress) {
    const LogEntry *current = c->save_best_only ? monitored(c, progress) : NULL;
    if (current && !take_if_best(c, current->value)) return OK;
    const Notice notice = {.progress = progress, .overwrites = c->overwrite};
    return tell_listener(c, c->all->job.listener->checkpoint, notice, true);
}

static Status save_after_batch(Callback *c, Progress *progress) {
    if (!c->save_freq) return OK;
    c->state->batches = (c->state->batches + c->all->new_batches) % c->save_freq;
    return c->state->batches ? OK : save(c, progress);
}

static Status save_after_epoch(Callback *c, Progress *progress) {
    return c->save_freq ? OK : save(c, progress);
}

/* TerminateOnNaN */

static void read_terminate(Callback *c, Config *config) {
    c->raise_error = config_bool(config, "raise_error", false);
    c->watches_loss = true;
}

static Status terminate_on_nan(Callback *c, Progress *progress) {
    const double loss = find_log(progress, "loss")->value;
    if (isfinite(loss)) return OK;
    if (c->raise_error)
        return status_new(STATUS_ABORTED, "the loss is %g at batch %" PRId64 " of epoch %" PRId64,
                          isnan(loss) ? NAN : loss, progress->batch + 1, progress->epoch + 1);
    SAY(c, LOG_WARNING, "stopping, since the loss is %g at batch %" PRId64 " of epoch %" PRId64,
        isnan(loss) ? NAN : loss, progress->batch + 1, progress->epoch + 1);
    c->all->stop = true;
    return OK;
}

/* TensorBoard */

static void read_board(Callback *c, Config *config) {
    if (c->all->board) config_problem(config, "", "a fit can have only one TensorBoard");
    tensorboard_destroy(c->all->board);
    c->all->board = tensorboard_create(&c->all->job, config);
}

static Status summarize(Callback *c, Progress *progress) {
    const Callbacks *all = c->all;
    return tensorboard_run(all->board, all->instance, all->hook, progress, all->new_batches);
}

/* ClientCallback */

static void read_client(Callback *c, Config *config) {
    c->timeout =
        config_number(config, "timeout", DEFAULT_CLIENT_TIMEOUT, 0.001, MAX_CLIENT_TIMEOUT);
    c->wants_batches = config_bool(config, "batches", false);
    c->wants_model = config_bool(config, "model", false);
}

static Status call_client(Callback *c, Progress *progress) {
    Status status = OK;
    Callbacks *all = c->all;
    const JobListener *listener = all->job.listener;
    if (c->state->dismissed) return OK;
    if (!all->asked) {
        Notice question = {.progress = progress,
                           .overwrites = true,
                           .stop_training = all->stop,
                           .has_learning_rate = all->job.step->learning_rate != NULL,
                           .timeout = c->timeout};
        if (question.has_learning_rate) TRY(get_rate(all, &question.learning_rate));
        TRY(tell_listener(c, listener->ask, question,
                          c->wants_model && all->hook == HOOK_EPOCH_END));
    }
    const Answer answer = listener->hear(listener->context);
    all->wait = answer.wait;
    all->asked = answer.wait > 0;
    c->state->dismissed = answer.gone;
    if (answer.sets_stop_training) all->stop = answer.stop_training;
    if (answer.sets_learning_rate) TRY(set_rate(all, answer.learning_rate));
    for (int i = 0; i < answer.log_count; i++)
        TRY(callback_log_set(all, progress, answer.logs[i].name, answer.logs[i].value));
done:
    return status;
}

/* Other callbacks may have cut the execution into pieces, which the client need not know. */
static Status call_after_execution(Callback *c, Progress *progress) {
    const int64_t done = progress->batch + 1;
    const bool ends = done % c->all->job.options->steps_per_execution == 0 ||
                      done == progress->batches || c->all->stop;
    return c->wants_batches && ends ? call_client(c, progress) : OK;
}

static const CallbackClass classes[] = {
    {"EarlyStopping",
     read_early_stopping,
     {[HOOK_EPOCH_END] = stop_early, [HOOK_TRAIN_END] = restore_best}},
    {"ReduceLROnPlateau", read_plateau, {[HOOK_EPOCH_END] = reduce_on_plateau}},
    {"LearningRateScheduler",
     read_scheduler,
     {[HOOK_EPOCH_BEGIN] = schedule_rate, [HOOK_EPOCH_END] = log_rate}},
    {"ModelCheckpoint",
     read_checkpoint,
     {[HOOK_BATCH_END] = save_after_batch, [HOOK_EPOCH_END] = save_after_epoch}},
    {"TerminateOnNaN", read_terminate, {[HOOK_BATCH_END] = terminate_on_nan}},
    {"TensorBoard", read_board, {summarize, summarize, summarize, summarize}},
    {"ClientCallback",
     read_client,
     {[HOOK_EPOCH_BEGIN] = call_client,
      [HOOK_BATCH_END] = call_after_execution,
      [HOOK_EPOCH_END] = call_client}},
};

const Catalog callback_catalog = CATALOG("keras.callbacks", classes);
