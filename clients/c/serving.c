/* ServingService. */
#include <fitd/v1/serving.pb-c.h>

#include "clients/c/request.h"

static Status fill_version(Arena *arena, const Fitd__V1__ModelVersion *from,
                           fitd_model_version *version) {
    *version = (fitd_model_version){.version = from->version,
                                    .model_id = from->model_id,
                                    .job_id = from->job_id,
                                    .create_time = seconds_of(from->create_time),
                                    .input_count = from->n_inputs,
                                    .output_count = from->n_outputs,
                                    .mixes_rows = from->mixes_rows};
    Status status = tensors_from_specs(arena, from->inputs, from->n_inputs, &version->inputs);
    return status ? status
                  : tensors_from_specs(arena, from->outputs, from->n_outputs, &version->outputs);
}

static Status fill_published(Arena *arena, const void *message, void *result) {
    const Fitd__V1__PublishedModel *from = message;
    fitd_model_version *versions = ARENA_NEW(arena, fitd_model_version, from->n_versions);
    const fitd_model_version **list =
        ARENA_NEW(arena, const fitd_model_version *, from->n_versions);
    Status status = versions && list ? OK : status_out_of_memory();
    for (size_t i = 0; !status && i < from->n_versions; i++) {
        list[i] = &versions[i];
        status = fill_version(arena, from->versions[i], &versions[i]);
    }
    *(fitd_published_model *)result =
        (fitd_published_model){from->name, from->current_version, list, from->n_versions};
    return status;
}

static const ResultType published_result = {sizeof(fitd_published_model), fill_published,
                                            "published_model", "published_models"};

fitd_error *fitd_publish_model(fitd_client *client, const fitd_request *request, const char *name,
                               fitd_published_model **model) {
    Request parts;
    *model = NULL;
    Status status = request_prepare(client, request, FOR_PUBLISH, &parts);
    Fitd__V1__PublishModelRequest message = FITD__V1__PUBLISH_MODEL_REQUEST__INIT;
    message.name = (char *)name;
    message.model = parts.fit.model;
    if (!status)
        status = result_fetch(client, METHOD(serving, "PublishModel"), &message, &published_result,
                              (void **)model);
    arena_clear(&parts.arena);
    return as_error(status);
}

fitd_error *fitd_roll_back_model(fitd_client *client, const char *name, int64_t version,
                                 fitd_published_model **model) {
    Fitd__V1__RollBackModelRequest request = FITD__V1__ROLL_BACK_MODEL_REQUEST__INIT;
    request.name = (char *)name;
    request.version = version;
    return as_error(result_fetch(client, METHOD(serving, "RollBackModel"), &request,
                                 &published_result, (void **)model));
}

fitd_error *fitd_get_published_model(fitd_client *client, const char *name,
                                     fitd_published_model **model) {
    Fitd__V1__GetPublishedModelRequest request = FITD__V1__GET_PUBLISHED_MODEL_REQUEST__INIT;
    request.name = (char *)name;
    return as_error(result_fetch(client, METHOD(serving, "GetPublishedModel"), &request,
                                 &published_result, (void **)model));
}

fitd_error *fitd_list_published_models(fitd_client *client, size_t limit,
                                       fitd_published_model_list **list) {
    Fitd__V1__ListPublishedModelsRequest request = FITD__V1__LIST_PUBLISHED_MODELS_REQUEST__INIT;
    return as_error(result_fetch_list(client, METHOD(serving, "ListPublishedModels"), &request,
                                      limit, &published_result, (void **)list));
}

fitd_error *fitd_unpublish_model(fitd_client *client, const char *name, int64_t version) {
    Fitd__V1__UnpublishModelRequest request = FITD__V1__UNPUBLISH_MODEL_REQUEST__INIT;
    request.name = (char *)name;
    request.version = version;
    return as_error(result_ignore(client, METHOD(serving, "UnpublishModel"), &request));
}
