/* Keras's TensorBoard callback. It hands summaries to the job's listener, under
 * the tags that Keras gives them, and changes nothing in the job. */
#ifndef ENGINE_TRAIN_CALLBACKS_TENSORBOARD_H
#define ENGINE_TRAIN_CALLBACKS_TENSORBOARD_H

#include "engine/keras/config.h"
#include "engine/train/callbacks/callbacks.h"

typedef struct TensorBoard TensorBoard;

/* What is wrong with the config goes in its problems. NULL if memory runs out. */
TensorBoard *tensorboard_create(const Trainee *job, Config *config);
void tensorboard_destroy(TensorBoard *board);

/* These accept NULL, and are as their namesakes in callbacks.h. */
int64_t tensorboard_host_bytes(const TensorBoard *board);
int64_t tensorboard_batches_left(const TensorBoard *board);
MUST_CHECK Status tensorboard_profile(TensorBoard *board, Profile **profile);
void tensorboard_transfer(TensorBoard *board, Transfer *t);

/* `batches` have run since the last HOOK_BATCH_END. */
MUST_CHECK Status tensorboard_run(TensorBoard *board, Instance *instance, Hook hook,
                                  const Progress *progress, int64_t batches);

/* The scalars for one file that an epoch's logs give, with no need of the callback. */
MUST_CHECK Status tensorboard_epoch_scalars(const Progress *progress, SummaryFile file,
                                            Arena *arena, Summaries *summaries);

#endif
