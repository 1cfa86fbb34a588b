#include <fitd/v1/predict.pb-c.h>
#include <grpc/health/v1/health.pb-c.h>
#include <grpc/reflection/v1/reflection.pb-c.h>

#include "server/services/services.h"

#define FITD(service, method, kind, name)                                                          \
    {"fitd.v1." #service, #method, kind, &fitd__v1__##name##_request__descriptor, &rpc_##name}

const RpcMethod services_methods[] = {
    FITD(JobService, Fit, RPC_SERVER_STREAMS, fit),
    FITD(JobService, Evaluate, RPC_SERVER_STREAMS, evaluate),
    FITD(JobService, SubmitJob, RPC_UNARY, submit_job),
    FITD(JobService, WatchJob, RPC_SERVER_STREAMS, watch_job),
    FITD(JobService, AnswerCall, RPC_UNARY, answer_call),
    FITD(JobService, GetJob, RPC_UNARY, get_job),
    FITD(JobService, ListJobs, RPC_UNARY, list_jobs),
    FITD(JobService, CancelJob, RPC_UNARY, cancel_job),
    FITD(JobService, DeleteJob, RPC_UNARY, delete_job),

    FITD(ModelService, UploadModel, RPC_CLIENT_STREAMS, upload_model),
    FITD(ModelService, DownloadModel, RPC_SERVER_STREAMS, download_model),
    FITD(ModelService, CheckModel, RPC_UNARY, check_model),
    FITD(ModelService, GetModel, RPC_UNARY, get_model),
    FITD(ModelService, ListModels, RPC_UNARY, list_models),
    FITD(ModelService, DeleteModel, RPC_UNARY, delete_model),

    FITD(DatasetService, PrepareUpload, RPC_UNARY, prepare_upload),
    FITD(DatasetService, UploadDataset, RPC_CLIENT_STREAMS, upload_dataset),
    FITD(DatasetService, GetDataset, RPC_UNARY, get_dataset),
    FITD(DatasetService, PreviewDataset, RPC_UNARY, preview_dataset),
    FITD(DatasetService, ListDatasets, RPC_UNARY, list_datasets),
    FITD(DatasetService, DeleteDataset, RPC_UNARY, delete_dataset),

    FITD(PredictionService, Predict, RPC_UNARY, predict),
    FITD(PredictionService, StreamPredictions, RPC_SERVER_STREAMS, stream_predictions),

    {"grpc.health.v1.Health", "Check", RPC_UNARY,
     &grpc__health__v1__health_check_request__descriptor, &rpc_health_check},
    {"grpc.health.v1.Health", "Watch", RPC_SERVER_STREAMS,
     &grpc__health__v1__health_check_request__descriptor, &rpc_health_watch},

    /* The two versions are the same on the wire. */
    {"grpc.reflection.v1.ServerReflection", "ServerReflectionInfo", RPC_BOTH_STREAM,
     &grpc__reflection__v1__server_reflection_request__descriptor, &rpc_reflection},
    {"grpc.reflection.v1alpha.ServerReflection", "ServerReflectionInfo", RPC_BOTH_STREAM,
     &grpc__reflection__v1__server_reflection_request__descriptor, &rpc_reflection},
    {0},
};
