/* The lines and fields of CSV and its relatives, and where in them a table starts. */
#ifndef ENGINE_DATA_READERS_CSV_H
#define ENGINE_DATA_READERS_CSV_H

#include "engine/data/readers/text.h"

typedef struct {
    Bytes text;   /* trimmed, without its own quotes, and with those inside it still doubled */
    int64_t line; /* from 1 */
    bool quoted, stray_quote;
} Cell;

typedef struct {
    Bytes rest;
    int64_t line;
} CsvPlace;

typedef struct {
    Import *import;
    char delimiter;
    CsvPlace place;
    /* The record that was read last, without the empty cells at its end. */
    Cell *cells;
    int count;
} Csv;

/* Finds the delimiter and the line of column names, and stops before that line. `known` is a name
 * that it should have, or NULL. With the option `no_header` it stops before the first row. */
MUST_CHECK Status csv_open(Import *import, Bytes file, const char *known, Csv *csv);

/* Reads the next record that is not blank. After the last, `count` is 0. */
MUST_CHECK Status csv_next(Csv *csv);

/* A cell's text, with single quotes and composed accents. */
Word cell_word(const Cell *cell);
/* Writes all of it as a packed string, with single quotes. */
MUST_CHECK Status cell_write(const Cell *cell, Spool *spool);

#endif
