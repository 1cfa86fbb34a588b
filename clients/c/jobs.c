/* JobService. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "clients/c/request.h"
#include "common/clock.h"

/* A WatchJob call, made again whenever it breaks. */
struct fitd_events {
    fitd_client *client;
    Fitd__V1__WatchJobRequest request;
    bool fails_with_job;
    Call *call;
    Patience patience;
    fitd_event *latest;
    /* What the next fitd_events_next gives, once it is ready: */
    bool ready;
    fitd_event *next;
    Status status;
    char job_id[];
};

static Status watch(fitd_events *events) {
    return call_create(events->client, METHOD(job, "WatchJob"), &events->request, &events->call);
}

static Status events_create(fitd_client *client, const char *id, int64_t after, bool answers,
                            fitd_events **created) {
    if (!id) id = "";
    fitd_events *events = *created = calloc(1, sizeof *events + strlen(id) + 1);
    if (!events) return status_out_of_memory();
    events->client = client;
    fitd__v1__watch_job_request__init(&events->request);
    events->request.job_id = memcpy(events->job_id, id, strlen(id) + 1);
    events->request.after_sequence = after;
    events->request.answers = answers;
    Status status = watch(events);
    if (status) {
        fitd_events_destroy(events);
        *created = NULL;
    }
    return status;
}

/* At the end of the events. */
static Status outcome(const fitd_events *events) {
    const fitd_job *job = events->fails_with_job && events->latest ? events->latest->job : NULL;
    if (job && job->state == FITD_JOB_FAILED)
        return status_new((StatusCode)job->error_code, "%s", job->error_message);
    if (job && job->state == FITD_JOB_CANCELLED)
        return status_new(STATUS_CANCELLED, "job %s was cancelled", job->id);
    return OK;
}

/* Leaves the events not ready if their call had to be made again. */
static void receive(fitd_events *events) {
    Status status = result_receive(events->call, false, &event_result, (void **)&events->next);
    if (call_again(events->client, &events->patience, &status)) {
        call_destroy(events->call);
        events->call = NULL;
        return;
    }
    events->ready = true;
    events->status = status || events->next ? status : outcome(events);
}

bool fitd_events_wait(fitd_events *events, double seconds) {
    const double end = clock_seconds() + seconds;
    while (!events->ready) {
        events->status = events->call ? OK : watch(events);
        events->ready = events->status != OK;
        if (events->ready || !call_wait(events->call, end - clock_seconds())) break;
        receive(events);
        if (clock_seconds() >= end) break;
    }
    return events->ready;
}

fitd_error *fitd_events_next(fitd_events *events, const fitd_event **event) {
    fitd_events_wait(events, INFINITY);
    Status status = events->status;
    if (events->next) {
        fitd_free(events->latest);
        events->latest = events->next;
        events->request.after_sequence = events->next->sequence;
        events->patience = (Patience){0};
    }
    *event = events->next;
    events->next = NULL;
    events->status = OK;
    events->ready = false;
    return as_error(status);
}

void fitd_events_destroy(fitd_events *events) {
    if (!events) return;
    call_destroy(events->call);
    fitd_free(events->latest);
    fitd_free(events->next);
    status_free(events->status);
    free(events);
}

static Fitd__V1__EvaluateRequest evaluation_of(const Request *parts) {
    const Fitd__V1__FitRequest *fit = &parts->fit;
    Fitd__V1__EvaluateRequest evaluate = FITD__V1__EVALUATE_REQUEST__INIT;
    evaluate.model = fit->model;
    evaluate.compile = fit->compile;
    evaluate.data = fit->data;
    evaluate.batch_size = fit->batch_size;
    evaluate.execution = fit->execution;
    evaluate.request_id = fit->request_id;
    evaluate.steps = parts->steps;
    return evaluate;
}

static Fitd__V1__PredictJobRequest prediction_of(const Fitd__V1__EvaluateRequest *like) {
    Fitd__V1__PredictJobRequest predict = FITD__V1__PREDICT_JOB_REQUEST__INIT;
    predict.model = like->model;
    predict.data = like->data;
    predict.batch_size = like->batch_size;
    predict.execution = like->execution;
    predict.steps = like->steps;
    predict.request_id = like->request_id;
    return predict;
}

/* So that a submit whose reply is lost can be made again. */
static Status allow_retries(fitd_client *client, Request *parts) {
    Status status = OK;
    uint64_t bits[2];
    /* Or a wrong address would look like such a loss. */
    if (!call_has_reached(client)) TRY(as_status(fitd_check_health(client)));
    if (*parts->fit.request_id) return OK;
    if (getrandom(bits, sizeof bits, 0) != sizeof bits)
        return status_from_errno("cannot get random bytes");
    TRY(allocated(parts->fit.request_id =
                      arena_printf(&parts->arena, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1])));
done:
    return status;
}

static Status submit_and_watch(fitd_client *client, fitd_job_kind kind, const fitd_request *request,
                               fitd_events **events) {
    fitd_job *job = NULL;
    *events = NULL;
    Status status = as_status(fitd_submit_job(client, kind, request, &job));
    if (job) status = events_create(client, job->id, 0, kind == FITD_JOB_FIT, events);
    if (*events) (*events)->fails_with_job = true;
    fitd_free(job);
    return status;
}

fitd_error *fitd_fit(fitd_client *client, const fitd_request *request, fitd_events **events) {
    return as_error(submit_and_watch(client, FITD_JOB_FIT, request, events));
}

fitd_error *fitd_evaluate(fitd_client *client, const fitd_request *request, fitd_events **events) {
    return as_error(submit_and_watch(client, FITD_JOB_EVALUATE, request, events));
}

fitd_error *fitd_submit_job(fitd_client *client, fitd_job_kind kind, const fitd_request *request,
                            fitd_job **job) {
    *job = NULL;
    static const Purpose purposes[] = {[FITD_JOB_FIT] = FOR_FIT, FOR_EVALUATE, FOR_PREDICT_JOB};
    if (kind < FITD_JOB_FIT || kind > FITD_JOB_PREDICT)
        return as_error(INVALID("%d is not a kind of job", (int)kind));
    Request parts;
    Status status = request_prepare(client, request, purposes[kind], &parts);
    if (!status) status = allow_retries(client, &parts);
    Fitd__V1__EvaluateRequest evaluate = evaluation_of(&parts);
    Fitd__V1__PredictJobRequest predict = prediction_of(&evaluate);
    Fitd__V1__SubmitJobRequest message = FITD__V1__SUBMIT_JOB_REQUEST__INIT;
    if (kind == FITD_JOB_FIT) {
        message.job_case = FITD__V1__SUBMIT_JOB_REQUEST__JOB_FIT;
        message.fit = &parts.fit;
    } else if (kind == FITD_JOB_PREDICT) {
        message.job_case = FITD__V1__SUBMIT_JOB_REQUEST__JOB_PREDICT;
        message.predict = &predict;
    } else {
        message.job_case = FITD__V1__SUBMIT_JOB_REQUEST__JOB_EVALUATE;
        message.evaluate = &evaluate;
    }
    if (!status)
        status =
            result_await(client, METHOD(job, "SubmitJob"), &message, &job_result, (void **)job);
    arena_clear(&parts.arena);
    return as_error(status);
}

fitd_error *fitd_watch_job(fitd_client *client, const char *id, int64_t after_sequence,
                           fitd_events **events) {
    return as_error(events_create(client, id, after_sequence, false, events));
}

fitd_error *fitd_get_job(fitd_client *client, const char *id, fitd_job **job) {
    Fitd__V1__GetJobRequest request = FITD__V1__GET_JOB_REQUEST__INIT;
    request.job_id = (char *)id;
    return as_error(
        result_await(client, METHOD(job, "GetJob"), &request, &job_result, (void **)job));
}

fitd_error *fitd_list_jobs(fitd_client *client, size_t limit, fitd_job_list **list) {
    Fitd__V1__ListJobsRequest request = FITD__V1__LIST_JOBS_REQUEST__INIT;
    return as_error(result_fetch_list(client, METHOD(job, "ListJobs"), &request, limit, &job_result,
                                      (void **)list));
}

fitd_error *fitd_cancel_job(fitd_client *client, const char *id, fitd_job **job) {
    Fitd__V1__CancelJobRequest request = FITD__V1__CANCEL_JOB_REQUEST__INIT;
    request.job_id = (char *)id;
    return as_error(
        result_await(client, METHOD(job, "CancelJob"), &request, &job_result, (void **)job));
}

fitd_error *fitd_pause_job(fitd_client *client, const char *id, fitd_job **job) {
    Fitd__V1__PauseJobRequest request = FITD__V1__PAUSE_JOB_REQUEST__INIT;
    request.job_id = (char *)id;
    return as_error(
        result_await(client, METHOD(job, "PauseJob"), &request, &job_result, (void **)job));
}

fitd_error *fitd_resume_job(fitd_client *client, const char *id, fitd_job **job) {
    Fitd__V1__ResumeJobRequest request = FITD__V1__RESUME_JOB_REQUEST__INIT;
    request.job_id = (char *)id;
    return as_error(
        result_await(client, METHOD(job, "ResumeJob"), &request, &job_result, (void **)job));
}

fitd_error *fitd_delete_job(fitd_client *client, const char *id) {
    Fitd__V1__DeleteJobRequest request = FITD__V1__DELETE_JOB_REQUEST__INIT;
    request.job_id = (char *)id;
    return as_error(result_ignore(client, METHOD(job, "DeleteJob"), &request));
}
