/* Brings a range of a dataset's rows to where a step can gather them.
 *
 * A host reads the dataset where it lies. Another device gets a copy, or, if that does not fit, a
 * ring of two halves: steps read one while the other is filled, in the order of use, on a second
 * stream. A Feed belongs to the thread that has entered the job's stream. */
#ifndef ENGINE_RUNTIME_FEED_H
#define ENGINE_RUNTIME_FEED_H

#include "engine/step/step.h"
#include "kernels/device.h"

typedef struct {
    Columns x, y, weights;
    Columns cached; /* the frozen layers' outputs, for this range of rows alone */
    int64_t first_row, rows;
    /* If not 0, the range is taken from all of that many rows in the order that the key gives. */
    int64_t mixed_rows;
    uint32_t mix_key;
    int classes; /* if y is known to number that many; else 0 */
    Mapping file;
    bool drop_pages; /* of that file after use, since there is no room for them all */
    bool shuffle;
    int64_t batch_size;
    int64_t half_batches; /* in each half of the ring; 0 for no ring */
} FeedSpec;

/* Adds the nodes that gather the next `size` rows, or this rank's shard of them. Past the last row,
 * a batch is padded with rows whose results mean nothing. The Batch's arrays go in `arena`. */
MUST_CHECK Status feed_lower(const FeedSpec *spec, Graph *g, int64_t size, Arena *arena,
                             Batch *batch);
/* Comes last in the step, since random draws depend on the position too. */
void feed_lower_advance(Graph *g, int64_t size);

int64_t feed_row_bytes(const FeedSpec *spec);
/* On a device that is not the host. A ring takes as much staging memory again. */
int64_t feed_device_bytes(const FeedSpec *spec);

typedef struct Feed Feed;

/* The spec and the stream outlive the feed. */
MUST_CHECK Status feed_create(const FeedSpec *spec, Stream *stream, Feed **feed);
void feed_destroy(Feed *feed);

/* The device address of each column, for `routine_create`. */
void *const *feed_columns(const Feed *feed);

void feed_begin_pass(Feed *feed, uint32_t order_key, int64_t first_batch);
/* Before the pass's first step: it begins at another batch. */
void feed_seek(Feed *feed, int64_t first_batch);

/* Around the queueing of steps. The first lowers `count` to the batches from `batch` on that will
 * be there for them, and the second starts on what follows. */
MUST_CHECK Status feed_before_steps(Feed *feed, int64_t batch, int64_t *count);
MUST_CHECK Status feed_after_steps(Feed *feed);

#endif
