/* The recurrent ops, a row at a time. Slopes are difference quotients, not formulas. */
#include "tests/reference/recurrent.h"

#include <stdlib.h>

typedef double *const *Arrays;

static double logistic(double x) {
    return 1 / (1 + exp(-x));
}

static double clip(double x, double low, double high) {
    return fmin(fmax(x, low), high);
}

static double value(GateFunction function, double x) {
    switch (function) {
    case GATE_TANH: return tanh(x);
    case GATE_SIGMOID: return logistic(x);
    case GATE_RELU: return fmax(x, 0);
    case GATE_RELU6: return clip(x, 0, 6);
    case GATE_LEAKY_RELU: return fmax(x, x / 5);
    case GATE_ELU: return x > 0 ? x : expm1(x);
    case GATE_SELU: return 1.0507009873554805 * (x > 0 ? x : 1.6732632423543772 * expm1(x));
    case GATE_GELU: return x * erfc(-x / M_SQRT2) / 2;
    case GATE_SILU: return x * logistic(x);
    case GATE_MISH: return x * tanh(log1p(exp(x)));
    case GATE_HARD_SIGMOID: return clip(x / 6 + 0.5, 0, 1);
    case GATE_HARD_SILU: return x * clip(x / 6 + 0.5, 0, 1);
    case GATE_HARD_TANH: return clip(x, -1, 1);
    case GATE_SOFTPLUS: return log1p(exp(x));
    case GATE_SOFTSIGN: return x / (1 + fabs(x));
    case GATE_EXPONENTIAL: return exp(x);
    default: return x;
    }
}

static double slope(GateFunction function, double x) {
    return (value(function, x + 1e-7) - value(function, x - 1e-7)) / 2e-7;
}

/* One row of one op. */
typedef struct {
    RecurrentAttributes with;
    CellSizes cell;
    int64_t steps, rows, units, row;
    const double *kernel, *noise;
} Row;

static Row row_of(const OpSpec *spec, Arrays in) {
    const RecurrentAttributes *with = spec->attributes;
    const int64_t *dims = spec->inputs[3].shape.dims;
    return (Row){*with,
                 cell_sizes(with->cell),
                 dims[0],
                 dims[1],
                 spec->inputs[1].shape.dims[0],
                 .kernel = in[1],
                 .noise = spec->input_count > 5 ? in[5] : NULL};
}

/* The row's units in plane `i` of (any, N, U). */
static int64_t plane(const Row *r, int64_t i) {
    return (i * r->rows + r->row) * r->units;
}

static double weight(const Row *r, int gate, int64_t from, int64_t to) {
    return r->kernel[(from * r->cell.gates + gate) * r->units + to];
}

static double noise(const Row *r, int gate, int64_t u) {
    return r->noise ? r->noise[plane(r, gate) + u] : 1;
}

static double product(const Row *r, int gate, const double *operands, int64_t to) {
    double sum = 0;
    for (int64_t u = 0; u < r->units; u++)
        sum += operands[gate * r->units + u] * weight(r, gate, u, to);
    return sum;
}

/* Updates unit `u` of h and c, and gives its factors. */
static void step_unit(const Row *r, const double *x, const double *operands, double bias, int64_t u,
                      double *h, double *c, double *factors) {
    const GateFunction act = r->with.activation, gate = r->with.gate_activation;
    double s[4] = {0};
    for (int i = 0; i < r->cell.gates; i++) s[i] = x[i * r->units + u] + product(r, i, operands, u);
    if (r->with.cell == CELL_SIMPLE) {
        h[u] = value(act, s[0]);
        factors[0] = slope(act, s[0]);
    } else if (r->with.cell == CELL_LSTM) {
        factors[0] = slope(gate, s[0]) * value(act, s[2]);
        factors[1] = slope(gate, s[1]) * c[u];
        factors[2] = value(gate, s[0]) * slope(act, s[2]);
        c[u] = value(gate, s[1]) * c[u] + value(gate, s[0]) * value(act, s[2]);
        h[u] = value(gate, s[3]) * value(act, c[u]);
        factors[3] = slope(gate, s[3]) * value(act, c[u]);
        factors[4] = value(gate, s[3]) * slope(act, c[u]);
        factors[5] = value(gate, s[1]);
    } else {
        const double z = value(gate, s[0]), reset = value(gate, s[1]);
        const double gated = r->with.cell == CELL_GRU ? product(r, 2, operands, u) + bias : h[u];
        if (r->with.cell == CELL_GRU) s[2] = x[2 * r->units + u] + reset * gated;
        factors[0] = slope(gate, s[0]) * (h[u] - value(act, s[2]));
        factors[1] = slope(gate, s[1]) * gated;
        factors[2] = (1 - z) * slope(act, s[2]);
        factors[3] = z;
        factors[4] = reset;
        h[u] = z * h[u] + (1 - z) * value(act, s[2]);
    }
}

static void forward_row(const Row *r, const OpSpec *spec, Arrays in, Arrays out, double *operands) {
    const int64_t units = r->units;
    for (int i = 0; i < r->cell.states; i++)
        for (int64_t u = 0; u < units; u++) out[1][plane(r, i) + u] = in[2][plane(r, i) + u];
    double *h = out[1] + plane(r, 0), *c = out[1] + plane(r, r->cell.states - 1);
    for (int64_t t = 0; t < r->steps; t++) {
        const double *x = in[0] + plane(r, t) * r->cell.gates;
        const bool active = in[3][t * r->rows + r->row] != 0;
        for (int gate = 0; gate < r->cell.gates; gate++)
            for (int64_t u = 0; u < units; u++)
                operands[gate * units + u] = h[u] * noise(r, gate, u);
        for (int64_t u = 0; r->with.cell == CELL_GRU_RESET_FIRST && u < units; u++)
            operands[2 * units + u] *=
                active * value(r->with.gate_activation, x[units + u] + product(r, 1, operands, u));
        for (int64_t u = 0; u < units; u++) {
            double factors[LSTM_FACTORS] = {0};
            if (active) step_unit(r, x, operands, in[4][u], u, h, c, factors);
            out[0][plane(r, t) + u] = h[u];
            if (spec->output_count == 2) continue;
            for (int i = 0; i < r->cell.factors; i++)
                out[2][plane(r, t) * r->cell.factors + i * units + u] = factors[i];
            for (int i = 0; i < spec->outputs[3].shape.dims[0]; i++)
                out[3][plane(r, i * r->steps + t) + u] = operands[i * units + u];
        }
    }
}

void reference_recurrent(const OpSpec *spec, double *const *inputs, double *const *outputs) {
    Row r = row_of(spec, inputs);
    double *operands = calloc((size_t)(4 * r.units), sizeof *operands);
    if (!operands) abort();
    for (; r.row < r.rows; r.row++) forward_row(&r, spec, inputs, outputs, operands);
    free(operands);
}

/* The gradient of unit `u` of the state that a gate's product took. */
static double product_back(const Row *r, int gate, const double *dproducts, int64_t u) {
    double sum = 0;
    for (int64_t to = 0; to < r->units; to++)
        sum += dproducts[gate * r->units + to] * weight(r, gate, u, to);
    return sum * noise(r, gate, u);
}

/* Takes dh and dc from after a step to before it. `dp` may be `dx`. */
static void step_back(const Row *r, const double *f, double *dh, double *dc, double *dx,
                      double *dp) {
    const int64_t n = r->units;
    for (int64_t u = 0; u < n; u++) {
        if (r->with.cell == CELL_LSTM) {
            dc[u] += dh[u] * f[4 * n + u];
            for (int i = 0; i < 3; i++) dx[i * n + u] = dc[u] * f[i * n + u];
            dx[3 * n + u] = dh[u] * f[3 * n + u];
            dc[u] *= f[5 * n + u];
        } else {
            dp[u] = dx[u] = dh[u] * f[u];
        }
        if (r->cell.gates == 3) dx[2 * n + u] = dh[u] * f[2 * n + u];
        if (r->with.cell == CELL_GRU) {
            dp[n + u] = dx[n + u] = dx[2 * n + u] * f[n + u];
            dp[2 * n + u] = dx[2 * n + u] * f[4 * n + u];
        }
        dh[u] = r->cell.gates == 3 ? dh[u] * f[3 * n + u] : 0;
    }
    const bool reset_first = r->with.cell == CELL_GRU_RESET_FIRST;
    for (int64_t u = 0; reset_first && u < n; u++) dx[n + u] = product_back(r, 2, dp, u) * f[n + u];
    for (int64_t u = 0; u < n; u++)
        for (int i = 0; i < r->cell.gates; i++)
            dh[u] += product_back(r, i, dp, u) * (reset_first && i == 2 ? f[4 * n + u] : 1);
}

void reference_recurrent_grad(const OpSpec *spec, double *const *inputs, double *const *outputs) {
    const int64_t *strides = spec->inputs->strides;
    for (Row r = row_of(spec, inputs); r.row < r.rows; r.row++) {
        for (int i = 0; i < r.cell.states; i++)
            for (int64_t u = 0; u < r.units; u++)
                outputs[1][plane(&r, i) + u] = inputs[2][plane(&r, i) + u];
        double *dh = outputs[1] + plane(&r, 0), *dc = outputs[1] + plane(&r, r.cell.states - 1);
        for (int64_t t = r.steps - 1; t >= 0; t--) {
            double *dx = outputs[0] + plane(&r, t) * r.cell.gates;
            double *dp = outputs[r.with.cell == CELL_GRU ? 2 : 0] + plane(&r, t) * r.cell.gates;
            for (int64_t u = 0; u < r.units; u++)
                dh[u] += inputs[0][t * strides[0] + r.row * strides[1] + u];
            for (int64_t i = 0; i < r.cell.gates * r.units; i++) dx[i] = dp[i] = 0;
            if (inputs[3][t * r.rows + r.row] != 0)
                step_back(&r, inputs[4] + plane(&r, t) * r.cell.factors, dh, dc, dx, dp);
        }
    }
}
