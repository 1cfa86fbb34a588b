/* What fitctl shows. Lines, cells and the bar are escaped here, so no caller has to ask where its
 * text came from. */
#ifndef CLIENTS_CLI_TERMINAL_H
#define CLIENTS_CLI_TERMINAL_H

#include <fitd.h>
#include <jansson.h>
#include <stdio.h>

#include "common/arena.h"

typedef struct {
    bool live;       /* standard output is a terminal */
    bool unicode;    /* it shows UTF-8 */
    bool bar_shown;  /* on the current line */
    double shown_at; /* when progress was last shown */
    FILE *json;      /* where JSON goes, with --json */
    bool lost_json;  /* a value could not be made */
} Terminal;

Terminal terminal_detect(void);

/* A command writes its results twice: as text on stdout, and through `terminal_json`. Only one of
 * the two comes out, which is the JSON after this call. */
MUST_CHECK Status terminal_use_json(Terminal *terminal);
/* Prints a value on one line, and takes it over. json.h makes the common ones. */
void terminal_json(Terminal *terminal, json_t *value);
/* Whether any output has been lost. */
bool terminal_has_failed(const Terminal *terminal);

/* A line on standard output or error, in place of the bar. Further lines in it are indented. */
void terminal_line(Terminal *terminal, FILE *stream, const char *format, ...) PRINTF_LIKE(3, 4);

typedef struct {
    const char *title, *unit;
    double done, total;
    double seconds; /* that `done` has taken */
    const fitd_metric *logs;
    size_t log_count;
    bool only_live; /* where standard output holds results, a pipe gets no progress */
} Bar;

/* Redraws the bar on a terminal. A pipe gets a plain line now and then. */
void terminal_bar(Terminal *terminal, Bar bar);
void terminal_clear_bar(Terminal *terminal);

/* Cells are added row by row, and printed in aligned columns. */
typedef struct {
    Arena arena;
    char **cells;
    int count;
    bool failed;
} Table;

void table_add(Table *table, const char *format, ...) PRINTF_LIKE(2, 3);
/* Also releases the cells. A column "OWNER" is left out if it is empty. */
MUST_CHECK Status table_print(Table *table, int columns);

/* For use within one expression: duration_text(s).text. What does not fit is cut. */
typedef struct {
    char text[4096];
} Text;

void text_append(Text *text, const char *format, ...) PRINTF_LIKE(2, 3);
Text duration_text(double seconds);
Text size_text(int64_t bytes);
Text time_text(double seconds_since_1970);
Text metrics_text(const fitd_metric *logs, size_t count); /* each as " - loss: 0.1234" */
Text tensors_text(const fitd_tensor *tensors, size_t count);

#endif
