/* The one mechanism that fuses pointwise work.
 *
 * Walking backwards, each pointwise node and each reduction either starts a group or joins the one
 * group that reads it. It can join if that group reads each of its elements once and in order: then
 * its value need never be stored. A group becomes one program, run where its root stands. */
#include <string.h>

#include "engine/compile/passes.h"

/* What a group takes from outside, each with the group's shape. */
typedef struct {
    Access items[MAX_INSTRUCTIONS + 3];
    int count;
} Reads;

typedef struct {
    Node *root;
    Shape shape;
    Node *members[MAX_INSTRUCTIONS]; /* pointwise nodes, last first */
    int member_count;
} Group;

typedef struct {
    Group *group;  /* that the node is in */
    Group *reader; /* of its output */
    bool shared;   /* its output has other readers too, or is read out of order */
} Note;

static bool access_equal(const Access *a, const Access *b) {
    if (a->storage != b->storage || a->offset != b->offset) return false;
    for (int i = 0; i < a->layout.shape.rank; i++)
        if (a->layout.shape.dims[i] > 1 && a->layout.strides[i] != b->layout.strides[i])
            return false;
    return true;
}

static Access access_to(Value *value) {
    return (Access){value_storage(value), value->offset, value->layout};
}

static bool access_as(Value *value, Shape shape, Access *access) {
    *access = access_to(value);
    return layout_reshape(&value->layout, shape, &access->layout);
}

/* The place of `access` among the reads, where it is added if it is new. */
static int reads_add(Reads *reads, const Access *access) {
    for (int i = 0; i < reads->count; i++)
        if (access_equal(&reads->items[i], access)) return i;
    reads->items[reads->count] = *access;
    return reads->count++;
}

static int member_number(const Group *group, const Node *node) {
    for (int m = 0; m < group->member_count; m++)
        if (group->members[m] == node) return m;
    return -1;
}

/* False if one of the node's inputs cannot be seen with the group's shape. */
static bool collect_reads(const Group *group, const Node *node, Reads *reads) {
    for (int i = 0; i < node->input_count; i++) {
        Access access;
        if (!access_as(node->inputs[i], group->shape, &access)) return false;
        if (member_number(group, access.storage->node) < 0) reads_add(reads, &access);
    }
    return true;
}

/* False unless the group fits in one program. */
static bool group_reads(const Group *group, Reads *reads) {
    reads->count = 0;
    if (group->root->kind == NODE_OP && !collect_reads(group, group->root, reads)) return false;
    for (int m = 0; m < group->member_count; m++)
        if (!collect_reads(group, group->members[m], reads) ||
            reads->count + group->member_count > MAX_INSTRUCTIONS)
            return false;
    int inputs = 0;
    for (int i = 0; i < reads->count; i++)
        inputs += reads->items[i].storage->node->kind != NODE_SCALAR;
    return inputs <= MAX_PROGRAM_INPUTS;
}

/* Whether the node would still read the same values of its variables at the root's place. */
static bool can_wait(const Node *node, const Group *group) {
    const Node *root = group->root;
    const Access written = access_to(root->outputs);
    for (int i = 0; i < node->input_count; i++) {
        Access read;
        if (!access_as(node->inputs[i], group->shape, &read)) return false;
        if (written_between(read.storage, node, root)) return false;
        if (read.storage == written.storage &&
            (root->kind == NODE_OP || !access_equal(&read, &written)))
            return false;
    }
    return true;
}

static bool try_to_join(Node *node, const Note *note) {
    Group *group = note->reader;
    if (!group || note->shared || node->kept || node->outputs->base != node->outputs) return false;
    /* What is worked out from frozen weights is better done once, in the set-up. */
    if (node->from_weights && !node->varies && group->root->varies) return false;
    if (group->member_count == MAX_INSTRUCTIONS || !can_wait(node, group)) return false;
    Reads reads;
    group->members[group->member_count++] = node;
    if (group_reads(group, &reads)) return true;
    group->member_count--;
    return false;
}

/* Comes before the walk, since an op may have absorbed a bias that is made after it. */
static void note_operands(const Graph *g, Note *notes) {
    for (int n = 0; n < g->node_count; n++) {
        const Node *node = g->nodes[n];
        if (!node->live || node->kind != NODE_OP || node->op == OP_REDUCE) continue;
        for (int i = 0; i < node->input_count; i++)
            notes[value_storage(node->inputs[i])->node->number].shared = true;
    }
}

static void form_groups(Graph *g, Note *notes) {
    for (int n = g->node_count - 1; n >= 0; n--) {
        Node *node = g->nodes[n];
        bool pointwise = node->kind == NODE_POINTWISE;
        if (!node->live || (!pointwise && node->kind != NODE_OP)) continue;

        Group *group = NULL;
        if (pointwise && try_to_join(node, &notes[n])) {
            group = notes[n].reader;
        } else if (pointwise || node->op == OP_REDUCE) {
            if (!(group = graph_alloc(g, 1, sizeof *group))) return;
            *group = (Group){node, value_shape(node->inputs[0]), {node}, pointwise};
        }
        notes[n].group = group;

        for (int i = 0; group && i < node->input_count; i++) {
            Note *input = &notes[value_storage(node->inputs[i])->node->number];
            input->shared |=
                !value_is_flat(node->inputs[i]) || (input->reader && input->reader != group);
            input->reader = group;
        }
    }
}

static uint8_t emit(Program *program, Instruction instruction) {
    program->code[program->count] = instruction;
    return (uint8_t)program->count++;
}

/* The reads come first, so read i is in register i. */
static void write_program(const Group *group, Program *program, Task *task) {
    Reads reads;
    group_reads(group, &reads);
    for (const Access *read = reads.items; read < reads.items + reads.count; read++) {
        const Node *source = read->storage->node;
        if (source->kind == NODE_SCALAR) {
            emit(program, (Instruction){FN_CONSTANT, {0}, *(const Lane *)source->attributes});
            continue;
        }
        emit(program, (Instruction){FN_LOAD, {0}, {.i = task->input_count}});
        task->operands[task->input_count] = *read;
        if (source->kind == NODE_INDEX) task->operands[task->input_count].storage = NULL;
        task->input_count++;
    }

    uint8_t registers[MAX_INSTRUCTIONS] = {0};
    for (int m = group->member_count - 1; m >= 0; m--) {
        const Node *node = group->members[m];
        Instruction instruction = {.fn = (uint8_t)node->fn};
        for (int i = 0; i < node->input_count; i++) {
            Access access;
            access_as(node->inputs[i], group->shape, &access);
            int member = member_number(group, access.storage->node);
            instruction.arguments[i] =
                member >= 0 ? registers[member] : (uint8_t)reads_add(&reads, &access);
        }
        registers[m] = node->fn == FN_LOAD ? instruction.arguments[0] : emit(program, instruction);
    }
}

static void task_of_group(Graph *g, const Group *group, Task *task) {
    const Node *root = group->root;
    bool reduces = root->kind == NODE_OP;
    Program *program = reduces ? &((ReduceAttributes *)root->attributes)->program
                               : graph_alloc(g, 1, sizeof *program);
    Access operands[MAX_PROGRAM_INPUTS + 1];
    if (!program) return;
    *task = (Task){
        root, reduces ? OP_REDUCE : OP_MAP, reduces ? root->attributes : program, operands, 0, 1};
    write_program(group, program, task);
    if (reduces && task->input_count == 0) /* a reduction takes its shape from an input */
        operands[task->input_count++] = (Access){.layout = layout_dense(DTYPE_INDEX, group->shape)};
    operands[task->input_count] = access_to(root->outputs);

    size_t count = (size_t)task->input_count + 1;
    task->operands = graph_alloc(g, count, sizeof *operands);
    if (task->operands) memcpy(task->operands, operands, count * sizeof *operands);
}

static void task_of_op(Graph *g, const Node *node, Task *task) {
    *task = (Task){node, node->op, node->attributes, NULL, node->input_count, node->output_count};
    if (node->op == OP_POOL && node->outputs[node->output_count - 1].reads == 0)
        task->output_count = 1; /* no gradient asks which cell it chose */
    if (node->op == OP_RECURRENT && node->outputs[2].reads == 0) task->output_count = 2;
    int count = task->input_count + task->output_count;
    task->operands = graph_alloc(g, (size_t)count, sizeof *task->operands);
    for (int i = 0; task->operands && i < count; i++) {
        Value *value =
            i < node->input_count ? node->inputs[i] : &node->outputs[i - node->input_count];
        Access *operand = &task->operands[i];
        *operand = access_to(value);
        if (node->op == OP_MATMUL && i < 2)
            matrices_layout(&value->layout, &operand->layout);
        else if (node->op != OP_RECURRENT_GRAD || i > 0)
            operand->layout = layout_dense(value_dtype(value), value_shape(value));
    }
}

Task *graph_fuse(Graph *g, int *count) {
    Note *notes = graph_alloc(g, (size_t)g->node_count, sizeof *notes);
    Task *tasks = graph_alloc(g, (size_t)g->node_count, sizeof *tasks);
    *count = 0;
    if (!notes || !tasks) return NULL;
    note_operands(g, notes);
    form_groups(g, notes);
    for (int n = 0; n < g->node_count && !g->status; n++) {
        const Node *node = g->nodes[n];
        const Group *group = notes[n].group;
        if (group && group->root == node) task_of_group(g, group, &tasks[(*count)++]);
        if (!group && node->live && node->kind == NODE_OP) task_of_op(g, node, &tasks[(*count)++]);
    }
    return tasks;
}
