#include "engine/train/callbacks/probe.h"

#include "common/checked.h"
#include "engine/step/schedules.h"

enum { SAMPLE_IMAGES = 8, SAMPLE_VALUES = 4 << 20 }; /* at most, but for a single image */

/* Runs a graph that writes no variable, and copies out the start of `value`. */
static Status evaluate(Instance *owner, const StateTable *state, Graph *g, void *const *feeds,
                       Value *value, void *to, int64_t bytes) {
    Status status = OK;
    Stream *stream = instance_stream(owner);
    Plan *plan = NULL;
    Instance *instance = NULL;
    Routine *routine = NULL;
    const atomic_bool never = false;
    int64_t finished;
    graph_output(g, value);
    TRY(graph_take_status(g));
    TRY(plan_compile(g, stream, &plan));
    TRY(instance_create_beside(owner, stream, state, plan->work_bytes, &instance));
    TRY(routine_create(instance, plan, feeds, 1, &routine));
    TRY(routine_run(routine, 1, &never, &finished));
    TRY(routine_download(routine, 0, to, bytes));
    TRY(stream->device->ops->synchronize(stream));
done:
    routine_destroy(routine);
    instance_destroy(instance);
    plan_destroy(plan);
    return status;
}

Status probe_schedule(Instance *instance, const Step *step, int32_t steps, float *rate) {
    Status status = OK;
    StateTable state = {0};
    Problems problems = {.arena = &state.arena};
    Config optimizer = config_open(&problems, "", step->optimizer);
    Graph *g = NULL;
    TRY(graph_create(&state, &g));
    Value *value = schedule_build(g, &optimizer, graph_integer(g, steps));
    TRY(problems_status(&problems));
    TRY(evaluate(instance, &state, g, NULL, value, rate, sizeof *rate));
done:
    graph_destroy(g);
    state_clear(&state);
    return status;
}

/* The job's own cursors and weights give the rows and the draws. */
Status probe_images(Instance *instance, Pass *pass, Model *model, StateTable *state, Arena *arena,
                    HostTensor *images) {
    Status status = OK;
    const int64_t left = pass->data.rows - pass->batch * pass->data.batch_size;
    const int64_t rows = min_i64(SAMPLE_IMAGES, min_i64(left, pass->data.batch_size));
    Graph *g = NULL;
    Batch batch;
    Step step;
    *images = (HostTensor){.dtype = DTYPE_F32};
    TRY(graph_create(state, &g));
    TRY(feed_lower(&pass->data, g, rows, arena, &batch));
    batch.up_to_cuts = true; /* the layers alone, and none of their writes */
    TRY(step_build(model, USE_FIT, g, &batch, arena, &step));
    Shape *shape = &images->shape;
    *shape = value_shape(step.augmented);
    if (shape->rank != 4 || shape->dims[3] > 4) goto done;
    const int64_t each = shape_elements(*shape) / shape->dims[0];
    shape->dims[0] =
        max_i64(min_i64(min_i64(shape->dims[0], SAMPLE_IMAGES), SAMPLE_VALUES / each), 1);
    const int64_t bytes = shape->dims[0] * each * (int64_t)sizeof(float);
    void *values = arena_alloc(arena, 1, (size_t)bytes);
    TRY(allocated(values));
    TRY(feed_before_steps(pass->feed, pass->batch, &(int64_t){1}));
    TRY(evaluate(instance, state, g, feed_columns(pass->feed),
                 graph_cast(g, step.augmented, DTYPE_F32), values, bytes));
    images->data = values;
done:
    graph_destroy(g);
    return status;
}
