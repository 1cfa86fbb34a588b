#include <png.h>

#include "engine/data/images/image.h"

typedef struct {
    png_structp png;
    png_infop info;
    Bytes rest;
    Status failure;
} Decoding;

static void on_error(png_structp png, const char *message) {
    Decoding *d = png_get_error_ptr(png);
    d->failure = INVALID("the PNG cannot be decoded: %s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, const char *message) {
    (void)png, (void)message;
}

static void read_bytes(png_structp png, png_bytep bytes, size_t count) {
    Decoding *d = png_get_io_ptr(png);
    if (count > (size_t)d->rest.size) png_error(png, "it is cut off");
    memcpy(bytes, d->rest.data, count);
    d->rest = bytes_from(d->rest, (int64_t)count);
}

static Status decode(Decoding *d, Image *image) {
    png_structp png = d->png;
    png_set_read_fn(png, d, read_bytes);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    /* Text and colour profiles may inflate to any size, and change no pixel. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, (png_const_bytep) "eXIf", 1);
    png_read_info(png, d->info);
    Status status = image_allocate(image, png_get_image_width(png, d->info),
                                   png_get_image_height(png, d->info));
    if (status) return status;
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    png_set_add_alpha(png, 0xff, PNG_FILLER_AFTER);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, d->info);
    for (int64_t row = 0; row < passes * image->height; row++)
        png_read_row(png, image->pixels + 4 * image->width * (row % image->height), NULL);

    png_uint_32 size;
    png_bytep exif;
    if (png_get_eXIf_1(png, d->info, &size, &exif))
        image->orientation = exif_orientation((Bytes){exif, size});
    return OK;
}

/* `d` is the caller's, so that it keeps its value across the jump. */
static Status decode_or_escape(Decoding *d, Image *image) {
    if (setjmp(png_jmpbuf(d->png))) return d->failure;
    return decode(d, image);
}

Status decode_png(Bytes file, Image *image) {
    Decoding d = {.rest = file};
    d.png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &d, on_error, on_warning);
    d.info = png_create_info_struct(d.png);
    Status status = d.info ? decode_or_escape(&d, image) : status_out_of_memory();
    png_destroy_read_struct(&d.png, &d.info, NULL);
    return status;
}
