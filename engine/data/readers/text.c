#include "engine/data/readers/text.h"

#include <ctype.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { SAMPLE_BYTES = 4096, PIECE_BYTES = 1 << 20, MAX_NUMBER_BYTES = 400 };

typedef enum { UTF8, UTF16_LITTLE, UTF16_BIG, WINDOWS_1252 } Encoding;

/* Bytes 0x80 to 0x9f. The others are Unicode's own numbers. */
static const uint16_t windows_1252[32] = {
    0x20ac, 0x0081, 0x201a, 0x0192, 0x201e, 0x2026, 0x2020, 0x2021, 0x02c6, 0x2030, 0x0160,
    0x2039, 0x0152, 0x008d, 0x017d, 0x008f, 0x0090, 0x2018, 0x2019, 0x201c, 0x201d, 0x2022,
    0x2013, 0x2014, 0x02dc, 0x2122, 0x0161, 0x203a, 0x0153, 0x009d, 0x017e, 0x0178};

/* Takes a character off text that is not empty. Negative if it is not one of that encoding. */
static int32_t take_character(Bytes *text, Encoding encoding) {
    int32_t c = text->data[0];
    int64_t length = 1;
    if (encoding == WINDOWS_1252 && c >= 0x80 && c < 0xa0) c = windows_1252[c - 0x80];
    if (encoding == UTF8 && c >= 0x80)
        length = max_i64(utf8proc_iterate(text->data, text->size, &c), 1);
    if (encoding == UTF16_LITTLE || encoding == UTF16_BIG) {
        const bool big = encoding == UTF16_BIG;
        length = min_i64(text->size, 2);
        c = length == 2 ? (int32_t)load_number(text->data, 2, big) : -1;
        const int32_t low = text->size >= 4 ? (int32_t)load_number(text->data + 2, 2, big) : 0;
        if (c >= 0xd800 && c < 0xdc00 && low >= 0xdc00 && low < 0xe000) {
            c = 0x10000 + (c - 0xd800) * 0x400 + low - 0xdc00;
            length = 4;
        }
        if (c >= 0xd800 && c < 0xe000) c = -1;
    }
    *text = bytes_from(*text, length);
    return c;
}

/* Takes the byte-order mark off. Without one, UTF-16 shows in the zero half of ASCII's letters. */
static Encoding guess_encoding(Bytes *file) {
    const bool little = BYTES_HAVE(*file, 0, "\xff\xfe"), big = BYTES_HAVE(*file, 0, "\xfe\xff");
    if (little || big) {
        *file = bytes_from(*file, 2);
        return big ? UTF16_BIG : UTF16_LITTLE;
    }
    if (BYTES_HAVE(*file, 0, "\xef\xbb\xbf")) *file = bytes_from(*file, 3);
    const int64_t size = min_i64(file->size, SAMPLE_BYTES);
    int64_t zeros[2] = {0};
    for (int64_t i = 0; i < size; i++) zeros[i % 2] += file->data[i] == 0;
    return zeros[1] > size / 4 ? UTF16_LITTLE : zeros[0] > size / 4 ? UTF16_BIG : UTF8;
}

bool is_text(Bytes file) {
    const Encoding encoding = guess_encoding(&file);
    int64_t count = 0, controls = 0;
    for (; file.size > 0 && count < SAMPLE_BYTES; count++) {
        const int32_t c = take_character(&file, encoding);
        controls += c >= 0 && c < ' ' && !isspace(c);
    }
    return controls <= count / 32;
}

static Status is_utf8(Import *import, Bytes text, bool *valid) {
    Status status = OK;
    for (*valid = true; !status && *valid && text.size > 0;) {
        const int64_t stop = max_i64(text.size - PIECE_BYTES, 0);
        while (*valid && text.size > stop) *valid = take_character(&text, UTF8) >= 0;
        status = import_advance(import, PIECE_BYTES);
    }
    return status;
}

Status text_decode(Import *import, Bytes file, Bytes *text) {
    Status status = OK;
    Spool *spool;
    bool valid = false;
    Encoding encoding = guess_encoding(&file);
    *text = file;
    if (encoding == UTF8) TRY(is_utf8(import, file, &valid));
    if (valid) return OK;
    if (encoding == UTF8) encoding = WINDOWS_1252;
    TRY(spool_create(import, &spool));
    for (int64_t line = 1; file.size > 0;) {
        uint8_t piece[SAMPLE_BYTES + 4];
        int64_t size = 0;
        while (file.size > 0 && size < SAMPLE_BYTES) {
            const int32_t c = take_character(&file, encoding);
            if (c < 0) return INVALID("line %" PRId64 ": the UTF-16 is cut off or damaged", line);
            line += c == '\n';
            size += utf8proc_encode_char(c, piece + size);
        }
        TRY(spool_write(spool, piece, size));
    }
    TRY(spool_finish(spool, text));
done:
    return status;
}

/* The bytes of the space that starts the text, or 0. */
static int space_length(Bytes text) {
    if (text.size == 0 || text.data[0] < 0x80) return text.size > 0 && text.data[0] <= ' ';
    Bytes rest = text;
    const int32_t c = take_character(&rest, UTF8);
    const bool is_space = c == 0x200b || c == 0xfeff || /* which have no width */
                          (c > 0 && utf8proc_category(c) == UTF8PROC_CATEGORY_ZS);
    return is_space ? (int)(text.size - rest.size) : 0;
}

Bytes text_trim(Bytes text) {
    for (int length; (length = space_length(text));) text = bytes_from(text, length);
    while (text.size > 0) {
        int64_t last = text.size - 1;
        while (last > 0 && (text.data[last] & 0xc0) == 0x80) last--;
        if (!space_length(bytes_from(text, last))) break;
        text.size = last;
    }
    return text;
}

Word text_to_word(Bytes text) {
    Word word;
    uint8_t *end = (uint8_t *)word.text;
    for (text.size = min_i64(text.size, MAX_NAME_BYTES); text.size > 0;) {
        Bytes start = text;
        int32_t c = take_character(&text, UTF8);
        if (c < 0) c = take_character(&start, WINDOWS_1252);
        end += utf8proc_encode_char(c ? c : ' ', end);
    }
    *end = '\0';
    return word;
}

/* A word that would grow too long stays as it is. */
static void word_map(Word *word, utf8proc_option_t options) {
    const char *c = word->text;
    while (*c && !(*c & 0x80)) c++;
    if (!*c) return;
    int32_t characters[MAX_NAME_BYTES];
    options |= UTF8PROC_NULLTERM | UTF8PROC_STABLE | UTF8PROC_COMPOSE;
    ssize_t size =
        utf8proc_decompose((const uint8_t *)word->text, 0, characters, MAX_NAME_BYTES - 1, options);
    if (size >= 0 && size < MAX_NAME_BYTES)
        size = utf8proc_reencode(characters, size, options);
    else
        size = -1;
    if (size >= 0 && size < (ssize_t)sizeof word->text)
        memcpy(word->text, characters, (size_t)size + 1);
}

void word_compose(Word *word) {
    word_map(word, UTF8PROC_COMPOSE);
}

Word word_key(const char *word) {
    Word key = text_to_word((Bytes){(const uint8_t *)word, (int64_t)strlen(word)});
    /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the enum is one of flags. */
    word_map(&key, UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE);
    char *end = key.text;
    for (const char *c = key.text; *c; c++) {
        if (*c != '_' && (unsigned char)*c > ' ')
            *end++ = (char)tolower((unsigned char)*c);
        else if (end > key.text && end[-1] != ' ')
            *end++ = ' ';
    }
    while (end > key.text && (end[-1] == ' ' || end[-1] == '.')) end--;
    *end = '\0';
    return key;
}

/* A number on its way from `text` to the plain form that strtod reads. */
typedef struct {
    Bytes text;
    char *end;
} Scan;

static bool take(Scan *scan, const char *from, char to) {
    if (scan->text.size == 0 || *scan->text.data != (uint8_t)*from ||
        !bytes_have(scan->text, 0, from, strlen(from)))
        return false;
    scan->text = bytes_from(scan->text, (int64_t)strlen(from));
    if (to) *scan->end++ = to;
    return true;
}

static int take_digits(Scan *scan) {
    int count = 0;
    while (count < scan->text.size && isdigit(scan->text.data[count]))
        *scan->end++ = (char)scan->text.data[count++];
    scan->text = bytes_from(scan->text, count);
    return count;
}

static bool take_sign(Scan *scan) {
    return take(scan, "-", '-') || take(scan, "+", 0) || take(scan, "\u2212", '-');
}

bool text_to_number(Bytes text, char decimal, double *value) {
    const char *const marks[] = {decimal == '.' ? "," : ".", " ", "\u00a0", "\u202f", "'"};
    char plain[MAX_NUMBER_BYTES + 1];
    Scan scan = {text, plain};
    if (text.size > MAX_NUMBER_BYTES) return false;
    take_sign(&scan);
    const char *first = scan.end;
    int digits = take_digits(&scan);
    for (int i = 0; digits >= 1 && digits <= 3 && *first != '0' && i < COUNT_OF(marks); i++)
        for (; take(&scan, marks[i], 0); digits += 3)
            if (take_digits(&scan) != 3) return false;
    if (take(&scan, decimal == '.' ? "." : ",", '.')) digits += take_digits(&scan);
    if (digits == 0) return false;
    if (take(&scan, "e", 'e') || take(&scan, "E", 'e')) {
        take_sign(&scan);
        if (!take_digits(&scan)) return false;
    }
    *scan.end = '\0';
    if (value && scan.text.size == 0) *value = strtod(plain, NULL);
    return scan.text.size == 0;
}
