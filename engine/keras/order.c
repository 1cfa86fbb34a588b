/* Keras orders a Functional's layers by their distance from the outputs, and breaks ties by which
 * a depth-first walk from the outputs meets first. Weight paths and optimizer slots follow that
 * order, and so do the updates of a shared layer's statistics. */
#include <stdlib.h>

#include "engine/keras/network.h"

typedef struct {
    Network *network;
    Problems *problems;
    Node **stack;
    int height, discovered;
} Walk;

static void open_node(Walk *walk, Source *source) {
    Node *node = source->node;
    if (!node || node->state == NODE_DONE) return;
    if (node->state == NODE_OPEN) {
        problems_add(walk->problems, node->member->layer->name, "inbound_nodes",
                     "the layer depends on its own output");
        source->node = NULL;
        return;
    }
    if (!node->member->discovery) node->member->discovery = ++walk->discovered;
    node->state = NODE_OPEN;
    walk->stack[walk->height++] = node;
}

/* Lists each node after those that it reads. */
static void walk_from(Walk *walk, Source *output) {
    open_node(walk, output);
    while (walk->height > 0) {
        Node *node = walk->stack[walk->height - 1];
        if (node->next_source < node->source_count) {
            open_node(walk, &node->sources[node->next_source++]);
            continue;
        }
        node->state = NODE_DONE;
        walk->network->nodes[walk->network->node_count++] = node;
        walk->height--;
    }
}

static void measure_depths(Network *network) {
    int discovered = 0;
    for (int i = network->node_count - 1; i >= 0; i--) {
        Node *node = network->nodes[i];
        if (!node->discovery) node->discovery = ++discovered;
        node->depth = node->member->depth = (int)max_i64(node->depth, node->member->depth);
        for (int k = 0; k < node->source_count; k++) {
            Node *parent = node->sources[k].node;
            if (!parent) continue;
            if (!parent->discovery) parent->discovery = ++discovered;
            parent->depth = (int)max_i64(parent->depth, node->depth + 1);
        }
    }
}

static int compare_nodes(const void *left, const void *right) {
    const Node *a = *(Node *const *)left, *b = *(Node *const *)right;
    return a->depth != b->depth ? b->depth - a->depth : a->discovery - b->discovery;
}

static int compare_members(const void *left, const void *right) {
    const Member *a = *(Member *const *)left, *b = *(Member *const *)right;
    return a->depth != b->depth ? b->depth - a->depth : a->discovery - b->discovery;
}

void network_order(Network *network, Problems *problems) {
    Walk walk = {network, problems, ARENA_NEW(problems->arena, Node *, network->node_numbers), 0,
                 0};
    network->nodes = ARENA_NEW(problems->arena, Node *, network->node_numbers);
    if (!problems_need(problems, (void *)walk.stack)) return;
    if (!problems_need(problems, (void *)network->nodes)) return;

    bool whole = network->output_count > 0;
    for (int i = 0; i < network->output_count; i++) {
        walk_from(&walk, &network->outputs[i]);
        whole = whole && network->outputs[i].node;
    }
    for (int i = 0; i < network->node_count; i++) {
        const Node *node = network->nodes[i];
        whole = whole && (node->source_count > 0 || node->member->layer->is_input);
        for (int k = 0; k < node->source_count; k++) whole = whole && node->sources[k].node;
    }
    measure_depths(network);
    qsort((void *)network->nodes, (size_t)network->node_count, sizeof(Node *), compare_nodes);

    for (int i = 0; i < network->member_count; i++) {
        Member *member = network->members[i];
        if (!member->discovery) member->discovery = i - network->member_count;
        for (int k = 0; !member->layer->is_input && k < member->node_count; k++) {
            if (member->nodes[k].state == NODE_DONE) continue;
            /* Behind a broken connection, which has its own report, everything is loose. */
            if (whole)
                problems_add(problems, member->layer->name, "", "no output depends on this layer");
            walk_from(&walk, &(Source){.node = &member->nodes[k]}); /* to have its fields checked */
        }
    }
    if (!network->members) return;
    qsort((void *)network->members, (size_t)network->member_count, sizeof(Member *),
          compare_members);
}
