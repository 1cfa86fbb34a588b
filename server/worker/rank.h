/* One rank's side of the talk with its team in the server; see engine/cluster/messages.h. All ranks
 * run the same job and its callbacks, and rank 0 speaks for them. There is one thread. */
#ifndef SERVER_WORKER_RANK_H
#define SERVER_WORKER_RANK_H

#include "engine/cluster/messages.h"
#include "engine/train/job.h"
#include "server/worker/world.h"

typedef struct {
    World world;
    const char *prefix; /* of the team's files */
    int output;
    Lines input;

    double beat_time; /* of the next */
    int untaken;      /* messages since the last that was awaited */
    bool running, resting, halted;
    Turn turn;
    Status failure; /* in a function of the listener that gives no status */
    json_t *go;     /* the last, while its answer is in use */
    bool answered;
    Answer answer;
    Arena arena;
} Rank;

/* Takes the standard streams over. What anything else prints then goes to the errors. */
void rank_init(Rank *rank, int number, const char *prefix);
JobListener rank_listener(Rank *rank, bool saves, double save_seconds);

/* Returns when the job has finished, or the team wants no more of it. */
MUST_CHECK Status rank_run(Rank *rank, Job *job, bool exports);
/* Tells the team, and frees `failure`. */
void rank_fail(Rank *rank, Status failure);

#endif
