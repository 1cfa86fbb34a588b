#include "engine/train/pass.h"

#include <stdlib.h>
#include <string.h>

#include "common/checked.h"
#include "engine/graph/split.h"
#include "engine/train/class_weight.h"

static int64_t full_batches(const Pass *pass) {
    return pass->pads ? pass->batches : pass->data.rows / pass->data.batch_size;
}

static bool has_outputs(const Pass *pass) {
    return pass->use == USE_PREDICT || pass->fills_cache;
}

static void variant_clear(Variant *variant, PlanCache *cache) {
    routine_destroy(variant->routine);
    plan_cache_release(cache, variant->plan);
    graph_destroy(variant->graph);
    *variant = (Variant){0};
}

static Status lower_step(Pass *pass, Graph *g, Model *model, int64_t size) {
    Status status = OK;
    Batch batch;
    TRY(feed_lower(&pass->data, g, size, &pass->arena, &batch));
    if (pass->class_weight.count)
        TRY(class_weight_apply(pass->class_weight, g, &pass->arena, &batch));
    batch.up_to_cuts = pass->fills_cache;
    if (pass->filler) {
        batch.cuts.list = pass->filler->step.cuts.list;
        batch.cuts.count = pass->filler->step.cuts.count;
        batch.cuts.given = true;
    }
    TRY(step_build(model, pass->use, g, &batch, &pass->arena, &pass->step));
    pass->cut_row_bytes = 0;
    for (int i = 0; i < pass->step.cuts.column_count; i++)
        pass->cut_row_bytes +=
            shape_elements(value_shape(pass->step.cuts.columns[i])) / graph_shard(g, size).size * 4;
    graph_set_scope(g, "");
    graph_join(g);
    if (has_outputs(pass))
        TRY(step_keep_outputs(&pass->step, g, size, pass->data.rows, &pass->arena, &pass->outputs));
    feed_lower_advance(g, size);
    TRY(graph_take_status(g));
done:
    return status;
}

static Status check_split(const Pass *pass, const Graph *whole) {
    const char *scope = graph_kept_whole(whole);
    if (!scope && !pass->step.mixes_rows) return OK;
    return status_new(STATUS_UNIMPLEMENTED,
                      "\"%s\" works across the rows of a batch, or keeps a state for each, so the "
                      "job cannot be split over processes: use num_processes=1",
                      scope ? scope : "augment");
}

/* A shard's step is built beside that of the whole batch; see `graph_split`. */
static Status lower_variant(Pass *pass, Variant *variant, Model *model, StateTable *state,
                            int64_t size) {
    Status status = OK;
    Graph *whole = NULL;
    TRY(graph_create(state, &variant->graph));
    if (pass->ranks > 1) {
        TRY(graph_create(state, &whole));
        TRY(lower_step(pass, whole, model, size));
        TRY(check_split(pass, whole));
        graph_split(variant->graph, shard_of(size, pass->rank, pass->ranks), whole);
    }
    TRY(lower_step(pass, variant->graph, model, size));
done:
    graph_destroy(whole);
    return status;
}

Status pass_lower(Pass *pass, Model *model, StateTable *state) {
    Status status = OK;
    FeedSpec *data = &pass->data;
    const Pass *filler = pass->filler;
    data->cached = filler ? (Columns){filler->outputs, filler->step.output_count} : (Columns){0};
    variant_clear(&pass->full, pass->cache);
    variant_clear(&pass->last, pass->cache);
    pass->batches = ceil_div(data->rows, data->batch_size);
    TRY(lower_variant(pass, &pass->full, model, state, data->batch_size));
    pass->pads = has_outputs(pass) && !pass->step.mixes_rows;
    if (!pass->pads && data->batch_size > data->rows) {
        /* Only a prediction rounds its batch up, and that is its job's one pass. */
        data->batch_size = data->rows;
        state_clear(state);
        return pass_lower(pass, model, state);
    }
    if (full_batches(pass) < pass->batches) {
        const HostTensor *outputs = pass->outputs;
        TRY(lower_variant(pass, &pass->last, model, state, data->rows % data->batch_size));
        if (has_outputs(pass)) TRY(step_check_outputs(&pass->step, outputs, pass->outputs));
    }
    pass->work = graph_work(pass->full.graph);

    TRY(allocated(pass->logs = ARENA_NEW(&pass->arena, LogEntry, pass->step.report_count)));
    for (int i = 0; i < pass->step.report_count; i++) {
        pass->logs[i].name =
            arena_printf(&pass->arena, "%s%s", pass->log_prefix, pass->step.reports[i].name);
        TRY(allocated(pass->logs[i].name));
    }
done:
    return status;
}

/* Ranks whose exchanges differed would mix up their numbers, or wait for each other for ever. */
static Status check_exchanges(const Plan *plan, Peers *peers) {
    uint32_t own = 0;
    for (const Kernel *k = plan->kernels; k < plan->kernels + plan->kernel_count; k++)
        if (k->spec.kind == OP_EXCHANGE_BEGIN)
            own = random_bits((uint32_t)shape_elements(k->spec.outputs->shape), own);
    uint32_t first = own;
    Status status = peers->broadcast(peers, &first, sizeof first);
    if (status || first == own) return status;
    return status_new(STATUS_UNIMPLEMENTED, "the model's step changes with the batch size in a way "
                                            "that cannot be split: use num_processes=1");
}

static Status compile_variant(Variant *variant, PlanCache *cache, Stream *stream) {
    if (!variant->graph) return OK;
    Status status = plan_cache_acquire(cache, variant->graph, stream, &variant->plan);
    graph_destroy(variant->graph);
    variant->graph = NULL;
    return status || !stream->peers ? status : check_exchanges(variant->plan, stream->peers);
}

Status pass_compile(Pass *pass, PlanCache *cache, Stream *stream) {
    pass->cache = cache;
    Status status = compile_variant(&pass->full, cache, stream);
    return status ? status : compile_variant(&pass->last, cache, stream);
}

int64_t pass_work_bytes(const Pass *pass) {
    return max_i64(pass->full.plan->work_bytes, pass->last.plan ? pass->last.plan->work_bytes : 0);
}

Status pass_bind(Pass *pass, Instance *instance, Stream *stream, int64_t unrolled) {
    Status status = OK;
    TRY(feed_create(&pass->data, stream, &pass->feed));
    void *const *columns = feed_columns(pass->feed);
    unrolled = has_outputs(pass) ? 1 : min_i64(unrolled, full_batches(pass));
    TRY(routine_create(instance, pass->full.plan, columns, unrolled, &pass->full.routine));
    if (pass->last.plan)
        TRY(routine_create(instance, pass->last.plan, columns, 1, &pass->last.routine));
done:
    return status;
}

void pass_clear(Pass *pass) {
    variant_clear(&pass->full, pass->cache);
    variant_clear(&pass->last, pass->cache);
    feed_destroy(pass->feed);
    arena_clear(&pass->arena);
    *pass = (Pass){0};
}

Status pass_begin(Pass *pass, Instance *instance, uint64_t seed, int64_t epoch, int64_t earlier,
                  int64_t steps) {
    if (!steps) steps = pass->batches;
    const int64_t part = earlier % ceil_div(pass->batches, steps);
    pass->batch = pass->first = part * steps;
    pass->end = min_i64(pass->first + steps, pass->batches);
    uint32_t key = random_bits((uint32_t)(epoch - part), random_key(seed)),
             order_key = random_bits(0, key);
    const int32_t cursors[CURSOR_COUNT] = {
        [CURSOR_POSITION] = (int32_t)(pass->first * pass->data.batch_size),
        [CURSOR_FIRST_ROW] = (int32_t)pass->data.first_row,
        [CURSOR_ROWS] = (int32_t)pass->data.rows,
        [CURSOR_ORDER_KEY] = (int32_t)order_key,
        [CURSOR_NOISE_KEY] = (int32_t)random_bits(1 + pass->use, key),
    };
    feed_begin_pass(pass->feed, order_key, pass->first);
    return instance_begin_pass(instance, cursors);
}

Status pass_seek(Pass *pass, Instance *instance, const StateTable *state, int64_t batch) {
    const int32_t position = (int32_t)min_i64(batch * pass->data.batch_size, pass->data.rows);
    pass->batch = batch;
    feed_seek(pass->feed, batch);
    return instance_write(instance, state_find(state, cursor_name(CURSOR_POSITION)), &position);
}

static Status download_outputs(Pass *pass, Routine *routine) {
    Status status = OK;
    int64_t first = pass->batch * pass->data.batch_size;
    int64_t rows = min_i64(pass->data.batch_size, pass->data.rows - first);
    for (int i = 0; i < pass->step.output_count; i++) {
        const HostTensor *output = &pass->outputs[i];
        int64_t bytes = shape_elements(output->shape) / pass->data.rows * dtype_size(output->dtype);
        TRY(routine_download(routine, i, (char *)output->data + first * bytes, rows * bytes));
    }
done:
    return status;
}

static Status read_reports(Pass *pass, Instance *instance) {
    const char *block;
    Status status = instance_read_reports(instance, &block);
    if (!status) status = step_check_faults(&pass->step, block, 0);
    if (status) return status;
    for (int i = 0; i < pass->step.report_count; i++) {
        const Report *report = &pass->step.reports[i];
        pass->logs[i].value = report->result(report, (const float *)(block + report->sums->offset));
    }
    return OK;
}

Status pass_execute(Pass *pass, Instance *instance, int64_t until, const atomic_bool *interrupt,
                    bool *ended) {
    Status status = OK;
    int64_t end = min_i64(pass->first + until, pass->end);
    *ended = false;
    while (pass->batch < end) {
        bool full = pass->batch < full_batches(pass), one_by_one = has_outputs(pass);
        Routine *routine = full ? pass->full.routine : pass->last.routine;
        int64_t count = full && !one_by_one ? min_i64(end, full_batches(pass)) - pass->batch : 1;
        int64_t finished;
        TRY(feed_before_steps(pass->feed, pass->batch, &count));
        TRY(routine_run(routine, count, interrupt, &finished));
        TRY(feed_after_steps(pass->feed));
        if (one_by_one && finished) TRY(download_outputs(pass, routine));
        pass->batch += finished;
        if (finished < count) return OK;
    }
    TRY(read_reports(pass, instance));
    *ended = true;
done:
    return status;
}

Status pass_adopt_averages(const Pass *pass, Instance *instance) {
    Status status = OK;
    for (int i = 0; !status && i < pass->step.average_count; i++) {
        const Average *pair = &pass->step.averages[i];
        void *values = malloc((size_t)variable_bytes(pair->average));
        status = allocated(values);
        if (!status) status = instance_read(instance, pair->average, values);
        if (!status) status = instance_write(instance, pair->weight, values);
        free(values);
    }
    return status;
}
