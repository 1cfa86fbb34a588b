/* What adapt.c gives the code that adapts each kind of layer. */
#ifndef ENGINE_TEXT_SURVEY_H
#define ENGINE_TEXT_SURVEY_H

#include "engine/keras/network.h"
#include "engine/text/adapt.h"
#include "engine/text/inputs.h"

/* One layer and the data that it would see. */
typedef struct {
    const AdaptSpec *spec;
    Layer *layer;
    Config *config;  /* the layer's, for reading its options and writing its state */
    const Tap *taps; /* its calls, each with one input or more */
    int tap_count;
    const Input *inputs; /* the model's */
    const Port *ports;
    int64_t rows;
    Mapping file; /* the dataset's */
    Arena arena;  /* with the spec's limit; cleared after the layer */
    int64_t work, read;
} Survey;

/* Every long loop calls this with the elements that it has read. It fails once it is cancelled. */
MUST_CHECK Status survey_advance(Survey *survey, int64_t elements);

MUST_CHECK Status adapt_normalization(Survey *survey);
MUST_CHECK Status adapt_discretization(Survey *survey);

#endif
