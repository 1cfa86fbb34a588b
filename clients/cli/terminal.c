#include "clients/cli/terminal.h"

#include <fcntl.h>
#include <inttypes.h>
#include <langinfo.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

#include "common/checked.h"
#include "common/clock.h"

#define REDRAW_SECONDS 0.05
#define PLAIN_LINE_SECONDS 10.0
#define SEPARATOR " - "

enum { BAR_CELLS = 20, MAX_COLUMNS = 12 };

Terminal terminal_detect(void) {
    setlocale(LC_CTYPE, ""); // NOLINT(concurrency-mt-unsafe): there are no other threads yet
    const char *kind = getenv("TERM");
    return (Terminal){.live = isatty(STDOUT_FILENO) && !(kind && strcmp(kind, "dumb") == 0),
                      .unicode = strcmp(nl_langinfo(CODESET), "UTF-8") == 0,
                      .shown_at = clock_seconds()};
}

Status terminal_use_json(Terminal *terminal) {
    const int kept = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    terminal->json = kept < 0 ? NULL : fdopen(kept, "w");
    terminal->live = false;
    if (terminal->json && freopen("/dev/null", "w", stdout)) return OK;
    return status_from_errno("cannot write to standard output");
}

void terminal_json(Terminal *terminal, json_t *value) {
    if (terminal->json && json_dumpf(value, terminal->json, JSON_ENSURE_ASCII) == 0)
        fputc('\n', terminal->json);
    else if (terminal->json)
        terminal->lost_json = true;
    if (terminal->json) fflush(terminal->json);
    json_decref(value);
}

bool terminal_has_failed(const Terminal *terminal) {
    if (terminal->json) return terminal->lost_json || ferror(terminal->json);
    return fflush(stdout) != 0 || ferror(stdout);
}

/* Marks that change the direction of text count as printable, but can disguise it. */
static bool is_harmless(wchar_t c) {
    return iswprint((wint_t)c) && !(c >= 0x202a && c <= 0x202e) && !(c >= 0x2066 && c <= 0x2069);
}

/* Writes at most `limit` columns of `text`, with \xNN for each byte that a terminal might obey.
 * Returns how many. With no `stream`, it only measures. */
static int put_escaped(FILE *stream, const char *text, size_t size, int limit) {
    int columns = 0;
    for (size_t at = 0, length; at < size; at += length) {
        wchar_t c;
        // NOLINTNEXTLINE(concurrency-mt-unsafe): it is safe with a state of its own
        length = mbrtowc(&c, text + at, size - at, &(mbstate_t){0});
        bool plain = length > 0 && length <= size - at && is_harmless(c);
        int width = plain ? (int)max_i64(wcwidth(c), 0) : 4;
        if (width > limit - columns) break;
        columns += width;
        if (!plain) length = 1;
        if (stream && plain) fwrite(text + at, 1, length, stream);
        if (stream && !plain) fprintf(stream, "\\x%02x", (unsigned char)text[at]);
    }
    return columns;
}

static int width_of(const char *text) {
    return put_escaped(NULL, text, strlen(text), INT32_MAX);
}

void terminal_clear_bar(Terminal *terminal) {
    if (terminal->bar_shown) fputs("\r\033[K", stdout);
    terminal->bar_shown = false;
    fflush(stdout);
}

void terminal_line(Terminal *terminal, FILE *stream, const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&text, format, arguments) < 0) text = NULL;
    va_end(arguments);

    terminal_clear_bar(terminal);
    for (const char *line = text ? text : "out of memory";; line++) {
        size_t length = strcspn(line, "\n");
        put_escaped(stream, line, length, INT32_MAX);
        line += length;
        if (!*line) break;
        fputs("\n  ", stream);
    }
    fputc('\n', stream);
    fflush(stream);
    free(text);
    terminal->shown_at = clock_seconds();
}

static int terminal_columns(void) {
    struct winsize size;
    return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

void terminal_bar(Terminal *terminal, Bar bar) {
    double pause = !terminal->live ? PLAIN_LINE_SECONDS : terminal->bar_shown ? REDRAW_SECONDS : 0;
    if (!(bar.done > 0 && bar.done <= bar.total) || (bar.only_live && !terminal->live) ||
        clock_seconds() - terminal->shown_at < pause)
        return;
    Text counts = {0}, line = {0}, metrics = metrics_text(bar.logs, bar.log_count);
    text_append(&counts, " %*.0f/%.0f%s" SEPARATOR "ETA %s", snprintf(NULL, 0, "%.0f", bar.total),
                bar.done, bar.total, bar.unit ? bar.unit : "",
                duration_text(bar.seconds / bar.done * (bar.total - bar.done)).text);
    if (!terminal->live) {
        terminal_line(terminal, stdout, "%s%s%s", bar.title, counts.text, metrics.text);
        return;
    }

    /* A carriage return cannot get back to the start of a line that has wrapped. The bar shrinks
     * with the terminal, and metrics that do not fit are left off whole. */
    int columns = terminal_columns() - 1;
    int cells = (int)min_i64(BAR_CELLS, columns / 6);
    text_append(&line, "%s ", bar.title);
    for (int i = 0; i < cells; i++) {
        bool full = i < (int)(cells * bar.done / bar.total);
        text_append(&line, "%s", terminal->unicode ? (full ? "━" : "·") : (full ? "=" : "."));
    }
    text_append(&line, "%s", counts.text);
    for (size_t i = 0; i < bar.log_count; i++) {
        Text metric = metrics_text(&bar.logs[i], 1);
        if (width_of(line.text) + width_of(metric.text) > columns) break;
        text_append(&line, "%s", metric.text);
    }
    fputc('\r', stdout);
    put_escaped(stdout, line.text, strlen(line.text), columns);
    fputs("\033[K", stdout);
    fflush(stdout);
    terminal->bar_shown = true;
    terminal->shown_at = clock_seconds();
}

void table_add(Table *table, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = arena_vprintf(&table->arena, format, arguments);
    va_end(arguments);
    char **cell = text ? ARENA_PUSH(&table->arena, table->cells, table->count) : NULL;
    if (cell) *cell = text;
    if (!cell) table->failed = true;
}

Status table_print(Table *table, int columns) {
    int widths[MAX_COLUMNS] = {0};
    for (int i = 0; i < table->count; i++)
        widths[i % columns] = (int)max_i64(widths[i % columns], width_of(table->cells[i]));
    /* A server without tokens has no owners. */
    int owners = -1;
    for (int i = 0; i < table->count && !table->failed; i++) {
        if (i < columns && strcmp(table->cells[i], "OWNER") == 0) owners = i;
        if (i >= columns && i % columns == owners && *table->cells[i]) owners = -1;
    }
    if (owners >= 0) *table->cells[owners] = '\0', widths[owners] = -2;
    for (int i = 0, gap = 0; i < table->count && !table->failed; i++) {
        const char *cell = table->cells[i];
        if (*cell) {
            printf("%*s", gap, "");
            gap = -put_escaped(stdout, cell, strlen(cell), INT32_MAX);
        }
        gap += widths[i % columns] + 2;
        if (i % columns < columns - 1) continue;
        putchar('\n');
        gap = 0;
    }
    arena_clear(&table->arena);
    return table->failed ? status_out_of_memory() : OK;
}

void text_append(Text *text, const char *format, ...) {
    size_t length = strlen(text->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text->text + length, sizeof text->text - length, format, arguments);
    va_end(arguments);
}

Text duration_text(double seconds) {
    Text text = {0};
    double whole = round(seconds);
    if (seconds < 0.9995)
        text_append(&text, "%.3gms", seconds * 1e3);
    else if (seconds < 60)
        text_append(&text, "%.1fs", seconds);
    else if (whole < 3600)
        text_append(&text, "%.0fm%02.0fs", floor(whole / 60), fmod(whole, 60));
    else
        text_append(&text, "%.0fh%02.0fm", floor(whole / 3600), fmod(floor(whole / 60), 60));
    return text;
}

Text size_text(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    Text text = {0};
    double size = (double)bytes;
    int unit = 0;
    for (; size >= 1024 && unit + 1 < COUNT_OF(units); unit++) size /= 1024;
    text_append(&text, "%.*f %s", unit > 0, size, units[unit]);
    return text;
}

Text time_text(double seconds_since_1970) {
    Text text = {0};
    time_t time = fabs(seconds_since_1970) < 1e15 ? (time_t)seconds_since_1970 : 0;
    struct tm local;
    if (localtime_r(&time, &local)) strftime(text.text, sizeof text.text, "%F %T", &local);
    return text;
}

Text metrics_text(const fitd_metric *logs, size_t count) {
    Text text = {0};
    for (size_t i = 0; i < count; i++) {
        double size = fabs(logs[i].value);
        bool fixed = size == 0 || (size >= 1e-3 && size < 1e6);
        text_append(&text, fixed ? SEPARATOR "%s: %.4f" : SEPARATOR "%s: %.4e", logs[i].name,
                    logs[i].value);
    }
    return text;
}

Text tensors_text(const fitd_tensor *tensors, size_t count) {
    Text text = {0};
    for (const fitd_tensor *tensor = tensors; count; tensor++, count--) {
        text_append(&text, "%s%s%s (", tensor->name, *tensor->name ? " " : "",
                    fitd_dtype_name(tensor->dtype));
        for (int i = 0; i < tensor->rank; i++) {
            if (i) text_append(&text, ", ");
            text_append(&text, tensor->shape[i] < 0 ? "None" : "%" PRId64, tensor->shape[i]);
        }
        text_append(&text, "%s)%s", tensor->rank == 1 ? "," : "", count > 1 ? ", " : "");
    }
    return text;
}
