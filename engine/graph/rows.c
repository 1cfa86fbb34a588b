/* Taking rows, and gradients that are zero outside them.
 *
 * Such a gradient is an ordinary dense value, the table of an OP_SCATTER. Readers that can do
 * without the table reach past it to its row list, which leaves the scatter as dead code. */
#include "engine/graph/node.h"

static Shape as_table(Shape shape) {
    return SHAPE(shape.dims[0], shape_elements(shape) / shape.dims[0]);
}

static Value *clamped_rows(Graph *g, Value *ids, int64_t rows) {
    Value *zero = graph_integer(g, 0);
    ids = graph_reshape(g, ids, SHAPE(shape_elements(value_shape(ids))));
    ids = graph_map3(g, FN_INT_WHERE, graph_map2(g, FN_INT_LESS, ids, zero), zero, ids);
    return graph_copy(g, graph_map2(g, FN_INT_MINIMUM, ids, graph_integer(g, (int32_t)rows - 1)));
}

Value *graph_take(Graph *g, Value *table, Value *ids) {
    if (!table || !ids) return NULL;
    Shape from = value_shape(table), shape = value_shape(ids);
    if (from.rank < 1 || shape.rank + from.rank - 1 > MAX_RANK)
        return graph_fail(g, "rows of %s cannot be taken by ids of shape %s", shape_text(from).text,
                          shape_text(shape).text);
    for (int i = 1; i < from.rank; i++) shape.dims[shape.rank++] = from.dims[i];
    table = graph_reshape(g, layout_is_dense(&table->layout) ? table : graph_copy(g, table),
                          as_table(from));
    Value *rows = clamped_rows(g, ids, from.dims[0]);
    Shape taken = SHAPE(value_shape(rows).dims[0], as_table(from).dims[1]);
    Value *y = node_add(g, &(NodeSpec){.kind = NODE_OP,
                                       .op = OP_GATHER,
                                       INPUTS(table, rows),
                                       .dtype = value_dtype(table),
                                       .shapes = &taken});
    return graph_reshape(g, y, shape);
}

/* Gives the list's rows, which its values follow. */
static Value *sum_rows(Graph *g, Value *rows, Value *values) {
    values = graph_dense(g, values);
    Value *list =
        node_add(g, &(NodeSpec){.kind = NODE_OP,
                                .op = OP_SUM_ROWS,
                                INPUTS(rows, values),
                                .shapes = (Shape[]){value_shape(rows), value_shape(values)},
                                .output_count = 2});
    if (list) list->layout.dtype = DTYPE_I32;
    return list;
}

Value *graph_take_distinct(Graph *g, Value *table, Value *ids) {
    if (!table || !ids) return NULL;
    Value *rows = clamped_rows(g, ids, value_shape(table).dims[0]);
    Shape column = SHAPE(value_shape(rows).dims[0], 1), shape = value_shape(table);
    Value *list = sum_rows(g, rows, graph_broadcast(g, graph_scalar(g, 1), column));
    if (!list) return NULL;
    Value *taken = graph_take(g, graph_reshape(g, table, as_table(shape)), &list[0]);
    shape.dims[0] = column.dims[0];
    return graph_reshape(g, graph_map3(g, FN_WHERE, &list[1], taken, graph_scalar(g, 0)), shape);
}

static Value *table_of(Graph *g, Value *rows, Value *values, Shape shape) {
    Shape table = as_table(shape);
    values = graph_dense(g, values);
    Value *y = node_add(
        g, &(NodeSpec){.kind = NODE_OP, .op = OP_SCATTER, INPUTS(rows, values), .shapes = &table});
    return graph_reshape(g, y, shape);
}

Value *graph_scatter(Graph *g, Value *rows, Value *values, Shape shape) {
    Value *list = sum_rows(g, rows, values);
    return list ? table_of(g, &list[0], &list[1], shape) : NULL;
}

const Node *scatter_of(const Value *value) {
    if (!value || value_shape(value).rank < 1) return NULL;
    const Node *node = value->base->node;
    bool whole = node->kind == NODE_OP && node->op == OP_SCATTER && value->offset == 0 &&
                 layout_is_dense(&value->layout) &&
                 shape_equal(as_table(value_shape(value)), value_shape(node->outputs));
    return whole ? node : NULL;
}

Value *gradients_add(Graph *g, Value *a, Value *b) {
    const Node *first = scatter_of(a), *second = scatter_of(b);
    if (!first || !second) return graph_add(g, a, b);
    Value *joined[2];
    for (int i = 0; i < 2; i++)
        joined[i] = graph_concatenate(g, (Value *[]){first->inputs[i], second->inputs[i]}, 2, 0);
    return graph_scatter(g, joined[0], joined[1], value_shape(a));
}

Value *gradient_values(Value *gradient) {
    const Node *scatter = scatter_of(gradient);
    return scatter ? scatter->inputs[1] : gradient;
}

Value *gradient_with_values(Graph *g, Value *gradient, Value *values) {
    const Node *scatter = scatter_of(gradient);
    return scatter ? table_of(g, scatter->inputs[0], values, value_shape(gradient)) : values;
}
