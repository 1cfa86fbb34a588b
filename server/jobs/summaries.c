#include "server/jobs/summaries.h"

#include <inttypes.h>
#include <string.h>

#include "engine/train/callbacks/tensorboard.h"
#include "server/jobs/run.h"
#include "server/monitor/tfevents.h"
#include "server/rpc/message.h"

/* TensorBoard reads a folder's files in the order of their names, so a name has the job's time. */
static char *path_of(SummaryFile file, const char *job_id, int64_t create_time, Arena *arena) {
    if (file == SUMMARY_TRACE || file == SUMMARY_LAYERS)
        return arena_printf(arena, "profile/%s.%s", job_id,
                            file == SUMMARY_TRACE ? "trace.json" : "layers.txt");
    return arena_printf(arena, "%s/events.out.tfevents.%" PRId64 ".%s",
                        file == SUMMARY_TRAIN ? "train" : "validation", create_time, job_id);
}

/* Writing */

static Status store_summaries(Run *run, const Summaries *all, Arena *arena) {
    Status status = OK;
    Store *store = run->jobs->options.store;
    Measured *known = &run->measured;
    const Summary *first = all->items;
    const Google__Protobuf__Timestamp now = timestamp_now();
    ProtobufCBinaryData bytes = {(size_t)first->size, (uint8_t *)first->bytes};
    if (!known->create_time) {
        Fitd__V1__Job *info;
        TRY(run_load_info(run, arena, &info));
        known->create_time = info->create_time->seconds;
    }
    const char *path = path_of(all->file, run->id, known->create_time, arena);
    const char *key = arena_printf(arena, "%" PRId64 " %s", all->step, first->tag);
    if (!path || !key) return status_out_of_memory();
    if (first->kind != SUMMARY_TEXT && !known->has_header[all->file]) {
        TRY(tfevents_header(timestamp_seconds(&now), arena, &bytes));
        TRY(store_summary_add(store, run->id, path, "header", bytes));
        known->has_header[all->file] = true;
    }
    if (first->kind != SUMMARY_TEXT)
        TRY(tfevents_records(all, timestamp_seconds(&now), arena, &bytes));
    TRY(store_summary_add(store, run->id, path, key, bytes));
done:
    return status;
}

/* No job fails for the sake of its charts. */
void run_summarize(void *context, const Summaries *summaries) {
    Run *run = context;
    Arena arena = {0};
    Status status = store_summaries(run, summaries, &arena);
    if (status && !run->measured.lost_summary)
        log_printf(&run->listener.logger, LOG_WARNING, "TensorBoard: some summaries are lost: %s",
                   status_message(status));
    if (status) run->measured.lost_summary = true;
    status_free(status);
    arena_clear(&arena);
}

/* Reading */

static Status scalars_of(const Fitd__V1__Event *event, SummaryFile file, bool with_header,
                         Arena *arena, ProtobufCBinaryData *bytes) {
    Status status = OK;
    const Fitd__V1__EpochEvent *epoch = event->epoch;
    const double time = timestamp_seconds(event->time);
    ProtobufCBinaryData header = {0}, records;
    Summaries all;
    LogEntry *logs = ARENA_NEW(arena, LogEntry, epoch->n_logs);
    TRY(allocated(logs));
    for (size_t i = 0; i < epoch->n_logs; i++)
        logs[i] = (LogEntry){epoch->logs[i]->name, epoch->logs[i]->value};
    const Progress progress = {epoch->epoch, .logs = logs, .log_count = (int)epoch->n_logs};
    TRY(tensorboard_epoch_scalars(&progress, file, arena, &all));
    if (!all.count) return OK;
    if (with_header) TRY(tfevents_header(time, arena, &header));
    TRY(tfevents_records(&all, time, arena, &records));
    bytes->len = header.len + records.len;
    TRY(allocated(bytes->data = arena_alloc(arena, bytes->len, 1)));
    if (with_header) memcpy(bytes->data, header.data, header.len);
    memcpy(bytes->data + header.len, records.data, records.len);
done:
    return status;
}

/* Takes one step through the events. `*ended` if there is none left. */
static Status piece_from_event(SummaryReader *r, Store *store, Arena *arena, Piece *piece,
                               bool *ended) {
    Fitd__V1__Event *event;
    Status status = store_job_event(store, r->job_id, r->sequence, arena, &event);
    *ended = !status && !event;
    if (status || !event) return status;
    const bool is_epoch = event->kind_case == FITD__V1__EVENT__KIND_EPOCH;
    const SummaryFile file = r->file;
    r->file = is_epoch && file == SUMMARY_TRAIN ? SUMMARY_VALIDATION : SUMMARY_TRAIN;
    if (r->file == SUMMARY_TRAIN) r->sequence = event->sequence;
    if (!is_epoch) return OK;
    /* The callback stores an epoch's scalars before the epoch's event. */
    Piece *stored = NULL;
    if (!r->number) TRY(store_summary_next(store, r->job_id, 0, arena, &stored));
    *ended = stored != NULL;
    if (!*ended) TRY(scalars_of(event, file, r->sizes[file] == 0, arena, &piece->chunk));
    if (!piece->chunk.len) return OK;
    piece->number = ++r->number;
    piece->offset = r->sizes[file];
    r->sizes[file] += (int64_t)piece->chunk.len;
    TRY(allocated(piece->path = path_of(file, r->job_id, r->create_time, arena)));
done:
    return status;
}

Status summary_reader_next(SummaryReader *r, Store *store, Arena *arena, Piece **piece) {
    Status status = OK;
    *piece = NULL;
    if (!r->number) TRY(store_summary_next(store, r->job_id, r->after, arena, piece));
    for (bool ended = false; !*piece && !ended && !status;) {
        Arena own = {0};
        Piece made = FITD__V1__DOWNLOAD_TENSOR_BOARD_RESPONSE__INIT;
        status = piece_from_event(r, store, &own, &made, &ended);
        if (!status && made.number > r->after) {
            arena_adopt(arena, &own);
            status = allocated(*piece = arena_copy(arena, &made, sizeof made));
        }
        arena_clear(&own);
    }
    if (*piece) r->after = (*piece)->number;
done:
    return status;
}
