/* One step of a model as graph nodes: forward pass, loss, gradients, optimizer and metrics. */
#ifndef ENGINE_STEP_STEP_H
#define ENGINE_STEP_STEP_H

#include "engine/keras/model.h"

typedef struct {
    const char *name; /* "" if it has none */
    Value *value;
} NamedValue;

/* One batch as the dataset has it. Integer columns come as I32, and the others as F32. */
typedef struct {
    const NamedValue *x, *y;
    int x_count, y_count;
    int classes; /* if y is known to number that many; else 0 */
    /* Of samples or of time steps. One without a name is for every output. */
    const NamedValue *weights;
    int weight_count;
    Value *rows; /* I32 (batch size): the number of each row in the dataset */
    /* With `given` cuts, the batch has what the frozen layers would make. */
    Cuts cuts;
    /* Whether the step is only to make that, as its outputs. */
    bool up_to_cuts;
} Batch;

/* One entry of Keras's logs, which the host works out from sums that steps keep. */
typedef struct Report {
    const char *name;
    const Variable *sums; /* F32, with ROLE_REPORT */
    /* `sums` points into a copy of the whole block of reports, since means share a count. */
    double (*result)(const struct Report *report, const float *sums);
    const void *attributes; /* for `result` */
    int direction;          /* 1 if higher is better, -1 if lower is, 0 if neither */
    /* A metric with a value for each class or threshold has an entry for each, as "name[0]". */
    int element, element_count;
} Report;

/* A weight with its moving average. */
typedef struct {
    const Variable *weight, *average;
} Average;

typedef struct {
    Report *reports; /* in the order of Keras's logs */
    Fault *faults;
    NamedValue *outputs; /* USE_PREDICT's; they last as long as the graph */
    Value *labels;       /* the last of those, if they go with augmented images */
    Value *augmented; /* a batch of images, if the step augments any; it lasts as the graph does */
    bool augments;
    const char **notes; /* for the job's log */
    int report_count, fault_count, output_count, note_count;
    const Variable *learning_rate; /* NULL with a schedule, and outside a fit */
    const Variable *step_count;    /* the optimizer's */
    struct json_t *optimizer;      /* its config, which the model owns */
    int32_t accumulation_steps;
    Average *averages; /* if the optimizer has `use_ema` */
    int average_count;
    Cuts cuts;
    bool mixes_rows;
} Step;

/* Matches the batch to the model's inputs and outputs, and adds the step to the graph. It fails
 * with all of the model's problems, with data that does not suit the model, and with weights in the
 * model's file that do not suit its layers. The Step's arrays and names go in `arena`. */
MUST_CHECK Status step_build(Model *model, ModelUse use, Graph *g, const Batch *batch, Arena *arena,
                             Step *step);

/* Makes the outputs of a step for `size` rows the graph's, and describes `rows` rows of each. */
MUST_CHECK Status step_keep_outputs(const Step *step, Graph *g, int64_t size, int64_t rows,
                                    Arena *arena, HostTensor **outputs);
/* Fails unless the outputs that two batch sizes give can be joined. */
MUST_CHECK Status step_check_outputs(const Step *step, const HostTensor *outputs,
                                     const HostTensor *others);
/* Fails if a copy of the block of reports has a fault, whose row is counted from `first_row`. */
MUST_CHECK Status step_check_faults(const Step *step, const char *reports, int64_t first_row);

#endif
