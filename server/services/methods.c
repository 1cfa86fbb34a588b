#include <fitd/v1/predict.pb-c.h>
#include <fitd/v1/server.pb-c.h>
#include <grpc/health/v1/health.pb-c.h>
#include <grpc/reflection/v1/reflection.pb-c.h>

#include "server/services/services.h"

#define FITD(service, method, kind, role, name)                                                    \
    {"fitd.v1." #service, #method, kind, ACCESS_##role, &fitd__v1__##name##_request__descriptor,   \
     &rpc_##name}

/* A new row needs one in tests/system/test_access_roles.py. */
const RpcMethod services_methods[] = {
    FITD(JobService, Fit, RPC_SERVER_STREAMS, TRAIN, fit),
    FITD(JobService, Evaluate, RPC_SERVER_STREAMS, TRAIN, evaluate),
    FITD(JobService, SubmitJob, RPC_UNARY, TRAIN, submit_job),
    FITD(JobService, WatchJob, RPC_SERVER_STREAMS, TRAIN, watch_job),
    FITD(JobService, AnswerCall, RPC_UNARY, TRAIN, answer_call),
    FITD(JobService, GetJob, RPC_UNARY, TRAIN, get_job),
    FITD(JobService, ListJobs, RPC_UNARY, TRAIN, list_jobs),
    FITD(JobService, CancelJob, RPC_UNARY, TRAIN, cancel_job),
    FITD(JobService, DeleteJob, RPC_UNARY, TRAIN, delete_job),

    FITD(ModelService, UploadModel, RPC_CLIENT_STREAMS, TRAIN, upload_model),
    FITD(ModelService, DownloadModel, RPC_SERVER_STREAMS, TRAIN, download_model),
    FITD(ModelService, CheckModel, RPC_UNARY, TRAIN, check_model),
    FITD(ModelService, GetModel, RPC_UNARY, TRAIN, get_model),
    FITD(ModelService, ListModels, RPC_UNARY, TRAIN, list_models),
    FITD(ModelService, DeleteModel, RPC_UNARY, TRAIN, delete_model),

    FITD(DatasetService, PrepareUpload, RPC_UNARY, TRAIN, prepare_upload),
    FITD(DatasetService, UploadDataset, RPC_CLIENT_STREAMS, TRAIN, upload_dataset),
    FITD(DatasetService, GetDataset, RPC_UNARY, TRAIN, get_dataset),
    FITD(DatasetService, PreviewDataset, RPC_UNARY, TRAIN, preview_dataset),
    FITD(DatasetService, ListDatasets, RPC_UNARY, TRAIN, list_datasets),
    FITD(DatasetService, DeleteDataset, RPC_UNARY, TRAIN, delete_dataset),

    FITD(PredictionService, Predict, RPC_UNARY, PREDICT, predict),
    FITD(PredictionService, StreamPredictions, RPC_SERVER_STREAMS, PREDICT, stream_predictions),

    FITD(ServerService, GetStatus, RPC_UNARY, TRAIN, get_status),
    FITD(ServerService, WatchLog, RPC_SERVER_STREAMS, ADMIN, watch_log),

    {"grpc.health.v1.Health", "Check", RPC_UNARY, ACCESS_NONE,
     &grpc__health__v1__health_check_request__descriptor, &rpc_health_check},
    {"grpc.health.v1.Health", "Watch", RPC_SERVER_STREAMS, ACCESS_NONE,
     &grpc__health__v1__health_check_request__descriptor, &rpc_health_watch},

    /* The two versions are the same on the wire. */
    {"grpc.reflection.v1.ServerReflection", "ServerReflectionInfo", RPC_BOTH_STREAM, ACCESS_PREDICT,
     &grpc__reflection__v1__server_reflection_request__descriptor, &rpc_reflection},
    {"grpc.reflection.v1alpha.ServerReflection", "ServerReflectionInfo", RPC_BOTH_STREAM,
     ACCESS_PREDICT, &grpc__reflection__v1__server_reflection_request__descriptor, &rpc_reflection},
    {0},
};
