/* DATA on a command line: a stored dataset, or arrays in .npy and .npz files. Arrays are streamed
 * to the server, never held in memory. */
#ifndef CLIENTS_CLI_DATA_H
#define CLIENTS_CLI_DATA_H

#include <zip.h>

#include "clients/cli/fitctl.h"
#include "clients/cli/npy.h"

typedef struct {
    const char *label; /* for messages; NULL if there is no such array */
    FILE *file;        /* either this */
    zip_file_t *member;
    NpyHeader header;
} Array;

/* A zeroed one is closed, and holds nothing. */
typedef struct {
    const char *id; /* once it is on the server */
    zip_t *zip;
    Array x, y;
} Data;

/* Which arrays of a .npz to take, where it has a part for training and one for testing. */
typedef enum {
    PART_TRAINING,  /* x or x_train */
    PART_HELD_OUT,  /* x_test, if there is one beside those; else nothing */
    PART_TESTING,   /* x, x_test or x_train */
    PART_PREDICTING /* the same with no targets */
} Part;

/* Reads headers only. `y` may be NULL. Whether or not this succeeds, the caller closes `data`. */
MUST_CHECK Status data_open(Session *session, const char *name, const char *y, Part part,
                            Data *data);

/* Sets `data->id`, unless it has one already or holds nothing. */
MUST_CHECK Status data_upload(Session *session, Data *data, uint32_t flags);

void data_close(Data *data);

/* Whether `path` is a .npy or .npz file, by its content. */
bool data_is_file(const char *path);

/* Whether `name` stands for a file, present or not, and not for an id. */
bool names_file(const char *name);

#endif
