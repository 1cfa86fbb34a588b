/* Keras's `adapt`: vocabularies, a Normalization's statistics and a Discretization's bins, from a
 * dataset. They are what Keras finds in the same data as one array. Only a vocabulary's counts take
 * memory that grows with the data. The calling thread does all the work. */
#ifndef ENGINE_TEXT_ADAPT_H
#define ENGINE_TEXT_ADAPT_H

#include "engine/keras/model.h"

typedef struct {
    Names layers;         /* to adapt, even anew; none for all that need it */
    int64_t memory_bytes; /* for one layer */
    /* Asked every few milliseconds. May be NULL. */
    bool (*cancelled)(void *context);
    void *context;
} AdaptSpec;

/* Writes the state into the layers' configs, and gives the model's file with those. That has
 * weights if the model has. It and the names of the `adapted` layers point into the model, which is
 * of no other use afterwards. The caller destroys an archive that is set, whatever the outcome. */
MUST_CHECK Status model_adapt(Model *model, const Dataset *data, const AdaptSpec *spec,
                              Archive **archive, Names *adapted);

#endif
