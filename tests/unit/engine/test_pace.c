/* The heuristic of yields, by a clock that only the steps move. */
#include <math.h>

#include "engine/train/pace.h"
#include "tests/unit/support.h"

typedef struct {
    Pace pace;
    double now;
    int64_t position;
    int yields;
} Trial;

static Trial trial_of(YieldEvery every, int64_t unrolled, double limit) {
    const JobOptions options = {
        .yield_every = every, .steps_per_execution = 5 * unrolled, .adapts_steps = true};
    return (Trial){pace_create(&options, unrolled, limit), .now = 100};
}

/* Gives the steps of the execution. */
static int64_t execute(Trial *t, double step_seconds) {
    const int64_t steps = pace_execution_end(&t->pace, t->position) - t->position;
    t->position += steps;
    t->now += (double)steps * step_seconds;
    pace_measure(&t->pace, steps, (double)steps * step_seconds, true);
    t->yields += pace_yields(&t->pace, PACE_EXECUTION, t->now);
    return steps;
}

static int64_t train_for(Trial *t, double seconds, double step_seconds) {
    int64_t steps = 0;
    t->yields = 0;
    for (const double end = t->now + seconds; t->now < end;) steps = execute(t, step_seconds);
    return steps;
}

static void the_first_step_is_left_out(void **state) {
    (void)state;
    Trial t = trial_of((YieldEvery){0}, 1, 0);
    assert_int_equal(execute(&t, 30), 1);
    assert_int_equal(execute(&t, 1e-4), 5);
    assert_int_equal(execute(&t, 1e-4), 160);
}

static void executions_follow_the_speed_and_reports_do_not(void **state) {
    (void)state;
    Trial t = trial_of((YieldEvery){0}, 1, 0);
    const double speeds[] = {1e-6, 1e-3, 2e-5, 4e-3, 0.05, 1e-4};
    for (size_t i = 0; i < sizeof speeds / sizeof *speeds; i++) {
        for (int settling = 0; settling < 20; settling++) execute(&t, speeds[i]);
        assert_int_equal(train_for(&t, 10, speeds[i]), fmax(round(0.016 / speeds[i]), 1));
        assert_int_in_range(t.yields, 66, 100); /* 80, as near as whole executions come */
    }
    train_for(&t, 200, 2);
    train_for(&t, 20, 2);
    assert_int_equal(t.yields, 10);
}

static void the_unrolling_stays(void **state) {
    (void)state;
    Trial t = trial_of((YieldEvery){0}, 7, 0);
    assert_int_equal(train_for(&t, 1, 1e-4), 161);
    assert_int_equal(train_for(&t, 1000, 1), 7);
}

static void an_interrupt_does_not_start_the_execution_over(void **state) {
    (void)state;
    Trial t = trial_of((YieldEvery){0}, 1, 0);
    train_for(&t, 1, 1e-3);
    pace_measure(&t.pace, 10, 0.01, false);
    assert_int_equal(execute(&t, 1e-3), 6);
    assert_int_equal(execute(&t, 1e-3), 16);
}

static void given_steps_stay_as_they_are(void **state) {
    (void)state;
    Trial t = {pace_create(&(JobOptions){.steps_per_execution = 3}, 1, 0), .now = 1};
    assert_int_equal(execute(&t, 1), 3);
    assert_int_equal(train_for(&t, 1, 1e-5), 3);
    assert_int_equal(pace_execution_end(&t.pace, 4), 6);
}

static void each_mode_has_its_rhythm_unless_the_limit_is_shorter(void **state) {
    (void)state;
    const struct {
        YieldEvery every;
        double limit, notice;
        int yields; /* in 4 s of steps of 1 ms */
        bool at_epoch;
    } cases[] = {
        {{YIELD_AUTO, 0}, 0, 0, 31, false},         {{YIELD_TIMED, 800}, 0, 0.8, 5, false},
        {{YIELD_TIMED, 4}, 0, 0.004, 1000, false},  {{YIELD_TIMED, 800}, 0.4, 0.4, 10, false},
        {{YIELD_BATCH, 0}, 0, INFINITY, 250, true}, {{YIELD_EPOCH, 0}, 0, INFINITY, 0, true},
        {{YIELD_NEVER, 0}, 0, INFINITY, 0, false},  {{YIELD_NEVER, 0}, 0.4, 0.4, 10, false},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        Trial t = trial_of(cases[i].every, 1, cases[i].limit);
        train_for(&t, 1, 1e-3);
        train_for(&t, 4, 1e-3);
        assert_int_in_range(t.yields, cases[i].yields, cases[i].yields + (cases[i].yields > 0));
        assert_true(pace_notice(&t.pace) == cases[i].notice);
        assert_int_equal(pace_yields(&t.pace, PACE_EPOCH, t.now), cases[i].at_epoch);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_step_is_left_out),
        cmocka_unit_test(executions_follow_the_speed_and_reports_do_not),
        cmocka_unit_test(the_unrolling_stays),
        cmocka_unit_test(an_interrupt_does_not_start_the_execution_over),
        cmocka_unit_test(given_steps_stay_as_they_are),
        cmocka_unit_test(each_mode_has_its_rhythm_unless_the_limit_is_shorter),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
