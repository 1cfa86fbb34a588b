/* The reference's gradient ops are the gradients of its forward ops, by finite differences. The
 * back ends are compared with the reference, so this holds for them too. */
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#include "common/checked.h"
#include "kernels/check/check.h"
#include "tests/reference/reference.h"

enum { MOST_ELEMENTS = 8000 }; /* larger cases add time and nothing else */

/* A forward op with its data, and the weights dy that make a scalar loss of its first output. */
typedef struct {
    CheckCase op;
    CheckData data;
    double *dy;
} Forward;

static int64_t size_of(const CheckOperands *operands, int k) {
    return shape_elements(operands->layouts[k].shape);
}

static double loss(const Forward *f) {
    const OpSpec spec = check_spec(&f->op);
    reference_run(&spec, f->data.inputs, f->data.outputs);
    double sum = 0;
    for (int64_t i = 0; i < size_of(&f->op.outputs, 0); i++)
        sum += f->dy[i] * f->data.outputs[0][i];
    return sum;
}

static double direction(int64_t i) {
    return random_uniform((uint32_t)i, 7) - 0.5;
}

/* Compares slopes along one random direction, which any wrong element changes. */
static void expect_gradient(const Forward *f, int input, const double *gradient) {
    const double step = 1e-8; /* so small that no ReLU or maximum changes sides */
    const int64_t count = size_of(&f->op.inputs, input);
    double *x = f->data.inputs[input], slope = 0;
    for (int64_t i = 0; i < count; i++) slope += gradient[i] * direction(i);
    const double moves[] = {step, -2 * step, step};
    double losses[COUNT_OF(moves)];
    for (int k = 0; k < COUNT_OF(moves); k++) {
        for (int64_t i = 0; i < count; i++) x[i] += moves[k] * direction(i);
        losses[k] = loss(f);
    }
    const double measured = (losses[0] - losses[1]) / (2 * step);
    if (!(fabs(measured - slope) <= 1e-4 * (1 + fabs(slope))))
        fail_msg("%s, input %d: the slope is %g, not %g", f->op.name, input, measured, slope);
}

typedef struct {
    Layout layout;
    double *values;
} Operand;

static Operand input_of(const Forward *f, int k) {
    return (Operand){f->op.inputs.layouts[k], f->data.inputs[k]};
}

static Operand output_of(const Forward *f, int k) {
    return (Operand){f->op.outputs.layouts[k], f->data.outputs[k]};
}

/* Runs `kind`, whose outputs are the gradients of the forward op's inputs from `first` on. */
static void check_op(Arena *arena, const Forward *f, OpKind kind, const Operand *operands,
                     int operand_count, int first, int gradient_count) {
    Layout layouts[CHECK_MAX_OPERANDS];
    CheckData data = {0};
    for (int k = 0; k < operand_count; k++) {
        layouts[k] = operands[k].layout;
        data.inputs[k] = operands[k].values;
    }
    for (int k = 0; k < gradient_count; k++) {
        data.outputs[k] = ARENA_NEW(arena, double, size_of(&f->op.inputs, first + k));
        assert_non_null(data.outputs[k]);
    }
    const OpSpec spec = {kind,          &f->op.attributes,
                         operand_count, gradient_count,
                         layouts,       f->op.inputs.layouts + first,
                         false,         false};
    reference_run(&spec, data.inputs, data.outputs);
    for (int k = 0; k < gradient_count; k++) expect_gradient(f, first + k, data.outputs[k]);
}

static void check_forward(Arena *arena, const Forward *f) {
    const Operand dy = {f->op.outputs.layouts[0], f->dy}, x = input_of(f, 0);
    if (f->op.kind == OP_CONV) {
        check_op(arena, f, OP_CONV_GRAD_INPUT, (Operand[]){dy, input_of(f, 1)}, 2, 0, 1);
        check_op(arena, f, OP_CONV_GRAD_FILTER, (Operand[]){x, dy}, 2, 1, 1);
    } else if (f->op.kind == OP_POOL) {
        check_op(arena, f, OP_POOL_GRAD, (Operand[]){dy, output_of(f, 1)}, f->op.outputs.count, 0,
                 1);
    } else {
        const Operand operands[] = {
            dy, x, input_of(f, 1), input_of(f, 2), output_of(f, 1), output_of(f, 2)};
        check_op(arena, f, OP_BATCH_NORM_GRAD, operands, COUNT_OF(operands), 0, 3);
    }
}

static void check_kind(OpKind kind) {
    Arena arena = {0};
    CheckCase *cases = NULL;
    int count = 0, checked = 0;
    assert_null(check_cases(&arena, &cases, &count));
    for (const CheckCase *c = cases; c < cases + count; c++) {
        if (c->kind != kind || c->inputs.fills[0].kind != FILL_SIGNED) continue;
        if (size_of(&c->inputs, 0) > MOST_ELEMENTS) continue;
        if (kind == OP_POOL && c->attributes.pool.kind == POOL_MAX && c->outputs.count == 1)
            continue;
        Forward f = {*c, .dy = ARENA_NEW(&arena, double, size_of(&c->outputs, 0))};
        assert_non_null(f.dy);
        if (kind == OP_CONV) f.op.attributes.conv.activation.relu_cap = 0;
        assert_null(check_data(&arena, &f.op, &f.data));
        for (int64_t i = 0; i < size_of(&c->outputs, 0); i++) f.dy[i] = direction(-1 - i);
        assert_true(isfinite(loss(&f)));
        check_forward(&arena, &f);
        checked++;
    }
    arena_clear(&arena);
    assert_true(checked >= 9);
}

static void convolutions(void **state) {
    (void)state;
    check_kind(OP_CONV);
}

static void pools(void **state) {
    (void)state;
    check_kind(OP_POOL);
}

static void batch_norms(void **state) {
    (void)state;
    check_kind(OP_BATCH_NORM);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(convolutions),
        cmocka_unit_test(pools),
        cmocka_unit_test(batch_norms),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
