#include <setjmp.h>
#include <stdio.h>

#include "engine/data/images/image.h"

#include <jpeglib.h>
/* It numbers its codes by the version that the header above defines. */
#include <jerror.h>

/* Encoders write about ten. Each one costs a pass over the image, however short it is. */
enum { MAX_SCANS = 100 };

typedef struct {
    struct jpeg_decompress_struct info;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    Status failure;
} Decoding;

static void on_error(j_common_ptr info) {
    Decoding *d = (Decoding *)info;
    char message[JMSG_LENGTH_MAX];
    info->err->format_message(info, message);
    d->failure = info->err->msg_code == JERR_OUT_OF_MEMORY
                     ? status_out_of_memory()
                     : INVALID("the JPEG cannot be decoded: %s", message);
    longjmp(d->escape, 1);
}

/* libjpeg only warns where it makes pixels up. Its other warnings are about harmless slips. */
static void on_message(j_common_ptr info, int level) {
    const int code = info->err->msg_code;
    const bool cut = code == JWRN_JPEG_EOF && ((Decoding *)info)->info.progressive_mode;
    if (level < 0 &&
        (cut || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC))
        on_error(info);
}

static void on_progress(j_common_ptr info) {
    Decoding *d = (Decoding *)info;
    if (d->info.input_scan_number <= MAX_SCANS) return;
    d->failure = INVALID("the JPEG has more scans than the limit of %d", MAX_SCANS);
    longjmp(d->escape, 1);
}

/* Adobe's programs store how little there is of each ink, and mark the file. */
static void inks_to_light(Image *image, bool inverted) {
    const int flip = inverted ? 0 : 255;
    for (uint8_t *p = image->pixels; p < image->pixels + 4 * image->width * image->height; p += 4) {
        for (int c = 0; c < 3; c++) p[c] = (uint8_t)(((p[c] ^ flip) * (p[3] ^ flip) + 127) / 255);
        p[3] = 255;
    }
}

static Status decode(Decoding *d, Bytes file, Image *image) {
    struct jpeg_decompress_struct *info = &d->info;
    jpeg_create_decompress(info);
    info->progress = &d->progress;
    jpeg_mem_src(info, file.data, (unsigned long)file.size);
    jpeg_save_markers(info, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(info, TRUE);
    for (jpeg_saved_marker_ptr m = info->marker_list; m && !image->orientation; m = m->next)
        image->orientation = exif_orientation((Bytes){m->data, m->data_length});
    Status status = image_allocate(image, info->image_width, info->image_height);
    if (status) return status;
    const bool inks = info->out_color_space == JCS_CMYK;
    if (!inks) info->out_color_space = JCS_EXT_RGBA;
    jpeg_start_decompress(info);
    while (info->output_scanline < info->output_height) {
        JSAMPROW row = image->pixels + 4 * image->width * info->output_scanline;
        jpeg_read_scanlines(info, &row, 1);
    }
    if (inks) inks_to_light(image, info->saw_Adobe_marker);
    return OK;
}

/* `d` is the caller's, so that it keeps its value across the jump. */
static Status decode_or_escape(Decoding *d, Bytes file, Image *image) {
    if (setjmp(d->escape)) return d->failure;
    return decode(d, file, image);
}

Status decode_jpeg(Bytes file, Image *image) {
    Decoding d = {.progress.progress_monitor = on_progress};
    d.info.err = jpeg_std_error(&d.errors);
    d.errors.error_exit = on_error;
    d.errors.emit_message = on_message;
    Status status = decode_or_escape(&d, file, image);
    jpeg_destroy_decompress(&d.info);
    return status;
}
