/* Turns a graph into a plan: runs the passes, prepares the kernels, and places the operands. */
#include "engine/compile/plan.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "common/checked.h"
#include "engine/compile/passes.h"

enum { FOR_GOOD = INT_MAX }; /* the last use of what outlives a step */

typedef struct {
    Graph *g;
    Plan *plan;
    Task *tasks; /* one for each kernel */
    int task_count;
    /* A buffer for each value, then one for each kernel's packed weights, then one for each
     * launch's scratch. A constant's is in the plan's constants, and the others are in the work
     * space. */
    Buffer *buffers;
    int buffer_count;
    int *
        owners; /* by value: whose buffer it uses, which is its own unless it is written in place */
} Planner;

static const Task *task_of(const Planner *p, const Launch *launch) {
    return &p->tasks[launch->kernel - p->plan->kernels];
}

static Buffer *packed_buffer(const Planner *p, const Launch *launch) {
    return &p->buffers[p->g->value_count + (launch->kernel - p->plan->kernels)];
}

static Buffer *scratch_buffer(const Planner *p, const Launch *launch) {
    return &p->buffers[p->g->value_count + p->task_count + (launch - p->plan->launches)];
}

static int64_t storage_bytes(const Value *storage) {
    return shape_elements(value_shape(storage)) * dtype_size(value_dtype(storage));
}

static int space_of(const Value *storage) {
    if (!storage) return SPACE_NONE;
    switch (storage->node->kind) {
    case NODE_VARIABLE: return storage->variable->role == ROLE_REPORT ? SPACE_REPORT : SPACE_STATE;
    case NODE_SCALAR:
    case NODE_CONSTANT: return SPACE_CONSTANT;
    case NODE_FEED: return SPACE_FEED + *(const int *)storage->node->attributes;
    default: return SPACE_WORK;
    }
}

static bool has_settled_weights(const Task *task) {
    const Node *node = task->node;
    return node->kind == NODE_OP && node->input_count > 1 && node->varies &&
           !node->inputs[1]->node->varies;
}

static Status prepare_kernels(Planner *p, Stream *stream) {
    Status status = OK;
    Plan *plan = p->plan;
    TRY(allocated(plan->kernels = ARENA_NEW(&plan->arena, Kernel, p->task_count)));
    for (const Task *task = p->tasks; task < p->tasks + p->task_count; task++) {
        int count = task->input_count + task->output_count;
        Layout *layouts = ARENA_NEW(&plan->arena, Layout, count);
        void *attributes =
            arena_copy(&plan->arena, task->attributes, (size_t)op_attribute_bytes(task->op));
        TRY(allocated(layouts));
        TRY(allocated(attributes));
        for (int i = 0; i < count; i++) layouts[i] = task->operands[i].layout;
        OpSpec spec = {task->op,
                       attributes,
                       task->input_count,
                       task->output_count,
                       layouts,
                       layouts + task->input_count,
                       task->node->bfloat16,
                       has_settled_weights(task)};
        status = kernel_create(stream, &spec, &plan->kernels[plan->kernel_count++]);
        if (status && *task->node->scope) status = status_context(status, "%s", task->node->scope);
        TRY(status);
    }
done:
    return status;
}

/* The set-up's ops, then its packing of the step's weights, then the step. */
static Status order_launches(Planner *p) {
    enum { SETUP_OPS, SETUP_PACKS, STEP };
    Plan *plan = p->plan;
    plan->launches = ARENA_NEW(&plan->arena, Launch, 2 * p->task_count);
    if (!plan->launches) return status_out_of_memory();
    for (int part = SETUP_OPS; part <= STEP; part++) {
        if (part == STEP) plan->setup_count = plan->launch_count;
        for (int t = 0; t < p->task_count; t++) {
            const Node *node = p->tasks[t].node;
            bool packs = plan->kernels[t].packed_bytes > 0;
            bool packs_early = packs && plan->kernels[t].spec.settled;
            if (part == SETUP_PACKS ? !packs_early : node->varies != (part == STEP)) continue;
            plan->launches[plan->launch_count++] = (Launch){
                .kernel = &plan->kernels[t],
                .packs = part == SETUP_PACKS || (packs && !packs_early),
                .runs = part != SETUP_PACKS,
            };
        }
    }
    return OK;
}

static void touch(const Planner *p, Buffer *buffer, int64_t bytes, int at) {
    if (!buffer->bytes) *buffer = (Buffer){.bytes = bytes, .first = at};
    int setup_count = p->plan->setup_count;
    buffer->last = buffer->first < setup_count && at >= setup_count ? FOR_GOOD : at;
}

static void find_lifetimes(Planner *p) {
    for (int at = 0; at < p->plan->launch_count; at++) {
        const Launch *launch = &p->plan->launches[at];
        const Task *task = task_of(p, launch);
        for (int i = 0; i < task->input_count + task->output_count; i++) {
            const Value *storage = task->operands[i].storage;
            bool used = i == 1 && launch->kernel->packed_bytes ? launch->packs : launch->runs;
            if (used && space_of(storage) == SPACE_WORK)
                touch(p, &p->buffers[storage->number], storage_bytes(storage), at);
        }
        touch(p, packed_buffer(p, launch), launch->kernel->packed_bytes, at);
        touch(p, scratch_buffer(p, launch), launch->kernel->scratch_bytes, at);
    }
    for (int i = 0; i < p->g->output_count; i++)
        p->buffers[p->g->outputs[i]->number].last = FOR_GOOD;
}

static bool is_whole(const Access *access) {
    return space_of(access->storage) == SPACE_WORK && access->offset == 0 &&
           layout_is_dense(&access->layout) &&
           shape_elements(access->layout.shape) == shape_elements(value_shape(access->storage));
}

/* A map's result can go over an input that nothing reads afterwards, which is in the cache. */
static void write_in_place(Planner *p, int at) {
    const Task *task = task_of(p, &p->plan->launches[at]);
    const Access *output = &task->operands[task->input_count];
    if (task->op != OP_MAP || !is_whole(output) || output->storage->node != task->node) return;
    for (const Access *input = task->operands; input < output; input++) {
        if (!is_whole(input)) continue;
        int owner = p->owners[input->storage->number];
        bool spare = p->buffers[owner].last == at;
        for (const Access *other = task->operands; other < output; other++)
            spare &= other == input || other->storage != input->storage;
        if (!spare) continue;
        Buffer *own = &p->buffers[output->storage->number];
        p->buffers[owner].last = own->last;
        own->bytes = 0;
        p->owners[output->storage->number] = owner;
        return;
    }
}

/* Comes after the work space is placed, since it borrows the constants' buffers. */
static Status gather_constants(Planner *p) {
    Plan *plan = p->plan;
    for (const Task *task = p->tasks; task < p->tasks + p->task_count; task++) {
        for (int i = 0; i < task->input_count; i++) {
            const Value *storage = task->operands[i].storage;
            if (space_of(storage) != SPACE_CONSTANT || p->buffers[storage->number].bytes) continue;
            p->buffers[storage->number] =
                (Buffer){.bytes = storage_bytes(storage), .offset = plan->constant_bytes};
            plan->constant_bytes += round_up(storage_bytes(storage), DEVICE_ALIGNMENT);
        }
    }
    plan->constants = arena_alloc(&plan->arena, 1, (size_t)plan->constant_bytes);
    if (!plan->constants) return status_out_of_memory();
    for (int n = 0; n < p->g->node_count; n++) {
        const Node *node = p->g->nodes[n];
        const Buffer *buffer = &p->buffers[node->outputs->number];
        if (space_of(node->outputs) == SPACE_CONSTANT && buffer->bytes)
            memcpy((char *)plan->constants + buffer->offset, node->attributes,
                   (size_t)buffer->bytes);
    }
    return OK;
}

static Place place_of(const Planner *p, const Value *storage, int64_t elements) {
    Place place = {space_of(storage), 0};
    if (!storage) return place;
    place.offset = storage->variable ? storage->variable->offset
                                     : p->buffers[p->owners[storage->number]].offset;
    place.offset += elements * dtype_size(value_dtype(storage));
    return place;
}

static Place work_place(const Buffer *buffer) {
    return (Place){buffer->bytes ? SPACE_WORK : SPACE_NONE, buffer->offset};
}

static Status write_places(Planner *p) {
    Status status = OK;
    Plan *plan = p->plan;
    for (Launch *launch = plan->launches; launch < plan->launches + plan->launch_count; launch++) {
        const Task *task = task_of(p, launch);
        int count = task->input_count + task->output_count;
        TRY(allocated(launch->scope = arena_printf(&plan->arena, "%s", task->node->scope)));
        TRY(allocated(launch->operands = ARENA_NEW(&plan->arena, Place, count)));
        for (int i = 0; i < count; i++)
            launch->operands[i] = place_of(p, task->operands[i].storage, task->operands[i].offset);
        launch->scratch = work_place(scratch_buffer(p, launch));
        launch->packed = work_place(packed_buffer(p, launch));
    }
    plan->output_count = p->g->output_count;
    TRY(allocated(plan->outputs = ARENA_NEW(&plan->arena, Place, plan->output_count)));
    for (int i = 0; i < plan->output_count; i++)
        plan->outputs[i] = place_of(p, p->g->outputs[i], 0);
done:
    return status;
}

static Status place_operands(Planner *p) {
    Status status = OK;
    Graph *g = p->g;
    p->buffer_count = g->value_count + p->task_count + p->plan->launch_count;
    p->buffers = graph_alloc(g, (size_t)p->buffer_count, sizeof *p->buffers);
    p->owners = graph_alloc(g, (size_t)g->value_count, sizeof *p->owners);
    if (!p->buffers || !p->owners) return graph_take_status(g);
    for (int i = 0; i < g->value_count; i++) p->owners[i] = i;

    find_lifetimes(p);
    for (int at = 0; at < p->plan->launch_count; at++) write_in_place(p, at);
    TRY(buffers_place(p->buffers, p->buffer_count, &p->plan->work_bytes));
    TRY(gather_constants(p));
    TRY(write_places(p));
done:
    return status;
}

Status plan_compile(Graph *g, Stream *stream, Plan **plan) {
    Status status = OK;
    Planner p = {.g = g, .plan = calloc(1, sizeof(Plan))};
    TRY(allocated(p.plan));
    TRY(graph_take_status(g));
    graph_analyze(g);
    graph_absorb(g);
    TRY(graph_take_status(g));
    p.tasks = graph_fuse(g, &p.task_count);
    TRY(graph_take_status(g));
    TRY(prepare_kernels(&p, stream));
    TRY(order_launches(&p));
    TRY(place_operands(&p));
    *plan = p.plan;
    p.plan = NULL;
done:
    plan_destroy(p.plan);
    return status;
}

void plan_destroy(Plan *plan) {
    if (!plan) return;
    for (int i = 0; i < plan->kernel_count; i++) kernel_destroy(&plan->kernels[i]);
    arena_clear(&plan->arena);
    free(plan);
}
