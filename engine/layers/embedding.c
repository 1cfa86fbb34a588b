#include <inttypes.h>

#include "engine/layers/layer.h"

static void check_ids(Call *c, Value *ids, int64_t rows) {
    Graph *g = c->g;
    Value *negative = graph_map2(g, FN_INT_LESS, ids, graph_integer(g, 0));
    Value *beyond = graph_map2(g, FN_INT_LESS, graph_integer(g, (int32_t)(rows - 1)), ids);
    lowering_add_fault(c->lowering, graph_add(g, negative, beyond),
                       "an id is outside 0 to %" PRId64 ", the range of layer \"%s\"", rows - 1,
                       c->config->layer);
}

/* A penalty on the whole table would make its gradient dense, which sparse_adam is there to avoid.
 */
static void regularize_rows(Call *c, Value *table, Value *ids) {
    const char *field = "embeddings_regularizer";
    json_t *regularizer = config_take(c->config, field);
    if (!regularizer) return;
    Value *rows = graph_take_distinct(c->g, table, graph_ids_of_ranks(c->g, ids));
    Value *penalty = regularizer_apply(c->g, c->config, field, regularizer, rows);
    if (!c->trainable) return;
    lowering_add_penalty(c->lowering, penalty);
    if (!c->state->called)
        lowering_note(c->lowering,
                      "with sparse_adam, the embeddings_regularizer of \"%s\" applies only to the "
                      "rows that a batch uses",
                      c->config->layer);
}

static Value *embedding(Call *c) {
    Graph *g = c->g;
    const int64_t rows = config_size(c->config, "input_dim", REQUIRED);
    const int64_t width = config_size(c->config, "output_dim", REQUIRED);
    config_take(c->config, "input_length"); /* Keras 3 drops it too */
    Shape shape;
    Value *ids = layer_input(c, 1, MAX_RANK - 1, &shape) ? c->inputs->value : NULL;
    ids = graph_cast(g, ids, DTYPE_I32);
    check_ids(c, ids, rows);

    c->regularizes_itself = c->lowering->sparse_adam;
    Value *table = layer_weight(c, "embeddings", SHAPE(rows, width), "random_uniform");
    if (c->regularizes_itself) regularize_rows(c, table, ids);
    if (config_bool(c->config, "mask_zero", false))
        c->mask = graph_subtract(g, graph_scalar(g, 1),
                                 graph_map2(g, FN_INT_EQUAL, ids, graph_integer(g, 0)));
    return graph_take(g, table, ids);
}

static const LayerClass classes[] = {
    {"Embedding", embedding, 0, 0},
};

const LayerFamily embedding_layers = LAYER_FAMILY("Embedding", classes);
