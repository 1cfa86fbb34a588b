/* JobService. */
#include <stdlib.h>

#include "clients/c/request.h"

struct fitd_events {
    Call *call;
    fitd_event *latest;
};

static Status events_create(fitd_client *client, Method method, const void *request,
                            fitd_events **events) {
    *events = calloc(1, sizeof **events);
    if (!*events) return status_out_of_memory();
    Status status = call_create(client, method, request, &(*events)->call);
    if (status) {
        fitd_events_destroy(*events);
        *events = NULL;
    }
    return status;
}

fitd_error *fitd_events_next(fitd_events *events, const fitd_event **event) {
    void *next;
    Status status = result_receive(events->call, false, &event_result, &next);
    if (next) {
        fitd_free(events->latest);
        events->latest = next;
    }
    *event = next;
    return as_error(status);
}

bool fitd_events_wait(fitd_events *events, double seconds) {
    return call_wait(events->call, seconds);
}

void fitd_events_destroy(fitd_events *events) {
    if (!events) return;
    call_destroy(events->call);
    fitd_free(events->latest);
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
    evaluate.steps = parts->steps;
    return evaluate;
}

fitd_error *fitd_fit(fitd_client *client, const fitd_request *request, fitd_events **events) {
    Request parts;
    *events = NULL;
    Status status = request_prepare(client, request, FOR_FIT, &parts);
    if (!status) status = events_create(client, METHOD(job, "Fit"), &parts.fit, events);
    arena_clear(&parts.arena);
    return as_error(status);
}

fitd_error *fitd_evaluate(fitd_client *client, const fitd_request *request, fitd_events **events) {
    Request parts;
    *events = NULL;
    Status status = request_prepare(client, request, FOR_EVALUATE, &parts);
    Fitd__V1__EvaluateRequest message = evaluation_of(&parts);
    if (!status) status = events_create(client, METHOD(job, "Evaluate"), &message, events);
    arena_clear(&parts.arena);
    return as_error(status);
}

fitd_error *fitd_submit_job(fitd_client *client, fitd_job_kind kind, const fitd_request *request,
                            fitd_job **job) {
    *job = NULL;
    if (kind != FITD_JOB_FIT && kind != FITD_JOB_EVALUATE)
        return as_error(INVALID("%d is not a kind of job", (int)kind));
    Request parts;
    Status status =
        request_prepare(client, request, kind == FITD_JOB_FIT ? FOR_FIT : FOR_EVALUATE, &parts);
    Fitd__V1__EvaluateRequest evaluate = evaluation_of(&parts);
    Fitd__V1__SubmitJobRequest message = FITD__V1__SUBMIT_JOB_REQUEST__INIT;
    if (kind == FITD_JOB_FIT) {
        message.job_case = FITD__V1__SUBMIT_JOB_REQUEST__JOB_FIT;
        message.fit = &parts.fit;
    } else {
        message.job_case = FITD__V1__SUBMIT_JOB_REQUEST__JOB_EVALUATE;
        message.evaluate = &evaluate;
    }
    if (!status)
        status =
            result_fetch(client, METHOD(job, "SubmitJob"), &message, &job_result, (void **)job);
    arena_clear(&parts.arena);
    return as_error(status);
}

fitd_error *fitd_watch_job(fitd_client *client, const char *id, int64_t after_sequence,
                           fitd_events **events) {
    Fitd__V1__WatchJobRequest request = FITD__V1__WATCH_JOB_REQUEST__INIT;
    request.job_id = (char *)id;
    request.after_sequence = after_sequence;
    return as_error(events_create(client, METHOD(job, "WatchJob"), &request, events));
}

fitd_error *fitd_get_job(fitd_client *client, const char *id, fitd_job **job) {
    Fitd__V1__GetJobRequest request = FITD__V1__GET_JOB_REQUEST__INIT;
    request.job_id = (char *)id;
    return as_error(
        result_fetch(client, METHOD(job, "GetJob"), &request, &job_result, (void **)job));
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
        result_fetch(client, METHOD(job, "CancelJob"), &request, &job_result, (void **)job));
}

fitd_error *fitd_pause_job(fitd_client *client, const char *id, fitd_job **job) {
    Fitd__V1__PauseJobRequest request = FITD__V1__PAUSE_JOB_REQUEST__INIT;
    request.job_id = (char *)id;
    return as_error(
        result_fetch(client, METHOD(job, "PauseJob"), &request, &job_result, (void **)job));
}

fitd_error *fitd_resume_job(fitd_client *client, const char *id, fitd_job **job) {
    Fitd__V1__ResumeJobRequest request = FITD__V1__RESUME_JOB_REQUEST__INIT;
    request.job_id = (char *)id;
    return as_error(
        result_fetch(client, METHOD(job, "ResumeJob"), &request, &job_result, (void **)job));
}

fitd_error *fitd_delete_job(fitd_client *client, const char *id) {
    Fitd__V1__DeleteJobRequest request = FITD__V1__DELETE_JOB_REQUEST__INIT;
    request.job_id = (char *)id;
    return as_error(result_ignore(client, METHOD(job, "DeleteJob"), &request));
}
