/* OP_MAP and OP_REDUCE, which interpret a Program.
 *
 * All threads take the same branch at every instruction, and each instruction serves a quad. The
 * program's registers are in shared memory, since a thread cannot index its own: an array would go
 * to local memory. Registers are reused, so that a short program leaves room for many blocks. */
#include <stdlib.h>

#include "kernels/cuda/kernel.cuh"

extern __shared__ float4 dynamic_shared[];

/* At most 17 values of 24 instructions are live at once, which for this many threads stays within
 * the 48 KiB of shared memory that a block has without asking. */
constexpr int THREADS = 128;
static_assert((2 * MAX_INSTRUCTIONS / 3 + 1) * THREADS * sizeof(Quad<Lane>) <= 40 << 10);

constexpr int RESULT = MAX_PROGRAM_INPUTS; /* y's place among the operands */

struct Step {
    uint8_t fn, result, arguments[3]; /* the last two in registers */
    Lane immediate;
};

/* A program and its operands' layouts. Input i is loaded into register i before the first step. */
struct Machine {
    int input_count, step_count, register_count, result_register;
    uint8_t sources[MAX_PROGRAM_INPUTS]; /* each input's number in the call */
    bool is_index[MAX_PROGRAM_INPUTS];
    Step steps[MAX_INSTRUCTIONS];

    int rank;
    Divisor sizes[MAX_RANK]; /* the last axis counts quads */
    int64_t last_size;       /* and this its elements */
    int64_t strides[MAX_RANK][RESULT + 1];
    Lane *operands[RESULT + 1];
};

/* Where a quad is in each operand. */
struct Position {
    int64_t offsets[RESULT + 1];
    int count;
};

DEVICE Position locate(const Machine &m, int64_t quad) {
    Position at = {};
    for (int axis = m.rank - 1; axis >= 0; axis--) {
        int64_t coordinate = axis ? take_coordinate(quad, m.sizes[axis]) : quad;
        if (axis == m.rank - 1) {
            coordinate *= 4;
            at.count = quad_count(coordinate, m.last_size);
        }
        UNROLLED for (int i = 0; i <= RESULT; i++) {
            if (i < m.input_count || i == RESULT) at.offsets[i] += coordinate * m.strides[axis][i];
        }
    }
    return at;
}

DEVICE Quad<Lane> evaluate(const Machine &m, const Position &at) {
    Quad<Lane> *registers = (Quad<Lane> *)dynamic_shared + threadIdx.x;

    /* All loads are under way before the first is waited for. */
    Quad<Lane> inputs[MAX_PROGRAM_INPUTS] = {};
    UNROLLED for (int k = 0; k < MAX_PROGRAM_INPUTS; k++) {
        if (k >= m.input_count) break;
        const int64_t stride = m.strides[m.rank - 1][k];
        if (m.is_index[k]) {
            FOR_LANES(i) inputs[k][i].i = (int32_t)(at.offsets[k] + i * stride);
        } else {
            inputs[k] = load(m.operands[k] + at.offsets[k], at.count, stride);
        }
    }
    UNROLLED for (int k = 0; k < MAX_PROGRAM_INPUTS; k++) {
        if (k < m.input_count) registers[k * THREADS] = inputs[k];
    }

    for (int s = 0; s < m.step_count; s++) {
        const Step &step = m.steps[s];
        Quad<Lane> y;
        switch (step.fn) {
#define X(name, types, member, expression)                                                         \
    case FN_##name: {                                                                              \
        const Quad<Lane> as = registers[step.arguments[0] * THREADS],                              \
                         bs = sizeof types > 2 ? registers[step.arguments[1] * THREADS] : as,      \
                         cs = sizeof types > 3 ? registers[step.arguments[2] * THREADS] : as;      \
        FOR_LANES(i) {                                                                             \
            [[maybe_unused]] const Lane a = as[i], b = bs[i], c = cs[i];                           \
            y[i].member = (expression);                                                            \
        }                                                                                          \
    } break;
            POINTWISE_FUNCTIONS(X)
#undef X
        default: FOR_LANES(i) y[i] = step.immediate;
        }
        registers[step.result * THREADS] = y;
    }
    return registers[m.result_register * THREADS];
}

struct Map {
    Machine machine;
    int64_t quads;
};

KERNEL map_kernel(const __grid_constant__ Map a) {
    const Machine &m = a.machine;
    FOR_GRID(quad, a.quads) {
        const Position at = locate(m, quad);
        store(m.operands[RESULT] + at.offsets[RESULT], evaluate(m, at), at.count,
              m.strides[m.rank - 1][RESULT]);
    }
}

/* The axes are ordered so that the quads form a matrix, of results by terms or the reverse. A block
 * takes some results, with `term_threads` threads on each. Along the grid's y, blocks take slices
 * of the terms, and each slice has a y of its own. */
struct Reduce {
    Machine machine;
    ReduceKind kind;
    bool is_int, accumulate;
    bool terms_last; /* whether a quad holds four terms, and not four results */
    int64_t results, terms;
    int term_threads, slices;
    int64_t slice_stride;
};

struct Best {
    Lane value;
    int32_t place; /* for REDUCE_ARGMAX */
};

DEVICE Best no_terms(const Reduce &a) {
    Best none = {{0}, INT32_MAX};
    if (a.is_int)
        none.value.i = a.kind == REDUCE_MAX ? INT32_MIN : INT32_MAX;
    else if (a.kind != REDUCE_SUM)
        none.value.f = a.kind == REDUCE_MIN ? INFINITY : -INFINITY;
    return none;
}

DEVICE Best merge(const Reduce &a, Best p, Best q) {
    const float x = p.value.f, y = q.value.f;
    if (a.kind == REDUCE_SUM) {
        p.value.f = x + y;
    } else if (a.kind == REDUCE_ARGMAX) {
        const bool tie = x == y || (x != x && y != y);
        if (tie ? q.place < p.place : y > x || y != y) p = q;
    } else if (a.is_int) {
        if ((q.value.i > p.value.i) == (a.kind == REDUCE_MAX)) p = q;
    } else {
        p.value.f = a.kind == REDUCE_MAX ? math_max(x, y) : math_min(x, y);
    }
    return p;
}

DEVICE void store_result(const Reduce &a, int64_t result, const Quad<Best> &best) {
    const Position at = locate(a.machine, a.terms_last ? result * a.terms : result);
    Lane *y = a.machine.operands[RESULT] + blockIdx.y * a.slice_stride + at.offsets[RESULT];
    const int count = a.terms_last ? 1 : at.count;
    Quad<Lane> values = load(y, a.accumulate ? count : 0);
    FOR_LANES(i) {
        if (a.kind == REDUCE_ARGMAX)
            values[i].i = best[i].place;
        else
            values[i] = a.accumulate ? merge(a, {values[i], 0}, best[i]).value : best[i].value;
    }
    store(y, values, count);
}

KERNEL reduce_kernel(const __grid_constant__ Reduce a) {
    /* Neighbouring threads read neighbouring quads. */
    const int result_threads = THREADS / a.term_threads, thread = (int)threadIdx.x;
    const int my_term = a.terms_last ? thread % a.term_threads : thread / result_threads;
    const int my_result = a.terms_last ? thread / a.term_threads : thread % result_threads;

    for (int64_t first = (int64_t)blockIdx.x * result_threads; first < a.results;
         first += (int64_t)gridDim.x * result_threads) {
        const int64_t result = first + my_result;
        Quad<Best> best;
        FOR_LANES(i) best[i] = no_terms(a);
        for (int64_t term = blockIdx.y * a.term_threads + my_term;
             term < a.terms && result < a.results; term += a.slices * a.term_threads) {
            const Position at = locate(a.machine, a.terms_last ? result * a.terms + term
                                                               : term * a.results + result);
            const Quad<Lane> x = evaluate(a.machine, at);
            FOR_LANES(i) {
                const int32_t place = (int32_t)(a.terms_last ? 4 * term + i : term);
                if (i < at.count) best[i] = merge(a, best[i], {x[i], place});
            }
        }
        if (a.terms_last) {
            best[0] = fold(merge(a, merge(a, best[0], best[1]), merge(a, best[2], best[3])),
                           a.term_threads, 1, [&](Best p, Best q) { return merge(a, p, q); });
        } else {
            best = fold(best, a.term_threads, result_threads, [&](Quad<Best> p, Quad<Best> q) {
                FOR_LANES(i) p[i] = merge(a, p[i], q[i]);
                return p;
            });
        }
        if (my_term == 0 && result < a.results) store_result(a, result, best);
    }
}

/* Preparing */

static int argument_count(const Instruction &instruction) {
    return (int)strlen(fn_argument_types((Fn)instruction.fn));
}

/* Gives registers to the instructions that the result depends on. */
static void assemble(Machine &m, const Program &program) {
    const int count = program.count;
    int last_reader[MAX_INSTRUCTIONS] = {}; /* 0 if there is none */
    last_reader[count - 1] = count;
    for (int i = count - 1; i >= 0; i--)
        for (int k = 0; last_reader[i] && k < argument_count(program.code[i]); k++)
            if (int &reader = last_reader[program.code[i].arguments[k]]; !reader) reader = i;

    uint8_t home[MAX_INSTRUCTIONS] = {};
    int busy_until[MAX_INSTRUCTIONS] = {};
    for (int i = 0; i < count; i++) {
        if (!last_reader[i] || program.code[i].fn != FN_LOAD) continue;
        const uint8_t source = (uint8_t)program.code[i].immediate.i;
        while (home[i] < m.input_count && m.sources[home[i]] != source) home[i]++;
        if (home[i] == m.input_count) m.sources[m.input_count++] = source;
        busy_until[home[i]] = (int)max_i64(busy_until[home[i]], last_reader[i]);
    }
    m.register_count = m.input_count;
    for (int i = 0; i < count; i++) {
        const Instruction &instruction = program.code[i];
        if (!last_reader[i] || instruction.fn == FN_LOAD) continue;
        while (busy_until[home[i]] > i) home[i]++;
        busy_until[home[i]] = last_reader[i];
        m.register_count = (int)max_i64(m.register_count, home[i] + 1);
        Step &step = m.steps[m.step_count++];
        step = {instruction.fn, home[i], {}, instruction.immediate};
        for (int k = 0; k < argument_count(instruction); k++)
            step.arguments[k] = home[instruction.arguments[k]];
    }
    m.result_register = home[count - 1];
}

/* `y` has the inputs' shape, with stride 0 on the axes that are reduced. Axes that are as the last
 * one in that respect move behind all others. Returns how many quads these span. */
static int64_t set_up(Machine &m, const Program &program, const Layout *inputs, const Layout &y) {
    assemble(m, program);
    Layout layouts[RESULT + 1] = {y};
    for (int i = 0; i < m.input_count; i++) {
        layouts[1 + i] = inputs[m.sources[i]];
        m.is_index[i] = layouts[1 + i].dtype == DTYPE_INDEX;
    }
    layouts_simplify(layouts, 1 + m.input_count);
    const Shape shape = layouts[0].shape;
    const int last = shape.rank - 1;
    m.last_size = shape.dims[last];

    int64_t spanned = 1;
    for (int behind = 0; behind < 2; behind++) {
        for (int axis = 0; axis <= last; axis++) {
            if ((!layouts[0].strides[axis] == !layouts[0].strides[last]) != behind) continue;
            const int64_t size = axis == last ? ceil_div(m.last_size, 4) : shape.dims[axis];
            if (behind) spanned *= size;
            for (int i = 0; i < m.input_count; i++)
                m.strides[m.rank][i] = layouts[1 + i].strides[axis];
            m.strides[m.rank][RESULT] = layouts[0].strides[axis];
            m.sizes[m.rank++] = divisor(size);
        }
    }
    return spanned;
}

static int64_t all_quads(const Machine &m) {
    int64_t quads = 1;
    for (int axis = 0; axis < m.rank; axis++) quads *= m.sizes[axis].value;
    return quads;
}

template <class Arguments>
static Status run(Stream *stream, void (*kernel)(Arguments), dim3 grid, Arguments a,
                  void *const *inputs, void *y) {
    Machine &m = a.machine;
    for (int i = 0; i < m.input_count; i++) m.operands[i] = (Lane *)inputs[m.sources[i]];
    m.operands[RESULT] = (Lane *)y;
    return launch(stream, kernel, grid, a, THREADS,
                  m.register_count * THREADS * sizeof(Quad<Lane>));
}

static Status map_prepare(Stream *, Kernel *kernel) {
    Map *a = (Map *)(kernel->prepared = calloc(1, sizeof(Map)));
    if (!a) return status_out_of_memory();
    const OpSpec &spec = kernel->spec;
    set_up(a->machine, *(const Program *)spec.attributes, spec.inputs, spec.outputs[0]);
    a->quads = all_quads(a->machine);
    return OK;
}

static Status map_launch(Stream *stream, const Call *call) {
    const Map &a = *(const Map *)call->kernel->prepared;
    return run(stream, map_kernel, grid_size(stream, ceil_div(a.quads, THREADS)), a, call->inputs,
               call->outputs[0]);
}

static void reduce_set_up(Reduce &a, const ReduceAttributes &with, const Layout *inputs,
                          const Layout &result) {
    Layout y = layout_dense(result.dtype, result.shape);
    for (int axis = 0; axis < y.shape.rank; axis++)
        if (y.shape.dims[axis] == 1) y.strides[axis] = 0;
    y.shape = inputs[0].shape;
    const int64_t inner = set_up(a.machine, with.program, inputs, y);
    const int64_t outer = all_quads(a.machine) / inner;

    a.kind = with.kind;
    a.is_int = result.dtype == DTYPE_I32 && with.kind != REDUCE_ARGMAX;
    a.accumulate = with.accumulate;
    a.terms_last = a.machine.strides[a.machine.rank - 1][RESULT] == 0;
    a.results = a.terms_last ? outer : inner;
    a.terms = a.terms_last ? inner : outer;
    /* Eight quads side by side fill a cache line. */
    a.term_threads = threads_for(a.terms, THREADS / (a.terms_last ? 1 : threads_for(a.results, 8)));
    a.slices = 1;
}

static int64_t reduce_blocks(const Reduce &a) {
    return ceil_div(a.results, THREADS / a.term_threads);
}

/* Few results of many terms would leave the card idle. They are reduced in slices to scratch
 * memory, and a second pass reduces that. */
static Status reduce_prepare(Stream *, Kernel *kernel) {
    Reduce *passes = (Reduce *)(kernel->prepared = calloc(2, sizeof(Reduce)));
    if (!passes) return status_out_of_memory();
    const ReduceAttributes &with = *(const ReduceAttributes *)kernel->spec.attributes;
    const Layout &y = kernel->spec.outputs[0];
    Reduce &first = passes[0];
    reduce_set_up(first, with, kernel->spec.inputs, y);

    const int64_t slices =
        min_i64(first.terms / (first.term_threads * 4), 1024 / max_i64(reduce_blocks(first), 1));
    if (slices < 3 || with.kind == REDUCE_ARGMAX) return OK;
    first.slices = (int)slices;
    first.slice_stride = shape_elements(y.shape);
    first.accumulate = false;
    kernel->scratch_bytes = slices * first.slice_stride * (int64_t)sizeof(Lane);

    const ReduceAttributes finish = {{1, {{FN_LOAD, {}, {}}}}, with.kind, with.accumulate};
    const Layout partial = layout_dense(y.dtype, {2, {slices, first.slice_stride}});
    reduce_set_up(passes[1], finish, &partial, layout_dense(y.dtype, {2, {1, first.slice_stride}}));
    return OK;
}

static Status reduce_pass(Stream *stream, const Reduce &a, void *const *inputs, void *y) {
    return run(stream, reduce_kernel, dim3(grid_size(stream, reduce_blocks(a)), a.slices), a,
               inputs, y);
}

static Status reduce_launch(Stream *stream, const Call *call) {
    const Reduce *passes = (const Reduce *)call->kernel->prepared;
    if (passes[0].slices == 1) return reduce_pass(stream, passes[0], call->inputs, *call->outputs);
    Status status = reduce_pass(stream, passes[0], call->inputs, call->scratch);
    return status ? status : reduce_pass(stream, passes[1], &call->scratch, *call->outputs);
}

static void free_prepared(Kernel *kernel) {
    free(kernel->prepared);
}

const KernelImpl cuda_map = {
    .name = "CUDA map", .prepare = map_prepare, .launch = map_launch, .destroy = free_prepared};

const KernelImpl cuda_reduce = {.name = "CUDA reduce",
                                .prepare = reduce_prepare,
                                .launch = reduce_launch,
                                .destroy = free_prepared};
