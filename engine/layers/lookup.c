/* TextVectorization, StringLookup and IntegerLookup, from their ids on. The host has looked those
 * up before the first step (engine/text/), so the layer's own input only lends its shape. */
#include "engine/text/lookup.h"

#include <inttypes.h>

#include "engine/layers/layer.h"

/* Gives the batch's codes (see `lookup_code`), or in a check some zeros, if their shape is known.
 */
static Value *take_codes(Call *c, const Lookup *l) {
    Graph *g = c->g;
    Lowering *lowering = c->lowering;
    const bool given = lowering->code_count > 0, splits = lookup_splits(l);
    const bool one_string = l->splitting.split != SPLIT_NONE;
    Value *codes = given ? lowering->codes[lowering->next_code++ % lowering->code_count] : NULL;
    Shape shape;
    if (!layer_input(c, 1 + (splits && !one_string), splits ? 2 : MAX_RANK - 1, &shape))
        return NULL;
    if (one_string && shape_elements(shape) != shape.dims[0])
        return graph_fail(g, "splits one string for each row, but was given shape %s",
                          batch_text(shape).text);
    if (splits && shape.dims[0] != value_shape(lowering->rows).dims[0])
        return graph_fail(g, "needs an input with the rows of the data");
    if (!splits)
        return given ? graph_reshape(g, codes, shape)
                     : graph_broadcast(g, graph_integer(g, 0), shape);

    const bool varies = !l->length && l->mode <= MODE_ONE_HOT;
    if (given && varies && one_string && !c->state->called)
        lowering_note(
            lowering,
            "\"%s\" has no output_sequence_length, so all rows are padded to the longest, "
            "of %" PRId64 " tokens; Keras pads each batch by itself, which gives the same "
            "results where the padding is masked",
            c->config->layer, value_shape(codes).dims[1]);
    if (given || varies) return codes;
    return graph_broadcast(g, graph_integer(g, 0), SHAPE(shape.dims[0], max_i64(l->length, 1)));
}

/* `codes` has a last axis of size 1, which the ids take the place of. */
static Value *one_hot(Graph *g, Value *codes, int64_t depth) {
    Value *ids = graph_map2(g, FN_INT_ADD, graph_index(g, SHAPE(depth), 0), graph_integer(g, 1));
    return graph_map2(g, FN_INT_EQUAL, codes, ids);
}

/* Scattered, since comparing each token with each id would take their product's time. */
static Value *count(Graph *g, Value *codes, int64_t depth) {
    const Shape shape = value_shape(codes);
    if (shape.dims[1] == 1) return one_hot(g, codes, depth);
    const int64_t rows = shape.dims[0], tokens = shape_elements(shape);
    Value *starts = graph_map2(g, FN_INT_MULTIPLY, graph_index(g, SHAPE(rows, 1), 0),
                               graph_integer(g, (int32_t)depth + 1));
    Value *places = graph_map2(g, FN_INT_ADD, codes, starts);
    if (!places) return NULL;
    Value *counts = graph_scatter(g, graph_reshape(g, places, SHAPE(tokens)),
                                  graph_broadcast(g, graph_scalar(g, 1), SHAPE(tokens, 1)),
                                  SHAPE(rows * (depth + 1), 1));
    return graph_slice(g, graph_reshape(g, counts, SHAPE(rows, depth + 1)), 1, 1, depth, 1);
}

static Value *lookup(Call *c) {
    Graph *g = c->g;
    const Lookup *l = c->lookup;
    if (!c->path) {
        config_problem(c->config, "", "a lookup belongs in the model, and not in `augment`");
        return NULL;
    }
    Value *codes = l ? take_codes(c, l) : NULL;
    if (l && !l->vocabulary.count && !json_is_string(config_take(c->config, "vocabulary"))) {
        config_problem(c->config, "vocabulary", "is missing: give one, or " ADAPT_ADVICE);
        return NULL;
    }
    if (!codes || l->mode == MODE_INT) return codes;
    const Shape shape = value_shape(codes);
    const int64_t depth = lookup_depth(l);
    if (l->mode == MODE_ONE_HOT) {
        const bool has_room =
            !lookup_splits(l) && shape.rank > 1 && shape.dims[shape.rank - 1] == 1;
        return one_hot(g, mask_expand(g, codes, shape.rank + !has_room), depth);
    }
    if (shape.rank != 2)
        return graph_fail(g,
                          "counts the tokens in each row, so it needs an input with 2 axes, like "
                          "(None, 1), and not %s",
                          batch_text(shape).text);
    Value *y = count(g, codes, depth);
    if (l->mode == MODE_MULTI_HOT) return graph_map2(g, FN_MINIMUM, y, graph_scalar(g, 1));
    return l->idf ? graph_multiply(g, y, graph_constant(g, DTYPE_F32, SHAPE(depth), l->idf)) : y;
}

static const LayerClass classes[] = {
    {"TextVectorization", lookup, LAYER_LOOKS_UP | LAYER_READS_DTYPE, LOOKUP_TEXT},
    {"StringLookup", lookup, LAYER_LOOKS_UP | LAYER_READS_DTYPE, LOOKUP_STRING},
    {"IntegerLookup", lookup, LAYER_LOOKS_UP | LAYER_READS_DTYPE, LOOKUP_INTEGER},
};

const LayerFamily lookup_layers = LAYER_FAMILY("Text and categories", classes);
