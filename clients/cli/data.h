/* DATA on a command line: a stored dataset, or a file or folder for the server to parse. */
#ifndef CLIENTS_CLI_DATA_H
#define CLIENTS_CLI_DATA_H

#include "clients/cli/fitctl.h"

typedef enum { FOR_TRAINING, FOR_TESTING, FOR_PREDICTING, FOR_AUGMENTING, FOR_KEEPING } DataUse;

/* Finds what is wrong on this machine, before anything is sent. Either may be NULL. */
MUST_CHECK Status data_check(const char *name, const char *y);

/* Finds or uploads it, and says what was left out. Files are read with the session's options: like
 * the dataset `like` if that is not NULL, or else like the session's model. The caller frees the
 * dataset, whatever the outcome. */
MUST_CHECK Status data_resolve(Session *session, const char *name, const char *y, DataUse use,
                               const fitd_dataset *like, fitd_dataset **dataset);

/* Whether it came from a .npz that has a part for testing too. */
bool data_has_test_part(const fitd_dataset *dataset);

/* Whether `path` is a model's file and not data, by its content. */
bool is_model_file(const char *path);

/* Whether any option says how to read files. */
bool has_reading_options(const Session *session);

/* Whether `name` stands for a file, present or not, and not for an id. */
bool names_file(const char *name);

#endif
