#include "engine/runtime/profile.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SPANS = 1 << 16, NAME_BYTES = 100, NAME_COLUMNS = 32, NAMED_IN_LOG = 3 };

typedef struct {
    const Launch *launch;
    double began, ended;
    bool ends_step;
} Span;

struct Profile {
    int64_t first_step, steps;
    int count, whole; /* spans, and those of whole steps */
    bool full;
    Span spans[MAX_SPANS];
};

Status profile_create(int64_t first_step, Profile **profile) {
    *profile = calloc(1, sizeof **profile);
    if (*profile) (*profile)->first_step = first_step;
    return allocated(*profile);
}

void profile_destroy(Profile *profile) {
    free(profile);
}

void profile_add(Profile *p, const Launch *launch, double began, double ended, bool ends_step) {
    p->full = p->count == MAX_SPANS;
    if (p->full) return;
    p->spans[p->count++] = (Span){launch, began, ended, ends_step};
    p->steps += ends_step;
    if (ends_step) p->whole = p->count;
}

static const char *layer_of(const Span *span) {
    return *span->launch->scope ? span->launch->scope : "data";
}

static const char *op_of(const Span *span) {
    return span->launch->runs ? op_name(span->launch->kernel->spec.kind) : "pack";
}

/* The trace */

/* Takes `details` over. */
static bool print_event(FILE *out, const char *name, const char *category, double began,
                        double ended, json_t *details) {
    json_t *event =
        json_pack("{ss ss ss si si sf sf so}", "name", name, "cat", category, "ph", "X", "pid", 1,
                  "tid", 1, "ts", began * 1e6, "dur", (ended - began) * 1e6, "args", details);
    fputs(",\n", out);
    const int failure = json_dumpf(event, out, JSON_COMPACT | JSON_REAL_PRECISION(12));
    json_decref(event);
    return !failure;
}

/* Every event has its layer's name, so a long one is cut, between two characters. */
static json_t *details_of(const Span *span) {
    const char *layer = layer_of(span);
    size_t length = strnlen(layer, NAME_BYTES);
    while (length && (layer[length] & 0xc0) == 0x80) length--;
    return json_pack("{ss% ss}", "layer", layer, length, "kernel",
                     span->launch->kernel->impl->name);
}

static bool print_trace(const Profile *p, FILE *out) {
    const double zero = p->spans[0].began;
    bool printed = true;
    int64_t step = p->first_step;
    fputs("{\"traceEvents\":[\n"
          "{\"name\":\"process_name\",\"ph\":\"M\",\"pid\":1,\"args\":{\"name\":\"fitd\"}}",
          out);
    for (const Span *first = p->spans, *last; first < p->spans + p->whole; first = last + 1) {
        for (last = first; !last->ends_step;) last++;
        char name[32];
        snprintf(name, sizeof name, "step %" PRId64, step++);
        printed &=
            print_event(out, name, "step", first->began - zero, last->ended - zero, json_object());
        for (const Span *s = first; s <= last; s++)
            printed &=
                print_event(out, op_of(s), "op", s->began - zero, s->ended - zero, details_of(s));
    }
    fputs("\n]}\n", out);
    return printed;
}

/* The table */

typedef struct {
    const char *layer, *op; /* once rows are joined, the layer's slowest kind of op */
    double seconds, op_seconds;
    int launches;
} Row;

static int by_names(const void *a, const void *b) {
    const Row *first = a, *second = b;
    const int order = strcmp(first->layer, second->layer);
    return order ? order : strcmp(first->op, second->op);
}

static int by_time(const void *a, const void *b) {
    const Row *first = a, *second = b;
    const int order = (first->seconds < second->seconds) - (first->seconds > second->seconds);
    return order ? order : by_names(a, b);
}

/* Fills a row for each layer, and gives their number. `rows` has room for one for each span. */
static int sum_by_layer(const Profile *p, Row *rows) {
    for (int i = 0; i < p->whole; i++) {
        const Span *span = &p->spans[i];
        rows[i] = (Row){layer_of(span), op_of(span), span->ended - span->began, 0, 1};
    }
    qsort(rows, (size_t)p->whole, sizeof *rows, by_names);
    int count = 0;
    for (int i = 0, end; i < p->whole; i = end) {
        Row kind = rows[i];
        for (end = i + 1; end < p->whole && by_names(&kind, &rows[end]) == 0; end++)
            kind.seconds += rows[end].seconds;
        if (!count || strcmp(rows[count - 1].layer, kind.layer) != 0)
            rows[count++] = (Row){.layer = kind.layer, .op = kind.op};
        Row *row = &rows[count - 1];
        row->seconds += kind.seconds;
        row->launches += end - i;
        if (kind.seconds <= row->op_seconds) continue;
        row->op = kind.op;
        row->op_seconds = kind.seconds;
    }
    qsort(rows, (size_t)count, sizeof *rows, by_time);
    return count;
}

/* The file is read on terminals, so a name's controls and all that is not ASCII become `?`. */
static void print_row(FILE *out, Row row, double steps, double total) {
    int columns = 0;
    for (const char *c = row.layer; *c; c++, columns++)
        fputc(*c >= ' ' && *c <= '~' ? *c : '?', out);
    fprintf(out, "%*s %10.4f %5.1f%% %9.4g  %s\n",
            columns < NAME_COLUMNS ? NAME_COLUMNS - columns : 0, "", row.seconds / steps * 1e3,
            100 * row.seconds / total, row.launches / steps, row.op);
}

/* Prints the table, a zero byte, and the line for the log. */
static bool print_layers(const Profile *p, FILE *out) {
    Row *rows = calloc((size_t)p->whole, sizeof *rows), all = {"total", "", 0, 0, p->whole};
    if (!rows) return false;
    const int count = sum_by_layer(p, rows);
    const double steps = (double)p->steps;
    for (int i = 0; i < count; i++) all.seconds += rows[i].seconds;
    fprintf(out, "%-*s %10s %6s %9s  %s\n", NAME_COLUMNS, "LAYER", "MS/STEP", "SHARE", "OPS/STEP",
            "SLOWEST");
    for (int i = 0; i < count; i++) print_row(out, rows[i], steps, all.seconds);
    print_row(out, all, steps, all.seconds);

    fprintf(out, "%cprofiled steps %" PRId64 " to %" PRId64 "%s: %.3g ms a step, most in", 0,
            p->first_step, p->first_step + p->steps - 1, p->full ? ", all that fit" : "",
            all.seconds / steps * 1e3);
    for (int i = 0; i < count && i < NAMED_IN_LOG; i++)
        fprintf(out, "%s %s (%.0f%%)", i ? "," : "", rows[i].layer,
                100 * rows[i].seconds / all.seconds);
    free(rows);
    return true;
}

static const char *printed(const Profile *p, bool (*print)(const Profile *, FILE *), Arena *arena) {
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out) return NULL;
    const bool whole = print(p, out) && !ferror(out);
    const char *copy = fclose(out) == 0 && whole ? arena_copy(arena, text, size + 1) : NULL;
    free(text);
    return copy;
}

Status profile_report(const Profile *profile, Arena *arena, ProfileReport *report) {
    *report = (ProfileReport){.line = "no whole step fits in a profile"};
    if (!profile->steps) return OK;
    report->trace = printed(profile, print_trace, arena);
    report->layers = printed(profile, print_layers, arena);
    if (!report->trace || !report->layers) return status_out_of_memory();
    report->line = report->layers + strlen(report->layers) + 1;
    return OK;
}
