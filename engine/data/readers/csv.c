#include "engine/data/readers/csv.h"

enum { SAMPLE_RECORDS = 100, SAMPLE_BYTES = 1 << 20 };

/* Where several fit equally well, the first wins: commas also stand in numbers and in text. */
static const char delimiters[] = "\t;|,";

static bool ends_cell(const Csv *csv, uint8_t c) {
    return c == (uint8_t)csv->delimiter || c == '\n' || c == '\r';
}

static bool ends_line(Bytes text, int64_t at) {
    return text.data[at] == '\n' || (text.data[at] == '\r' && !BYTES_HAVE(text, at + 1, "\n"));
}

static int64_t skip_spaces(const Csv *csv, int64_t at) {
    const Bytes text = csv->place.rest;
    while (at < text.size && (text.data[at] == ' ' || text.data[at] == '\t') &&
           !ends_cell(csv, text.data[at]))
        at++;
    return at;
}

/* False if the quote at `open` is not closed at the end of a cell. */
static bool take_quoted(Csv *csv, int64_t open, Cell *cell) {
    const Bytes text = csv->place.rest;
    int64_t at = open + 1, lines = 0;
    for (; at < text.size && (text.data[at] != '"' || BYTES_HAVE(text, at + 1, "\"")); at++) {
        lines += ends_line(text, at);
        at += text.data[at] == '"';
    }
    if (at == text.size) return false;
    const int64_t end = skip_spaces(csv, at + 1);
    if (end < text.size && !ends_cell(csv, text.data[end])) return false;
    cell->text = (Bytes){text.data + open + 1, at - open - 1};
    csv->place = (CsvPlace){bytes_from(text, end), csv->place.line + lines};
    return true;
}

/* Stops at what ends the cell. */
static Cell take_cell(Csv *csv) {
    const Bytes text = csv->place.rest;
    Cell cell = {.line = csv->place.line};
    int64_t at = skip_spaces(csv, 0);
    const bool opens = BYTES_HAVE(text, at, "\"");
    cell.quoted = opens && take_quoted(csv, at, &cell);
    cell.stray_quote = opens && !cell.quoted;
    if (!cell.quoted) {
        while (at < text.size && !ends_cell(csv, text.data[at])) at++;
        cell.text = (Bytes){text.data, at};
        csv->place.rest = bytes_from(text, at);
    }
    cell.text = text_trim(cell.text);
    return cell;
}

static Status take_record(Csv *csv) {
    CsvPlace *place = &csv->place;
    const int64_t before = place->rest.size;
    csv->count = 0;
    for (int64_t column = 0;; column++) {
        const Cell cell = take_cell(csv);
        if (cell.text.size > 0 && column >= MAX_NAMES)
            return status_new(STATUS_RESOURCE_EXHAUSTED,
                              "line %" PRId64 " has more columns than the limit of %d", cell.line,
                              MAX_NAMES);
        if (column < MAX_NAMES) csv->cells[column] = cell;
        if (cell.text.size > 0) csv->count = (int)column + 1;
        if (place->rest.size == 0) break;
        const bool more = place->rest.data[0] == (uint8_t)csv->delimiter;
        place->rest = bytes_from(place->rest, BYTES_HAVE(place->rest, 0, "\r\n") ? 2 : 1);
        if (more) continue;
        place->line++;
        break;
    }
    return import_advance(csv->import, before - place->rest.size);
}

/* A comment, or the fence around a table that was copied from Markdown. */
static bool is_remark(const Csv *csv) {
    const Bytes text = csv->cells[0].text;
    return csv->count == 1 && !csv->cells[0].quoted &&
           (BYTES_HAVE(text, 0, "# ") || BYTES_HAVE(text, 0, "```"));
}

Status csv_next(Csv *csv) {
    Status status = OK;
    for (csv->count = 0; !status && csv->count == 0 && csv->place.rest.size > 0;) {
        status = take_record(csv);
        if (is_remark(csv)) csv->count = 0;
    }
    return status;
}

Word cell_word(const Cell *cell) {
    Word word = text_to_word(cell->text);
    char *end = word.text;
    for (const char *c = word.text; *c; c++) {
        c += (cell->quoted && c[0] == '"' && c[1] == '"') || (c[0] == '\r' && c[1] == '\n');
        *end++ = *c;
    }
    *end = '\0';
    word_compose(&word);
    return word;
}

Status cell_write(const Cell *cell, Spool *spool) {
    Status status = OK;
    Bytes text = cell->text;
    int64_t quotes = 0;
    for (int64_t i = 0; cell->quoted && i < text.size; i++) quotes += text.data[i] == '"';
    TRY(spool_begin_string(spool, text.size - quotes / 2));
    for (; quotes > 0; quotes -= 2) {
        const uint8_t *quote = memchr(text.data, '"', (size_t)text.size);
        TRY(spool_write(spool, text.data, quote + 1 - text.data));
        text = bytes_from(text, quote + 2 - text.data);
    }
    TRY(spool_write(spool, text.data, text.size));
done:
    return status;
}

/* How well a delimiter suits the start of the text, and where the table would begin. */
typedef struct {
    char delimiter;
    CsvPlace start;
    int named;  /* cells of the widest record that has the known name, or 0 */
    int steady; /* records of the usual width, if that is more than one cell */
} Fit;

static bool has_name(const Csv *csv, const Word *key) {
    for (int i = 0; i < csv->count; i++)
        if (strcmp(word_key(cell_word(&csv->cells[i]).text).text, key->text) == 0) return true;
    return false;
}

static Status try_delimiter(Csv csv, const char *known, Fit *fit) {
    Status status = OK;
    const int64_t size = csv.place.rest.size;
    const Word key = word_key(known ? known : "");
    CsvPlace starts[SAMPLE_RECORDS];
    int widths[SAMPLE_RECORDS], count = 0, usual = 0, most = 0;
    *fit = (Fit){csv.delimiter, csv.place, 0, 0};
    for (; count < SAMPLE_RECORDS && size - csv.place.rest.size < SAMPLE_BYTES; count++) {
        starts[count] = csv.place;
        TRY(csv_next(&csv));
        if (csv.count == 0) break;
        widths[count] = csv.count;
        if (known && csv.count > fit->named && has_name(&csv, &key))
            *fit = (Fit){csv.delimiter, starts[count], csv.count, 0};
    }
    for (int i = 0; i < count; i++) {
        int same = 0;
        for (int k = 0; k < count; k++) same += widths[k] == widths[i];
        if (same < most || (same == most && widths[i] <= usual)) continue;
        most = same;
        usual = widths[i];
    }
    for (int i = count - 1; i >= 0 && !fit->named; i--)
        if (widths[i] >= usual) fit->start = starts[i];
    fit->steady = usual > 1 ? most : 0;
done:
    return status;
}

Status csv_open(Import *import, Bytes file, const char *known, Csv *csv) {
    Status status = OK;
    const ReadOptions *options = &import->spec.options;
    *csv = (Csv){import, .place.line = 1, .cells = ARENA_NEW(&import->arena, Cell, MAX_NAMES)};
    TRY(allocated(csv->cells));
    TRY(text_decode(import, file, &csv->place.rest));

    const char *candidates = options->delimiter ? options->delimiter : delimiters;
    size_t count = strlen(candidates);
    const Bytes text = csv->place.rest;
    if (BYTES_HAVE(text, 0, "sep=") && text.size > 5 && strchr("\r\n", text.data[5])) {
        if (!options->delimiter) candidates = (const char *)text.data + 4; /* Excel's hint */
        count = 1;
        csv->place.rest = bytes_from(text, 5);
    }
    Fit best = {0}, fit;
    for (size_t i = 0; i < count; i++) {
        csv->delimiter = candidates[i];
        TRY(try_delimiter(*csv, options->no_header ? NULL : known, &fit));
        if (i == 0 || fit.named > best.named || (!best.named && fit.steady > best.steady))
            best = fit;
    }
    csv->delimiter = best.delimiter;
    /* With no names to go by, a short first row cannot be told from a title, and must not be lost.
     */
    if (!options->no_header) csv->place = best.start;
done:
    return status;
}
