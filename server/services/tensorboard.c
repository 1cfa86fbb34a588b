/* fitd.v1.JobService's DownloadTensorBoard. */
#include <stdio.h>

#include "server/jobs/summaries.h"
#include "server/services/requests.h"

static Status send_piece(RpcCall *call) {
    Piece *piece;
    SummaryReader *reader = rpc_state(call);
    Status status =
        summary_reader_next(reader, services_of(call)->store, rpc_scratch(call), &piece);
    if (status) return status;
    if (piece) return rpc_send(call, &piece->base);
    rpc_finish(call);
    return request_get(call, TABLE_JOBS, reader->job_id, NULL); /* it may have been deleted */
}

static Status start_download(RpcCall *call, const void *message) {
    const Fitd__V1__DownloadTensorBoardRequest *request = message;
    Fitd__V1__Job *job = NULL;
    if (request->after_number < 0) return INVALID("after_number must not be negative");
    Status status = request_get(call, TABLE_JOBS, request->job_id, (void *)&job);
    if (status) return status;
    if (job->kind != FITD__V1__JOB_KIND__JOB_KIND_FIT)
        return status_new(STATUS_FAILED_PRECONDITION, "job %s is not a fit", job->id);
    SummaryReader *reader = rpc_state(call);
    snprintf(reader->job_id, sizeof reader->job_id, "%s", job->id);
    reader->create_time = job->create_time->seconds;
    reader->after = request->after_number;
    return send_piece(call);
}

const RpcHandler rpc_download_tensor_board = {
    .receive = start_download,
    .resume = send_piece,
    .state_bytes = sizeof(SummaryReader),
};
