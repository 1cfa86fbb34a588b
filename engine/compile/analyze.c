#include "engine/compile/passes.h"

Value *value_storage(Value *value) {
    while (value->base != value) value = value->base;
    return value;
}

bool value_is_flat(Value *value) {
    return value->offset == 0 && layout_is_dense(&value->layout) &&
           shape_elements(value_shape(value)) == shape_elements(value_shape(value_storage(value)));
}

bool written_between(const Value *storage, const Node *first, const Node *last) {
    for (int i = 0; i < storage->writer_count; i++) {
        int at = storage->writers[i]->number;
        if (first->number < at && at < last->number) return true;
    }
    return false;
}

static void find_what_varies(Node *node) {
    const Value *value = node->outputs;
    if (node->kind == NODE_VARIABLE) {
        node->from_weights = value->variable->role == ROLE_WEIGHT;
        node->varies = !node->from_weights || value->writer_count > 0;
        return;
    }
    node->varies = node->kept || node->kind == NODE_FEED;
    for (int i = 0; i < node->input_count; i++) {
        node->varies |= node->inputs[i]->node->varies;
        node->from_weights |= node->inputs[i]->node->from_weights;
    }
    /* The pieces share one buffer, so all of them are written as often as any is. */
    for (int i = 0; node->kind == NODE_COMPOSE && i < node->input_count; i++)
        node->inputs[i]->node->varies = node->varies;
}

void graph_analyze(Graph *g) {
    graph_mark_live(g);
    for (int n = 0; n < g->node_count; n++) {
        Node *node = g->nodes[n];
        find_what_varies(node);
        if (!node->live || (node->kind != NODE_OP && node->kind != NODE_POINTWISE)) continue;
        for (int i = 0; i < node->input_count; i++) value_storage(node->inputs[i])->reads++;
    }
}
