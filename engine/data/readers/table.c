/* A table as a dataset: its features as one float32 matrix, or as a tensor each if they are split
 * or some are text, and its targets as numbers or classes.
 *
 * The rows are read twice. The first time finds what only the whole file can tell: its decimal
 * mark, and whether its target is text. Whatever is open to doubt is an error with its place. */
#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "common/text.h"
#include "engine/data/readers/csv.h"

enum { SAMPLE_ROWS = 1000 };

/* A cell and its column, remembered for a message. Its line is 0 if there is none. */
typedef struct {
    Cell cell;
    int column;
} Sighting;

typedef struct {
    Import *import;
    Csv csv;
    CsvPlace first_row;
    Names names;  /* of all columns; "" where there is none */
    int *columns; /* the features, then the targets */
    int features, targets;
    bool chosen;    /* the features were named */
    Names classes;  /* given at first, or else found */
    json_t *labels; /* from each label to its first line, and later to its class */
    char decimal;
    bool *is_text; /* of each feature */
    bool split;

    /* What the first reading finds: */
    int64_t rows;
    Sighting point, comma, either; /* the first number that only this mark suits, or both */
    Sighting number, text;         /* the first target of each kind */
    bool fractions;                /* a target is no int32 */
} Table;

static const char *const missing_words[] = {"na", "n/a", "nan", "null", "#n/a", "<na>", "?", "-"};
static const char *const total_words[] = {"total", "totals", "grand total"};

static bool is_word(Bytes text, const char *word) {
    return text.size == (int64_t)strlen(word) &&
           strncasecmp((const char *)text.data, word, (size_t)text.size) == 0;
}

static bool is_among(Bytes text, const char *const *words, int count) {
    for (int i = 0; i < count; i++)
        if (is_word(text, words[i])) return true;
    return false;
}

static Status at(const Table *t, Sighting place, Status status) {
    const char *name = place.column < t->names.count ? t->names.items[place.column] : "";
    if (!*name || t->import->spec.options.no_header)
        return status_context(status, "line %" PRId64 ", column %d", place.cell.line,
                              place.column + 1);
    return status_context(status, "line %" PRId64 ", column %d (\"%.60s\")", place.cell.line,
                          place.column + 1, name);
}

#define FAIL(t, place, ...) at(t, place, INVALID(__VA_ARGS__))
#define SHOWN(place) cell_word(&(place).cell).text

static Sighting cell_at(const Table *t, int column) {
    const Csv *csv = &t->csv;
    const Cell absent = {.text.data = (const uint8_t *)"", .line = csv->cells[csv->count - 1].line};
    return (Sighting){column < csv->count ? csv->cells[column] : absent, column};
}

/* Columns */

static bool is_number(Bytes text) {
    return text_to_number(text, '.', NULL) || text_to_number(text, ',', NULL);
}

static Status read_names(Table *t, bool expected) {
    Status status = OK;
    Csv *csv = &t->csv;
    const bool numbered = t->import->spec.options.no_header;
    t->first_row = csv->place;
    TRY(csv_next(csv));
    if (csv->count == 0) return INVALID("the file is empty");
    if (!numbered) t->first_row = csv->place;
    const char **names = ARENA_NEW(&t->import->arena, const char *, csv->count);
    TRY(allocated((const void *)names));
    int numbers = 0;
    for (int i = 0; i < csv->count; i++) {
        names[i] = numbered ? arena_printf(&t->import->arena, "%d", i + 1)
                            : arena_printf(&t->import->arena, "%s", cell_word(&csv->cells[i]).text);
        TRY(allocated(names[i]));
        numbers += is_number(csv->cells[i].text);
    }
    t->names = (Names){names, csv->count};
    if (!numbered && !expected && 2 * numbers > csv->count)
        return INVALID("line %" PRId64 " has numbers where the column names should be; if the "
                       "table has none, set no_header",
                       csv->cells[0].line);
done:
    return status;
}

/* An object from each name, or from its key, to its column, or to -1 if several have it. */
static json_t *index_columns(Names names, bool by_key) {
    json_t *index = json_object();
    for (int i = 0; i < names.count; i++) {
        const Word key = word_key(names.items[i]);
        const char *name = by_key ? key.text : names.items[i];
        json_t *column = json_integer(json_object_get(index, name) ? -1 : i);
        if (json_object_set_new_nocheck(index, name, column) == 0) continue;
        json_decref(index);
        return NULL;
    }
    return index;
}

static Status find_columns(const Table *t, Names wanted, int *columns) {
    Status status = OK;
    json_t *exact = index_columns(t->names, false), *loose = index_columns(t->names, true);
    if (!exact || !loose) TRY(status_out_of_memory());
    for (int i = 0; i < wanted.count; i++) {
        const json_t *found = json_object_get(exact, wanted.items[i]);
        if (!found) found = json_object_get(loose, word_key(wanted.items[i]).text);
        columns[i] = (int)json_integer_value(found);
        if (!found || columns[i] < 0)
            TRY(INVALID("there is %s column named \"%s\"; the columns are %s",
                        found ? "more than one" : "no", wanted.items[i],
                        names_text(t->names).text));
    }
done:
    json_decref(exact);
    json_decref(loose);
    return status;
}

static Status choose_columns(Table *t, Names features, Names target) {
    Status status = OK;
    Import *import = t->import;
    int *targets = ARENA_NEW(&import->arena, int, target.count);
    bool *taken = ARENA_NEW(&import->arena, bool, t->names.count);
    t->columns = ARENA_NEW(&import->arena, int, t->names.count + features.count + target.count);
    if (!targets || !taken || !t->columns) return status_out_of_memory();
    TRY(find_columns(t, target, targets));
    TRY(find_columns(t, features, t->columns));
    t->chosen = features.count > 0;
    t->features = features.count;
    for (int i = 0; i < target.count + features.count; i++) {
        const int column = i < target.count ? targets[i] : t->columns[i - target.count];
        if (taken[column])
            return INVALID("column \"%s\" is named twice in features and target",
                           t->names.items[column]);
        taken[column] = true;
    }
    for (int i = 0; !t->chosen && i < t->names.count; i++)
        if (!taken[i] && *t->names.items[i]) t->columns[t->features++] = i;
    if (!t->chosen && !*t->names.items[0])
        TRY(import_skip(import, "column 1", "it has no name, so it is taken for an index"));
    if (t->features == 0) return INVALID("the table has no column but its target");
    t->targets = import->spec.options.inputs_only ? 0 : target.count;
    memcpy(t->columns + t->features, targets, (size_t)t->targets * sizeof *targets);
done:
    return status;
}

/* Text */

static bool is_missing(Bytes text) {
    return text.size == 0 || is_among(text, missing_words, COUNT_OF(missing_words));
}

static bool is_truth(Bytes text) {
    return is_word(text, "true") || is_word(text, "false");
}

/* By majority, so that a slip among numbers is an error with its place. */
static Status guess_text(Table *t) {
    Status status = OK;
    int *votes = ARENA_NEW(&t->import->arena, int, t->features);
    TRY(allocated(votes));
    t->csv.place = t->first_row;
    for (int row = 0; row < SAMPLE_ROWS; row++) {
        TRY(csv_next(&t->csv));
        for (int i = 0; t->csv.count > 0 && i < t->features; i++) {
            const Bytes text = cell_at(t, t->columns[i]).cell.text;
            if (!is_missing(text)) votes[i] += is_number(text) || is_truth(text) ? -1 : 1;
        }
    }
    for (int i = 0; i < t->features; i++) t->is_text[i] = votes[i] > 0;
done:
    return status;
}

/* Gives the first of the names that is no feature, or NULL. */
static const char *mark_text(Table *t, Names names) {
    const char *stray = NULL;
    for (int k = names.count - 1; k >= 0; k--) {
        const Word key = word_key(names.items[k]);
        int i = 0;
        while (i < t->features &&
               strcmp(word_key(t->names.items[t->columns[i]]).text, key.text) != 0)
            i++;
        if (i < t->features)
            t->is_text[i] = true;
        else
            stray = names.items[k];
    }
    return stray;
}

/* Where the features are those of other data, so are their types. */
static Status choose_text(Table *t, bool like_other) {
    Status status = OK;
    const ReadOptions *options = &t->import->spec.options, *like = &t->import->spec.like;
    const bool few = t->features < DATASET_MAX_TENSORS;
    TRY(allocated(t->is_text = ARENA_NEW(&t->import->arena, bool, t->features)));
    t->split = options->split_features || options->text_features.count || like->split_features;
    if (t->split && (!few || options->text_features.count + like->text_features.count >
                                 2 * DATASET_MAX_TENSORS))
        return INVALID("a table that has text or is split must have under %d features",
                       DATASET_MAX_TENSORS);
    if (!like_other && few) TRY(guess_text(t));
    mark_text(t, like->text_features);
    const char *stray = mark_text(t, options->text_features);
    if (stray) return INVALID("text_features has \"%s\", which is not one of the features", stray);
    for (int i = 0; i < t->features; i++) t->split |= t->is_text[i];
done:
    return status;
}

/* The first reading */

static void sight(Sighting *first, Sighting place) {
    if (!first->cell.line) *first = place;
}

/* False if the cell is no number. */
static bool survey_number(Table *t, Sighting place) {
    const Bytes text = place.cell.text;
    const bool point = text_to_number(text, '.', NULL);
    if (!memchr(text.data, ',', (size_t)text.size) &&
        (t->point.cell.line || !memchr(text.data, '.', (size_t)text.size)) && point)
        return true;
    const bool comma = text_to_number(text, ',', NULL);
    if (point != comma) sight(point ? &t->point : &t->comma, place);
    /* 1.234 is open to doubt only where semicolons hint at decimal commas. */
    if (point && comma && (t->csv.delimiter == ';' || memchr(text.data, ',', (size_t)text.size)))
        sight(&t->either, place);
    return point || comma;
}

static Status survey_label(Table *t, Sighting place) {
    if (place.cell.text.size > MAX_NAME_BYTES)
        return FAIL(t, place, "the label is longer than the limit of %d bytes", MAX_NAME_BYTES);
    const Word label = cell_word(&place.cell);
    if (json_object_get(t->labels, label.text)) return OK;
    if (t->classes.count)
        return FAIL(t, place, "\"%.60s\" is not one of the classes, which are %s", label.text,
                    names_text(t->classes).text);
    if (json_object_size(t->labels) == MAX_NAMES)
        return FAIL(t, place, "there are more classes than the limit of %d", MAX_NAMES);
    if (json_object_set_new_nocheck(t->labels, label.text, json_integer(place.cell.line)) != 0)
        return status_out_of_memory();
    return OK;
}

static Status survey_cell(Table *t, Sighting place, bool is_target, bool is_text) {
    const Bytes text = place.cell.text;
    if (place.cell.stray_quote) return FAIL(t, place, "a quote is not closed at the cell's end");
    if (is_text) return OK;
    if (text.size == 0) return FAIL(t, place, "the value is missing");
    if (is_target && t->classes.count) return survey_label(t, place);
    if (survey_number(t, place)) {
        if (is_target) sight(&t->number, place);
        return OK;
    }
    const bool may_be_label = is_target && t->targets == 1;
    if (is_missing(text))
        return FAIL(t, place, "the value is missing (\"%.60s\")%s", SHOWN(place),
                    may_be_label ? "; if that is a class, list the classes in class_names" : "");
    if (may_be_label) {
        sight(&t->text, place);
        return survey_label(t, place);
    }
    if (is_truth(text)) return OK;
    const bool may_be_text = !is_target && !t->import->spec.like.features.count;
    return FAIL(t, place, "\"%.60s\" is not a number%s", SHOWN(place),
                may_be_text ? "; if the column is text, name it in text_features" : "");
}

static Status survey_row(Table *t) {
    Status status = OK;
    const Csv *csv = &t->csv;
    for (int i = t->chosen ? t->names.count : 1; i < csv->count; i++)
        if (csv->cells[i].text.size > 0 && (i >= t->names.count || !*t->names.items[i]))
            return FAIL(t, cell_at(t, i), "\"%.60s\" is in a column that has no name",
                        cell_word(&csv->cells[i]).text);
    for (int i = 0; i < t->features + t->targets; i++)
        TRY(survey_cell(t, cell_at(t, t->columns[i]), i >= t->features,
                        i < t->features && t->is_text[i]));
done:
    return status;
}

static Status survey(Table *t) {
    Status status = OK;
    Sighting last = {0};
    int totals = 0;
    for (t->csv.place = t->first_row;; t->rows++) {
        TRY(csv_next(&t->csv));
        if (t->csv.count == 0) break;
        TRY(survey_row(t));
        last = cell_at(t, 0);
        totals += is_among(last.cell.text, total_words, COUNT_OF(total_words));
    }
    if (t->rows == 0) return INVALID("the table has column names but no rows");
    if (totals == 1 && is_among(last.cell.text, total_words, COUNT_OF(total_words)))
        return FAIL(t, last, "the last row seems to hold totals; remove it");
    if (t->number.cell.line && t->text.cell.line)
        return FAIL(t, t->text,
                    "\"%.60s\" is not a number, but line %" PRId64 " has the number %.60s; if "
                    "both are classes, list the classes in class_names",
                    SHOWN(t->text), t->number.cell.line, SHOWN(t->number));
done:
    return status;
}

static Status choose_decimal_mark(Table *t) {
    const char *given = t->import->spec.options.decimal;
    const bool point = t->point.cell.line, comma = t->comma.cell.line;
    t->decimal = (char)(given ? *given : comma ? ',' : '.');
    if (given) return OK;
    if (point && comma) {
        const bool point_first = t->point.cell.text.data < t->comma.cell.text.data;
        const Sighting first = point_first ? t->point : t->comma;
        const Sighting second = point_first ? t->comma : t->point;
        return FAIL(t, second, "\"%.60s\" has another decimal mark than \"%.60s\" in line %" PRId64,
                    SHOWN(second), SHOWN(first), first.cell.line);
    }
    if (point || comma || !t->either.cell.line) return OK;
    return FAIL(t, t->either,
                "\"%.60s\" is ambiguous, with a decimal mark or one between thousands; set decimal "
                "to \".\" or \",\"",
                SHOWN(t->either));
}

/* "Cat" beside "cat" is more often a slip than a class. Single letters are another matter. */
static Status check_labels_differ(const Table *t) {
    Status status = OK;
    json_t *keys = json_object(), *line;
    const char *label;
    TRY(allocated(keys));
    json_object_foreach(t->labels, label, line) {
        const Word key = word_key(label);
        const char *other = json_string_value(json_object_get(keys, key.text));
        const Sighting place = {{.line = json_integer_value(line)}, t->columns[t->features]};
        if (other && strlen(key.text) > 2)
            TRY(FAIL(t, place,
                     "\"%.60s\" is nearly \"%.60s\" of line %lld; spell them alike, or list both "
                     "in class_names",
                     label, other, json_integer_value(json_object_get(t->labels, other))));
        if (json_object_set_new_nocheck(keys, key.text, json_string_nocheck(label)) != 0)
            TRY(status_out_of_memory());
    }
done:
    json_decref(keys);
    return status;
}

static Status number_classes(Table *t) {
    Status status = OK;
    const char **names = ARENA_NEW(&t->import->arena, const char *, json_object_size(t->labels));
    const char *label;
    json_t *line;
    TRY(allocated((const void *)names));
    TRY(check_labels_differ(t));
    t->classes = (Names){names, 0};
    json_object_foreach(t->labels, label, line)
        TRY(allocated(names[t->classes.count++] = arena_printf(&t->import->arena, "%s", label)));
    qsort((void *)names, (size_t)t->classes.count, sizeof *names, compare_texts);
    for (int i = 0; i < t->classes.count; i++)
        json_integer_set(json_object_get(t->labels, names[i]), i);
done:
    return status;
}

/* The second reading */

static Status read_number(const Table *t, int column, double *value) {
    const Sighting place = cell_at(t, column);
    const Bytes text = place.cell.text;
    *value = is_word(text, "true");
    if (!text_to_number(text, t->decimal, value) && !*value && !is_word(text, "false"))
        return FAIL(t, place, "\"%.60s\" is not a number with the decimal mark \"%c\"",
                    SHOWN(place), t->decimal);
    if (isinf((float)*value)) return FAIL(t, place, "%.60s is too large for float32", SHOWN(place));
    return OK;
}

/* Split features are written as `import_rows` takes them, with numbers as doubles. */
static Status convert_features(const Table *t, float *row, Spool *x) {
    Status status = OK;
    double value = 0;
    for (int i = 0; i < t->features; i++) {
        if (t->is_text[i]) {
            const Sighting place = cell_at(t, t->columns[i]);
            TRY(cell_write(&place.cell, x));
            continue;
        }
        TRY(read_number(t, t->columns[i], &value));
        row[i] = (float)value;
        if (t->split) TRY(spool_write(x, &value, sizeof value));
    }
    if (!t->split) TRY(spool_write(x, row, t->features * (int64_t)sizeof *row));
done:
    return status;
}

/* Makes a column of doubles int32 if that loses nothing. Steps take ids as they are stored. */
static Status narrow(Import *import, HostTensor *column) {
    Status status = OK;
    const double *values = column->data;
    Spool *spool;
    Bytes bytes = {0};
    for (int64_t i = 0; i < column->shape.dims[0]; i++) {
        if (values[i] != floor(values[i]) || fabs(values[i]) > INT32_MAX) return OK;
        TRY(import_advance(import, sizeof *values));
    }
    TRY(spool_create(import, &spool));
    for (int64_t i = 0; i < column->shape.dims[0]; i++)
        TRY(spool_write(spool, &(int32_t){(int32_t)values[i]}, sizeof(int32_t)));
    TRY(spool_finish(spool, &bytes));
    *column = (HostTensor){column->name, DTYPE_I32, column->shape, (void *)bytes.data};
done:
    return status;
}

static Status add_features(const Table *t, Bytes rows, Dataset *dataset) {
    Status status = OK;
    Import *import = t->import;
    if (!t->split)
        return import_add(import, &dataset->x, DTYPE_F32, SHAPE(t->rows, t->features), rows.data);
    HostTensor *x = ARENA_NEW(&import->arena, HostTensor, t->features);
    TRY(allocated(x));
    for (int i = 0; i < t->features; i++)
        x[i] = (HostTensor){import->origin.options.features.items[i],
                            t->is_text[i] ? DTYPE_STRING : DTYPE_F64, SHAPE(1, 1), NULL};
    dataset->x = (Columns){x, t->features};
    TRY(import_rows(import, dataset, rows));
    for (int i = 0; i < t->features; i++)
        if (!t->is_text[i]) TRY(narrow(import, &x[i]));
done:
    return status;
}

/* They are written as both types, since the last row may decide between them. */
static Status convert_targets(Table *t, Spool *reals, Spool *wholes) {
    Status status = OK;
    double value;
    for (int i = t->features; i < t->features + t->targets; i++) {
        const Sighting place = cell_at(t, t->columns[i]);
        if (t->classes.count)
            value = (double)json_integer_value(json_object_get(t->labels, SHOWN(place)));
        else
            TRY(read_number(t, t->columns[i], &value));
        t->fractions |= value != floor(value) || fabs(value) > INT32_MAX;
        TRY(spool_write(reals, &(float){(float)value}, sizeof(float)));
        if (!t->fractions) TRY(spool_write(wholes, &(int32_t){(int32_t)value}, sizeof(int32_t)));
    }
done:
    return status;
}

static Status convert(Table *t, Dataset *dataset) {
    Status status = OK;
    Import *import = t->import;
    Spool *x, *reals, *wholes;
    Bytes bytes = {0};
    float *row = ARENA_NEW(&import->arena, float, t->features);
    TRY(allocated(row));
    TRY(spool_create(import, &x));
    TRY(spool_create(import, &reals));
    TRY(spool_create(import, &wholes));
    t->csv.place = t->first_row;
    for (int64_t i = 0; i < t->rows; i++) {
        TRY(csv_next(&t->csv));
        TRY(convert_features(t, row, x));
        TRY(convert_targets(t, reals, wholes));
    }
    TRY(spool_finish(x, &bytes));
    TRY(add_features(t, bytes, dataset));
    if (t->targets == 0) return OK;
    TRY(spool_finish(t->fractions ? reals : wholes, &bytes));
    TRY(import_add(import, &dataset->y, t->fractions ? DTYPE_F32 : DTYPE_I32,
                   t->targets == 1 ? SHAPE(t->rows) : SHAPE(t->rows, t->targets), bytes.data));
done:
    return status;
}

/* A column keeps the name that it was asked for by, so that untidy files give the same dataset. */
static Status describe(const Table *t, Names features, Names target) {
    ReadOptions *origin = &t->import->origin.options;
    const char **names = ARENA_NEW(&t->import->arena, const char *, t->features);
    const char **texts = ARENA_NEW(&t->import->arena, const char *, t->features);
    int text_count = 0;
    if (!names || !texts) return status_out_of_memory();
    for (int i = 0; i < t->features; i++) {
        names[i] = t->chosen ? features.items[i] : t->names.items[t->columns[i]];
        if (t->is_text[i]) texts[text_count++] = names[i];
    }
    *origin = (ReadOptions){.features = {names, t->features},
                            .text_features = {texts, text_count},
                            .split_features = t->split,
                            .target = {target.items, t->targets},
                            .class_names = t->classes,
                            .no_header = t->import->spec.options.no_header};
    return read_options_check(origin);
}

static Status index_given_classes(Table *t) {
    if (t->classes.count && t->targets != 1)
        return INVALID("class_names needs one column as target");
    for (int i = 0; i < t->classes.count; i++) {
        const char *name = t->classes.items[i];
        Word label = text_to_word((Bytes){(const uint8_t *)name, (int64_t)strlen(name)});
        word_compose(&label);
        if (json_object_set_new_nocheck(t->labels, label.text, json_integer(i)) != 0)
            return status_out_of_memory();
    }
    return OK;
}

Status read_table(Import *import, Bytes file, Dataset *dataset) {
    Status status = OK;
    const ReadOptions *options = &import->spec.options, *like = &import->spec.like;
    Names features = options->features, target = options->target;
    Table t = {.import = import, .classes = options->class_names, .labels = json_object()};
    if (like->features.count && like->no_header == options->no_header) {
        if (!features.count) features = like->features;
        if (!target.count && !options->inputs_only) target = like->target;
        if (!t.classes.count && !options->inputs_only && target.count == 1 &&
            like->target.count == 1 && strcmp(target.items[0], like->target.items[0]) == 0)
            t.classes = like->class_names;
    }
    const char *known = target.count ? target.items[0] : features.count ? features.items[0] : NULL;
    TRY(allocated(t.labels));
    TRY(csv_open(import, file, known, &t.csv));
    TRY(read_names(&t,
                   known && is_number((Bytes){(const uint8_t *)known, (int64_t)strlen(known)})));
    TRY(choose_columns(&t, features, target));
    TRY(choose_text(&t, features.count && !options->features.count));
    TRY(index_given_classes(&t));
    TRY(survey(&t));
    TRY(choose_decimal_mark(&t));
    if (t.text.cell.line) TRY(number_classes(&t));
    TRY(describe(&t, features, target));
    TRY(convert(&t, dataset));
done:
    json_decref(t.labels);
    return status;
}
