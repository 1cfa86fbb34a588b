#include "engine/train/pace.h"

#include <math.h>

#include "common/checked.h"
#include "engine/train/tuning.h"

static const double report_seconds = 0.125;

Pace pace_create(const JobOptions *options, int64_t unrolled, double limit) {
    const YieldEvery every = options->yield_every;
    const double interval = every.mode == YIELD_AUTO    ? report_seconds
                            : every.mode == YIELD_TIMED ? every.milliseconds / 1000
                                                        : INFINITY;
    return (Pace){
        .mode = every.mode,
        .interval = limit > 0 ? fmin(interval, limit) : interval,
        .unrolled = unrolled,
        .adapts = options->adapts_steps,
        .steps = options->steps_per_execution,
    };
}

double pace_notice(const Pace *pace) {
    return pace->mode == YIELD_AUTO ? 0 : pace->interval;
}

int64_t pace_execution_end(const Pace *pace, int64_t position) {
    if (!pace->adapts) return round_up(position + 1, pace->steps);
    return position + (pace->warm ? max_i64(pace->steps - pace->done, 1) : 1);
}

/* The first step packs weights and touches fresh memory, so it says little about the others. */
void pace_measure(Pace *pace, int64_t steps, double seconds, bool ended) {
    pace->done += steps;
    pace->seconds += seconds;
    if (!ended) return;
    if (pace->adapts && pace->warm && pace->done && pace->seconds > 0) {
        const double step = pace->seconds / (double)pace->done;
        pace->step_seconds = pace->step_seconds > 0 ? (pace->step_seconds + step) / 2 : step;
        const double fitting = fmin(EXECUTION_SECONDS, pace->interval) / pace->step_seconds;
        const int64_t launches = llround(fmin(fitting, INT32_MAX) / (double)pace->unrolled);
        pace->steps = max_i64(launches, 1) * pace->unrolled;
    }
    pace->warm = true;
    pace->done = 0;
    pace->seconds = 0;
}

bool pace_yields(Pace *pace, PaceEvent event, double now) {
    if (pace->yield_time == 0) pace->yield_time = now;
    /* Of the two executions that end around the time, the nearer one yields. */
    const double half_execution = pace->step_seconds * (double)pace->steps / 2;
    const bool yields = now - pace->yield_time + half_execution >= pace->interval ||
                        pace->mode == YIELD_BATCH ||
                        (pace->mode == YIELD_EPOCH && event == PACE_EPOCH) ||
                        /* Validation may follow, and take long. */
                        (pace->mode == YIELD_AUTO && event == PACE_LAST_EXECUTION);
    if (yields) pace->yield_time = now;
    return yields;
}
