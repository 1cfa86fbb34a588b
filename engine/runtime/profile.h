/* The times of the launches of some steps. It belongs to the thread that has the job. */
#ifndef ENGINE_RUNTIME_PROFILE_H
#define ENGINE_RUNTIME_PROFILE_H

#include "engine/compile/plan.h"

typedef struct Profile Profile;

enum { PROFILE_BYTES = 32 << 20 }; /* the most that one and its reports take */

/* The first step that it hears of has that number. The launches' plans outlive it. */
MUST_CHECK Status profile_create(int64_t first_step, Profile **profile);
void profile_destroy(Profile *profile);

/* Times are by `clock_seconds`. Once it is full, it keeps the steps that it has. */
void profile_add(Profile *profile, const Launch *launch, double began, double ended,
                 bool ends_step);

typedef struct {
    const char *trace;  /* JSON, in Chrome's trace event format */
    const char *layers; /* a table, with the slowest layer first */
    const char *line;   /* for the job's log */
} ProfileReport;

MUST_CHECK Status profile_report(const Profile *profile, Arena *arena, ProfileReport *report);

#endif
