/* ModelService and DatasetService. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "clients/c/output_file.h"
#include "clients/c/request.h"

static Status check_flags(uint32_t flags) {
    if (!(flags & ~FITD_TEMPORARY)) return OK;
    return status_new(STATUS_UNIMPLEMENTED, "libfitd " FITD_VERSION " has no upload flag 0x%x",
                      flags & ~FITD_TEMPORARY);
}

fitd_error *fitd_upload_model(fitd_client *client, const char *path, uint32_t flags,
                              fitd_model **model) {
    Status status = OK;
    Call *call = NULL;
    struct stat about;
    uint8_t *buffer = malloc(CHUNK_BYTES);
    FILE *file = NULL;
    *model = NULL;
    if (stat(path, &about) != 0) TRY(status_from_errno("cannot read %s", path));
    if (!S_ISREG(about.st_mode)) TRY(INVALID("%s is not a .keras or JSON file", path));
    file = fopen(path, "rbe");
    if (!file) TRY(status_from_errno("cannot read %s", path));
    TRY(allocated(buffer));
    TRY(check_flags(flags));
    TRY(call_create(client, METHOD(model, "UploadModel"), NULL, &call));
    for (bool first = true, last = false; !last; first = false) {
        Fitd__V1__UploadModelRequest request = FITD__V1__UPLOAD_MODEL_REQUEST__INIT;
        request.size_bytes = first ? about.st_size : 0;
        request.temporary = first && (flags & FITD_TEMPORARY);
        request.chunk = (ProtobufCBinaryData){fread(buffer, 1, CHUNK_BYTES, file), buffer};
        if (ferror(file)) TRY(status_from_errno("cannot read %s", path));
        last = request.chunk.len < CHUNK_BYTES;
        TRY(call_send(call, &request, last));
    }
    TRY(result_receive(call, true, &model_result, (void **)model));
done:
    call_destroy(call);
    if (file) fclose(file);
    free(buffer);
    return as_error(status);
}

fitd_error *fitd_download_model(fitd_client *client, const char *id, const char *path) {
    Status status = OK;
    Call *call = NULL;
    Arena arena = {0};
    OutputFile file;
    int64_t size = -1, received = 0;
    Fitd__V1__DownloadModelRequest request = FITD__V1__DOWNLOAD_MODEL_REQUEST__INIT;
    request.model_id = (char *)id;
    TRY(output_file_open(&file, path));
    TRY(call_create(client, METHOD(model, "DownloadModel"), &request, &call));
    for (void *message;; arena_clear(&arena)) {
        TRY(call_receive(call, &arena, &message));
        const Fitd__V1__DownloadModelResponse *reply = message;
        if (!reply) break;
        if (size < 0) size = reply->size_bytes;
        received += (int64_t)reply->chunk.len;
        if (received > size) break;
        TRY(output_file_write(&file, reply->chunk.data, reply->chunk.len));
    }
    if (received != size) TRY(bad_reply("a model of another size than it announced"));
    TRY(output_file_commit(&file));
done:
    call_destroy(call);
    arena_clear(&arena);
    output_file_close(&file);
    return as_error(status);
}

fitd_error *fitd_check_model(fitd_client *client, const fitd_request *request,
                             fitd_report **report) {
    Request parts;
    *report = NULL;
    Status status = request_prepare(client, request, FOR_CHECK, &parts);
    Fitd__V1__CheckModelRequest message = FITD__V1__CHECK_MODEL_REQUEST__INIT;
    message.model = parts.fit.model;
    message.compile = parts.fit.compile;
    if (!status)
        status = result_fetch(client, METHOD(model, "CheckModel"), &message, &report_result,
                              (void **)report);
    arena_clear(&parts.arena);
    return as_error(status);
}

fitd_error *fitd_get_model(fitd_client *client, const char *id, fitd_model **model) {
    Fitd__V1__GetModelRequest request = FITD__V1__GET_MODEL_REQUEST__INIT;
    request.model_id = (char *)id;
    return as_error(
        result_fetch(client, METHOD(model, "GetModel"), &request, &model_result, (void **)model));
}

fitd_error *fitd_list_models(fitd_client *client, size_t limit, fitd_model_list **list) {
    Fitd__V1__ListModelsRequest request = FITD__V1__LIST_MODELS_REQUEST__INIT;
    return as_error(result_fetch_list(client, METHOD(model, "ListModels"), &request, limit,
                                      &model_result, (void **)list));
}

fitd_error *fitd_delete_model(fitd_client *client, const char *id) {
    Fitd__V1__DeleteModelRequest request = FITD__V1__DELETE_MODEL_REQUEST__INIT;
    request.model_id = (char *)id;
    return as_error(result_ignore(client, METHOD(model, "DeleteModel"), &request));
}

struct fitd_upload {
    Call *call;   /* NULL once it has finished or failed */
    int64_t left; /* bytes that the caller has yet to write */
    size_t filled;
    uint8_t chunk[CHUNK_BYTES];
};

static Status send_header(Call *call, const fitd_data *data, uint32_t flags) {
    Status status = OK;
    Arena arena = {0};
    size_t count = data_tensor_count(data);
    Fitd__V1__TensorSpec *specs = ARENA_NEW(&arena, Fitd__V1__TensorSpec, count);
    Fitd__V1__TensorSpec **list = ARENA_NEW(&arena, Fitd__V1__TensorSpec *, count);
    if (!specs || !list) TRY(status_out_of_memory());
    for (size_t i = 0; i < count; i++) {
        const fitd_tensor *tensor = data_tensor(data, i);
        list[i] = &specs[i];
        fitd__v1__tensor_spec__init(list[i]);
        list[i]->name = (char *)tensor->name;
        list[i]->dtype = (Fitd__V1__DataType)tensor->dtype;
        list[i]->n_shape = (size_t)tensor->rank;
        list[i]->shape = (int64_t *)tensor->shape;
    }
    Fitd__V1__RawTensors raw = {PROTOBUF_C_MESSAGE_INIT(&fitd__v1__raw_tensors__descriptor),
                                data->x_count,
                                list,
                                data->y_count,
                                list + data->x_count,
                                data->sample_weight_count,
                                list + data->x_count + data->y_count};
    Fitd__V1__DatasetHeader header = FITD__V1__DATASET_HEADER__INIT;
    header.format_case = FITD__V1__DATASET_HEADER__FORMAT_RAW;
    header.raw = &raw;
    Fitd__V1__UploadDatasetRequest request = FITD__V1__UPLOAD_DATASET_REQUEST__INIT;
    request.header = &header;
    request.temporary = (flags & FITD_TEMPORARY) != 0;
    TRY(call_send(call, &request, false));
done:
    arena_clear(&arena);
    return status;
}

static Status send_chunk(fitd_upload *upload, bool last) {
    Fitd__V1__UploadDatasetRequest request = FITD__V1__UPLOAD_DATASET_REQUEST__INIT;
    request.chunk = (ProtobufCBinaryData){upload->filled, upload->chunk};
    upload->filled = 0;
    return call_send(upload->call, &request, last);
}

static fitd_error *upload_end(fitd_upload *upload, Status status) {
    call_destroy(upload->call);
    upload->call = NULL;
    return as_error(status);
}

static fitd_error *upload_is_over(void) {
    return as_error(status_new(STATUS_FAILED_PRECONDITION, "the upload has already ended"));
}

fitd_error *fitd_upload_create(fitd_client *client, const fitd_data *description, uint32_t flags,
                               fitd_upload **upload) {
    Status status = OK;
    fitd_data data;
    fitd_upload *made = calloc(1, sizeof *made);
    TRY(allocated(made));
    TRY(check_flags(flags));
    TRY(data_check(description, false, &data, &made->left));
    TRY(call_create(client, METHOD(dataset, "UploadDataset"), NULL, &made->call));
    TRY(send_header(made->call, &data, flags));
done:
    if (status) fitd_upload_destroy(made);
    *upload = status ? NULL : made;
    return as_error(status);
}

fitd_error *fitd_upload_write(fitd_upload *upload, const void *bytes, size_t size) {
    if (!upload->call) return upload_is_over();
    if (size > (size_t)upload->left)
        return upload_end(upload, INVALID("there are more bytes than the tensors' shapes hold"));
    upload->left -= (int64_t)size;
    for (size_t taken = 0, piece; taken < size; taken += piece) {
        Status status = upload->filled == CHUNK_BYTES ? send_chunk(upload, false) : OK;
        if (status) return upload_end(upload, status);
        piece = CHUNK_BYTES - upload->filled;
        if (piece > size - taken) piece = size - taken;
        memcpy(upload->chunk + upload->filled, (const char *)bytes + taken, piece);
        upload->filled += piece;
    }
    return NULL;
}

fitd_error *fitd_upload_finish(fitd_upload *upload, fitd_dataset **dataset) {
    Status status = OK;
    *dataset = NULL;
    if (!upload->call) return upload_is_over();
    if (upload->left) TRY(INVALID("the tensors lack their last %" PRId64 " bytes", upload->left));
    TRY(send_chunk(upload, true));
    TRY(result_receive(upload->call, true, &dataset_result, (void **)dataset));
done:
    return upload_end(upload, status);
}

void fitd_upload_destroy(fitd_upload *upload) {
    if (upload) call_destroy(upload->call);
    free(upload);
}

fitd_error *fitd_upload_dataset(fitd_client *client, const fitd_data *data, uint32_t flags,
                                fitd_dataset **dataset) {
    Status status = OK;
    fitd_upload *upload = NULL;
    fitd_data all;
    int64_t bytes;
    *dataset = NULL;
    TRY(data_check(data, true, &all, &bytes));
    TRY(as_status(fitd_upload_create(client, &all, flags, &upload)));
    for (size_t i = 0; i < all.x_count + all.y_count; i++) {
        const fitd_tensor *tensor = data_tensor(&all, i);
        tensor_bytes(tensor, &bytes);
        TRY(as_status(fitd_upload_write(upload, tensor->data, (size_t)bytes)));
    }
    TRY(as_status(fitd_upload_finish(upload, dataset)));
done:
    fitd_upload_destroy(upload);
    return as_error(status);
}

fitd_error *fitd_get_dataset(fitd_client *client, const char *id, fitd_dataset **dataset) {
    Fitd__V1__GetDatasetRequest request = FITD__V1__GET_DATASET_REQUEST__INIT;
    request.dataset_id = (char *)id;
    return as_error(result_fetch(client, METHOD(dataset, "GetDataset"), &request, &dataset_result,
                                 (void **)dataset));
}

fitd_error *fitd_list_datasets(fitd_client *client, size_t limit, fitd_dataset_list **list) {
    Fitd__V1__ListDatasetsRequest request = FITD__V1__LIST_DATASETS_REQUEST__INIT;
    return as_error(result_fetch_list(client, METHOD(dataset, "ListDatasets"), &request, limit,
                                      &dataset_result, (void **)list));
}

fitd_error *fitd_delete_dataset(fitd_client *client, const char *id) {
    Fitd__V1__DeleteDatasetRequest request = FITD__V1__DELETE_DATASET_REQUEST__INIT;
    request.dataset_id = (char *)id;
    return as_error(result_ignore(client, METHOD(dataset, "DeleteDataset"), &request));
}
