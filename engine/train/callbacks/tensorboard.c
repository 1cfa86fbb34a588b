#include "engine/train/callbacks/tensorboard.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine/train/callbacks/probe.h"

enum { BUCKETS = 30, MAX_WEIGHT_IMAGES = 3, MAX_IMAGE_BYTES = 4 << 20 };

struct TensorBoard {
    const Trainee *job;
    int64_t histogram_freq, update_freq;
    int64_t first_profiled, last_profiled; /* as `steps` counts them; 0 for no profile */
    bool write_graph, write_images, write_steps_per_second;

    int64_t steps;  /* of the whole fit so far */
    double seconds; /* of the epoch, as of the last of them */
    bool lacks_samples;
    Profile *profile;
    Arena arena; /* for one hook */
};

/* The config */

static void read_profile_batch(TensorBoard *b, Config *config) {
    const json_t *given = json_untuple(config_take(config, "profile_batch"));
    json_int_t first = -1, last = -1;
    if (!given) return;
    if (json_is_integer(given)) {
        first = last = json_integer_value(given);
    } else if (json_is_string(given)) {
        char *rest;
        first = last = strtoll(json_string_value(given), &rest, 10);
        if (*rest == ',') last = strtoll(rest + 1, &rest, 10);
        if (*rest || !json_string_length(given)) first = -1;
    } else if (json_unpack((json_t *)given, "[II!]", &first, &last) != 0) {
        first = -1;
    }
    if (first < 0 || last < first)
        config_problem(config, "profile_batch",
                       "must be a batch's number, or the first and the last, like \"3,4\"");
    b->first_profiled = last > 0 ? max_i64(first, 1) : 0;
    b->last_profiled = last;
}

TensorBoard *tensorboard_create(const Trainee *job, Config *config) {
    TensorBoard *b = problems_need(config->problems, calloc(1, sizeof *b));
    if (!b) return NULL;
    b->job = job;
    b->histogram_freq = config_int(config, "histogram_freq", 0, 0, INT64_MAX);
    b->write_graph = config_bool(config, "write_graph", true);
    b->write_images = config_bool(config, "write_images", false);
    b->write_steps_per_second = config_bool(config, "write_steps_per_second", false);
    b->update_freq = json_is_integer(config_take(config, "update_freq"))
                         ? config_int(config, "update_freq", 0, 1, INT64_MAX)
                         : config_choice(config, "update_freq", "epoch batch");
    read_profile_batch(b, config);
    if (config_int(config, "embeddings_freq", 0, 0, INT64_MAX))
        config_problem(config, "embeddings_freq", "is not supported");
    if (config_take(config, "log_dir"))
        config_problem(config, "log_dir", "is the client's to choose, when it downloads the files");
    return b;
}

void tensorboard_destroy(TensorBoard *board) {
    if (board) profile_destroy(board->profile);
    free(board);
}

int64_t tensorboard_host_bytes(const TensorBoard *b) {
    if (!b) return 0;
    int64_t largest = 0;
    for (int i = 0; b->histogram_freq && i < b->job->state->count; i++)
        largest = max_i64(largest, variable_bytes(b->job->state->variables[i]));
    return largest + (b->last_profiled ? PROFILE_BYTES : 0);
}

int64_t tensorboard_batches_left(const TensorBoard *b) {
    int64_t left = INT32_MAX;
    if (!b) return left;
    if (b->update_freq) left = min_i64(left, b->update_freq - b->steps % b->update_freq);
    if (b->steps + 1 < b->first_profiled) left = min_i64(left, b->first_profiled - 1 - b->steps);
    if (b->steps < b->last_profiled) left = min_i64(left, b->last_profiled - b->steps);
    return left;
}

Status tensorboard_profile(TensorBoard *b, Profile **profile) {
    const bool due = b && b->job->listener->summarize && b->steps + 1 >= b->first_profiled &&
                     b->steps < b->last_profiled;
    Status status = due && !b->profile ? profile_create(b->steps + 1, &b->profile) : OK;
    *profile = due ? b->profile : NULL;
    return status;
}

void tensorboard_transfer(TensorBoard *b, Transfer *t) {
    if (!b) return;
    t->prefix = "callbacks/tensorboard/";
    TRANSFER_INTEGER(t, b, steps, 0, INT64_MAX / 2);
    TRANSFER_REAL(t, b, seconds);
}

/* Summaries */

static Status add(Summaries *all, Arena *arena, Summary summary) {
    Summary *place = ARENA_PUSH(arena, all->items, all->count);
    if (place) *place = summary;
    return place && summary.tag && summary.bytes ? OK : status_out_of_memory();
}

static Status add_scalar(Summaries *all, Arena *arena, const char *tag, double value) {
    const float *copy = arena_copy(arena, &(float){(float)value}, sizeof *copy);
    return add(all, arena, (Summary){SUMMARY_SCALAR, tag, copy, .size = sizeof *copy});
}

/* Those of the logs that belong in the file, with tags that have a text before and after. */
static Status add_logs(Summaries *all, Arena *arena, const Progress *progress, const char *before,
                       const char *after) {
    Status status = OK;
    for (const LogEntry *log = progress->logs; log < progress->logs + progress->log_count; log++) {
        const bool validation = strncmp(log->name, "val_", 4) == 0;
        if (validation != (all->file == SUMMARY_VALIDATION)) continue;
        const char *tag = arena_printf(arena, "%s%s%s", before, log->name + 4L * validation, after);
        TRY(add_scalar(all, arena, tag, log->value));
    }
done:
    return status;
}

Status tensorboard_epoch_scalars(const Progress *progress, SummaryFile file, Arena *arena,
                                 Summaries *summaries) {
    *summaries = (Summaries){.file = file, .step = progress->epoch};
    return add_logs(summaries, arena, progress, "epoch_", "");
}

static void hand_over(const TensorBoard *b, const Summaries *all) {
    const JobListener *listener = b->job->listener;
    if (all->count) listener->summarize(listener->context, all);
}

static void hand_over_text(const TensorBoard *b, SummaryFile file, SummaryKind kind,
                           const char *tag, const char *text) {
    if (!text) return;
    Summary summary = {kind, tag, text, .size = (int64_t)strlen(text)};
    hand_over(b, &(Summaries){file, 0, &summary, 1});
}

/* Weights */

typedef struct {
    float low, high;
} Range;

static Range finite_range(const float *values, int64_t count) {
    Range range = {INFINITY, -INFINITY};
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(values[i])) continue;
        if (values[i] < range.low) range.low = values[i];
        if (values[i] > range.high) range.high = values[i];
    }
    return range.low > range.high ? (Range){0} : range;
}

/* TensorBoard's own buckets, of the values that are finite. */
static Status add_histogram(Summaries *all, Arena *arena, const char *name, const float *values,
                            int64_t count) {
    double (*buckets)[3] = arena_alloc(arena, BUCKETS, sizeof *buckets);
    if (!buckets) return status_out_of_memory();
    const Range range = finite_range(values, count);
    const double low = range.low, high = range.high;
    const double width = (high - low) / BUCKETS;
    for (int i = 0; i < BUCKETS; i++) {
        buckets[i][0] = low + i * width;
        buckets[i][1] = i + 1 < BUCKETS ? low + (i + 1) * width : high;
    }
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(values[i])) continue;
        const int64_t bucket = width > 0 ? (int64_t)((values[i] - low) / width) : BUCKETS;
        buckets[min_i64(bucket, BUCKETS - 1)][2]++;
    }
    return add(all, arena,
               (Summary){SUMMARY_HISTOGRAM, arena_printf(arena, "%s/histogram", name), buckets,
                         .size = BUCKETS * sizeof *buckets});
}

static uint8_t to_byte(float value) {
    return value >= 255 ? 255 : value > 0 ? (uint8_t)value : 0;
}

/* As Keras does: a vector is a column, a matrix lies on its longer side, and of three axes the last
 * counts images. Values from 0 to 1 are black to white. */
static Status add_weight_image(Summaries *all, Arena *arena, const char *name, Shape shape,
                               const float *values) {
    int64_t n[MAX_RANK] = {1, 1, 1, 1};
    int rank = 0;
    for (int i = 0; i < shape.rank; i++)
        if (shape.dims[i] > 1) n[rank++] = shape.dims[i];
    const int64_t strides[] = {n[1] * n[2] * n[3], n[2] * n[3], n[3], 1};
    /* By rank: the axes that count images, rows, columns and channels. */
    static const int orders[][4] = {{1, 0, 2, 3}, {2, 0, 1, 3}, {2, 0, 1, 3}, {0, 1, 2, 3}};
    if (rank < 1 || rank > 4 || n[3] == 2 || n[3] > 4) return OK;
    const int *order = rank == 2 && n[0] > n[1] ? (const int[]){2, 1, 0, 3} : orders[rank - 1];
    const int64_t height = n[order[1]], width = n[order[2]], channels = n[order[3]];
    const int64_t size = min_i64(n[order[0]], MAX_WEIGHT_IMAGES) * height * width * channels;
    if (size > MAX_IMAGE_BYTES) return OK;
    uint8_t *pixels = ARENA_NEW(arena, uint8_t, size);
    for (int64_t i = 0; pixels && i < size; i++) {
        int64_t at = 0, rest = i;
        for (int axis = 3; axis >= 0; rest /= n[order[axis--]])
            at += rest % n[order[axis]] * strides[order[axis]];
        pixels[i] = to_byte(values[at] * 255.5f);
    }
    return add(all, arena,
               (Summary){SUMMARY_IMAGES, arena_printf(arena, "%s/image", name), pixels, size,
                         (int32_t)height, (int32_t)width, (int32_t)channels});
}

/* Images go one weight at a time, so that they never add up in memory. */
static Status write_weight_image(const TensorBoard *b, int64_t epoch, const char *name, Shape shape,
                                 const float *values) {
    Arena arena = {0};
    Summaries images = {SUMMARY_TRAIN, .step = epoch};
    Status status = add_weight_image(&images, &arena, name, shape, values);
    if (!status) hand_over(b, &images);
    arena_clear(&arena);
    return status;
}

static Status write_weights(TensorBoard *b, Instance *instance, int64_t epoch) {
    Status status = OK;
    const StateTable *table = b->job->state;
    Summaries histograms = {SUMMARY_TRAIN, .step = epoch};
    Problems problems = {.arena = &b->arena};
    json_t *seen = json_object(); /* nested models may have layers of one name */
    float *values = NULL;
    TRY(allocated(seen));
    for (int i = 0; i < table->count; i++) {
        const Variable *v = table->variables[i];
        if (v->role != ROLE_WEIGHT || v->dtype != DTYPE_F32) continue;
        const char *name = numbered_name(&problems, seen, v->label ? v->label : v->name);
        TRY(problems_status(&problems));
        free(values);
        TRY(allocated(values = malloc((size_t)variable_bytes(v))));
        TRY(instance_read(instance, v, values));
        TRY(add_histogram(&histograms, &b->arena, name, values, shape_elements(v->shape)));
        if (b->write_images) TRY(write_weight_image(b, epoch, name, v->shape, values));
    }
    hand_over(b, &histograms);
done:
    free(values);
    json_decref(seen);
    return status;
}

/* Augmented images */

/* Values from 0 to 1, or else to 255, are black to white. Any other range is stretched to that. */
static void to_pixels(const float *values, int64_t count, uint8_t *pixels) {
    const Range range = finite_range(values, count);
    const bool usual = range.low >= 0 && range.high <= 256;
    const float black = usual ? 0 : range.low;
    const float white = !usual ? range.high : range.high <= 1.001f ? 1 : 255;
    for (int64_t i = 0; i < count; i++)
        pixels[i] = to_byte((values[i] - black) * (255 / (white - black)) + 0.5f);
}

static Status write_samples(TensorBoard *b, Instance *instance, int64_t epoch) {
    const Trainee *job = b->job;
    HostTensor images;
    Status status = probe_images(instance, job->pass, job->model, job->state, &b->arena, &images);
    if (status || !images.data) return status;
    const int64_t *n = images.shape.dims, size = shape_elements(images.shape);
    uint8_t *pixels = ARENA_NEW(&b->arena, uint8_t, size);
    if (!pixels) return status_out_of_memory();
    to_pixels(images.data, size, pixels);
    Summary summary = {SUMMARY_IMAGES, "augmented",   pixels,       size,
                       (int32_t)n[1],  (int32_t)n[2], (int32_t)n[3]};
    hand_over(b, &(Summaries){SUMMARY_TRAIN, epoch, &summary, 1});
    return OK;
}

/* They need memory that the job was not granted, so it goes on without them. */
static void try_samples(TensorBoard *b, Instance *instance, int64_t epoch) {
    if (!b->job->step->augments || b->lacks_samples) return;
    Status status = write_samples(b, instance, epoch);
    if (status)
        log_printf(&b->job->listener->logger, LOG_WARNING,
                   "TensorBoard: there are no sample images: %s", status_message(status));
    b->lacks_samples = status != OK;
    status_free(status);
}

/* Hooks */

static Status begin_epoch(TensorBoard *b, Instance *instance, int64_t epoch) {
    Archive *archive = NULL;
    b->seconds = 0;
    try_samples(b, instance, epoch);
    if (b->steps || !b->write_graph) return OK;
    Status status = model_export(b->job->model, &(StateTable){0}, NULL, NULL, &archive);
    if (!status) hand_over_text(b, SUMMARY_TRAIN, SUMMARY_MODEL, "keras", archive->config);
    archive_destroy(archive);
    return status;
}

static Status end_profile(TensorBoard *b) {
    ProfileReport report;
    if (!b->profile) return OK;
    Status status = profile_report(b->profile, &b->arena, &report);
    profile_destroy(b->profile);
    b->profile = NULL;
    if (status) return status;
    hand_over_text(b, SUMMARY_TRACE, SUMMARY_TEXT, "", report.trace);
    hand_over_text(b, SUMMARY_LAYERS, SUMMARY_TEXT, "", report.layers);
    log_printf(&b->job->listener->logger, LOG_INFO, "TensorBoard: %s", report.line);
    return OK;
}

static Status end_batch(TensorBoard *b, const Progress *progress, int64_t batches) {
    Status status = OK;
    const double seconds = progress->seconds - b->seconds;
    Summaries all = {SUMMARY_TRAIN, .step = b->steps};
    b->seconds = progress->seconds;
    if (b->steps >= b->last_profiled) TRY(end_profile(b));
    if (!b->update_freq || b->steps % b->update_freq) return OK;
    TRY(add_logs(&all, &b->arena, progress, "batch_", ""));
    if (b->write_steps_per_second)
        TRY(add_scalar(&all, &b->arena, "batch_steps_per_second", (double)batches / seconds));
    hand_over(b, &all);
done:
    return status;
}

static bool has_log(const Progress *progress, const char *name) {
    for (int i = 0; i < progress->log_count; i++)
        if (strcmp(progress->logs[i].name, name) == 0) return true;
    return false;
}

static Status end_epoch(TensorBoard *b, Instance *instance, const Progress *progress) {
    Status status = OK;
    const Step *step = b->job->step;
    Summaries all;
    int32_t optimizer_steps;
    float rate;
    TRY(instance_read(instance, step->step_count, &optimizer_steps));
    TRY(step->learning_rate ? instance_read(instance, step->learning_rate, &rate)
                            : probe_schedule(instance, step, optimizer_steps, &rate));

    TRY(tensorboard_epoch_scalars(progress, SUMMARY_TRAIN, &b->arena, &all));
    if (has_log(progress, "learning_rate")) { /* an earlier callback may have changed it since */
        for (Summary *s = all.items; s < all.items + all.count; s++)
            if (strcmp(s->tag, "epoch_learning_rate") == 0) s->bytes = &rate;
    } else {
        TRY(add_scalar(&all, &b->arena, "epoch_learning_rate", rate));
    }
    if (b->write_steps_per_second)
        TRY(add_scalar(&all, &b->arena, "epoch_steps_per_second",
                       (double)(progress->batch + 1) / progress->seconds));
    hand_over(b, &all);

    all = (Summaries){SUMMARY_VALIDATION,
                      .step = optimizer_steps / max_i64(step->accumulation_steps, 1)};
    TRY(add_logs(&all, &b->arena, progress, "evaluation_", "_vs_iterations"));
    hand_over(b, &all);
    TRY(tensorboard_epoch_scalars(progress, SUMMARY_VALIDATION, &b->arena, &all));
    hand_over(b, &all);
    if (b->histogram_freq && progress->epoch % b->histogram_freq == 0)
        TRY(write_weights(b, instance, progress->epoch));
done:
    return status;
}

static Status end_training(TensorBoard *b) {
    if (b->steps < b->first_profiled)
        log_printf(&b->job->listener->logger, LOG_WARNING,
                   "TensorBoard: there is no profile, since the fit had only %" PRId64 " steps",
                   b->steps);
    return end_profile(b);
}

Status tensorboard_run(TensorBoard *b, Instance *instance, Hook hook, const Progress *progress,
                       int64_t batches) {
    if (hook == HOOK_BATCH_END) b->steps += batches;
    if (!b->job->listener->summarize) return OK;
    Status status = hook == HOOK_EPOCH_BEGIN ? begin_epoch(b, instance, progress->epoch)
                    : hook == HOOK_BATCH_END ? end_batch(b, progress, batches)
                    : hook == HOOK_EPOCH_END ? end_epoch(b, instance, progress)
                                             : end_training(b);
    arena_clear(&b->arena);
    return status;
}
