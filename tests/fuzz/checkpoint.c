/* A checkpoint, through its parser and its check against a job. The corpus is of that job. */
#include "engine/train/checkpoint.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "tests/fuzz/fuzz.h"

static const char json[] =
    "{\"class_name\": \"Sequential\", \"config\": {\"layers\": ["
    "{\"class_name\": \"InputLayer\", \"config\": {\"batch_shape\": [null, 1]}},"
    "{\"class_name\": \"Dense\", \"config\": {\"units\": 1}}]}}";

static const char *const callbacks[] = {
    "{\"class_name\": \"EarlyStopping\", \"config\": {\"restore_best_weights\": true}}",
    "ClientCallback"};

/* Takes `checkpoint` over. */
static Status resume(Checkpoint *checkpoint) {
    Status status = OK;
    float values[8] = {0};
    HostTensor column = {"", DTYPE_F32, SHAPE(8, 1), values};
    const Dataset data = {.x = {&column, 1}, .y = {&column, 1}, .rows = 8};
    const JobOptions options = {.use = USE_FIT,
                                .batch_size = 2,
                                .epochs = 3,
                                .validation_split = 0.25,
                                .callbacks = {callbacks, 2}};
    const ModelLimits limits = DEFAULT_MODEL_LIMITS;
    Archive *archive = NULL;
    Model *model = NULL;
    Job *job = NULL;
    TRY(archive_from_json(json, &limits, &archive));
    TRY(model_create(archive, &(CompileOptions){"adam", .loss = "mse"}, &limits, &model));
    TRY(job_create(&options, model, &data, NULL, NULL, &job));
    status = job_resume(job, checkpoint);
    checkpoint = NULL;
done:
    checkpoint_close(checkpoint);
    job_destroy(job);
    return status;
}

Status fuzz_checkpoint(Bytes input) {
    Status status = OK;
    Checkpoint *checkpoint = NULL;
    status_free(checkpoint_parse(input.data, input.size, &checkpoint));
    checkpoint_close(checkpoint);

    /* With the checksum put right, changes reach the records. */
    uint32_t crc;
    if (input.size < (int64_t)sizeof crc) return INVALID("it has no checksum");
    const size_t covered = (size_t)input.size - sizeof crc;
    uint8_t *copy = malloc((size_t)input.size);
    TRY(allocated(copy));
    memcpy(copy, input.data, covered);
    crc = (uint32_t)crc32_z(0, copy, covered);
    memcpy(copy + covered, &crc, sizeof crc);
    TRY(checkpoint_parse(copy, input.size, &checkpoint));
    TRY(resume(checkpoint));
done:
    free(copy);
    return status;
}
