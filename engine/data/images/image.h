/* Decodes image files, and resizes them as Keras does. Any thread may call. */
#ifndef ENGINE_DATA_IMAGES_IMAGE_H
#define ENGINE_DATA_IMAGES_IMAGE_H

#include "engine/data/readers/reader.h"

typedef struct {
    Import *import; /* has the limits; set by the caller, who zeroes the rest */
    int64_t width, height;
    uint8_t *pixels; /* red, green, blue and alpha; the caller frees them, whatever the outcome */
    int orientation; /* EXIF's: 2 to 8 if the image is stored mirrored or turned */
} Image;

typedef struct {
    int64_t height, width;
    int channels; /* 1, 3 or 4 */
    bool nearest, crop, pad, ignore_exif;
} ImageSpec;

/* By its first 32 bytes. True also for well-known formats that cannot be decoded. */
bool is_image(Bytes file);
MUST_CHECK Status image_decode(Bytes file, Image *image);
/* Whether a failure comes from the file, and not from the machine. */
bool image_is_at_fault(Status failure);
MUST_CHECK Status image_check_size(int64_t width, int64_t height, int64_t pixel_limit);

void image_resize(const Image *image, const ImageSpec *spec, uint8_t *resized);

/* For the decoders: */

typedef Status Decoder(Bytes file, Image *image);
MUST_CHECK Decoder decode_jpeg, decode_png, decode_webp, decode_bmp;

/* Gives the image zeroed pixels, if its size is within the limit. */
MUST_CHECK Status image_allocate(Image *image, int64_t width, int64_t height);
/* 0 if it names none. */
int exif_orientation(Bytes exif);

#endif
