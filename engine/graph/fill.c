/* First values of variables. They are drawn on the host, so every device starts from the same. */
#include <stdlib.h>
#include <string.h>

#include "common/checked.h"
#include "engine/graph/state.h"
#include "kernels/math/random.h"

static double draw_normal(uint32_t index, uint32_t key) {
    double radius = sqrt(-2 * log((double)random_uniform(index, key)));
    return radius * cos(2 * M_PI * random_uniform(index, ~key));
}

static double draw(const Fill *fill, uint32_t index, uint32_t key) {
    if (fill->kind == FILL_UNIFORM)
        return fill->a + (fill->b - fill->a) * random_uniform(index, key);
    double normal = draw_normal(index, key);
    while (fill->kind == FILL_TRUNCATED_NORMAL && fabs(normal) > 2) {
        key = random_bits(1, key);
        normal = draw_normal(index, key);
    }
    return fill->a + fill->b * normal;
}

static double dot(const double *a, const double *b, int64_t length) {
    double sums[4] = {0}; /* one would wait for itself at every element */
    int64_t i = 0;
    for (; i + 4 <= length; i += 4)
        for (int k = 0; k < 4; k++) sums[k] += a[i + k] * b[i + k];
    for (; i < length; i++) sums[0] += a[i] * b[i];
    return sums[0] + sums[1] + sums[2] + sums[3];
}

/* Each call gets a little further, however often it is interrupted. */
static bool stops_at(Filling *filling, int64_t place) {
    if (place == filling->done || !filling->interrupt || !atomic_load(filling->interrupt))
        return false;
    filling->done = place;
    return true;
}

void filling_clear(Filling *filling) {
    free(filling->basis);
    *filling = (Filling){.interrupt = filling->interrupt};
}

static void fill_drawn(float *values, int64_t count, const Fill *fill, uint32_t key,
                       Filling *filling) {
    enum { PIECE = 1 << 14 };
    for (int64_t i = filling->done; i < count; i++) {
        if (i % PIECE == 0 && stops_at(filling, i)) return;
        values[i] = (float)draw(fill, (uint32_t)i, key);
    }
    filling_clear(filling);
}

/* Gram-Schmidt on normal vectors, which is uniform over orthogonal matrices. */
static Status fill_orthogonal(float *values, int64_t rows, int64_t columns, double gain,
                              uint32_t key, Filling *filling) {
    int64_t count = min_i64(rows, columns), length = max_i64(rows, columns);
    /* The time is cubic. This allows an LSTM of 2048 units. */
    if ((double)count * (double)count * (double)length > 0x1p35)
        return status_new(STATUS_RESOURCE_EXHAUSTED,
                          "an orthogonal matrix of shape %s takes too long to make: send a .keras "
                          "file, which has its weights, or choose another initializer",
                          shape_text(SHAPE(rows, columns)).text);
    if (!filling->basis) filling->basis = malloc((size_t)(count * length) * sizeof(double));
    double *basis = filling->basis;
    if (!basis) return status_out_of_memory();
    for (int64_t v = filling->done; v < count; v++) {
        if (stops_at(filling, v)) return OK;
        double *vector = basis + v * length;
        for (int64_t i = 0; i < length; i++)
            vector[i] = draw_normal((uint32_t)(v * length + i), key);
        for (const double *other = basis; other < vector; other += length) {
            double shared = dot(vector, other, length);
            for (int64_t i = 0; i < length; i++) vector[i] -= shared * other[i];
        }
        double norm = sqrt(dot(vector, vector, length));
        for (int64_t i = 0; i < length; i++) {
            vector[i] /= norm;
            values[rows >= columns ? i * columns + v : v * columns + i] = (float)(gain * vector[i]);
        }
    }
    filling_clear(filling);
    return OK;
}

Status variable_fill(const Variable *variable, uint64_t job_seed, void *values) {
    return variable_fill_some(variable, job_seed, values, &(Filling){0});
}

Status variable_fill_some(const Variable *variable, uint64_t job_seed, void *values,
                          Filling *filling) {
    const Fill *fill = &variable->fill;
    const Shape shape = variable->shape;
    int64_t count = shape_elements(shape), columns = shape.rank ? shape.dims[shape.rank - 1] : 1;
    uint64_t seed = fill->seeded ? fill->seed : job_seed ^ variable_name_hash(variable->name);
    uint32_t key = random_key(seed);
    float *floats = values;

    if (variable->dtype == DTYPE_I32) {
        for (int64_t i = 0; i < count; i++) ((int32_t *)values)[i] = (int32_t)fill->a;
    } else if (fill->kind == FILL_CONSTANT) {
        for (int64_t i = 0; i < count; i++) floats[i] = (float)fill->a;
    } else if (fill->kind == FILL_IDENTITY) {
        for (int64_t i = 0; i < count; i++)
            floats[i] = i / columns == i % columns ? (float)fill->a : 0;
    } else if (fill->kind == FILL_ORTHOGONAL) {
        return fill_orthogonal(floats, count / columns, columns, fill->a, key, filling);
    } else {
        fill_drawn(floats, count, fill, key, filling);
        if (filling->done) return OK;
    }
    for (int64_t i = 0; i < fill->ones_count; i++) floats[fill->ones_begin + i] = 1;
    return OK;
}
