/* Does a job's work in several processes. The job stays in the server, compiled but with no
 * instance, and hands its calls on to these. Its listener hears what that of rank 0 does, each
 * thing once, however often the ranks start again. A team belongs to the thread that has the job.
 */
#ifndef ENGINE_CLUSTER_TEAM_H
#define ENGINE_CLUSTER_TEAM_H

#include "engine/cluster/mpiexec.h"
#include "engine/data/file.h"
#include "engine/train/job.h"

typedef struct Team Team;

typedef struct {
    MpiexecOptions mpiexec;
    double timeout; /* after which a silent rank has stalled */
    int restarts;   /* at most */
    /* Called when the last rank has gone. */
    void (*release)(void *context);
    void *context;
} TeamOptions;

/* Takes `order` over, and calls `release` whatever the outcome. Ranks start at the first advance.
 */
MUST_CHECK Status team_create(Job *job, const TeamOptions *options, json_t *order, Team **team);
void team_destroy(Team *team);

/* For the job's functions of these names. */
MUST_CHECK Status team_advance(Team *team, Turn *turn);
MUST_CHECK Status team_suspend(Team *team);
MUST_CHECK Status team_export(Team *team, Archive **archive);
MUST_CHECK Status team_write_checkpoint(const Team *team, ByteSink *sink, void *context);

#endif
