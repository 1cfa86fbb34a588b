/* `fitctl augment`. A contact sheet has a row for each image: the image as it is, and then several
 * draws. Each column is one call. */
#include <math.h>
#include <png.h>
#include <stdlib.h>
#include <string.h>

#include "clients/c/output_file.h"
#include "clients/cli/data.h"
#include "clients/cli/npy.h"
#include "common/checked.h"

enum { SHOWN_IMAGES = 8, COLUMNS = 8, GAP = 4, LEAST_SIDE = 96, RGB = 3 };
enum { MAX_COLUMN_VALUES = 1 << 26 };

/* The images of one call. They go to `file` if that is open, and otherwise to `values`. */
typedef struct {
    OutputFile *file;
    int64_t count, height, width, channels;
    float *values;
    Status failure;
} Images;

static Status begin_images(Images *images, const fitd_tensor *tensor) {
    if (images->file) {
        char header[NPY_MAX_HEADER_BYTES];
        return output_file_write(
            images->file, header,
            npy_header_format(fitd_dtype_name(tensor->dtype), tensor->rank, tensor->shape, header));
    }
    images->count = tensor->shape[0];
    images->height = tensor->shape[1];
    images->width = tensor->shape[2];
    images->channels = tensor->rank == 4 ? tensor->shape[3] : 1;
    if (tensor->dtype != FITD_FLOAT32 || tensor->rank < 3 || tensor->rank > 4 ||
        images->channels > 4)
        return INVALID("%s cannot be drawn; save it as .npy", tensors_text(tensor, 1).text);
    const int64_t values = images->count * images->height * images->width * images->channels;
    if (values > MAX_COLUMN_VALUES)
        return INVALID("the sheet would be too large; ask for fewer --rows or smaller images");
    return allocated(images->values = calloc((size_t)values, sizeof(float)));
}

static bool receive(void *context, const fitd_chunk *chunk) {
    Images *images = context;
    if (chunk->output_index != 0) return true;
    if (chunk->offset == 0) images->failure = begin_images(images, chunk->outputs);
    if (!images->failure && images->file)
        images->failure = output_file_write(images->file, chunk->bytes, chunk->size);
    else if (!images->failure)
        memcpy((char *)images->values + chunk->offset, chunk->bytes, chunk->size);
    return !images->failure;
}

static Status fetch(Session *session, const fitd_request *request, Images *images) {
    Status status = checked(fitd_augment(session->client, request, receive, images));
    if (!images->failure) return status;
    status_free(status);
    return images->failure;
}

typedef struct {
    uint8_t *pixels;
    int64_t width, height;
    int64_t cell_width, cell_height; /* with the gap */
    int64_t zoom;
} Sheet;

/* Values are taken to run from 0 to 255, from 0 to 1, or from -1 to 1, whichever suits them. */
static void draw_column(const Sheet *sheet, int column, const Images *images) {
    const int64_t zoom = sheet->zoom, channels = images->channels;
    float least = 0, most = 0;
    for (int64_t i = 0; i < images->count * images->height * images->width * channels; i++) {
        least = fminf(least, images->values[i]);
        most = fmaxf(most, images->values[i]);
    }
    const float high = most > 2 ? 255 : 1, low = most > 2 || least > -0.25F ? 0 : -1;
    for (int64_t n = 0; n < images->count; n++) {
        for (int64_t y = 0; y < images->height * zoom; y++) {
            const float *from =
                images->values + (n * images->height + y / zoom) * images->width * channels;
            uint8_t *to = sheet->pixels + RGB * ((GAP + n * sheet->cell_height + y) * sheet->width +
                                                 GAP + column * sheet->cell_width);
            for (int64_t i = 0; i < images->width * zoom * RGB; i++) {
                const float value =
                    from[i / RGB / zoom * channels + (channels < RGB ? 0 : i % RGB)];
                to[i] = (uint8_t)lrintf(255 * fminf(fmaxf((value - low) / (high - low), 0), 1));
            }
        }
    }
}

static Status write_sheet(const Images columns[COLUMNS], OutputFile *file) {
    int64_t count = 0, height = 1, width = 1;
    for (const Images *c = columns; c < columns + COLUMNS; c++) {
        count = max_i64(count, c->count);
        height = max_i64(height, c->height);
        width = max_i64(width, c->width);
    }
    Sheet sheet = {.zoom = ceil_div(LEAST_SIDE, max_i64(height, width))};
    sheet.cell_width = width * sheet.zoom + GAP;
    sheet.cell_height = height * sheet.zoom + GAP;
    sheet.width = GAP + COLUMNS * sheet.cell_width;
    sheet.height = GAP + count * sheet.cell_height;
    const size_t bytes = (size_t)(sheet.width * sheet.height * RGB);
    if (!(sheet.pixels = malloc(bytes))) return status_out_of_memory();
    memset(sheet.pixels, UINT8_MAX, bytes);
    for (int i = 0; i < COLUMNS; i++) draw_column(&sheet, i, &columns[i]);

    png_image png = {.version = PNG_IMAGE_VERSION,
                     .width = (png_uint_32)sheet.width,
                     .height = (png_uint_32)sheet.height,
                     .format = PNG_FORMAT_RGB};
    const bool written = png_image_write_to_stdio(&png, file->stream, 0, sheet.pixels, 0, NULL);
    free(sheet.pixels);
    return written ? OK
                   : status_new(STATUS_INTERNAL, "cannot write %s: %s", file->path, png.message);
}

static Status make_sheet(Session *session, OutputFile *file) {
    Status status = OK;
    Images columns[COLUMNS] = {0};
    fitd_request request = session->request;
    if (request.batch_size || request.steps)
        TRY(INVALID("--batch-size and --steps are for .npy; a sheet takes --rows"));
    request.batch_size = session->limit ? session->limit : SHOWN_IMAGES;
    request.steps = 1;
    uint64_t seed = request.seed ? *request.seed : 0;
    if (request.seed) request.seed = &seed;
    for (int i = 1; i < COLUMNS; i++, seed++) TRY(fetch(session, &request, &columns[i]));
    request.augment = (const char *[]){"Identity", NULL};
    TRY(fetch(session, &request, &columns[0]));
    TRY(write_sheet(columns, file));
done:
    for (int i = 0; i < COLUMNS; i++) free(columns[i].values);
    return status;
}

Status command_augment(Session *session) {
    Status status = OK;
    fitd_dataset *data = NULL;
    OutputFile file = {0};
    const char *path = session->output, *ending = path ? strrchr(path, '.') : NULL;
    const bool is_sheet = ending && strcmp(ending, ".png") == 0;
    if (!is_sheet && !(ending && strcmp(ending, ".npy") == 0))
        TRY(INVALID("-o must name a .png for a contact sheet, or a .npy for all the images"));
    if (!is_sheet && session->limit) TRY(INVALID("--rows is for a sheet; a .npy takes --steps"));
    if (!session->request.augment) TRY(INVALID("name at least one layer with --augment"));
    TRY(output_check(session));
    TRY(data_resolve(session, session->operands[0], NULL, FOR_AUGMENTING, NULL, &data));
    session->request.dataset_id = data->id;
    TRY(output_file_open(&file, path));
    TRY(is_sheet ? make_sheet(session, &file)
                 : fetch(session, &session->request, &(Images){.file = &file}));
    TRY(output_file_commit(&file));
    terminal_line(&session->terminal, stdout, "Saved %s", path);
    terminal_json(&session->terminal, json_pack("{so}", "saved", json_of_text(path)));
done:
    output_file_close(&file);
    fitd_free(data);
    return status;
}
