/* Places buffers by replaying the step against a best-fit allocator. Its time grows with the
 * launches and not with their square, and a gap is refilled while it is still in the cache. */
#include <stdlib.h>
#include <string.h>

#include "common/checked.h"
#include "engine/compile/passes.h"
#include "kernels/device.h"

typedef struct {
    int64_t start, end;
} Gap;

typedef struct {
    Gap *gaps; /* in order, and never touching */
    int count;
    int64_t top;
} Heap;

static void remove_gap(Heap *heap, int at) {
    memmove(&heap->gaps[at], &heap->gaps[at + 1], (size_t)(--heap->count - at) * sizeof(Gap));
}

static int64_t take(Heap *heap, int64_t bytes) {
    int best = -1;
    int64_t least = INT64_MAX;
    for (int i = 0; i < heap->count; i++) {
        int64_t size = heap->gaps[i].end - heap->gaps[i].start;
        if (size >= bytes && size < least) best = i, least = size;
    }
    if (best >= 0) {
        int64_t start = heap->gaps[best].start;
        heap->gaps[best].start += bytes;
        if (least == bytes) remove_gap(heap, best);
        return start;
    }
    bool gap_on_top = heap->count && heap->gaps[heap->count - 1].end == heap->top;
    int64_t start = gap_on_top ? heap->gaps[--heap->count].start : heap->top;
    heap->top = start + bytes;
    return start;
}

static void give_back(Heap *heap, Gap gap) {
    int at = heap->count;
    while (at > 0 && heap->gaps[at - 1].start > gap.start) at--;
    if (at < heap->count && heap->gaps[at].start == gap.end) {
        gap.end = heap->gaps[at].end;
        remove_gap(heap, at);
    }
    if (at > 0 && heap->gaps[at - 1].end == gap.start) {
        heap->gaps[at - 1].end = gap.end;
        return;
    }
    memmove(&heap->gaps[at + 1], &heap->gaps[at], (size_t)(heap->count++ - at) * sizeof gap);
    heap->gaps[at] = gap;
}

typedef struct {
    int64_t time; /* even as a launch begins, odd as it ends */
    Buffer *buffer;
} Event;

static int compare_events(const void *left, const void *right) {
    const Event *a = left, *b = right;
    if (a->time != b->time) return a->time < b->time ? -1 : 1;
    if (a->buffer->bytes != b->buffer->bytes) return a->buffer->bytes > b->buffer->bytes ? -1 : 1;
    return (a->buffer > b->buffer) - (a->buffer < b->buffer);
}

Status buffers_place(Buffer *buffers, int count, int64_t *total_bytes) {
    Status status = OK;
    Event *events = calloc(2 * (size_t)count + 1, sizeof *events);
    Heap heap = {.gaps = calloc((size_t)count + 1, sizeof(Gap))};
    TRY(allocated(events));
    TRY(allocated(heap.gaps));

    size_t event_count = 0;
    for (Buffer *buffer = buffers; buffer < buffers + count; buffer++) {
        if (!buffer->bytes) continue;
        events[event_count++] = (Event){2 * (int64_t)buffer->first, buffer};
        events[event_count++] = (Event){2 * (int64_t)buffer->last + 1, buffer};
    }
    qsort(events, event_count, sizeof *events, compare_events);
    for (const Event *event = events; event < events + event_count; event++) {
        Buffer *buffer = event->buffer;
        int64_t bytes = round_up(buffer->bytes, DEVICE_ALIGNMENT);
        if (event->time % 2 == 0)
            buffer->offset = take(&heap, bytes);
        else
            give_back(&heap, (Gap){buffer->offset, buffer->offset + bytes});
    }
    *total_bytes = heap.top;
done:
    free(events);
    free(heap.gaps);
    return status;
}
