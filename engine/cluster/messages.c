#include "engine/cluster/messages.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/json.h"

TeamPath team_path(const char *prefix, const char *name) {
    TeamPath path;
    snprintf(path.text, sizeof path.text, "%s%s", prefix, name);
    return path;
}

/* In one write, so that a short line never mixes with another's. */
Status message_send(int descriptor, json_t *message) {
    char *line = message ? json_dumps(message, JSON_COMPACT | JSON_ENSURE_ASCII) : NULL;
    json_decref(message);
    if (!line) return status_out_of_memory();
    Status status = OK;
    size_t left = strlen(line) + 1;
    line[left - 1] = '\n';
    for (const char *at = line; left && !status;) {
        const ssize_t count = write(descriptor, at, left);
        if (count < 0 && errno != EINTR) status = status_from_errno("cannot send a message");
        if (count > 0) at += count, left -= (size_t)count;
    }
    free(line);
    return status;
}

bool message_is(const json_t *message, const char *kind) {
    return strcmp(message_text(message, "kind"), kind) == 0;
}

int64_t message_integer(const json_t *message, const char *key) {
    return json_integer_value(json_object_get(message, key));
}

const char *message_text(const json_t *message, const char *key) {
    return json_string_value(json_object_get(message, key)) ?: "";
}

json_t *text_to_json(const char *text) {
    json_t *json = json_string(text);
    char *plain = json ? NULL : strdup(text);
    for (char *c = plain; c && *c; c++)
        if ((unsigned char)*c > '~') *c = '?';
    if (plain) json = json_string(plain);
    free(plain);
    return json;
}

/* Structs */

/* REAL is written as text, since JSON has no NaN. */
typedef struct {
    size_t offset;
    enum { END, INT, INT64, BOOL, REAL } type;
} Member;

#define MEMBER(Type, name)                                                                         \
    {offsetof(Type, name),                                                                         \
     _Generic((Type){0}.name, int64_t: INT64, bool: BOOL, double: REAL, int: INT, unsigned: INT)}

static const Member progress_members[] = {
    MEMBER(Progress, epoch),
    MEMBER(Progress, epochs),
    MEMBER(Progress, batch),
    MEMBER(Progress, batches),
    MEMBER(Progress, seconds),
    MEMBER(Progress, validation_seconds),
    {0},
};

static const Member state_members[] = {
    MEMBER(CallbackState, best),
    MEMBER(CallbackState, has_best),
    MEMBER(CallbackState, wait),
    MEMBER(CallbackState, best_epoch),
    MEMBER(CallbackState, stopped_epoch),
    MEMBER(CallbackState, cooldown_counter),
    {0},
};

static const Member notice_members[] = {
    MEMBER(Notice, callback),      MEMBER(Notice, hook),
    MEMBER(Notice, overwrites),    MEMBER(Notice, stop_training),
    MEMBER(Notice, learning_rate), MEMBER(Notice, has_learning_rate),
    MEMBER(Notice, timeout),       {0},
};

static const Member answer_members[] = {
    MEMBER(Answer, gone),          MEMBER(Answer, sets_stop_training),
    MEMBER(Answer, stop_training), MEMBER(Answer, sets_learning_rate),
    MEMBER(Answer, learning_rate), {0},
};

static const Member summary_members[] = {
    MEMBER(Summary, kind),  MEMBER(Summary, size),     MEMBER(Summary, height),
    MEMBER(Summary, width), MEMBER(Summary, channels), {0},
};

static const Member log_members[] = {MEMBER(LogEntry, value), {0}};

static json_t *members_to_json(const Member *members, const void *object) {
    json_t *list = json_array();
    for (const Member *m = members; m->type != END; m++) {
        const void *at = (const char *)object + m->offset;
        list = json_with(list, m->type == REAL    ? json_sprintf("%a", *(const double *)at)
                               : m->type == INT64 ? json_integer(*(const int64_t *)at)
                               : m->type == INT   ? json_integer(*(const int *)at)
                                                  : json_integer(*(const bool *)at));
    }
    return list;
}

static void members_from_json(const Member *members, const json_t *list, void *object) {
    for (const Member *m = members; m->type != END; m++) {
        const json_t *item = json_array_get(list, (size_t)(m - members));
        void *at = (char *)object + m->offset;
        if (m->type == REAL) *(double *)at = strtod(json_string_value(item) ?: "", NULL);
        if (m->type == INT64) *(int64_t *)at = json_integer_value(item);
        if (m->type == INT) *(int *)at = (int)json_integer_value(item);
        if (m->type == BOOL) *(bool *)at = json_integer_value(item);
    }
}

/* Each is its value and then its name. */
static json_t *logs_to_json(const LogEntry *logs, int count) {
    json_t *list = json_array();
    for (int i = 0; i < count; i++)
        list = json_with(
            list, json_with(members_to_json(log_members, &logs[i]), text_to_json(logs[i].name)));
    return list;
}

static Status logs_from_json(const json_t *json, Arena *arena, const LogEntry **logs, int *count) {
    const json_t *list = json_object_get(json, "logs");
    LogEntry *entries = ARENA_NEW(arena, LogEntry, json_array_size(list));
    for (size_t i = 0; entries && i < json_array_size(list); i++) {
        members_from_json(log_members, json_array_get(list, i), &entries[i]);
        entries[i].name = json_string_value(json_array_get(json_array_get(list, i), 1)) ?: "";
    }
    *logs = entries;
    *count = (int)json_array_size(list);
    return allocated(entries);
}

json_t *progress_to_json(const Progress *progress) {
    json_t *states = json_array();
    for (int i = 0; i < progress->callback_count; i++)
        states = json_with(states, members_to_json(state_members, &progress->callbacks[i]));
    return json_pack("{so so so}", "members", members_to_json(progress_members, progress), "logs",
                     logs_to_json(progress->logs, progress->log_count), "callbacks", states);
}

Status progress_from_json(const json_t *json, Arena *arena, Progress *progress) {
    const json_t *list = json_object_get(json, "callbacks");
    CallbackState *states = ARENA_NEW(arena, CallbackState, json_array_size(list));
    if (!states) return status_out_of_memory();
    *progress = (Progress){.callbacks = states, .callback_count = (int)json_array_size(list)};
    for (size_t i = 0; i < json_array_size(list); i++)
        members_from_json(state_members, json_array_get(list, i), &states[i]);
    members_from_json(progress_members, json_object_get(json, "members"), progress);
    return logs_from_json(json, arena, &progress->logs, &progress->log_count);
}

json_t *notice_to_json(const Notice *notice) {
    return json_pack("{so so}", "members", members_to_json(notice_members, notice), "progress",
                     progress_to_json(notice->progress));
}

Status notice_from_json(const json_t *json, Arena *arena, Notice *notice) {
    Progress *progress = ARENA_NEW(arena, Progress, 1);
    if (!progress) return status_out_of_memory();
    *notice = (Notice){.progress = progress};
    members_from_json(notice_members, json_object_get(json, "members"), notice);
    return progress_from_json(json_object_get(json, "progress"), arena, progress);
}

json_t *answer_to_json(const Answer *answer) {
    return json_pack("{so so}", "members", members_to_json(answer_members, answer), "logs",
                     logs_to_json(answer->logs, answer->log_count));
}

Status answer_from_json(const json_t *json, Arena *arena, Answer *answer) {
    *answer = (Answer){0};
    members_from_json(answer_members, json_object_get(json, "members"), answer);
    return logs_from_json(json, arena, &answer->logs, &answer->log_count);
}

Status summaries_write(const Summaries *all, const char *path, json_t **json) {
    FILE *file = fopen(path, "we");
    if (!file) return status_from_errno("cannot make their file");
    json_t *items = json_array();
    for (const Summary *s = all->items; s < all->items + all->count; s++) {
        items = json_with(
            items, json_pack("[oo]", members_to_json(summary_members, s), text_to_json(s->tag)));
        fwrite(s->bytes, 1, (size_t)s->size, file);
    }
    const bool failed = ferror(file);
    if (fclose(file) != 0 || failed) {
        json_decref(items);
        return status_from_errno("cannot write them");
    }
    return allocated(*json = json_pack("{si sI so}", "file", all->file, "step",
                                       (json_int_t)all->step, "items", items));
}

Status summaries_read(const json_t *json, const char *path, Arena *arena, Summaries *all) {
    Status status = OK;
    const json_t *items = json_object_get(json, "items");
    FILE *file = fopen(path, "re");
    if (!file) return status_from_errno("cannot open the summaries of rank 0");
    *all =
        (Summaries){(SummaryFile)message_integer(json, "file"), message_integer(json, "step"),
                    ARENA_NEW(arena, Summary, json_array_size(items)), (int)json_array_size(items)};
    TRY(allocated(all->items));
    for (Summary *s = all->items; s < all->items + all->count; s++) {
        const json_t *item = json_array_get(items, (size_t)(s - all->items));
        members_from_json(summary_members, json_array_get(item, 0), s);
        s->tag = json_string_value(json_array_get(item, 1)) ?: "";
        void *bytes = arena_alloc(arena, 1, (size_t)s->size + 1);
        TRY(allocated(s->bytes = bytes));
        if (fread(bytes, 1, (size_t)s->size, file) != (size_t)s->size)
            TRY(status_new(STATUS_DATA_LOSS, "the summaries of rank 0 are cut short"));
    }
done:
    fclose(file);
    unlink(path);
    return status;
}

/* Lines */

Status lines_fill(Lines *lines) {
    enum { READ_BYTES = 1 << 16 };
    lines->end -= lines->first;
    if (lines->first) memmove(lines->bytes, lines->bytes + lines->first, lines->end);
    lines->first = 0;
    char *bytes = realloc(lines->bytes, lines->end + READ_BYTES);
    if (!bytes) return status_out_of_memory();
    lines->bytes = bytes;
    const ssize_t count = read(lines->descriptor, bytes + lines->end, READ_BYTES);
    if (count > 0) {
        lines->end += (size_t)count;
    } else if (count == 0 || (errno != EINTR && errno != EAGAIN)) {
        close(lines->descriptor);
        lines->descriptor = -1;
    }
    return OK;
}

char *lines_next(Lines *lines) {
    if (lines->first == lines->end) return NULL;
    char *line = lines->bytes + lines->first, *end = memchr(line, '\n', lines->end - lines->first);
    if (!end) return NULL;
    *end = '\0';
    lines->first = (size_t)(end + 1 - lines->bytes);
    return line;
}

void lines_close(Lines *lines) {
    if (lines->descriptor >= 0) close(lines->descriptor);
    free(lines->bytes);
    *lines = (Lines){.descriptor = -1};
}
