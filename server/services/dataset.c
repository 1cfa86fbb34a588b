/* fitd.v1.DatasetService */
#include "server/services/requests.h"
#include "server/services/tensors.h"

typedef struct {
    Upload upload;
    Arena arena;
    Dataset dataset;
    DatasetWriter writer;
} DatasetUpload;

static Status start_upload(RpcCall *call, const Fitd__V1__UploadDatasetRequest *request) {
    Status status = OK;
    DatasetUpload *state = rpc_state(call);
    const Fitd__V1__DatasetHeader *header = request->header;
    int64_t bytes = 0;
    if (!header) return INVALID("the first message of the upload has no header");
    if (header->format_case != FITD__V1__DATASET_HEADER__FORMAT_RAW)
        return INVALID("the upload's header has no format");
    TRY(dataset_from_specs(header->raw, &state->arena, &state->dataset, &bytes));
    TRY(upload_start(call, &state->upload, bytes, request->temporary));
    TRY(dataset_writer_start(&state->writer, &state->dataset, draft_write, state->upload.draft));
done:
    return status;
}

static Status receive_chunk(RpcCall *call, const void *message) {
    Status status = OK;
    const Fitd__V1__UploadDatasetRequest *request = message;
    DatasetUpload *state = rpc_state(call);
    if (!state->upload.draft)
        TRY(start_upload(call, request));
    else if (request->header || request->temporary > state->upload.temporary)
        return INVALID("only the first message of an upload may set header or temporary");
    TRY(upload_count(&state->upload, request->chunk.len));
    TRY(dataset_writer_append(&state->writer, request->chunk.data, (int64_t)request->chunk.len));
done:
    return status;
}

static Status end_upload(RpcCall *call) {
    Status status = OK;
    DatasetUpload *state = rpc_state(call);
    Fitd__V1__UploadDatasetResponse response = FITD__V1__UPLOAD_DATASET_RESPONSE__INIT;
    Fitd__V1__Dataset info = FITD__V1__DATASET__INIT;
    Google__Protobuf__Timestamp now = timestamp_now();
    TRY(upload_seal(&state->upload));
    info.id = state->upload.draft->digest.text;
    info.rows = state->dataset.rows;
    info.size_bytes = state->upload.expected;
    info.create_time = &now;
    TRY(columns_to_specs(state->dataset.x, rpc_scratch(call), &info.x, &info.n_x));
    TRY(columns_to_specs(state->dataset.y, rpc_scratch(call), &info.y, &info.n_y));
    TRY(columns_to_specs(state->dataset.sample_weight, rpc_scratch(call), &info.sample_weight,
                         &info.n_sample_weight));
    TRY(upload_store(call, &state->upload, TABLE_DATASETS, &info.base, (void *)&response.dataset));
    TRY(rpc_send(call, &response.base));
done:
    return status;
}

static void release_upload(RpcCall *call) {
    DatasetUpload *state = rpc_state(call);
    draft_destroy(state->upload.draft);
    arena_clear(&state->arena);
}

static Status get_dataset(RpcCall *call, const void *message) {
    const Fitd__V1__GetDatasetRequest *request = message;
    Fitd__V1__GetDatasetResponse response = FITD__V1__GET_DATASET_RESPONSE__INIT;
    Status status =
        request_get(call, TABLE_DATASETS, request->dataset_id, (void *)&response.dataset);
    return status ? status : rpc_send(call, &response.base);
}

static Status list_datasets(RpcCall *call, const void *message) {
    const Fitd__V1__ListDatasetsRequest *request = message;
    Fitd__V1__ListDatasetsResponse response = FITD__V1__LIST_DATASETS_RESPONSE__INIT;
    Page page;
    Status status =
        request_list(call, TABLE_DATASETS, request->page_size, request->page_token, &page);
    if (status) return status;
    response.datasets = (Fitd__V1__Dataset **)page.infos;
    response.n_datasets = page.count;
    response.next_page_token = page.next_token;
    return rpc_send(call, &response.base);
}

static Status delete_dataset(RpcCall *call, const void *message) {
    const Fitd__V1__DeleteDatasetRequest *request = message;
    Fitd__V1__DeleteDatasetResponse response = FITD__V1__DELETE_DATASET_RESPONSE__INIT;
    Status status = store_delete(services_of(call)->store, TABLE_DATASETS, rpc_owner(call),
                                 request->dataset_id);
    return status ? status : rpc_send(call, &response.base);
}

const RpcHandler rpc_upload_dataset = {
    .receive = receive_chunk,
    .end = end_upload,
    .release = release_upload,
    .state_bytes = sizeof(DatasetUpload),
};
const RpcHandler rpc_get_dataset = {.receive = get_dataset};
const RpcHandler rpc_list_datasets = {.receive = list_datasets};
const RpcHandler rpc_delete_dataset = {.receive = delete_dataset};
