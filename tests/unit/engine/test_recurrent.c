/* The recurrent op in a graph: its gradients against finite differences, and when it packs. */
#include "common/checked.h"
#include "engine/compile/plan.h"
#include "tests/unit/engine/interpret.h"
#include "tests/unit/support.h"

enum { STEPS = 4, ROWS = 2, UNITS = 3 };
enum { X, KERNEL, INITIAL, BIAS, NOISE, VARIABLES };
enum { SOURCES = NOISE }; /* those before it have gradients */
enum { USES_SEQUENCE = 1, USES_STATE = 2, HAS_NOISE = 4, CHOICES = 8 };

typedef struct {
    StateTable table;
    Graph *g;
    Value *values[VARIABLES], *loss;
} Problem;

static Value *wavy_sum(Graph *g, Value *x) {
    Value *bent = graph_map1(g, FN_TANH, graph_shift(g, x, 0.5));
    return graph_reduce(g, REDUCE_SUM, bent, ALL_AXES, false);
}

static void make(Problem *p, CellKind cell, unsigned choices) {
    static const char *const names[] = {"x", "kernel", "initial", "bias", "noise"};
    static const float mask[STEPS][ROWS] = {{0, 1}, {1, 0}, {1, 1}, {1, 0}};
    const CellSizes sizes = cell_sizes(cell);
    const int64_t width = (int64_t)sizes.gates * UNITS;
    const Shape shapes[] = {SHAPE(STEPS, ROWS, width), SHAPE(UNITS, width),
                            SHAPE(sizes.states, ROWS, UNITS), SHAPE(UNITS),
                            SHAPE(sizes.gates, ROWS, UNITS)};
    *p = (Problem){0};
    assert_ok(graph_create(&p->table, &p->g));
    Graph *g = p->g;
    Value **v = p->values, *state;
    for (int i = 0; i < VARIABLES; i++) {
        const Role role = i == X ? ROLE_OPTIMIZER : ROLE_WEIGHT; /* x varies, as data does */
        const Variable wanted = {.name = names[i], .role = role, .shape = shapes[i]};
        v[i] = graph_variable(g, graph_declare(g, &wanted));
    }
    Value *y =
        graph_recurrent(g,
                        &(RecurrentSpec){{cell, GATE_TANH, GATE_SIGMOID},
                                         v[X],
                                         v[KERNEL],
                                         v[INITIAL],
                                         graph_constant(g, DTYPE_F32, SHAPE(STEPS, ROWS), mask),
                                         v[BIAS],
                                         choices & HAS_NOISE ? v[NOISE] : NULL},
                        &state);
    p->loss = graph_scalar(g, 0);
    if (choices & USES_SEQUENCE) p->loss = graph_add(g, p->loss, wavy_sum(g, y));
    if (choices & USES_STATE) p->loss = graph_add(g, p->loss, wavy_sum(g, state));
}

static void unmake(Problem *p) {
    graph_destroy(p->g);
    state_clear(&p->table);
}

static double loss_at(const Problem *p, double **variables) {
    Interpreter in = interpret(p->g, p->loss->node->number + 1, variables);
    const double loss = element(&in, p->loss, 0);
    arena_clear(&in.arena);
    return loss;
}

static void check_gradients(CellKind cell, unsigned choices) {
    const double h = 1e-5;
    Problem p;
    Value *gradients[SOURCES];
    double storage[VARIABLES][STEPS * ROWS * 4 * UNITS], *variables[VARIABLES];
    make(&p, cell, choices);
    graph_gradients(p.g, p.loss, p.values, SOURCES, gradients);
    assert_ok(graph_take_status(p.g));
    for (uint32_t i = 0; i < VARIABLES; i++) {
        variables[i] = storage[i];
        for (uint32_t k = 0; k < COUNT_OF(storage[i]); k++)
            storage[i][k] = 2 * random_uniform(k, random_bits(i, choices)) - 1;
    }
    Interpreter in = interpret(p.g, p.g->node_count, variables);
    for (int i = 0; i < SOURCES; i++) {
        for (int64_t k = 0; k < count_of(p.values[i]); k++) {
            const double old = variables[i][k];
            variables[i][k] = old + h;
            const double above = loss_at(&p, variables);
            variables[i][k] = old - h;
            const double slope = (above - loss_at(&p, variables)) / (2 * h);
            variables[i][k] = old;
            const double gradient = gradients[i] ? element(&in, gradients[i], k) : 0;
            if (!(fabs(gradient - slope) <= 1e-7))
                fail_msg("cell %d, choices %u, input %d[%d]: gradient %g, slope %g", cell, choices,
                         i, (int)k, gradient, slope);
        }
    }
    arena_clear(&in.arena);
    unmake(&p);
}

static void gradients_match_finite_differences(void **state) {
    (void)state;
    for (CellKind cell = 0; cell < CELL_KIND_COUNT; cell++)
        for (unsigned choices = 0; choices < CHOICES; choices++)
            if (choices & (USES_SEQUENCE | USES_STATE)) check_gradients(cell, choices);
}

typedef enum { PREDICTS, FROZEN, TRAINS } Use;

static void check_packing(Stream *stream, Use use) {
    Problem p;
    Plan *plan;
    Value *gradients[2];
    make(&p, CELL_LSTM, USES_STATE);
    graph_gradients(p.g, p.loss, p.values, COUNT_OF(gradients), gradients);
    graph_output(p.g, use == PREDICTS ? p.loss : gradients[X]);
    if (use == TRAINS) graph_assign(p.g, p.values[KERNEL]->variable, gradients[KERNEL]);
    assert_ok(plan_compile(p.g, stream, &plan));
    int in_setup = 0, in_step = 0;
    for (int i = 0; i < plan->launch_count; i++) {
        const OpSpec *spec = &plan->launches[i].kernel->spec;
        if (spec->kind != OP_RECURRENT && spec->kind != OP_RECURRENT_GRAD) continue;
        *(i < plan->setup_count ? &in_setup : &in_step) += plan->launches[i].packs;
        if (spec->kind == OP_RECURRENT)
            assert_int_equal(spec->output_count, use == PREDICTS ? 2 : 4);
    }
    assert_int_equal(in_setup, use == PREDICTS ? 1 : use == FROZEN ? 2 : 0);
    assert_int_equal(in_step, use == TRAINS ? 2 : 0);
    plan_destroy(plan);
    unmake(&p);
}

static void only_a_step_that_updates_the_kernel_packs_it(void **state) {
    (void)state;
    Stream *stream = cpu_stream_open(1);
    for (Use use = PREDICTS; use <= TRAINS; use++) check_packing(stream, use);
    cpu_stream_close(stream);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gradients_match_finite_differences),
        cmocka_unit_test(only_a_step_that_updates_the_kernel_packs_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
