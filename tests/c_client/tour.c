/* Uses every function of libfitd as a user would, against the empty server at $FITD_SERVER. Files
 * go in the current directory. */
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>
#include <fitd.h>

enum { ROWS = 64, MANY_ROWS = 600000 };

static const char line_model[] =
    "{\"class_name\": \"Sequential\", \"config\": {\"name\": \"line\", \"layers\": ["
    "{\"class_name\": \"InputLayer\", \"config\": {\"batch_shape\": [null, 1]}},"
    "{\"class_name\": \"Dense\", \"config\": {\"units\": 1}}]}}";

/* Points on y = 2x + 1. */
typedef struct {
    fitd_client *client;
    float x[MANY_ROWS], y[MANY_ROWS];
    fitd_tensor tensors[2];
    fitd_data data;
} World;

static const fitd_data *points(World *world, int64_t rows) {
    world->tensors[0] = (fitd_tensor){.rank = 2, .shape = {rows, 1}, .data = world->x};
    world->tensors[1] = (fitd_tensor){.rank = 2, .shape = {rows, 1}, .data = world->y};
    world->data =
        FITD_DATA(.x = &world->tensors[0], .x_count = 1, .y = &world->tensors[1], .y_count = 1);
    return &world->data;
}

static fitd_request training(World *world, int64_t epochs) {
    return FITD_REQUEST(.model_json = line_model, .optimizer = "sgd", .loss = "mse",
                        .data = points(world, ROWS), .batch_size = 4, .epochs = epochs);
}

static void ok(fitd_error *error) {
    assert_string_equal(fitd_error_message(error), "");
}

static void fails(fitd_error *error, fitd_code code, const char *part) {
    if (!strstr(fitd_error_message(error), part))
        fail_msg("\"%s\" lacks \"%s\"", fitd_error_message(error), part);
    assert_int_equal(fitd_error_code(error), code);
    fitd_error_free(error);
}

/* Gives the job as it ended. */
static fitd_job *finish(fitd_client *client, fitd_events *events, int epochs) {
    const fitd_event *event, *last = NULL;
    int64_t sequence = 0;
    for (ok(fitd_events_next(events, &event)); event; ok(fitd_events_next(events, &event))) {
        assert_true(event->sequence > sequence);
        sequence = event->sequence;
        epochs -= event->kind == FITD_EVENT_EPOCH;
        last = event;
    }
    assert_true(epochs <= 0 && last && last->job->finished);
    fitd_job *job;
    ok(fitd_get_job(client, last ? last->job_id : "", &job));
    fitd_events_destroy(events);
    return job;
}

static bool keep_chunk(void *all, const fitd_chunk *chunk) {
    assert_int_equal(chunk->outputs[0].shape[0], MANY_ROWS);
    memcpy((char *)all + chunk->offset, chunk->bytes, chunk->size);
    return true;
}

static bool refuse_chunk(void *context, const fitd_chunk *chunk) {
    (void)context, (void)chunk;
    return false;
}

static void fits_downloads_evaluates_and_predicts(void **state) {
    World *world = *state;
    fitd_client *client = world->client;
    fitd_events *events;
    fitd_request request = training(world, 100);
    request.seed = &(uint64_t){7};
    request.validation_data = request.data;
    ok(fitd_fit(client, &request, &events));
    fitd_job *job = finish(client, events, 100);
    assert_true(job->state == FITD_JOB_SUCCEEDED && job->seed == 7);
    assert_string_equal(job->model_name, "line");
    assert_string_equal(job->logs[job->log_count - 1].name, "val_loss");
    ok(fitd_download_model(client, job->result_model_id, "line.keras"));

    request = FITD_REQUEST(.model_path = "line.keras", .data = points(world, ROWS));
    ok(fitd_evaluate(client, &request, &events));
    fitd_job *evaluation = finish(client, events, 0);
    assert_string_equal(evaluation->logs[0].name, "loss");
    assert_true(evaluation->logs[0].value < 1e-6);

    fitd_prediction *prediction;
    ok(fitd_predict(client, &request, &prediction));
    assert_int_equal(prediction->outputs[0].shape[0], ROWS);
    assert_float_equal(((const float *)prediction->outputs[0].data)[5], world->y[5], 1e-3);

    float *all = calloc(MANY_ROWS, sizeof *all);
    request = FITD_REQUEST(.model_job_id = job->id, .data = points(world, MANY_ROWS));
    ok(fitd_stream_predictions(client, &request, keep_chunk, all));
    for (int i = 0; i < MANY_ROWS; i++) assert_true(fabsf(all[i] - world->y[i]) < 1e-3);
    fails(fitd_stream_predictions(client, &request, refuse_chunk, NULL), FITD_CANCELLED,
          "receiver");
    free(all);
    fitd_free(prediction);
    fitd_free(evaluation);
    fitd_free(job);
}

static void stores_models(void **state) {
    fitd_client *client = ((World *)*state)->client;
    FILE *file = fopen("line.json", "w");
    assert_true(file && fputs(line_model, file) >= 0 && fclose(file) == 0);
    fitd_model *model, *same;
    fitd_model_list *list;
    fitd_report *report;
    ok(fitd_upload_model(client, "line.json", 0, &model));
    ok(fitd_get_model(client, model->id, &same));
    assert_int_equal(same->size_bytes, strlen(line_model));
    fitd_free(same);
    ok(fitd_list_models(client, 1, &list));
    assert_int_equal(list->count, 1);
    assert_string_equal(list->items[0]->id, model->id);
    ok(fitd_check_model(client, &FITD_REQUEST(.model_id = model->id), &report));
    assert_true(report->problem_count == 0 && report->inputs[0].shape[0] == -1);

    ok(fitd_delete_model(client, model->id));
    fails(fitd_get_model(client, model->id, &same), FITD_NOT_FOUND, "");
    fails(fitd_download_model(client, model->id, "gone.keras"), FITD_NOT_FOUND, "");
    assert_true(!same && access("gone.keras", F_OK) != 0);
    fitd_free(report);
    fitd_free(list);
    fitd_free(model);
}

static void stores_datasets_whole_or_not_at_all(void **state) {
    World *world = *state;
    fitd_client *client = world->client;
    fitd_dataset *whole, *pieced, *found;
    fitd_upload *upload;
    ok(fitd_upload_dataset(client, points(world, ROWS), 0, &whole));
    ok(fitd_upload_create(client, &world->data, 0, &upload));
    for (int i = 0; i < ROWS; i++) ok(fitd_upload_write(upload, &world->x[i], sizeof(float)));
    ok(fitd_upload_write(upload, world->y, ROWS * sizeof(float)));
    ok(fitd_upload_finish(upload, &pieced));
    fitd_upload_destroy(upload);
    assert_string_equal(whole->id, pieced->id);
    ok(fitd_get_dataset(client, whole->id, &found));
    assert_true(found->rows == ROWS && found->y_count == 1);
    assert_string_equal(fitd_dtype_name(found->y[0].dtype), "float32");
    fitd_free(found);

    ok(fitd_upload_create(client, points(world, MANY_ROWS - 1), 0, &upload));
    ok(fitd_upload_write(upload, world->x, sizeof world->x));
    fails(fitd_upload_finish(upload, &found), FITD_INVALID_ARGUMENT, "lack");
    fails(fitd_upload_write(upload, world->x, 1), FITD_FAILED_PRECONDITION, "ended");
    fitd_upload_destroy(upload);
    points(world, MANY_ROWS);
    world->tensors[1].shape[0]--;
    fails(fitd_upload_dataset(client, &world->data, 0, &found), FITD_INVALID_ARGUMENT, "rows");

    fitd_dataset_list *list;
    ok(fitd_list_datasets(client, 0, &list));
    assert_string_equal(list->items[0]->id, whole->id);
    ok(fitd_delete_dataset(client, whole->id));
    fails(fitd_get_dataset(client, whole->id, &found), FITD_NOT_FOUND, "");
    fitd_free(list);
    fitd_free(pieced);
    fitd_free(whole);
}

static void *interrupt(void *client) {
    fitd_client_interrupt(client);
    return NULL;
}

/* Watches an endless job until that fails. */
static fitd_error *watch_for_good(fitd_client *client, const char *id, bool interrupting) {
    fitd_events *events;
    const fitd_event *event;
    pthread_t thread;
    fitd_error *error;
    ok(fitd_watch_job(client, id, 0, &events));
    assert_true(fitd_events_wait(events, 60));
    if (interrupting) assert_int_equal(pthread_create(&thread, NULL, interrupt, client), 0);
    while (!(error = fitd_events_next(events, &event)) && event) continue;
    if (interrupting) pthread_join(thread, NULL);
    fitd_events_destroy(events);
    fitd_client_destroy(client);
    return error;
}

static void a_job_outlives_its_watchers(void **state) {
    World *world = *state;
    fitd_client *client = world->client, *other;
    fitd_job *job, *cancelled;
    fitd_job_list *list;
    fitd_events *events;
    fitd_request request = training(world, 1000000);
    request.data = points(world, MANY_ROWS);
    ok(fitd_submit_job(client, FITD_JOB_FIT, &request, &job));
    ok(fitd_client_create(NULL, &other));
    fails(watch_for_good(other, job->id, true), FITD_CANCELLED, "interrupted");
    ok(fitd_client_create(&FITD_CLIENT_OPTIONS(.timeout_seconds = 0.2), &other));
    fails(watch_for_good(other, job->id, false), FITD_DEADLINE_EXCEEDED, "");

    ok(fitd_list_jobs(client, 0, &list));
    assert_string_equal(list->items[0]->id, job->id);
    assert_false(list->items[0]->finished);
    ok(fitd_cancel_job(client, job->id, &cancelled));
    fitd_free(cancelled);
    ok(fitd_watch_job(client, job->id, 0, &events));
    cancelled = finish(client, events, 0);
    assert_int_equal(cancelled->state, FITD_JOB_CANCELLED);
    ok(fitd_delete_job(client, job->id));
    fails(fitd_delete_job(client, job->id), FITD_NOT_FOUND, "");
    fitd_free(cancelled);
    fitd_free(list);
    fitd_free(job);
}

static void ignores_no_field(void **state) {
    World *world = *state;
    fitd_client *client = world->client;
    fitd_events *events;
    fitd_report *report;
    fitd_request request = training(world, 1);
    fails(fitd_evaluate(client, &request, &events), FITD_INVALID_ARGUMENT, "epochs");
    request.model_id = "also";
    fails(fitd_fit(client, &request, &events), FITD_INVALID_ARGUMENT, "one of model_path");
    fails(fitd_fit(client, &(fitd_request){0}, &events), FITD_INVALID_ARGUMENT, "macro");

    /* Programs that were built against a later and an earlier header. */
    struct {
        fitd_request known;
        int64_t added;
    } later = {FITD_REQUEST(.model_json = line_model), 1};
    later.known.size = sizeof later;
    fails(fitd_check_model(client, &later.known, &report), FITD_UNIMPLEMENTED, fitd_version());
    later.added = 0;
    ok(fitd_check_model(client, &later.known, &report));
    fitd_free(report);
    request = FITD_REQUEST(.model_json = line_model, .threads = -1);
    request.size = offsetof(fitd_request, threads);
    ok(fitd_check_model(client, &request, &report));
    fitd_free(report);
}

static void reads_files_on_the_server(void **state) {
    fitd_client *client = ((World *)*state)->client;
    static const char table[] = "size;note;kind\n0,5;a;small\n9;b;large\n",
                      rows[] = "Size\n1\n2\n3\n";
    fitd_files files = FITD_FILES(.contents = &(fitd_bytes){table, strlen(table)},
                                  .content_count = 1, .features = (const char *[]){"size", NULL},
                                  .target = (const char *[]){"kind", NULL});
    fitd_dataset *dataset;
    fitd_preview *preview;
    ok(fitd_upload_files(client, &files, 0, &dataset));
    assert_int_equal(dataset->class_names.count, 2);
    assert_string_equal(dataset->class_names.items[1], "small");
    ok(fitd_preview_dataset(client, dataset->id, 1, 5, 0, &preview));
    assert_int_equal(preview->x[0].shape[0], 1);
    assert_true(*(const float *)preview->x[0].data == 9);
    assert_int_equal(*(const int32_t *)preview->y[0].data, 0);
    fitd_free(preview);
    ok(fitd_delete_dataset(client, dataset->id));
    fitd_free(dataset);

    fitd_events *events;
    const fitd_event *event;
    char job[64] = "";
    ok(fitd_fit(
        client,
        &FITD_REQUEST(.model_json = line_model, .optimizer = "sgd", .loss = "mse", .files = &files),
        &events));
    while (ok(fitd_events_next(events, &event)), event)
        snprintf(job, sizeof job, "%s", event->job_id);
    fitd_events_destroy(events);

    fitd_prediction *prediction;
    files = FITD_FILES(.contents = &(fitd_bytes){rows, strlen(rows)}, .content_count = 1);
    fitd_request request = FITD_REQUEST(.model_job_id = job, .files = &files);
    ok(fitd_predict(client, &request, &prediction));
    assert_int_equal(prediction->outputs[0].shape[0], 3);
    assert_string_equal(prediction->class_names.items[0], "large");
    fitd_free(prediction);
    files = FITD_FILES(.path = "line.json");
    fails(fitd_predict(client, &request, &prediction), FITD_INVALID_ARGUMENT, "JSON");
}

typedef struct {
    const float *x;
    float factor;
    int64_t rows, seen;
} Checking;

static bool check_chunk(void *context, const fitd_chunk *chunk) {
    Checking *c = context;
    assert_int_equal(chunk->outputs[0].shape[0], c->rows);
    assert_int_equal(chunk->offset, c->seen * (int64_t)sizeof(float));
    for (size_t at = 0; at < chunk->size; at += sizeof(float), c->seen++) {
        float y;
        memcpy(&y, (const char *)chunk->bytes + at, sizeof y);
        if (fabsf(y - c->factor * c->x[c->seen] - 1) > 0.05f) fail_msg("%g is off the line", y);
    }
    return true;
}

static void wait_for(fitd_client *client, const char *job_id) {
    fitd_events *events = NULL;
    const fitd_event *event = NULL;
    ok(fitd_watch_job(client, job_id, 0, &events));
    do ok(fitd_events_next(events, &event));
    while (event);
    fitd_events_destroy(events);
}

static void publishes_and_serves(void **state) {
    enum { SLICED_ROWS = 2500000 };
    World *world = *state;
    fitd_client *client = world->client;
    fitd_job *fit = NULL, *job = NULL;
    fitd_published_model *model = NULL;
    fitd_request request = training(world, 40);
    ok(fitd_submit_job(client, FITD_JOB_FIT, &request, &fit));
    wait_for(client, fit->id);
    request = FITD_REQUEST(.model_job_id = fit->id);
    for (int version = 1; version <= 2; version++) {
        ok(fitd_publish_model(client, &request, "line", &model));
        assert_int_equal(model->current_version, version);
        assert_string_equal(model->versions[0]->job_id, fit->id);
        fitd_free(model);
    }
    request.batch_size = 1;
    fails(fitd_publish_model(client, &request, "line", &model), FITD_INVALID_ARGUMENT,
          "batch_size");
    ok(fitd_roll_back_model(client, "line", 0, &model));
    fitd_free(model);
    ok(fitd_unpublish_model(client, "line", 2));
    fitd_published_model_list *list = NULL;
    ok(fitd_list_published_models(client, 0, &list));
    assert_true(list->count == 1 && list->items[0]->version_count == 1);
    assert_int_equal(list->items[0]->versions[0]->inputs[0].shape[0], -1);
    fitd_free(list);

    float *x = malloc(SLICED_ROWS * sizeof *x);
    assert_non_null(x);
    for (int i = 0; i < SLICED_ROWS; i++) x[i] = world->x[i % MANY_ROWS];
    fitd_tensor tensor = {.rank = 2, .shape = {3, 1}, .data = x};
    const fitd_data data = FITD_DATA(.x = &tensor, .x_count = 1);
    fitd_prediction *prediction = NULL;
    request = FITD_REQUEST(.model_published = "line", .data = &data, .batch_size = 4096);
    ok(fitd_predict(client, &request, &prediction));
    assert_int_equal(prediction->model_version, 1);
    fitd_free(prediction);

    Checking checking = {x, 2, 3, 0};
    ok(fitd_submit_job(client, FITD_JOB_PREDICT, &request, &job));
    wait_for(client, job->id);
    ok(fitd_download_predictions(client, job->id, check_chunk, &checking));
    assert_int_equal(checking.seen, 3);

    fitd_dataset_list *before = NULL, *after = NULL;
    ok(fitd_list_datasets(client, 0, &before));
    checking = (Checking){x, 2, tensor.shape[0] = SLICED_ROWS, 0};
    ok(fitd_stream_predictions(client, &request, check_chunk, &checking));
    assert_int_equal(checking.seen, SLICED_ROWS);
    ok(fitd_list_datasets(client, 0, &after));
    assert_int_equal(after->count, before->count);

    ok(fitd_unpublish_model(client, "line", 0));
    fails(fitd_get_published_model(client, "line", &model), FITD_NOT_FOUND, "line");
    fitd_free(before);
    fitd_free(after);
    fitd_free(job);
    fitd_free(fit);
    free(x);
}

static void adapts_to_strings(void **state) {
    static const char lookup[] = "{\"class_name\": \"Sequential\", \"config\": {\"layers\": "
                                 "[{\"class_name\": \"StringLookup\"}]}}";
    static const fitd_bytes words[] = {{"rare", 4}, {"", 0}, {"", 0}};
    fitd_client *client = ((World *)*state)->client;
    const fitd_tensor x = {.dtype = FITD_STRING, .rank = 1, .shape = {3}, .data = words};
    const fitd_data data = FITD_DATA(.x = &x, .x_count = 1);
    fitd_dataset *dataset;
    fitd_preview *preview;
    ok(fitd_upload_dataset(client, &data, FITD_TEMPORARY, &dataset));
    ok(fitd_preview_dataset(client, dataset->id, 0, 3, 0, &preview));
    const fitd_bytes *shown = preview->x->data;
    assert_true(shown[0].size == 4 && shown[2].size == 0);
    assert_memory_equal(shown[0].bytes, "rare", 4);

    fitd_model *model;
    fitd_prediction *prediction;
    fitd_upload *upload;
    ok(fitd_adapt(client, &FITD_REQUEST(.model_json = lookup, .dataset_id = dataset->id), NULL,
                  FITD_TEMPORARY, &model));
    ok(fitd_predict(client, &FITD_REQUEST(.model_id = model->id, .data = &data), &prediction));
    assert_memory_equal(prediction->outputs->data, ((int32_t[]){2, 1, 1}), 3 * sizeof(int32_t));
    fails(fitd_upload_create(client, &data, 0, &upload), FITD_INVALID_ARGUMENT, "strings");
    fitd_free(prediction);
    fitd_free(model);
    fitd_free(preview);
    fitd_free(dataset);
}

static int create_world(void **state) {
    World *world = *state = calloc(1, sizeof *world);
    for (int i = 0; i < MANY_ROWS; i++) {
        world->x[i] = (float)(i % 61) / 30 - 1;
        world->y[i] = 2 * world->x[i] + 1;
    }
    return (int)fitd_error_code(fitd_client_create(NULL, &world->client));
}

static int destroy_world(void **state) {
    fitd_client_destroy(((World *)*state)->client);
    free(*state);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fits_downloads_evaluates_and_predicts),
        cmocka_unit_test(stores_models),
        cmocka_unit_test(stores_datasets_whole_or_not_at_all),
        cmocka_unit_test(a_job_outlives_its_watchers),
        cmocka_unit_test(ignores_no_field),
        cmocka_unit_test(reads_files_on_the_server),
        cmocka_unit_test(publishes_and_serves),
        cmocka_unit_test(adapts_to_strings),
    };
    return cmocka_run_group_tests(tests, create_world, destroy_world);
}
