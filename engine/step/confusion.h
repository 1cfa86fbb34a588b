/* Metrics that count hits and misses through a pass, and work out their value from the counts. As
 * in Keras, they heed sample weights but no mask. */
#ifndef ENGINE_STEP_CONFUSION_H
#define ENGINE_STEP_CONFUSION_H

#include "engine/step/score.h"

/* `variant` tells apart the classes that share a function. */
typedef Report TrackFunction(Score *s, int variant);

typedef enum {
    TRUE_POSITIVES,
    FALSE_POSITIVES,
    TRUE_NEGATIVES,
    FALSE_NEGATIVES,
    PRECISION,
    RECALL,
    SENSITIVITY, /* the same as recall */
    SPECIFICITY,
} Rate;

TrackFunction track_rate;      /* a Rate at each threshold */
TrackFunction track_best_rate; /* the best Rate at which its counterpart is high enough */
TrackFunction track_area;      /* under a curve through the thresholds */

enum { F_WITH_BETA = 1 };
TrackFunction track_f_score;

/* It reads `dtype` itself, which may be an integer. */
enum { IOU_OF_ALL = 1, IOU_ONE_HOT = 2, IOU_BINARY = 4 };
TrackFunction track_iou;

#endif
