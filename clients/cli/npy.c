/* A header is the magic, two bytes of version, a length, and then a Python literal like
 * `{'descr': '<f4', 'fortran_order': False, 'shape': (3, 2), }`. */
#include "clients/cli/npy.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/checked.h"

enum { MAGIC_BYTES = sizeof NPY_MAGIC - 1, LENGTH_OFFSET = MAGIC_BYTES + 2, WORD_BYTES = 32 };

static const struct {
    const char *code, *name;
} dtypes[] = {
    {"f4", "float32"}, {"f8", "float64"}, {"f2", "float16"}, {"i1", "int8"},
    {"i2", "int16"},   {"i4", "int32"},   {"i8", "int64"},   {"u1", "uint8"},
    {"u2", "uint16"},  {"u4", "uint32"},  {"u8", "uint64"},  {"b1", "bool"},
};

static Status damaged(void) {
    return INVALID("its .npy header is damaged");
}

static size_t literal_offset(const char *prefix) {
    return LENGTH_OFFSET + (prefix[MAGIC_BYTES] == 1 ? 2 : 4);
}

Status npy_header_size(const char prefix[NPY_PREFIX_BYTES], size_t *size) {
    if (memcmp(prefix, NPY_MAGIC, MAGIC_BYTES) != 0) return INVALID("it is not a .npy array");
    int version = (unsigned char)prefix[MAGIC_BYTES];
    if (version < 1 || version > 3) return INVALID(".npy version %d is not supported", version);
    *size = 0;
    for (size_t i = literal_offset(prefix); i-- > LENGTH_OFFSET;)
        *size = *size << 8 | (unsigned char)prefix[i];
    *size += literal_offset(prefix);
    return *size < NPY_PREFIX_BYTES || *size > NPY_MAX_HEADER_BYTES ? damaged() : OK;
}

typedef struct {
    const char *at, *end;
} Cursor;

static bool accept(Cursor *cursor, const char *token) {
    while (cursor->at < cursor->end && *cursor->at == ' ') cursor->at++;
    size_t length = strlen(token);
    if ((size_t)(cursor->end - cursor->at) < length || memcmp(cursor->at, token, length) != 0)
        return false;
    cursor->at += length;
    return true;
}

static bool accept_string(Cursor *cursor, char word[WORD_BYTES]) {
    if (!accept(cursor, "'") && !accept(cursor, "\"")) return false;
    const char *close = memchr(cursor->at, cursor->at[-1], (size_t)(cursor->end - cursor->at));
    if (!close) return false;
    snprintf(word, WORD_BYTES, "%.*s", (int)(close - cursor->at), cursor->at);
    cursor->at = close + 1;
    return true;
}

static bool accept_size(Cursor *cursor, int64_t *size) {
    accept(cursor, "");
    const char *start = cursor->at;
    for (*size = 0; cursor->at < cursor->end && *cursor->at >= '0' && *cursor->at <= '9';)
        if (!checked_mul(*size, 10, size) || !checked_add(*size, *cursor->at++ - '0', size))
            return false;
    bool found = cursor->at > start;
    accept(cursor, "L"); /* Python 2's long */
    return found;
}

static Status parse_descr(Cursor *cursor, NpyHeader *header) {
    char word[WORD_BYTES];
    if (accept(cursor, "[")) return INVALID("it holds records; save one field as a plain array");
    if (!accept_string(cursor, word) || !*word) return damaged();
    const char *code = strchr("<>|=", *word) ? word + 1 : word;
    header->big_endian = *word == '>';
    for (int i = 0; i < COUNT_OF(dtypes); i++) {
        if (strcmp(code, dtypes[i].code) != 0) continue;
        header->dtype = dtypes[i].name;
        header->element_bytes = code[1] - '0';
        return OK;
    }
    const char *what = *code == 'O'                   ? "Python objects"
                       : *code == 'U' || *code == 'S' ? "text"
                                                      : "an unsupported type";
    return INVALID("it holds %s (dtype %s); save it as floats, integers or bools", what, word);
}

static Status parse_order(Cursor *cursor, NpyHeader *header) {
    header->fortran_order = accept(cursor, "True");
    return header->fortran_order || accept(cursor, "False") ? OK : damaged();
}

static Status parse_shape(Cursor *cursor, NpyHeader *header) {
    if (!accept(cursor, "(")) return damaged();
    for (header->rank = 0; !accept(cursor, ")"); accept(cursor, ",")) {
        if (header->rank == NPY_MAX_RANK) return INVALID("it has over %d axes", NPY_MAX_RANK);
        if (!accept_size(cursor, &header->shape[header->rank++])) return damaged();
    }
    return OK;
}

static const struct {
    const char *name;
    Status (*parse)(Cursor *cursor, NpyHeader *header);
} keys[] = {{"descr", parse_descr}, {"fortran_order", parse_order}, {"shape", parse_shape}};

Status npy_header_parse(const char *bytes, size_t size, NpyHeader *header) {
    Status status = OK;
    Cursor cursor = {bytes + literal_offset(bytes), bytes + size};
    int seen = 0;
    *header = (NpyHeader){.count = 1};
    if (!accept(&cursor, "{")) TRY(damaged());
    for (char word[WORD_BYTES]; !accept(&cursor, "}"); accept(&cursor, ",")) {
        if (!accept_string(&cursor, word) || !accept(&cursor, ":")) TRY(damaged());
        int key = 0;
        while (key < COUNT_OF(keys) && strcmp(word, keys[key].name) != 0) key++;
        TRY(key < COUNT_OF(keys) ? keys[key].parse(&cursor, header) : damaged());
        seen |= 1 << key;
    }
    if (seen != (1 << COUNT_OF(keys)) - 1) TRY(damaged());
    for (int64_t i = 0, extent = header->element_bytes; i < header->rank; i++) {
        if (!checked_mul(extent, max_i64(header->shape[i], 1), &extent))
            TRY(INVALID("its shape is impossibly large"));
        header->count *= header->shape[i];
    }
done:
    return status;
}

size_t npy_header_format(const char *dtype, int rank, const int64_t *shape,
                         char bytes[NPY_MAX_HEADER_BYTES]) {
    enum { START = LENGTH_OFFSET + 2, ALIGNMENT = 64, ROOM = 64 };
    int type = 0;
    while (type < COUNT_OF(dtypes) && strcmp(dtype, dtypes[type].name) != 0) type++;
    if (type == COUNT_OF(dtypes)) return 0;
    int size =
        START + snprintf(bytes + START, ROOM, "{'descr': '<%s', 'fortran_order': False, 'shape': (",
                         dtypes[type].code);
    for (int i = 0; i < rank; i++) size += snprintf(bytes + size, ROOM, "%" PRId64 ",", shape[i]);
    size += snprintf(bytes + size, ROOM, ")}");
    while ((size + 1) % ALIGNMENT) bytes[size++] = ' ';
    bytes[size++] = '\n';
    memcpy(bytes, NPY_MAGIC "\1", LENGTH_OFFSET); /* with the terminator, version 1.0 */
    bytes[LENGTH_OFFSET] = (char)((size - START) & 0xff);
    bytes[LENGTH_OFFSET + 1] = (char)((size - START) >> 8);
    return (size_t)size;
}

void npy_gather(const NpyHeader *header, const char *elements, int64_t first, int64_t count,
                char *out) {
    int64_t strides[NPY_MAX_RANK] = {0}, position[NPY_MAX_RANK] = {0}, offset = 0;
    int width = header->element_bytes, rank = header->rank;
    strides[0] = width;
    for (int i = 1; i < rank; i++) strides[i] = strides[i - 1] * header->shape[i - 1];
    for (int i = rank - 1; i >= 0; i--) {
        position[i] = first % header->shape[i];
        first /= header->shape[i];
        offset += position[i] * strides[i];
    }
    for (; count > 0; count--, out += width) {
        memcpy(out, elements + offset, (size_t)width);
        for (int i = rank - 1; i >= 0; i--) {
            offset += strides[i];
            if (++position[i] < header->shape[i]) break;
            offset -= position[i] * strides[i];
            position[i] = 0;
        }
    }
}

void npy_normalize(const NpyHeader *header, char *elements, int64_t count) {
    int width = header->element_bytes;
    if (strcmp(header->dtype, "bool") == 0)
        for (int64_t i = 0; i < count; i++) elements[i] = (char)(elements[i] != 0);
    if (!header->big_endian) return;
    for (; count > 0; count--, elements += width)
        for (int low = 0, high = width - 1; low < high; low++, high--) {
            char byte = elements[low];
            elements[low] = elements[high];
            elements[high] = byte;
        }
}
