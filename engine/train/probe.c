#include "engine/train/probe.h"

#include "engine/train/schedules.h"

/* Runs the graph once, and copies out the start of `value`. */
static Status evaluate(Stream *stream, const StateTable *state, Graph *g, Value *value, void *to,
                       int64_t bytes) {
    Status status = OK;
    Plan *plan = NULL;
    Instance *instance = NULL;
    Routine *routine = NULL;
    const atomic_bool never = false;
    int64_t finished;
    graph_output(g, value);
    TRY(graph_take_status(g));
    TRY(plan_compile(g, stream, &plan));
    TRY(instance_create(stream, state, plan->work_bytes, &instance));
    TRY(routine_create(instance, plan, NULL, 1, &routine));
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
    TRY(evaluate(instance_stream(instance), &state, g, value, rate, sizeof *rate));
done:
    graph_destroy(g);
    state_clear(&state);
    return status;
}
