/* Windows and OS/2 bitmaps: palettes of 1 to 8 bits, plain or in runs, and pixels of 16 to 32. */
#include <stdlib.h>

#include "engine/data/images/image.h"

enum { FILE_HEADER = 14, CORE_HEADER = 12, INFO_HEADER = 40 };
enum { PLAIN = 0, RUNS_8 = 1, RUNS_4 = 2, MASKS = 3, ALPHA_MASKS = 6 };

typedef struct {
    int64_t width, height;
    bool top_down;
    int bits;
    uint32_t compression, masks[4];
    uint8_t palette[256][4];
    Bytes pixels;
} Bitmap;

static uint32_t field(Bytes file, int64_t at, int size) {
    return at + size <= file.size ? (uint32_t)load_number(file.data + at, size, false) : 0;
}

static Status cut_off(void) {
    return INVALID("the BMP is cut off");
}

static bool is_supported(const Bitmap *b) {
    if (b->compression == RUNS_8) return b->bits == 8;
    if (b->compression == RUNS_4) return b->bits == 4;
    if (b->compression == MASKS || b->compression == ALPHA_MASKS)
        return b->bits == 16 || b->bits == 32;
    return b->compression == PLAIN && b->bits >= 1 && b->bits <= 32 &&
           (b->bits == 24 || 32 % b->bits == 0);
}

static Status read_header(Bytes file, Bitmap *b) {
    const int64_t start = field(file, 10, 4), header = field(file, FILE_HEADER, 4);
    const bool core = header == CORE_HEADER;
    if (!core && header < INFO_HEADER) return INVALID("the BMP's header is damaged");
    if (FILE_HEADER + header > file.size || start > file.size) return cut_off();
    const int64_t height = core ? (int32_t)field(file, 20, 2) : (int32_t)field(file, 22, 4);
    *b = (Bitmap){.width = (int32_t)field(file, 18, core ? 2 : 4),
                  .height = llabs(height),
                  .top_down = height < 0,
                  .bits = (int)field(file, core ? 24 : 28, 2),
                  .compression = core ? PLAIN : field(file, 30, 4),
                  .pixels = bytes_from(file, start)};
    if (!is_supported(b))
        return INVALID("a BMP of %d bits with compression %" PRIu32 " is not supported", b->bits,
                       b->compression);
    const int depth = b->bits == 16 ? 5 : 8;
    for (int c = 0; c < 3; c++)
        b->masks[c] = b->compression == PLAIN ? ((1U << depth) - 1) << depth * (2 - c)
                                              : field(file, 54 + 4 * c, 4);
    if (b->compression == ALPHA_MASKS || (b->compression == MASKS && header >= 56))
        b->masks[3] = field(file, 66, 4);
    const int entry = core ? 3 : 4;
    for (int64_t i = 0, at = FILE_HEADER + header; i < 256; i++, at += entry) {
        const uint32_t color = at + entry <= start ? field(file, at, 3) : 0;
        for (int c = 0; c < 3; c++) b->palette[i][c] = (uint8_t)(color >> 8 * (2 - c));
        b->palette[i][3] = 255;
    }
    return OK;
}

static uint8_t *pixel_at(const Bitmap *b, Image *image, int64_t row, int64_t column) {
    return image->pixels + 4 * ((b->top_down ? row : b->height - 1 - row) * b->width + column);
}

/* The `i`th number of 1 to 8 bits, from the high end of each byte. */
static int index_at(const uint8_t *bytes, int64_t i, int bits) {
    return bytes[i * bits / 8] >> (8 - bits - i * bits % 8) & ((1 << bits) - 1);
}

static uint8_t masked(uint32_t value, uint32_t mask, uint8_t absent) {
    return mask ? (uint8_t)(((uint64_t)(value & mask) * 255 + mask / 2) / mask) : absent;
}

static Status read_rows(const Bitmap *b, Image *image) {
    const int64_t used = ceil_div(b->width * b->bits, 8), stride = round_up(used, 4);
    if (b->pixels.size < stride * (b->height - 1) + used) return cut_off();
    for (int64_t row = 0; row < b->height; row++) {
        const uint8_t *source = b->pixels.data + row * stride;
        uint8_t *out = pixel_at(b, image, row, 0);
        for (int64_t i = 0; i < b->width; i++, out += 4) {
            if (b->bits <= 8) {
                memcpy(out, b->palette[index_at(source, i, b->bits)], 4);
                continue;
            }
            const uint32_t value =
                (uint32_t)load_number(source + i * b->bits / 8, b->bits / 8, false);
            for (int c = 0; c < 4; c++) out[c] = masked(value, b->masks[c], c == 3 ? 255 : 0);
        }
    }
    return OK;
}

/* Pairs of a count and a value. After a count of 0, the value ends the row (0) or the image (1),
 * moves on (2), or counts the plain pixels that follow. */
static Status read_runs(const Bitmap *b, Image *image) {
    Bytes rest = b->pixels;
    for (int64_t i = 0; i < b->width * b->height; i++)
        memcpy(image->pixels + 4 * i, b->palette[0], 4);
    for (int64_t row = 0, column = 0, extra; row < b->height; rest = bytes_from(rest, 2 + extra)) {
        if (rest.size < 2) return cut_off();
        const int run = rest.data[0], value = rest.data[1];
        const int count = run ? run : value > 2 ? value : 0;
        extra = run || value < 2 ? 0 : value == 2 ? 2 : round_up(ceil_div(count * b->bits, 8), 2);
        if (rest.size < 2 + extra) return cut_off();
        for (int i = 0; i < count && column < b->width; i++) {
            const int index = run ? index_at(rest.data + 1, i % (8 / b->bits), b->bits)
                                  : index_at(rest.data + 2, i, b->bits);
            memcpy(pixel_at(b, image, row, column++), b->palette[index], 4);
        }
        if (count) continue;
        if (value == 1) break;
        column = value == 2 ? column + rest.data[2] : 0;
        row += value == 2 ? rest.data[3] : 1;
    }
    return OK;
}

Status decode_bmp(Bytes file, Image *image) {
    Status status = OK;
    Bitmap b = {0};
    TRY(read_header(file, &b));
    TRY(image_allocate(image, b.width, b.height));
    TRY(b.compression == RUNS_8 || b.compression == RUNS_4 ? read_runs(&b, image)
                                                           : read_rows(&b, image));
done:
    return status;
}
