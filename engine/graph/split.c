/* Small values travel together in buckets. A bucket leaves when it is full, which for gradients is
 * while the backward pass goes on, and is awaited only when the step needs what is in it. */
#include "common/checked.h"
#include "engine/graph/node.h"

/* Large enough that a message's latency does not count, and small enough to leave early. */
enum { BUCKET_ELEMENTS = 1 << 18 };

struct Parcel {
    Value *x;
    Value **result; /* where the sum goes, or all ranks' x as (ranks, elements); or else: */
    const Variable *variable;
};

/* A row list's parts, as all ranks have them. */
struct RowList {
    Value *rows, *values, **gradient;
};

Shard shard_of(int64_t whole, int rank, int ranks) {
    const int64_t least = whole / ranks, longer = whole % ranks, size = least + (rank < longer);
    if (!size) return (Shard){ranks, whole, .size = 1, .idle = true};
    return (Shard){ranks, whole, rank * least + min_i64(rank, longer), size, false};
}

void graph_split(Graph *g, Shard shard, const Graph *whole) {
    g->split.shard = shard;
    g->split.whole = whole;
}

void graph_keep_whole(Graph *g) {
    if (!g->split.kept_whole) g->split.kept_whole = g->scope;
}

const char *graph_kept_whole(const Graph *g) {
    return g->split.kept_whole;
}

bool graph_is_split(const Graph *g) {
    return g->split.shard.ranks > 1;
}

Shard graph_shard(const Graph *g, int64_t whole) {
    return graph_is_split(g) ? g->split.shard : shard_of(whole, 0, 1);
}

double graph_share(const Graph *g) {
    return graph_is_split(g) ? (double)g->split.shard.size / (double)g->split.shard.whole : 1;
}

#define APPEND(g, items, count, item)                                                              \
    do {                                                                                           \
        __typeof__(items) place_ = ARENA_PUSH(&(g)->arena, items, count);                          \
        if (place_) *place_ = (item);                                                              \
        graph_note(g, allocated(place_));                                                          \
    } while (0)

Shape split_whole_shape(Graph *g, Shape shape) {
    Split *s = &g->split;
    APPEND(g, s->shapes, s->shape_count, shape);
    if (!graph_is_split(g) || g->status) return shape;
    const Split *whole = &s->whole->split;
    if (s->shape_count <= whole->shape_count &&
        whole->shapes[s->shape_count - 1].rank == shape.rank)
        return whole->shapes[s->shape_count - 1];
    graph_fail(g, "it depends on the batch size, so it cannot be split over processes");
    return shape;
}

/* Exchanges */

/* Every rank must make every exchange, so none is dropped for want of a reader. */
static Value *exchange(Graph *g, OpKind op, ExchangeKind kind, Value *x, Value *y, Shape shape) {
    Value *result = node_add(g, &(NodeSpec){.kind = NODE_OP,
                                            .op = op,
                                            .inputs = (Value *[]){x, y},
                                            .input_count = op == OP_EXCHANGE_END ? 2 : 1,
                                            .attributes = &kind,
                                            .dtype = value_dtype(x),
                                            .shapes = &shape});
    if (!result) return NULL;
    result->node->kept = true;
    result->node->origins |= FROM_CHANGE;
    if (y) result->base = y;
    return result;
}

static Value *flat(Graph *g, Value *x) {
    return graph_reshape(g, x, SHAPE(shape_elements(value_shape(x))));
}

static Value *begin(Graph *g, ExchangeKind kind, Value *x) {
    x = graph_snapshot(g, flat(g, x));
    if (x && !layout_is_dense(&x->layout)) x = graph_copy(g, x);
    const int64_t size = value_shape(x).dims[0];
    return exchange(g, OP_EXCHANGE_BEGIN, kind, x, NULL,
                    kind == EXCHANGE_SUM ? SHAPE(size) : SHAPE(g->split.shard.ranks, size));
}

static Value *end(Graph *g, Value *begun) {
    if (!begun) return NULL;
    const Node *node = begun->node;
    return exchange(g, OP_EXCHANGE_END, *(const ExchangeKind *)node->attributes, node->inputs[0],
                    begun, value_shape(begun));
}

/* A select and not a constant, so that gradients take the same way on every rank. */
static Value *unless_idle(Graph *g, Value *x) {
    Value *zero = graph_scalar(g, 0);
    return g->split.shard.idle ? graph_map3(g, FN_WHERE, zero, x, zero) : x;
}

Value *graph_sum_ranks(Graph *g, Value *x) {
    if (!graph_is_split(g)) return x;
    return graph_reshape(g, end(g, begin(g, EXCHANGE_SUM, unless_idle(g, x))), value_shape(x));
}

Value *graph_mean_ranks(Graph *g, Value *x) {
    return graph_is_split(g) ? graph_sum_ranks(g, graph_scale(g, x, graph_share(g))) : x;
}

/* How many of a list's ids each row of the batch adds. The others are there whatever its size. */
static int64_t ids_of_a_row(Graph *g, const Value *ids) {
    const Shard own = g->split.shard;
    const int64_t length = shape_elements(value_shape(ids));
    const int64_t whole = split_whole_shape(g, SHAPE(length)).dims[0];
    return own.size == own.whole ? 0 : (whole - length) / (own.whole - own.size);
}

/* All ranks must send as much as rank 0, which has the most rows. */
static int64_t missing_rows(const Graph *g) {
    const Shard own = g->split.shard;
    return shard_of(own.whole, 0, own.ranks).size - own.size;
}

static Value *with_repeats(Graph *g, Value *ids, int64_t count) {
    ids = flat(g, ids);
    if (!count) return ids;
    Value *repeats = graph_broadcast(g, graph_slice(g, ids, 0, 0, 1, 1), SHAPE(count));
    return graph_concatenate(g, (Value *[]){ids, repeats}, 2, 0);
}

Value *graph_ids_of_ranks(Graph *g, Value *ids) {
    const Shard own = g->split.shard;
    const int64_t width = ids_of_a_row(g, ids);
    if (!width) return ids;
    Value *all = end(g, begin(g, EXCHANGE_GATHER, with_repeats(g, ids, width * missing_rows(g))));
    const int64_t least = own.whole / own.ranks, longer = own.whole % own.ranks;
    Value *parts[2], *shorter = graph_slice(g, all, 0, longer, own.ranks - longer, 1);
    int count = 0;
    if (longer) parts[count++] = flat(g, graph_slice(g, all, 0, 0, longer, 1));
    if (least) parts[count++] = flat(g, graph_slice(g, shorter, 1, 0, least * width, 1));
    return graph_concatenate(g, parts, count, 0);
}

/* Buckets */

static void send_bucket(Graph *g, Cargo cargo) {
    Bucket bucket = g->split.open[cargo];
    if (!bucket.count) return;
    g->split.open[cargo] = (Bucket){0};
    Value **parts = graph_alloc(g, (size_t)bucket.count, sizeof(Value *));
    if (!parts) return;
    for (int i = 0; i < bucket.count; i++) parts[i] = flat(g, bucket.parcels[i].x);
    bucket.begun = begin(g, cargo == CARGO_SUMS ? EXCHANGE_SUM : EXCHANGE_GATHER,
                         graph_concatenate(g, parts, bucket.count, 0));
    APPEND(g, g->split.sent, g->split.sent_count, bucket);
}

/* One that fills a bucket goes alone, and is not copied. */
static void post(Graph *g, Cargo cargo, Parcel parcel) {
    Bucket *bucket = &g->split.open[cargo];
    const int64_t elements = shape_elements(value_shape(parcel.x));
    if (!parcel.x) return;
    if (cargo != CARGO_IDS) parcel.x = unless_idle(g, parcel.x);
    if (elements >= BUCKET_ELEMENTS) send_bucket(g, cargo);
    APPEND(g, bucket->parcels, bucket->count, parcel);
    bucket->elements += elements;
    if (bucket->elements >= BUCKET_ELEMENTS) send_bucket(g, cargo);
}

static void deliver(Graph *g, const Parcel *parcel, Value *part) {
    const Variable *variable = parcel->variable;
    const bool summed = value_shape(part).rank == 1;
    if (summed) part = graph_reshape(g, part, value_shape(parcel->x));
    if (parcel->result)
        *parcel->result = part;
    else if (variable->role == ROLE_WEIGHT)
        graph_assign(g, variable, part);
    else
        graph_accumulate(g, summed ? REDUCE_SUM : REDUCE_MIN, variable, part);
}

static void receive_bucket(Graph *g, const Bucket *bucket) {
    Value *all = end(g, bucket->begun);
    int64_t at = 0;
    for (const Parcel *p = bucket->parcels; all && p < bucket->parcels + bucket->count; p++) {
        const int64_t size = shape_elements(value_shape(p->x));
        deliver(g, p, graph_slice(g, all, value_shape(all).rank - 1, at, size, 1));
        at += size;
    }
}

void graph_tally(Graph *g, ReduceKind kind, const Variable *variable, Value *x) {
    if (!graph_is_split(g) || !variable || !x) {
        graph_accumulate(g, kind, variable, x);
        return;
    }
    const int leading = value_shape(x).rank - variable->shape.rank;
    x = graph_reduce(g, kind, graph_cast(g, x, variable->dtype), (1U << leading) - 1, false);
    post(g, kind == REDUCE_SUM ? CARGO_SUMS : CARGO_IDS, (Parcel){x, .variable = variable});
}

void split_send_gradient(Graph *g, Value **gradient) {
    const Node *scatter = scatter_of(*gradient);
    const int64_t width = scatter ? ids_of_a_row(g, scatter->inputs[0]) : 0;
    if (!graph_is_split(g)) return;
    if (!scatter) {
        post(g, CARGO_SUMS, (Parcel){*gradient, .result = gradient});
        return;
    }
    RowList *list = graph_alloc(g, 1, sizeof *list);
    if (!list) return;
    list->gradient = gradient;
    const int64_t missing = width * missing_rows(g);
    APPEND(g, g->split.lists, g->split.list_count, list);
    Value *values = graph_pad(g, scatter->inputs[1], (int64_t[2]){0}, (int64_t[2]){missing});
    post(g, CARGO_IDS,
         (Parcel){with_repeats(g, scatter->inputs[0], missing), .result = &list->rows});
    post(g, CARGO_ROWS, (Parcel){values, .result = &list->values});
}

/* The weights that the forward pass moves, as BatchNormalization does, become their mean. */
static void send_statistics(Graph *g) {
    if (g->split.statistics_sent) return;
    g->split.statistics_sent = true;
    for (int i = 0; i < g->variable_count; i++) {
        Value *x = g->variables[i];
        if (x && x->writer_count && x->variable->role == ROLE_WEIGHT)
            post(g, CARGO_SUMS,
                 (Parcel){graph_scale(g, x, graph_share(g)), .variable = x->variable});
    }
}

void graph_join(Graph *g) {
    if (!graph_is_split(g)) return;
    Split *s = &g->split;
    send_statistics(g);
    for (Cargo cargo = 0; cargo < CARGO_COUNT; cargo++) send_bucket(g, cargo);
    for (int i = 0; i < s->sent_count; i++) receive_bucket(g, &s->sent[i]);
    for (int i = 0; i < s->list_count && !g->status; i++) {
        const RowList *list = s->lists[i];
        Value *rows = graph_copy(g, flat(g, list->rows));
        const int64_t count = value_shape(rows).dims[0];
        const Shape values = SHAPE(count, shape_elements(value_shape(list->values)) / count);
        *list->gradient = graph_scatter(g, rows, graph_reshape(g, list->values, values),
                                        value_shape(*list->gradient));
    }
    s->sent = NULL;
    s->lists = NULL;
    s->sent_count = s->list_count = 0;
}
