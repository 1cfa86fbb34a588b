/* What a job has for TensorBoard, before it is put in any file's format. */
#ifndef ENGINE_TRAIN_CALLBACKS_SUMMARY_H
#define ENGINE_TRAIN_CALLBACKS_SUMMARY_H

#include <stdint.h>

typedef enum { SUMMARY_TRAIN, SUMMARY_VALIDATION, SUMMARY_TRACE, SUMMARY_LAYERS } SummaryFile;

/* Each says what `bytes` holds. */
typedef enum {
    SUMMARY_SCALAR,    /* a float */
    SUMMARY_HISTOGRAM, /* doubles: each bucket's left edge, right edge and count */
    SUMMARY_IMAGES,    /* bytes, by image, row, column and channel */
    SUMMARY_MODEL,     /* its JSON */
    SUMMARY_TEXT,      /* the whole of a file that is not TensorBoard's */
} SummaryKind;

typedef struct {
    SummaryKind kind;
    const char *tag;
    const void *bytes;
    int64_t size;
    int32_t height, width, channels; /* of images */
} Summary;

/* A job that resumes repeats some: those have the same file, step and first tag as before. */
typedef struct {
    SummaryFile file;
    int64_t step;
    Summary *items;
    int count; /* above 0 */
} Summaries;

#endif
