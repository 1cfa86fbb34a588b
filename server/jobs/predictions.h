/* The result of a job that predicts, as one file.
 *
 *     8 bytes   "fitdpred"
 *     4 bytes   the version, little-endian
 *     4 bytes   the size of the description, little-endian
 *     a DownloadPredictionsResponse without a chunk
 *     outputs   in its order, each row-major and little-endian, with nothing between them
 *
 * Any thread may call, and waits for the disk. */
#ifndef SERVER_JOBS_PREDICTIONS_H
#define SERVER_JOBS_PREDICTIONS_H

#include "server/jobs/recipe.h"

/* Writes a finished job's outputs. The caller destroys the draft, whatever the outcome. */
MUST_CHECK Status predictions_draft(Job *job, const Files *files, Draft **draft);

typedef struct {
    Columns outputs; /* only their bytes may be read, since they are not aligned */
    OutputNames names;
    /* Private: */
    Arena arena;
    Mapping mapping;
} PredictionsFile;

/* The caller closes it, whatever the outcome. It stays readable even if the file is deleted. */
MUST_CHECK Status predictions_file_open(const char *path, PredictionsFile **file);
void predictions_file_close(PredictionsFile *file);

#endif
