/* A job is a few passes, the state that they share, and a cursor that says how far it is. */
#include "engine/train/job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/checked.h"
#include "engine/train/labels.h"
#include "engine/train/pass.h"
#include "engine/train/stateful.h"
#include "engine/train/tuning.h"

enum {
    DEFAULT_BATCH_SIZE = 32,
    RING_HALF_BYTES = 64 << 20, /* at most, unless one batch is more */
};

struct Job {
    JobOptions options;
    JobListener listener;
    Model *model;
    StateTable state;
    /* Those of each epoch: the job's own, and a fit's validation. Then those that run once, before
     * the first epoch, to fill their caches. */
    Pass passes[4];
    int pass_count, filler_count;
    Arena arena, results;

    /* From `job_compile` on: */
    Stream *stream;
    int64_t unrolled;
    /* From the first `job_advance` on: */
    Instance *instance;
    LogEntry *logs; /* of both passes */

    int filled; /* caches */
    int64_t epoch;
    int pass;
    bool in_pass;
    double seconds[2]; /* of each pass in this epoch, without the time that the job waited */
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

#define FOR_ALL_PASSES(pass, job)                                                                  \
    for (__auto_type pass = (job)->passes;                                                         \
         (pass) < (job)->passes + (job)->pass_count + (job)->filler_count; (pass)++)

static Status in_pass(const Job *job, const Pass *pass, Status status) {
    return pass->use == job->options.use ? status : status_context(status, "validation data");
}

/* Creating */

static void add_pass(Job *job, ModelUse use, const Dataset *data, int64_t first_row, int64_t rows,
                     int64_t batch_size, int64_t steps) {
    const DatasetOrigin *origin = data->origin;
    /* Only training goes on to the later rows. */
    if (steps && use != USE_FIT) rows = min_i64(rows, steps * batch_size);
    job->passes[job->pass_count] = (Pass){
        .use = use,
        .class_weight = use == USE_FIT ? job->options.class_weight : (Numbers){0},
        .log_prefix = job->pass_count ? "val_" : "",
        .data = {.x = data->x,
                 .y = use == USE_PREDICT ? (Columns){0} : data->y,
                 .weights = use == USE_PREDICT ? (Columns){0} : data->sample_weight,
                 .first_row = first_row,
                 .rows = rows,
                 /* A folder's last rows are its last classes. */
                 .mixed_rows =
                     origin && origin->paths && job->options.validation_split > 0 ? data->rows : 0,
                 .mix_key = random_key(job->options.split_seed),
                 .classes = origin && use != USE_PREDICT ? origin->options.class_names.count : 0,
                 .file = data->file,
                 .shuffle = use == USE_FIT && job->options.shuffle,
                 .batch_size = use == USE_PREDICT ? tune_predict_batch(rows, batch_size)
                                                  : min_i64(batch_size, rows)},
    };
    job->pass_count++;
}

static int64_t default_batch_size(int64_t rows, int64_t steps) {
    return steps ? ceil_div(rows, steps) : DEFAULT_BATCH_SIZE;
}

static Status add_passes(Job *job, const Dataset *data, const Dataset *validation) {
    JobOptions *o = &job->options;
    if (o->use != USE_FIT && (validation || o->validation_split > 0 || o->epochs > 1))
        return INVALID("only a fit has epochs and validation");
    if (validation && o->validation_split > 0)
        return INVALID("give validation_split or validation_data, not both");
    int64_t kept = (int64_t)((double)data->rows * (1 - o->validation_split));
    if (o->validation_split > 0 && (kept == 0 || kept == data->rows))
        return INVALID("validation_split=%g leaves no rows for %s, out of %" PRId64,
                       o->validation_split, kept ? "validation" : "training", data->rows);

    const int64_t held_out = validation ? validation->rows : data->rows - kept;
    if (!o->validation_batch_size)
        o->validation_batch_size =
            o->batch_size ? o->batch_size : default_batch_size(held_out, o->validation_steps);
    if (!o->batch_size) o->batch_size = default_batch_size(kept, o->steps);
    add_pass(job, o->use, data, 0, kept, o->batch_size, o->steps);
    if (held_out)
        add_pass(job, USE_EVALUATE, validation ? validation : data, validation ? 0 : kept, held_out,
                 o->validation_batch_size, o->validation_steps);
    return OK;
}

static Status lower_passes(Job *job) {
    Status status = OK;
    for (int i = 0, count = job->pass_count + job->filler_count; i < count; i++) {
        Pass *pass = &job->passes[(job->pass_count + i) % count]; /* fillers first */
        TRY(in_pass(job, pass, pass_lower(pass, job->model, &job->state)));
    }
done:
    return status;
}

Status job_create(const JobOptions *options, Model *model, const Dataset *data,
                  const Dataset *validation, const JobListener *listener, Job **job) {
    Status status = OK;
    Job *j = calloc(1, sizeof *j);
    if (!j) model_destroy(model);
    TRY(allocated(j));
    *j = (Job){.options = *options, .model = model};
    if (listener) j->listener = *listener;
    TRY(job_options_check(options));

    JobOptions *o = &j->options;
    if (!o->epochs) o->epochs = 1;
    if (!o->steps_per_execution) o->steps_per_execution = model_steps_per_execution(model);
    j->epoch = o->initial_epoch;
    Dataset own = *data, held_out = validation ? *validation : (Dataset){0};
    TRY(labels_match(model, o->use, &j->arena, &own));
    TRY(status_context(labels_match(model, USE_EVALUATE, &j->arena, &held_out), "validation data"));
    TRY(add_passes(j, &own, validation ? &held_out : NULL));
    TRY(lower_passes(j));
    if (o->reset_states && !stateful_has_state(&j->state))
        TRY(INVALID("reset_states needs a stateful layer"));
    *job = j;
    j = NULL;
done:
    job_destroy(j);
    return status;
}

void job_destroy(Job *job) {
    if (!job) return;
    const DeviceOps *ops = job->stream ? job->stream->device->ops : NULL;
    /* A device that has failed cannot be entered, and still lets go of what it holds. */
    Status refusal = ops ? ops->enter(job->stream) : OK;
    if (ops) status_free(ops->synchronize(job->stream));
    FOR_ALL_PASSES (pass, job) pass_clear(pass);
    instance_destroy(job->instance);
    if (ops && !refusal) ops->leave(job->stream);
    if (ops) ops->stream_destroy(job->stream);
    status_free(refusal);
    state_clear(&job->state);
    model_destroy(job->model);
    arena_clear(&job->arena);
    arena_clear(&job->results);
    free(job);
}

/* Compiling */

static int64_t work_bytes(const Job *job) {
    int64_t bytes = 0;
    FOR_ALL_PASSES (pass, job) bytes = max_i64(bytes, pass_work_bytes(pass));
    return bytes;
}

static int64_t output_bytes(const HostTensor *output) {
    return shape_elements(output->shape) * dtype_size(output->dtype);
}

static JobNeeds find_needs(const Job *job) {
    const Device *device = job->stream->device;
    JobNeeds needs = {.threads = job->stream->threads};
    int64_t own = job->state.bytes + job->state.report_bytes + work_bytes(job);
    *(device->is_host ? &needs.host_bytes : &needs.device_bytes) = own;
    if (job->options.use == USE_FIT) needs.host_bytes += job->state.bytes; /* for the export */
    FOR_ALL_PASSES (pass, job) {
        if (!device->is_host) needs.device_bytes += feed_device_bytes(&pass->data);
        if (pass->data.half_batches) needs.host_bytes += feed_device_bytes(&pass->data);
        for (int i = 0; pass->outputs && i < pass->step.output_count; i++)
            if (!checked_add(needs.host_bytes, output_bytes(&pass->outputs[i]), &needs.host_bytes))
                needs.host_bytes = INT64_MAX;
    }
    return needs;
}

static Status compile_passes(Job *job, PlanCache *cache) {
    Status status = OK;
    FOR_ALL_PASSES (pass, job) TRY(pass_compile(pass, cache, job->stream));
done:
    return status;
}

/* Gives the passes rings, in about `room` bytes of the device for all of them. */
static void stream_the_data(Job *job, int64_t room) {
    int64_t half_bytes = min_i64(RING_HALF_BYTES, room / 2 / (job->pass_count + job->filler_count));
    FOR_ALL_PASSES (pass, job) {
        FeedSpec *data = &pass->data;
        int64_t batches = max_i64(half_bytes / (feed_row_bytes(data) * data->batch_size), 1);
        if (batches > job->unrolled) batches -= batches % job->unrolled;
        if (2 * batches < pass->batches) data->half_batches = batches;
        data->drop_pages = true;
    }
    log_printf(&job->listener.logger, LOG_INFO,
               "the data does not fit on %s, so it streams from the host",
               job->stream->device->name);
}

/* The bytes that the outputs of the pass's frozen layers take, as a double to rule out overflow. */
static double cache_bytes(const Pass *pass) {
    return pass->step.mixes_rows ? 0 : (double)pass->cut_row_bytes * (double)pass->data.rows;
}

static bool rereads_data(const Job *job) {
    const JobOptions *o = &job->options;
    const int64_t batches = job->passes[0].batches;
    return o->epochs - o->initial_epoch > (o->steps ? ceil_div(batches, o->steps) : 1);
}

static void log_cache(const Job *job, bool kept) {
    double bytes = 0;
    for (int i = 0; i < job->pass_count; i++) bytes += cache_bytes(&job->passes[i]);
    log_printf(&job->listener.logger, LOG_INFO,
               "the outputs of the frozen layers take %.0f bytes, %s", bytes,
               kept ? "and are computed once" : "too many to keep, so each epoch computes them");
}

static Status cache_frozen_layers(Job *job) {
    if (!job->options.cache_frozen || !rereads_data(job)) return OK;
    for (Pass *pass = job->passes; pass < job->passes + job->pass_count; pass++) {
        if (cache_bytes(pass) == 0) continue;
        Pass *filler = &job->passes[job->pass_count + job->filler_count++];
        *filler = (Pass){.use = pass->use, .data = pass->data, .fills_cache = true};
        filler->data.y = filler->data.weights = (Columns){0};
        filler->data.shuffle = false;
        pass->filler = filler;
    }
    return job->filler_count ? lower_passes(job) : OK;
}

/* Only the compiled plans tell whether the caches fit beside everything else. */
static Status keep_caches_that_fit(Job *job, PlanCache *cache, int64_t budget) {
    if (!job->filler_count) return OK;
    const bool fit = find_needs(job).host_bytes <= budget;
    log_cache(job, fit);
    if (fit) return OK;
    for (int i = 0; i < job->pass_count; i++) job->passes[i].filler = NULL;
    while (job->filler_count) pass_clear(&job->passes[job->pass_count + --job->filler_count]);
    Status status = lower_passes(job);
    return status ? status : compile_passes(job, cache);
}

static Status plan_job(Job *job, PlanCache *cache, JobNeeds budget) {
    Status status = OK;
    const Device *device = job->stream->device;
    const int64_t device_budget = budget.device_bytes;
    TRY(compile_passes(job, cache));
    TRY(keep_caches_that_fit(job, cache, budget.host_bytes));
    const Plan *plan = job->passes[0].full.plan;
    int launches = plan->launch_count - plan->setup_count;
    tune_execution(device, job->passes[0].work, launches, &job->options);
    job->unrolled = tune_unrolling(launches, &job->options);
    if (device->is_host || find_needs(job).device_bytes <= device_budget) return OK;

    int64_t room = device_budget - job->state.bytes - job->state.report_bytes - work_bytes(job);
    stream_the_data(job, room / 2);
    TRY(lower_passes(job));
    TRY(compile_passes(job, cache));
done:
    return status;
}

Status job_compile(Job *job, Device *device, PlanCache *cache, JobNeeds budget, JobNeeds *needs) {
    Status status = OK;
    FOR_ALL_PASSES (pass, job)
        pass->data.drop_pages = pass->data.file.bytes > (size_t)budget.host_bytes;
    TRY(cache_frozen_layers(job));
    double work = 0;
    FOR_ALL_PASSES (pass, job) work = fmax(work, pass->work);
    int64_t *threads = &job->options.threads, most = device->is_host ? budget.threads : 1;
    if (*threads > most)
        log_printf(&job->listener.logger, LOG_WARNING,
                   "threads=%" PRId64 " is lowered to %" PRId64
                   ", all that a job on %s can have here",
                   *threads, most, device->name);
    *threads = *threads ? min_i64(*threads, most) : tune_threads(device, work, budget.threads);

    TRY(device->ops->stream_create(device, (int)*threads, &job->stream));
    TRY(device->ops->enter(job->stream));
    status = plan_job(job, cache, budget);
    device->ops->leave(job->stream);
    if (!status) *needs = find_needs(job);
done:
    return status;
}

/* Running */

static Status load_state(Job *job) {
    Status status = OK;
    int64_t largest = 1;
    for (int i = 0; i < job->state.count; i++)
        largest = max_i64(largest, variable_bytes(job->state.variables[i]));
    void *values = malloc((size_t)largest);
    TRY(allocated(values));
    for (int i = 0; i < job->state.count; i++) {
        const Variable *variable = job->state.variables[i];
        if (variable->role != ROLE_WEIGHT && variable->role != ROLE_OPTIMIZER) continue;
        TRY(model_load_variable(job->model, variable, job->options.seed, values));
        TRY(instance_write(job->instance, variable, values));
    }
    model_drop_weights(job->model);
done:
    free(values);
    return status;
}

static Status allocate_outputs(Job *job, Pass *pass) {
    Status status = OK;
    for (int i = 0; pass->outputs && i < pass->step.output_count; i++) {
        HostTensor *output = &pass->outputs[i];
        TRY(allocated(output->data = arena_alloc(&job->results, 1, (size_t)output_bytes(output))));
    }
done:
    return status;
}

static void warn_of_short_data(const Job *job) {
    const JobOptions *o = &job->options;
    for (int i = 0; i < job->pass_count; i++) {
        const int64_t steps = i ? o->validation_steps : o->steps, batches = job->passes[i].batches;
        const int64_t epochs = i ? 1 : o->epochs - o->initial_epoch;
        if (steps && batches % steps && steps * epochs > batches)
            log_printf(&job->listener.logger, LOG_WARNING,
                       "the %sdata runs out after %" PRId64 " batches, so %s then has %" PRId64
                       " steps and not %" PRId64,
                       i ? "validation " : "", batches,
                       job->passes[i].use == USE_FIT ? "an epoch" : "the evaluation",
                       batches % steps, steps);
    }
}

static Status start(Job *job) {
    Status status = OK;
    const JobOptions *o = &job->options;
    const Device *device = job->stream->device;
    if (job->listener.started) job->listener.started(job->listener.context, o, device);
    log_printf(&job->listener.logger, LOG_INFO,
               "running on %s with threads=%" PRId64 ", steps_per_execution=%" PRId64
               ", unrolled_steps_per_execution=%" PRId64 ", seed=%" PRIu64,
               device->name, o->threads, o->steps_per_execution, job->unrolled, o->seed);
    for (int i = 0; i < job->passes[0].step.note_count; i++)
        log_printf(&job->listener.logger, LOG_INFO, "%s", job->passes[0].step.notes[i]);

    warn_of_short_data(job);

    TRY(instance_create(job->stream, &job->state, work_bytes(job), &job->instance));
    TRY(load_state(job));
    TRY(stateful_reset(&job->state, job->instance));
    FOR_ALL_PASSES (pass, job) {
        TRY(allocate_outputs(job, pass));
        if (!pass->filler) TRY(pass_bind(pass, job->instance, job->stream, job->unrolled));
    }
    int log_count = job->passes[0].step.report_count;
    if (job->pass_count > 1) log_count += job->passes[1].step.report_count;
    TRY(allocated(job->logs = ARENA_NEW(&job->arena, LogEntry, log_count)));
done:
    return status;
}

/* With the logs of the first `pass_count` passes. */
static void tell(Job *job, void (*listen)(void *, const Progress *), int pass_count) {
    Progress progress = {.epoch = job->epoch,
                         .epochs = job->options.epochs,
                         .batch = job->passes[0].batch - job->passes[0].first - 1,
                         .batches = job->passes[0].end - job->passes[0].first,
                         .seconds = job->seconds[0],
                         .validation_seconds = job->seconds[1],
                         .logs = job->logs};
    for (const Pass *pass = job->passes; pass < job->passes + pass_count; pass++)
        for (int i = 0; i < pass->step.report_count; i++)
            job->logs[progress.log_count++] = pass->logs[i];
    if (listen) listen(job->listener.context, &progress);
}

static bool validates_now(const Job *job) {
    const JobOptions *o = &job->options;
    if (job->pass_count < 2) return false;
    for (int i = 0; i < o->validation_epochs.count; i++)
        if (o->validation_epochs.items[i] == (double)(job->epoch + 1)) return true;
    return !o->validation_epochs.count && (job->epoch + 1) % max_i64(o->validation_freq, 1) == 0;
}

static Status run_one_execution(Job *job, const atomic_bool *interrupt) {
    Status status = OK;
    const JobOptions *o = &job->options;
    Pass *pass = &job->passes[job->pass];
    double began = now();
    bool ended;
    if (!job->in_pass && o->reset_states) TRY(stateful_reset(&job->state, job->instance));
    if (!job->in_pass)
        TRY(pass_begin(pass, job->instance, o->seed, job->epoch, job->epoch - o->initial_epoch,
                       pass->use == USE_FIT ? o->steps : 0));
    job->in_pass = true;
    const int64_t until = round_up(pass->batch - pass->first + 1, o->steps_per_execution);
    TRY(pass_execute(pass, job->instance, until, interrupt, &ended));
    job->seconds[job->pass] += now() - began;
    if (ended && job->pass == 0) tell(job, job->listener.batch, 1);
    if (pass->batch < pass->end) return OK;

    job->in_pass = false;
    if (++job->pass == 1 && validates_now(job)) return OK;
    tell(job, job->listener.epoch, job->pass);
    job->pass = 0;
    job->seconds[0] = job->seconds[1] = 0;
    job->epoch++;
done:
    return in_pass(job, pass, status);
}

/* A pass is bound once its cache is full, since a GPU then takes a copy. */
static Status fill_some_cache(Job *job, const atomic_bool *interrupt) {
    Status status = OK;
    Pass *filler = &job->passes[job->pass_count + job->filled];
    bool ended;
    if (!job->in_pass) TRY(pass_begin(filler, job->instance, job->options.seed, 0, 0, 0));
    TRY(pass_execute(filler, job->instance, filler->batch + 1, interrupt, &ended));
    job->in_pass = filler->batch < filler->batches;
    if (job->in_pass) return OK;
    job->filled++;
    FOR_ALL_PASSES (pass, job) {
        if (pass->filler == filler) TRY(pass_bind(pass, job->instance, job->stream, job->unrolled));
    }
done:
    return in_pass(job, filler, status);
}

Status job_advance(Job *job, const atomic_bool *interrupt, bool *finished) {
    const DeviceOps *ops = job->stream->device->ops;
    *finished = false;
    Status status = ops->enter(job->stream);
    if (status) return status;
    if (!job->instance) TRY(start(job));
    while (job->filled < job->filler_count && !atomic_load(interrupt))
        TRY(fill_some_cache(job, interrupt));
    while (job->filled == job->filler_count && job->epoch < job->options.epochs &&
           !atomic_load(interrupt))
        TRY(run_one_execution(job, interrupt));
    if (job->epoch < job->options.epochs) goto done;
    TRY(pass_adopt_averages(&job->passes[0], job->instance));
    *finished = true;
done:
    ops->leave(job->stream);
    return status;
}

/* Results */

Names job_class_names(const Job *job) {
    return model_data_options(job->model)->class_names;
}

static Status read_variable(void *instance, const Variable *variable, void *values) {
    return instance_read(instance, variable, values);
}

Status job_export(Job *job, Archive **archive) {
    const DeviceOps *ops = job->stream->device->ops;
    Status status = ops->enter(job->stream);
    if (status) return status;
    status = model_export(job->model, &job->state, read_variable, job->instance, archive);
    ops->leave(job->stream);
    return status;
}

Columns job_take_outputs(Job *job, Arena *arena) {
    Pass *pass = &job->passes[0];
    Columns outputs = {pass->outputs, pass->step.output_count};
    arena_adopt(arena, &job->results);
    arena_adopt(arena, &pass->arena); /* which has their names and shapes */
    return outputs;
}
