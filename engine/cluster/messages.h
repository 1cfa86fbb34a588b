/* What a team and its ranks say to each other: a line of JSON for each message, with its `kind`,
 * through the standard streams that mpiexec forwards. Both sides are of one build, so this is no
 * stored format. A model or a checkpoint goes in a file instead, one at a time.
 *
 *     any rank   beat                      it is alive and working
 *                failed                    with a `code` and a `text`
 *     rank 0     log, executed, batch, summaries,
 *                epoch, checkpoint, ask    for the listener
 *                saved                     a checkpoint is in the file
 *                rest                      all ranks stand between two steps, and perhaps `wait`
 * for an answer or have `finished` the team   taken                     replies to a message that
 * says it `waits` yield, halt               rest at the next yield, or after this execution save,
 * export              at rest: write the file, and say `rest` again go                        ends
 * the rest, with the `answer` if one was due
 *
 * The end of its input tells rank 0 to end all ranks. One thread at a time. */
#ifndef ENGINE_CLUSTER_MESSAGES_H
#define ENGINE_CLUSTER_MESSAGES_H

#include <limits.h>

#include "engine/train/listener.h"

/* The files of one team, which begin alike. */
typedef struct {
    char text[PATH_MAX];
} TeamPath;
TeamPath team_path(const char *prefix, const char *name);

#define TEAM_ORDER "order"           /* JSON: all that a rank needs to make its job */
#define TEAM_PARCEL "parcel"         /* from rank 0 */
#define TEAM_CHECKPOINT "checkpoint" /* to start from, if it exists */

/* Takes the message over. NULL stands for one that memory was lacking for. */
MUST_CHECK Status message_send(int descriptor, json_t *message);
bool message_is(const json_t *message, const char *kind);
int64_t message_integer(const json_t *message, const char *key);
const char *message_text(const json_t *message, const char *key); /* "" if it has none */

/* Each gives a new object, or NULL. */
json_t *text_to_json(const char *text); /* which need not be valid UTF-8 */
json_t *progress_to_json(const Progress *progress);
json_t *notice_to_json(const Notice *notice); /* but for its model */
json_t *answer_to_json(const Answer *answer);
/* What they fill in points into the JSON and the arena. */
MUST_CHECK Status progress_from_json(const json_t *json, Arena *arena, Progress *progress);
MUST_CHECK Status notice_from_json(const json_t *json, Arena *arena, Notice *notice);
MUST_CHECK Status answer_from_json(const json_t *json, Arena *arena, Answer *answer);

/* The items' bytes go through the file. */
MUST_CHECK Status summaries_write(const Summaries *all, const char *path, json_t **json);
MUST_CHECK Status summaries_read(const json_t *json, const char *path, Arena *arena,
                                 Summaries *all);

/* Splits what a descriptor gives into lines. The rest of it starts zeroed. */
typedef struct {
    int descriptor; /* -1 after its end */
    char *bytes;
    size_t first, end;
} Lines;

/* Reads once, so the descriptor should be ready. */
MUST_CHECK Status lines_fill(Lines *lines);
/* A whole line, which lasts until the next fill, or NULL. */
char *lines_next(Lines *lines);
void lines_close(Lines *lines);

#endif
