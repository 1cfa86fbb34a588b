/* Makes a case's data, and compares results. */
#include "kernels/check/data.h"

#include <float.h>
#include <inttypes.h>

#include "common/checked.h"
#include "kernels/check/check.h"

/* X(dtype, its C type, its least and greatest values that a double holds exactly) */
#define STORED_DTYPES(X)                                                                           \
    X(F32, float, -FLT_MAX, FLT_MAX)                                                               \
    X(I32, int32_t, INT32_MIN, INT32_MAX)                                                          \
    X(F64, double, -DBL_MAX, DBL_MAX)                                                              \
    X(F16, _Float16, -65504, 65504)                                                                \
    X(I8, int8_t, INT8_MIN, INT8_MAX)                                                              \
    X(I16, int16_t, INT16_MIN, INT16_MAX)                                                          \
    X(I64, int64_t, -0x1p63, 0x1p63 - 1024)                                                        \
    X(U8, uint8_t, 0, UINT8_MAX)                                                                   \
    X(U16, uint16_t, 0, UINT16_MAX)                                                                \
    X(U32, uint32_t, 0, UINT32_MAX)                                                                \
    X(U64, uint64_t, 0, 0x1p64 - 2048)                                                             \
    X(BOOL, uint8_t, 0, 1)

#define X(dtype, Type, least, greatest)                                                            \
    static void encode_##dtype(const double *values, int64_t count, void *bytes) {                 \
        for (int64_t i = 0; i < count; i++) ((Type *)bytes)[i] = (Type)values[i];                  \
    }                                                                                              \
    static void decode_##dtype(const void *bytes, int64_t count, double *values) {                 \
        for (int64_t i = 0; i < count; i++) values[i] = (double)((const Type *)bytes)[i];          \
    }
STORED_DTYPES(X)
#undef X

#define X(dtype, Type, least, greatest)                                                            \
    [DTYPE_##dtype] = {encode_##dtype, decode_##dtype, least, greatest},
static const struct {
    void (*encode)(const double *values, int64_t count, void *bytes);
    void (*decode)(const void *bytes, int64_t count, double *values);
    double least, greatest;
} stored[] = {STORED_DTYPES(X)};
#undef X

void values_encode(DType dtype, const double *values, int64_t count, void *bytes) {
    stored[dtype].encode(values, count, bytes);
}

void values_decode(DType dtype, const void *bytes, int64_t count, double *values) {
    stored[dtype].decode(bytes, count, values);
}

Span span_of(const Layout *layout) {
    Span span = {0, 1};
    for (int i = 0; i < layout->shape.rank; i++) {
        const int64_t reach = (layout->shape.dims[i] - 1) * layout->strides[i];
        span.before += max_i64(-reach, 0);
        span.count += max_i64(reach, -reach);
    }
    return span;
}

/* No denormals, which a device may flush. */
static double draw_edge(DType dtype, uint32_t bits, double unit) {
    static const double special[] = {0,        -0.0,      1,   -1,     0.5,     88.5, -87,
                                     INFINITY, -INFINITY, NAN, 0x1p31, -0x1p31, 1e30, -1e30};
    const int widest = bits & 1 ? 4 : dtype == DTYPE_F16 ? 12 : 36;
    const double x = bits >> 1 & 3 ? (bits & 8 ? -1 : 1) * exp2((2 * unit - 1) * widest)
                                   : special[(bits >> 4) % COUNT_OF(special)];
    if (dtype_is_float(dtype) && !isfinite(x)) return x;
    return fmin(fmax(x, stored[dtype].least), stored[dtype].greatest);
}

static double draw(Fill fill, DType dtype, uint32_t index, uint32_t key) {
    const double unit = random_uniform(index, key);
    const uint32_t bits = random_bits(index, ~key);
    static const double holes[] = {NAN, INFINITY, -INFINITY, -INFINITY};
    switch (fill.kind) {
    case FILL_JUNK: return dtype_is_float(dtype) ? NAN : 119;
    case FILL_SIGNED: return 4 * unit - 2;
    case FILL_POSITIVE: return 0.1 + 1.9 * unit;
    case FILL_FRACTION: return 0.1 + 0.8 * unit;
    case FILL_NEGATIVE: return -1;
    case FILL_OFFSET: return 98 + 4 * unit;
    case FILL_TIES: return floor(7 * unit) - 3;
    case FILL_HOLES: return bits % 128 < 4 ? holes[bits % 128] : floor(7 * unit) - 3;
    case FILL_EDGES: return draw_edge(dtype, bits, unit);
    case FILL_ROWS: return (floor(index * 0.7) + 1) * fill.limit;
    case FILL_BELOW: return bits % (uint32_t)fill.limit;
    case FILL_SMALL: return (2 * unit - 1) / fill.limit;
    }
    return 0;
}

static Status fill_operands(Arena *arena, const CheckOperands *operands, uint32_t key,
                            double **firsts) {
    for (int k = 0; k < operands->count; k++) {
        const DType dtype = operands->layouts[k].dtype;
        if (dtype == DTYPE_INDEX) continue;
        const Span span = span_of(&operands->layouts[k]);
        double *values = ARENA_NEW(arena, double, span.count);
        if (!values) return status_out_of_memory();
        key = random_bits((uint32_t)k, key);
        for (int64_t i = 0; i < span.count; i++) {
            _Alignas(double) char rounded[sizeof(double)];
            values[i] = draw(operands->fills[k], dtype, (uint32_t)i, key);
            values_encode(dtype, &values[i], 1, rounded);
            values_decode(dtype, rounded, 1, &values[i]);
        }
        firsts[k] = values + span.before;
    }
    return OK;
}

Status check_data(Arena *arena, const CheckCase *c, CheckData *data) {
    Status status = OK;
    uint32_t key = 0;
    for (const char *letter = c->name; *letter; letter++) key = random_bits((uint8_t)*letter, key);
    *data = (CheckData){0};
    TRY(fill_operands(arena, &c->inputs, key, data->inputs));
    TRY(fill_operands(arena, &c->outputs, ~key, data->outputs));
    if (c->in_place) data->outputs[0] = data->inputs[0];
done:
    return status;
}

static double root_mean_square(const double *values, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        if (isfinite(values[i])) sum += values[i] * values[i];
    return sqrt(sum / (double)count);
}

Status check_compare(const CheckCase *c, const CheckData *got, const CheckData *wanted,
                     double slack) {
    for (int k = 0; k < c->outputs.count; k++) {
        const bool is_float = dtype_is_float(c->outputs.layouts[k].dtype);
        const Span span = span_of(&c->outputs.layouts[k]);
        const double *x = got->outputs[k] - span.before, *y = wanted->outputs[k] - span.before;
        const double spread = c->spread ? c->spread * root_mean_square(y, span.count) : 0;
        for (int64_t i = 0; i < span.count; i++) {
            const double want = is_float ? (float)y[i] : y[i];
            if (x[i] == want || (isnan(x[i]) && isnan(want))) continue;
            const double allowed = slack * (c->tolerance * (fabs(want) + spread) + FLT_MIN);
            if (is_float && isfinite(want) && fabs(x[i] - want) <= allowed) continue;
            return status_new(STATUS_INTERNAL,
                              "%s: output %d has %.9g at offset %" PRId64 ", not %.9g", c->name, k,
                              x[i], i - span.before, want);
        }
    }
    return OK;
}
