/* `fitctl predict`. Outputs arrive interleaved, so each is gathered as a .npy file of its own: the
 * one that was asked for, or a temporary one that is then printed or packed into a .npz. */
#include <inttypes.h>
#include <signal.h>
#include <string.h>

#include "clients/c/output_file.h"
#include "clients/cli/data.h"

typedef struct {
    fitd_tensor tensor;
    FILE *file;
    size_t header_bytes;
    int64_t row_elements;
} Output;

typedef struct {
    Session *session;
    OutputFile npy; /* open if the result goes to a .npy */
    Output *outputs;
    size_t count;
    double began;
    Status failure;
} Gathering;

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static Status write_failure(const Gathering *gathering) {
    return status_from_errno("cannot write %s",
                             gathering->npy.stream ? gathering->npy.path : "a temporary file");
}

static Status start_outputs(Gathering *gathering, const fitd_chunk *chunk) {
    Arena *arena = &gathering->session->arena;
    if (gathering->npy.stream && chunk->output_count > 1)
        return INVALID("the model has %zu outputs, so they need a .npz file", chunk->output_count);
    gathering->outputs = ARENA_NEW(arena, Output, chunk->output_count);
    if (!gathering->outputs) return status_out_of_memory();
    while (gathering->count < chunk->output_count) {
        const fitd_tensor *tensor = &chunk->outputs[gathering->count];
        Output *output = &gathering->outputs[gathering->count++];
        char header[NPY_MAX_HEADER_BYTES];
        *output = (Output){
            *tensor, gathering->npy.stream ? gathering->npy.stream : tmpfile(),
            npy_header_format(fitd_dtype_name(tensor->dtype), tensor->rank, tensor->shape, header),
            1};
        for (int i = 1; i < tensor->rank; i++) output->row_elements *= tensor->shape[i];
        if (!output->file || fwrite(header, output->header_bytes, 1, output->file) != 1)
            return write_failure(gathering);
        output->tensor.name = arena_printf(arena, "%s", tensor->name);
        if (!output->tensor.name) return status_out_of_memory();
    }
    return OK;
}

static bool receive(void *context, const fitd_chunk *chunk) {
    Gathering *gathering = context;
    if (!gathering->outputs) gathering->failure = start_outputs(gathering, chunk);
    if (gathering->failure || !gathering->outputs) return false;
    const Output *output = &gathering->outputs[chunk->output_index];
    if (fwrite(chunk->bytes, chunk->size, 1, output->file) != 1 || fflush(output->file) != 0)
        gathering->failure = write_failure(gathering);
    int64_t row_bytes = output->row_elements * (int64_t)fitd_dtype_size(output->tensor.dtype);
    int64_t rows = (chunk->offset + (int64_t)chunk->size) / row_bytes;
    if (chunk->output_index == 0)
        terminal_bar(&gathering->session->terminal,
                     (Bar){"Predict", NULL, (double)rows, (double)output->tensor.shape[0],
                           seconds_now() - gathering->began, .only_live = true});
    return !gathering->failure;
}

/* A line for each row. */
static Status print_output(const Output *output) {
    fitd_dtype dtype = output->tensor.dtype;
    if (dtype != FITD_FLOAT32 && dtype != FITD_INT32)
        return INVALID("%s cannot be printed; save it with -o", fitd_dtype_name(dtype));
    union {
        float real;
        int32_t whole;
    } value;
    bool found = fseeko(output->file, (off_t)output->header_bytes, SEEK_SET) == 0;
    for (int64_t i = 1; found && fread(&value, sizeof value, 1, output->file) == 1; i++) {
        if (dtype == FITD_FLOAT32)
            printf("%.7g", value.real);
        else
            printf("%" PRId32, value.whole);
        putchar(i % output->row_elements ? ' ' : '\n');
    }
    return feof(output->file) ? OK : status_from_errno("cannot read a temporary file");
}

/* Arrays have the names that numpy.savez gives unnamed ones. libzip renames the file into place. */
static Status save_npz(Gathering *gathering, const char *path) {
    zip_t *zip = zip_open(path, ZIP_CREATE | ZIP_TRUNCATE, NULL);
    if (!zip) return status_from_errno("cannot write %s", path);
    bool added = true;
    for (size_t i = 0; i < gathering->count && added; i++) {
        FILE **file = &gathering->outputs[i].file;
        char name[32];
        snprintf(name, sizeof name, "arr_%zu.npy", i);
        zip_source_t *source =
            fseeko(*file, 0, SEEK_SET) ? NULL : zip_source_filep(zip, *file, 0, -1);
        if (source) *file = NULL; /* the source closes it */
        added = source && zip_file_add(zip, name, source, 0) >= 0;
        if (!added) zip_source_free(source);
        added = added && zip_set_file_compression(zip, i, ZIP_CM_STORE, 0) == 0;
    }
    if (added && zip_close(zip) == 0) return OK;
    Status status = status_new(STATUS_INTERNAL, "cannot write %s: %s", path, zip_strerror(zip));
    zip_discard(zip);
    return status;
}

static Status deliver(Gathering *gathering) {
    Status status = OK;
    Terminal *terminal = &gathering->session->terminal;
    const char *path = gathering->session->output;
    if (!path) signal(SIGINT, SIG_DFL); /* printing may be long, and has nothing to clean up */
    if (path)
        TRY(gathering->npy.stream ? output_file_commit(&gathering->npy)
                                  : save_npz(gathering, path));
    for (size_t i = 0; i < gathering->count; i++) {
        Text description = tensors_text(&gathering->outputs[i].tensor, 1);
        if (path) terminal_line(terminal, stdout, "Saved %s in %s", description.text, path);
        if (!path && gathering->count > 1)
            terminal_line(terminal, stdout, "# %s", description.text);
        if (!path) TRY(print_output(&gathering->outputs[i]));
    }
done:
    return status;
}

Status command_predict(Session *session) {
    Status status = OK;
    Data data = {0};
    Gathering gathering = {.session = session};
    const char *path = session->output;
    if (path && !ends_with(path, ".npy") && !ends_with(path, ".npz"))
        TRY(INVALID("the output's name must end in .npy or .npz"));
    TRY(output_check(session));
    TRY(data_open(session, session->operands[1], NULL, PART_PREDICTING, &data));
    TRY(model_resolve(session));
    TRY(data_upload(session, &data, FITD_TEMPORARY));
    if (path && ends_with(path, ".npy")) TRY(output_file_open(&gathering.npy, path));

    session->request.dataset_id = data.id;
    gathering.began = seconds_now();
    status =
        checked(fitd_stream_predictions(session->client, &session->request, receive, &gathering));
    terminal_clear_bar(&session->terminal);
    if (gathering.failure) {
        status_free(status);
        status = gathering.failure;
    }
    if (!status) status = deliver(&gathering);
done:
    for (size_t i = 0; i < gathering.count; i++) {
        FILE *file = gathering.outputs[i].file;
        if (file && file != gathering.npy.stream) fclose(file);
    }
    output_file_close(&gathering.npy);
    data_close(&data);
    return status;
}
