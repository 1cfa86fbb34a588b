#include "engine/runtime/feed.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/checked.h"
#include "engine/graph/split.h"

/* A chunk is the rows that fill one half of the ring. Chunk c goes in half c % 2. */
struct Feed {
    Arena arena;
    const FeedSpec *spec;
    Stream *stream, *copies;
    void **columns, **staging;
    Fence *filled[2], *used[2];
    uint32_t order_key;
    int64_t sent;    /* the next chunk to send */
    int64_t current; /* the chunk that steps are reading */
};

static int column_count(const FeedSpec *spec) {
    return spec->x.count + spec->y.count + spec->weights.count + spec->cached.count;
}

static const HostTensor *column(const FeedSpec *spec, int i) {
    if (i < spec->x.count) return &spec->x.tensors[i];
    i -= spec->x.count;
    if (i < spec->y.count) return &spec->y.tensors[i];
    i -= spec->y.count;
    return i < spec->weights.count ? &spec->weights.tensors[i]
                                   : &spec->cached.tensors[i - spec->weights.count];
}

static Shape row_shape(const HostTensor *tensor) {
    Shape shape = {.rank = tensor->shape.rank - 1};
    memcpy(shape.dims, tensor->shape.dims + 1, (size_t)shape.rank * sizeof *shape.dims);
    return shape;
}

static int64_t row_bytes(const HostTensor *tensor) {
    return shape_elements(row_shape(tensor)) * dtype_size(tensor->dtype);
}

static int64_t half_rows(const FeedSpec *spec) {
    return spec->half_batches * spec->batch_size;
}

static bool is_cached(const FeedSpec *spec, int i) {
    return i >= column_count(spec) - spec->cached.count;
}

static bool is_mixed(const FeedSpec *spec, int i) {
    return spec->mixed_rows && !is_cached(spec, i);
}

static int64_t device_rows(const FeedSpec *spec, int i) {
    if (spec->half_batches) return 2 * half_rows(spec);
    return is_mixed(spec, i) ? spec->mixed_rows : spec->rows;
}

int64_t feed_row_bytes(const FeedSpec *spec) {
    int64_t bytes = 0;
    for (int i = 0; i < column_count(spec); i++) bytes += row_bytes(column(spec, i));
    return bytes;
}

int64_t feed_device_bytes(const FeedSpec *spec) {
    int64_t bytes = 0;
    for (int i = 0; i < column_count(spec); i++)
        bytes += device_rows(spec, i) * row_bytes(column(spec, i));
    return bytes;
}

static Value *cursor(Graph *g, Cursor which) {
    return graph_variable(g, graph_cursor(g, which));
}

Status feed_lower(const FeedSpec *spec, Graph *g, int64_t size, Arena *arena, Batch *batch) {
    NamedValue *values = ARENA_NEW(arena, NamedValue, column_count(spec));
    Value **cached = ARENA_NEW(arena, Value *, spec->cached.count);
    if (!values || !cached) return status_out_of_memory();
    Value *count = cursor(g, CURSOR_ROWS);
    Value *position = cursor(g, CURSOR_POSITION);
    const Shard shard = graph_shard(g, size);
    Value *places = graph_map2(g, FN_INT_ADD, graph_index(g, SHAPE(shard.size), 0), position);
    if (shard.first)
        places = graph_map2(g, FN_INT_ADD, places, graph_integer(g, (int32_t)shard.first));
    places =
        graph_map3(g, FN_INT_WHERE, graph_map2(g, FN_INT_LESS, places, count), places, position);
    Value *order = !spec->shuffle ? places
                                  : graph_map3(g, FN_RANDOM_PERMUTE, places, count,
                                               cursor(g, CURSOR_ORDER_KEY));
    Value *rows = graph_map2(g, FN_INT_ADD, order, cursor(g, CURSOR_FIRST_ROW));
    if (spec->mixed_rows)
        rows = graph_map3(g, FN_RANDOM_PERMUTE, rows, graph_integer(g, (int32_t)spec->mixed_rows),
                          graph_integer(g, (int32_t)spec->mix_key));
    Value *slots = !spec->half_batches
                       ? order
                       : graph_map2(g, FN_INT_REMAINDER, places,
                                    graph_integer(g, (int32_t)device_rows(spec, 0)));
    for (int i = 0; i < column_count(spec); i++) {
        const HostTensor *tensor = column(spec, i);
        DType dtype = dtype_is_float(tensor->dtype) ? DTYPE_F32 : DTYPE_I32;
        Value *taken = is_mixed(spec, i) && !spec->half_batches ? rows : slots;
        values[i] = (NamedValue){tensor->name,
                                 graph_feed(g, i, tensor->dtype, row_shape(tensor), taken, dtype)};
    }
    for (int i = 0; i < spec->cached.count; i++)
        cached[i] = values[column_count(spec) - spec->cached.count + i].value;
    *batch = (Batch){.x = values,
                     .cuts = {.columns = cached, .column_count = spec->cached.count},
                     .y = values + spec->x.count,
                     .x_count = spec->x.count,
                     .y_count = spec->y.count,
                     .weights = values + spec->x.count + spec->y.count,
                     .weight_count = spec->weights.count,
                     .classes = spec->classes,
                     .rows = rows};
    return status_context(graph_take_status(g), "a batch");
}

void feed_lower_advance(Graph *g, int64_t size) {
    Value *next =
        graph_map2(g, FN_INT_ADD, cursor(g, CURSOR_POSITION), graph_integer(g, (int32_t)size));
    graph_assign(g, graph_cursor(g, CURSOR_POSITION), next);
}

static char *first_row(const FeedSpec *spec, int i) {
    const HostTensor *tensor = column(spec, i);
    bool whole = is_cached(spec, i) || is_mixed(spec, i);
    return (char *)tensor->data + (whole ? 0 : spec->first_row * row_bytes(tensor));
}

static Status place_column(Feed *feed, int i) {
    Status status = OK;
    Device *device = feed->stream->device;
    const HostTensor *tensor = column(feed->spec, i);
    int64_t bytes = device_rows(feed->spec, i) * row_bytes(tensor);
    if (device->is_host) {
        feed->columns[i] = first_row(feed->spec, i);
        return OK;
    }
    TRY(device->ops->allocate(device, MEMORY_DEVICE, bytes, &feed->columns[i]));
    if (feed->spec->half_batches)
        TRY(device->ops->allocate(device, MEMORY_STAGING, bytes, &feed->staging[i]));
    else
        TRY(device->ops->upload(feed->stream, feed->columns[i], first_row(feed->spec, i), bytes));
done:
    return status;
}

Status feed_create(const FeedSpec *spec, Stream *stream, Feed **feed) {
    Status status = OK;
    Device *device = stream->device;
    Feed *f = calloc(1, sizeof *f);
    TRY(allocated(f));
    *f = (Feed){.spec = spec, .stream = stream};
    TRY(allocated((void *)(f->columns = ARENA_NEW(&f->arena, void *, 2 * column_count(spec)))));
    f->staging = f->columns + column_count(spec);
    for (int i = 0; i < column_count(spec); i++) TRY(place_column(f, i));
    if (spec->half_batches) {
        TRY(device->ops->stream_create(device, 1, &f->copies));
        for (int half = 0; half < 2; half++) {
            TRY(device->ops->fence_create(device, &f->filled[half]));
            TRY(device->ops->fence_create(device, &f->used[half]));
        }
    }
    *feed = f;
    f = NULL;
done:
    feed_destroy(f);
    return status;
}

void feed_destroy(Feed *feed) {
    if (!feed) return;
    Device *device = feed->stream->device;
    const DeviceOps *ops = device->ops;
    if (!device->is_host) {
        status_free(ops->synchronize(feed->stream));
        if (feed->copies) status_free(ops->synchronize(feed->copies));
        ops->stream_destroy(feed->copies);
        for (int half = 0; half < 2; half++) {
            ops->fence_destroy(feed->filled[half]);
            ops->fence_destroy(feed->used[half]);
        }
        for (int i = 0; feed->columns && i < column_count(feed->spec); i++) {
            ops->release(device, MEMORY_DEVICE, feed->columns[i]);
            ops->release(device, MEMORY_STAGING, feed->staging[i]);
        }
    }
    arena_clear(&feed->arena);
    free(feed);
}

void *const *feed_columns(const Feed *feed) {
    return feed->columns;
}

void feed_begin_pass(Feed *feed, uint32_t order_key, int64_t first_batch) {
    feed->order_key = order_key;
    feed_seek(feed, first_batch);
}

void feed_seek(Feed *feed, int64_t first_batch) {
    feed->sent = feed->spec->half_batches ? first_batch / feed->spec->half_batches : 0;
    feed->current = -1;
}

static Status send_next_chunk(Feed *feed) {
    Status status = OK;
    const FeedSpec *spec = feed->spec;
    const DeviceOps *ops = feed->stream->device->ops;
    int64_t half = feed->sent % 2, start = feed->sent * half_rows(spec);
    int64_t count = min_i64(half_rows(spec), spec->rows - start);
    TRY(ops->fence_hold_host(feed->filled[half])); /* the last copy out of this staging half */
    TRY(ops->fence_hold_stream(feed->copies, feed->used[half]));
    for (int i = 0; i < column_count(spec); i++) {
        const HostTensor *tensor = column(spec, i);
        const char *source = first_row(spec, i);
        int64_t bytes = row_bytes(tensor), offset = half * half_rows(spec) * bytes;
        char *staged = (char *)feed->staging[i] + offset;
        for (int64_t k = 0; k < count; k++) {
            uint32_t row = (uint32_t)(start + k);
            if (spec->shuffle) row = random_permute(row, (uint32_t)spec->rows, feed->order_key);
            if (is_mixed(spec, i))
                row = random_permute((uint32_t)spec->first_row + row, (uint32_t)spec->mixed_rows,
                                     spec->mix_key);
            memcpy(staged + k * bytes, source + row * bytes, (size_t)bytes);
        }
        TRY(ops->upload(feed->copies, (char *)feed->columns[i] + offset, staged, count * bytes));
    }
    TRY(ops->fence_place(feed->copies, feed->filled[half]));
    feed->sent++;
done:
    return status;
}

Status feed_before_steps(Feed *feed, int64_t batch, int64_t *count) {
    Status status = OK;
    int64_t batches = feed->spec->half_batches;
    if (!batches) return OK;
    int64_t chunk = batch / batches;
    *count = min_i64(*count, (chunk + 1) * batches - batch);
    if (chunk == feed->current) return OK;
    if (feed->sent == chunk) TRY(send_next_chunk(feed));
    TRY(feed->stream->device->ops->fence_hold_stream(feed->stream, feed->filled[chunk % 2]));
    feed->current = chunk;
done:
    return status;
}

Status feed_after_steps(Feed *feed) {
    const FeedSpec *spec = feed->spec;
    /* They stay in the kernel's cache for as long as it has room, but not in this process. */
    if (spec->drop_pages && spec->file.start)
        madvise(spec->file.start, spec->file.bytes, MADV_DONTNEED);
    if (!spec->half_batches) return OK;
    Status status =
        feed->stream->device->ops->fence_place(feed->stream, feed->used[feed->current % 2]);
    bool more = feed->sent == feed->current + 1 && feed->sent * half_rows(spec) < spec->rows;
    return !status && more ? send_next_chunk(feed) : status;
}
