/* Random graphs of every builder. Their gradients must agree with finite differences in double
 * precision, and their compiled plans with the interpreter, over two steps that write variables. */
#include <stdio.h>
#include <stdlib.h>

#include "common/checked.h"
#include "engine/runtime/instance.h"
#include "tests/unit/engine/interpret.h"
#include "tests/unit/support.h"

enum { GRAPHS = 400, MOVES = 14, MAX_WEIGHTS = 64, MAX_ELEMENTS_HERE = 1500 };

typedef struct {
    uint32_t seed, draws;
    StateTable table;
    Graph *g;
    Value *values[MOVES + 1];
    int value_count;
    const Variable *trained[MAX_WEIGHTS];
    int trained_count;
    Value *loss, *gradients[MAX_WEIGHTS];
    int forward_nodes;
} Maker;

static int pick(Maker *m, int64_t count) {
    return (int)(random_bits(m->draws++, m->seed) % (uint32_t)count);
}

static const Variable *declare(Maker *m, Shape shape) {
    char name[16];
    snprintf(name, sizeof name, "w%d", m->table.count);
    Variable wanted = {
        .name = name, .shape = shape, .fill = {.kind = FILL_UNIFORM, .a = -1, .b = 1}};
    return graph_declare(m->g, &wanted);
}

/* A third of the weights are frozen, which gives the plan a set-up. */
static Value *weight(Maker *m, Shape shape) {
    const Variable *variable = declare(m, shape);
    if (pick(m, 3) || !m->trained_count) m->trained[m->trained_count++] = variable;
    return graph_variable(m->g, variable);
}

static Shape channels_of(const Value *x) {
    return SHAPE(value_shape(x).dims[3]);
}

/* Each move makes a value of rank 4 from another. */

static Value *move_unary(Maker *m, Value *x) {
    static const Fn fns[] = {FN_NEGATE, FN_ABS, FN_TANH, FN_SIGMOID, FN_SOFTPLUS, FN_ERF,
                             FN_EXP,    FN_LOG, FN_SQRT, FN_LOG1P,   FN_EXPM1};
    int which = pick(m, COUNT_OF(fns));
    if (which >= 6) x = graph_shift(m->g, graph_map1(m->g, FN_TANH, x), 1.5);
    return graph_map1(m->g, fns[which], x);
}

static Value *move_binary(Maker *m, Value *x) {
    static const Fn fns[] = {FN_ADD, FN_SUBTRACT, FN_MULTIPLY, FN_MAXIMUM, FN_MINIMUM, FN_DIVIDE};
    Value *other = m->values[pick(m, m->value_count)];
    Shape shape = value_shape(x);
    for (int i = 0; i < 4; i++) shape.dims[i] = pick(m, 2) ? shape.dims[i] : 1;
    if (!shape_equal(value_shape(other), value_shape(x))) other = weight(m, shape);
    Fn fn = fns[pick(m, COUNT_OF(fns))];
    if (fn == FN_DIVIDE) other = graph_shift(m->g, graph_multiply(m->g, other, other), 1);
    /* Two ways to one number would tie in one precision and not in the other. */
    if (fn == FN_MAXIMUM || fn == FN_MINIMUM) other = graph_shift(m->g, other, 0.0123);
    return graph_map2(m->g, fn, x, other);
}

static Value *move_where(Maker *m, Value *x) {
    Value *index = graph_index(m->g, value_shape(x), pick(m, 4));
    Value *first = graph_map2(m->g, FN_INT_LESS, index, graph_integer(m->g, 1));
    return graph_map3(m->g, FN_WHERE, first, graph_scale(m->g, x, 2), weight(m, channels_of(x)));
}

/* What may follow a product, in the orders that the compiler absorbs. */
static Value *epilogue(Maker *m, Value *x) {
    if (pick(m, 2)) x = graph_add(m->g, x, weight(m, channels_of(x)));
    if (pick(m, 2)) {
        Value *scale = graph_map1(m->g, FN_EXP, weight(m, channels_of(x)));
        x = graph_add(m->g, graph_multiply(m->g, x, scale), weight(m, channels_of(x)));
    }
    return pick(m, 2) ? graph_relu(m->g, x, pick(m, 2) ? INFINITY : 0.75) : x;
}

static Value *move_matmul(Maker *m, Value *x) {
    Shape shape = value_shape(x), right = SHAPE(shape.dims[3], 1 + pick(m, 5));
    if (!pick(m, 3)) right = SHAPE(shape.dims[1], right.dims[0], right.dims[1]);
    return epilogue(m, graph_matmul(m->g, x, weight(m, right)));
}

static Window some_window(Maker *m) {
    Window w = {.rank = 2};
    for (int i = 0; i < 2; i++) {
        w.size[i] = 1 + pick(m, 3);
        w.stride[i] = 1 + pick(m, 2);
        w.dilation[i] = 1;
        w.pad_before[i] = (w.size[i] - 1) / 2;
        w.pad_after[i] = w.size[i] / 2;
    }
    return w;
}

static Value *move_conv(Maker *m, Value *x) {
    Window w = some_window(m);
    int64_t channels = value_shape(x).dims[3], groups = pick(m, 3) ? 1 : channels;
    Shape filter = SHAPE(w.size[0], w.size[1], channels / groups, groups * (1 + pick(m, 3)));
    return epilogue(m, graph_conv(m->g, x, weight(m, filter), w, (int)groups));
}

static Value *move_conv_transpose(Maker *m, Value *x) {
    Window w = some_window(m);
    Shape from = value_shape(x);
    Shape to = SHAPE(from.dims[0], from.dims[1] * w.stride[0], from.dims[2] * w.stride[1], 2);
    Value *filter = weight(m, SHAPE(w.size[0], w.size[1], 2, from.dims[3]));
    return graph_conv_transpose(m->g, x, filter, w, 1, to);
}

/* Noise keeps equal values, between which a maximum has no derivative, out of a window. */
static Value *untied(Maker *m, Value *x) {
    return graph_add(m->g, x, weight(m, value_shape(x)));
}

static Value *move_pool(Maker *m, Value *x) {
    if (pick(m, 2)) return graph_pool(m->g, POOL_AVERAGE, x, some_window(m));
    return graph_pool(m->g, POOL_MAX, epilogue(m, untied(m, x)), some_window(m));
}

static Value *move_batch_norm(Maker *m, Value *x) {
    Shape c = channels_of(x);
    Value *gamma = pick(m, 4) ? weight(m, c) : graph_scalar(m->g, 1), *beta = weight(m, c);
    const Variable *mean = declare(m, c), *variance = declare(m, c);
    x = graph_batch_norm(m->g, x, gamma, beta, mean, variance, 0.1, 0.9);
    return pick(m, 2) ? graph_relu(m->g, x, 0.75) : x;
}

static Value *move_softmax(Maker *m, Value *x) {
    int axis = pick(m, 4);
    return graph_softmax(m->g, x, axis, pick(m, 2));
}

static Value *move_reduce(Maker *m, Value *x) {
    unsigned axes = 1U << pick(m, 4);
    axes |= 1U << pick(m, 4);
    if (pick(m, 2)) return graph_subtract(m->g, x, graph_mean(m->g, x, axes, true));
    return graph_reduce(m->g, pick(m, 2) ? REDUCE_MAX : REDUCE_MIN, untied(m, x), axes, true);
}

static Value *move_transpose(Maker *m, Value *x) {
    int order[4];
    for (uint32_t i = 0; i < 4; i++) order[i] = (int)random_permute(i, 4, m->seed + m->draws);
    return graph_transpose(m->g, x, order);
}

static Value *move_reshape(Maker *m, Value *x) {
    Shape s = value_shape(x);
    Shape shapes[] = {SHAPE(s.dims[0], s.dims[2], s.dims[1], s.dims[3]),
                      SHAPE(s.dims[0], s.dims[1] * s.dims[2], 1, s.dims[3]),
                      SHAPE(s.dims[3], s.dims[1], s.dims[2], s.dims[0])};
    return graph_reshape(m->g, x, shapes[pick(m, COUNT_OF(shapes))]);
}

static Value *move_slice(Maker *m, Value *x) {
    int axis = pick(m, 4), step = 1 + pick(m, 2);
    int64_t size = value_shape(x).dims[axis], start = pick(m, min_i64(size, 2));
    int64_t count = ceil_div(size - start, step);
    return pick(m, 2) ? graph_slice(m->g, x, axis, start, count, step)
                      : graph_slice(m->g, x, axis, size - 1 - start, count, -step);
}

static Value *move_pad(Maker *m, Value *x) {
    int64_t before[4] = {0}, after[4] = {0};
    before[pick(m, 4)] = 1;
    after[pick(m, 4)] = 2;
    return graph_shift(m->g, graph_pad(m->g, x, before, after), 0.25);
}

static Value *move_concatenate(Maker *m, Value *x) {
    Value *other = pick(m, 2) ? graph_scale(m->g, x, 0.5) : weight(m, value_shape(x));
    return graph_concatenate(m->g, (Value *[]){x, other}, 2, pick(m, 4));
}

static Value *move_dropout(Maker *m, Value *x) {
    return graph_multiply(m->g, x, graph_random_uniform(m->g, value_shape(x), 0));
}

/* Twice from one table, with ids that repeat and that lie out of range. */
static Value *move_take(Maker *m, Value *x) {
    const int32_t ids[] = {pick(m, 3), -1, pick(m, 9)}, others[] = {1, pick(m, 2), 1};
    Value *taken = graph_take(m->g, x, graph_constant(m->g, DTYPE_I32, SHAPE(3), ids));
    Value *distinct =
        graph_take_distinct(m->g, x, graph_constant(m->g, DTYPE_I32, SHAPE(3), others));
    return graph_add(m->g, taken, distinct);
}

/* Longer than one program. */
static Value *move_chain(Maker *m, Value *x) {
    Value *other = weight(m, channels_of(x));
    for (int i = 0; i < 12; i++) x = graph_add(m->g, graph_scale(m->g, x, 0.9 + i * 0.01), other);
    return x;
}

static Value *(*const moves[])(Maker *, Value *) = {
    move_unary,   move_binary,         move_binary,    move_where,   move_matmul,
    move_conv,    move_conv,           move_pool,      move_reduce,  move_batch_norm,
    move_softmax, move_conv_transpose, move_transpose, move_reshape, move_slice,
    move_pad,     move_concatenate,    move_dropout,   move_chain,   move_take,
};

/* An optimizer step, and writes whose order matters: a swap, and a transposition in place. */
static void add_writes(Maker *m) {
    Graph *g = m->g;
    for (int i = 0; i < m->trained_count; i++) {
        if (!m->gradients[i]) continue;
        Value *old = graph_variable(g, m->trained[i]);
        graph_output(g, m->gradients[i]);
        m->gradients[i] = graph_subtract(g, old, graph_scale(g, m->gradients[i], 1e-3));
    }
    for (int i = 0; i < m->trained_count; i++)
        if (m->gradients[i]) graph_assign(g, m->trained[i], m->gradients[i]);

    const Variable *a = declare(m, SHAPE(3, 3)), *b = declare(m, SHAPE(3, 3));
    Value *old_a = graph_scale(g, graph_variable(g, a), 2);
    graph_assign(g, a, graph_shift(g, graph_variable(g, b), 1));
    graph_assign(g, b, old_a);
    graph_assign(g, a, graph_transpose(g, graph_variable(g, a), (int[]){1, 0}));
    graph_accumulate(g, REDUCE_SUM, declare(m, SHAPE(3)), graph_variable(g, b));
    graph_accumulate(g, REDUCE_SUM, declare(m, SCALAR),
                     graph_broadcast(g, graph_scalar(g, 2), SHAPE(5)));
}

static void make(Maker *m, uint32_t seed) {
    *m = (Maker){.seed = random_mix(seed)};
    assert_ok(graph_create(&m->table, &m->g));
    m->values[m->value_count++] = weight(m, SHAPE(2, 4, 3, 3));
    m->loss = graph_scalar(m->g, 0);
    for (int i = 0; i < MOVES; i++) {
        Value *x = m->values[pick(m, 4) ? m->value_count - 1 : pick(m, m->value_count)];
        Value *y = moves[pick(m, COUNT_OF(moves))](m, x);
        assert_ok(graph_take_status(m->g));
        if (count_of(y) <= MAX_ELEMENTS_HERE) m->values[m->value_count++] = y;
        if (pick(m, 5) && i < MOVES - 1) continue;
        Value *squashed = graph_map1(m->g, FN_TANH, graph_scale(m->g, y, 0.3));
        Value *mix = graph_variable(m->g, declare(m, value_shape(y)));
        Value *sum =
            graph_reduce(m->g, REDUCE_SUM, graph_multiply(m->g, squashed, mix), ALL_AXES, false);
        m->loss = graph_add(m->g, m->loss, sum);
    }
    m->forward_nodes = m->g->node_count;
    Value *sources[MAX_WEIGHTS];
    for (int i = 0; i < m->trained_count; i++) sources[i] = graph_variable(m->g, m->trained[i]);
    graph_gradients(m->g, m->loss, sources, m->trained_count, m->gradients);
    graph_output(m->g, m->loss);
    assert_ok(graph_take_status(m->g));
}

static void unmake(Maker *m) {
    graph_destroy(m->g);
    state_clear(&m->table);
}

static double **first_values(const Maker *m, Arena *arena) {
    double **values = ARENA_NEW(arena, double *, m->table.count);
    for (int i = 0; i < m->table.count; i++) {
        const Variable *v = m->table.variables[i];
        int64_t count = shape_elements(v->shape);
        float *floats = ARENA_NEW(arena, float, count);
        assert_ok(variable_fill(v, m->seed, floats));
        values[i] = ARENA_NEW(arena, double, count);
        for (int64_t k = 0; k < count; k++) values[i][k] = floats[k];
    }
    return values;
}

static double loss_at(const Maker *m, double **variables) {
    Interpreter in = interpret(m->g, m->forward_nodes, variables);
    double loss = element(&in, m->loss, 0);
    arena_clear(&in.arena);
    return loss;
}

static void gradients_match_finite_differences(void **state) {
    (void)state;
    const double h = 1e-7;
    int nonzero = 0;
    for (uint32_t seed = 0; seed < GRAPHS / 4; seed++) {
        Maker m;
        make(&m, seed);
        Arena arena = {0};
        double **variables = first_values(&m, &arena);
        Interpreter in = interpret(m.g, m.g->node_count, variables);
        double *gradients[MAX_WEIGHTS];
        for (int i = 0; i < m.trained_count; i++)
            gradients[i] = m.gradients[i] ? elements(&in, m.gradients[i]) : NULL;
        for (int i = 0; i < m.trained_count; i++) {
            int k = pick(&m, shape_elements(m.trained[i]->shape));
            double *w = &variables[m.trained[i]->number][k], old = *w;
            *w = old + h;
            double above = loss_at(&m, variables);
            *w = old - h;
            double slope = (above - loss_at(&m, variables)) / (2 * h);
            *w = old;
            double gradient = gradients[i] ? gradients[i][k] : 0;
            if (!(fabs(gradient - slope) <= 1e-5 * (1 + fabs(slope))))
                fail_msg("graph %u, %s[%d]: gradient %g, slope %g", seed, m.trained[i]->name, k,
                         gradient, slope);
            nonzero += fabs(slope) > 1e-3;
        }
        arena_clear(&in.arena);
        arena_clear(&arena);
        unmake(&m);
    }
    assert_true(nonzero > GRAPHS / 4);
}

static void assert_close(uint32_t seed, const char *what, const float *got, const double *expected,
                         int64_t count) {
    double error = 0, norm = 0;
    for (int64_t i = 0; i < count; i++) {
        error += (got[i] - expected[i]) * (got[i] - expected[i]);
        norm += expected[i] * expected[i];
    }
    if (!(sqrt(error) <= 1e-3 * sqrt(norm) + 1e-4))
        fail_msg("graph %u, %s: off by %g in %g", seed, what, sqrt(error), sqrt(norm));
}

static void check_plan(Stream *stream, uint32_t seed) {
    enum { STEPS = 2 };
    Maker m;
    make(&m, seed);
    add_writes(&m);
    const int output_count = m.g->output_count;
    Arena arena = {0};
    double **variables = first_values(&m, &arena), *outputs[MAX_WEIGHTS + 1] = {0};
    for (int step = 0; step < STEPS; step++) {
        Interpreter in = interpret(m.g, m.g->node_count, variables);
        for (int i = 0; i < output_count; i++) outputs[i] = elements(&in, m.g->outputs[i]);
        arena_adopt(&arena, &in.arena);
    }

    Plan *plan;
    Instance *instance;
    Routine *routine;
    int64_t finished;
    float *got = ARENA_NEW(&arena, float, 64 * MAX_ELEMENTS_HERE);
    assert_ok(plan_compile(m.g, stream, &plan));
    assert_ok(instance_create(stream, &m.table, plan->work_bytes, &instance));
    assert_ok(routine_create(instance, plan, NULL, 1, &routine));
    for (int i = 0; i < m.table.count; i++) {
        assert_ok(variable_fill(m.table.variables[i], m.seed, got));
        assert_ok(instance_write(instance, m.table.variables[i], got));
    }
    atomic_bool never = false;
    assert_ok(routine_run(routine, STEPS, &never, &finished));
    assert_int_equal(finished, STEPS);

    for (int i = 0; i < output_count; i++) {
        int64_t count = count_of(m.g->outputs[i]);
        assert_ok(routine_download(routine, i, got, count * (int64_t)sizeof *got));
        assert_close(seed, "an output", got, outputs[i], count);
    }
    for (int i = 0; i < m.table.count; i++) {
        const Variable *v = m.table.variables[i];
        assert_ok(instance_read(instance, v, got));
        assert_close(seed, v->name, got, variables[i], shape_elements(v->shape));
    }
    routine_destroy(routine);
    instance_destroy(instance);
    plan_destroy(plan);
    arena_clear(&arena);
    unmake(&m);
}

static void plans_match_the_interpreter(void **state) {
    (void)state;
    Stream *stream = cpu_stream_open(1);
    for (uint32_t seed = 0; seed < GRAPHS; seed++) check_plan(stream, seed);
    cpu_stream_close(stream);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gradients_match_finite_differences),
        cmocka_unit_test(plans_match_the_interpreter),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
