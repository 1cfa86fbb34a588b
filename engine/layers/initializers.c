/* Keras's initializers, as the Fill of a variable. */
#include "engine/layers/layer.h"

enum { FAN_IN, FAN_OUT, FAN_AVERAGE };
enum { TRUNCATED, UNTRUNCATED, UNIFORM };

typedef struct Initializer {
    const char *names;
    Fill (*read)(const struct Initializer *self, Config *c, Shape shape);
    double scale;
    int mode, distribution;
    Fans fans;
} Initializer;

static Fill seeded(Config *c, FillKind kind, double a, double b) {
    const int64_t seed = config_int(c, "seed", -1, 0, INT64_MAX);
    return (Fill){kind, a, b, .seeded = seed >= 0, .seed = seed >= 0 ? (uint64_t)seed : 0};
}

static Fill fixed(const Initializer *self, Config *c, Shape shape) {
    (void)c, (void)shape;
    return (Fill){.kind = FILL_CONSTANT, .a = self->scale};
}

static Fill constant(const Initializer *self, Config *c, Shape shape) {
    (void)self, (void)shape;
    return (Fill){.kind = FILL_CONSTANT, .a = config_real(c, "value", 0)};
}

static Fill uniform(const Initializer *self, Config *c, Shape shape) {
    (void)self, (void)shape;
    const double low = config_real(c, "minval", -0.05);
    return seeded(c, FILL_UNIFORM, low, config_real(c, "maxval", 0.05));
}

static Fill normal(const Initializer *self, Config *c, Shape shape) {
    (void)shape;
    const double mean = config_real(c, "mean", 0);
    return seeded(c, self->distribution == TRUNCATED ? FILL_TRUNCATED_NORMAL : FILL_NORMAL, mean,
                  config_number(c, "stddev", 0.05, 0, INFINITY));
}

/* The product of the sizes that a field names. */
static double fan_of(Config *c, const char *field, Shape shape) {
    int32_t axes[MAX_RANK];
    const int count = (int)min_i64((int64_t)json_array_size(config_take(c, field)), MAX_RANK);
    double fan = 1;
    config_ints(c, field, count, -shape.rank, axes);
    for (int i = 0; i < count; i++) {
        if (axes[i] < shape.rank && shape.rank > 0)
            fan *= (double)shape.dims[(axes[i] + shape.rank) % shape.rank];
        else
            config_problem(c, field, "the weight has no axis %d", axes[i]);
    }
    return fan;
}

static Fill scaled(const Initializer *self, Config *c, Shape shape) {
    /* What cutting a standard normal off at two deviations leaves of its deviation. */
    const double truncated_deviation = 0.87962566103423978;
    double window = 1;
    for (int i = 0; i < shape.rank - 2; i++) window *= (double)shape.dims[i];
    double out = shape.rank > 0 ? window * (double)shape.dims[shape.rank - 1] : 1;
    double in = shape.rank > 1 ? window * (double)shape.dims[shape.rank - 2] : out;
    if (json_is_array(config_take(c, "input_axes")) &&
        json_is_array(config_take(c, "output_axes"))) {
        in = fan_of(c, "input_axes", shape);
        out = fan_of(c, "output_axes", shape);
    } else if (self->fans.in > 0) {
        in = self->fans.in;
        out = self->fans.out;
    }
    const double fan = self->mode == FAN_IN ? in : self->mode == FAN_OUT ? out : (in + out) / 2;
    const double deviation = sqrt(self->scale / fmax(fan, 1));
    if (self->distribution == UNIFORM)
        return seeded(c, FILL_UNIFORM, -sqrt(3) * deviation, sqrt(3) * deviation);
    if (self->distribution == UNTRUNCATED) return seeded(c, FILL_NORMAL, 0, deviation);
    return seeded(c, FILL_TRUNCATED_NORMAL, 0, deviation / truncated_deviation);
}

static Fill variance_scaling(const Initializer *self, Config *c, Shape shape) {
    Initializer chosen = *self;
    chosen.scale = config_number(c, "scale", 1, 0, INFINITY);
    chosen.mode = config_choice(c, "mode", "fan_in fan_out fan_avg");
    chosen.distribution =
        config_choice(c, "distribution", "truncated_normal untruncated_normal uniform normal") % 3;
    return scaled(&chosen, c, shape);
}

static Fill orthogonal(const Initializer *self, Config *c, Shape shape) {
    (void)self;
    if (shape.rank < 2) config_problem(c, "", "Orthogonal needs a weight with 2 axes or more");
    return seeded(c, FILL_ORTHOGONAL, config_real(c, "gain", 1), 0);
}

static Fill identity(const Initializer *self, Config *c, Shape shape) {
    (void)self;
    if (shape.rank != 2) config_problem(c, "", "Identity needs a weight with 2 axes");
    return (Fill){.kind = FILL_IDENTITY, .a = config_real(c, "gain", 1)};
}

static const Initializer initializers[] = {
    {"Zeros zeros zero", fixed, .scale = 0},
    {"Ones ones one", fixed, .scale = 1},
    {"Constant constant", .read = constant},
    {"RandomUniform random_uniform uniform", .read = uniform},
    {"RandomNormal random_normal normal", normal, .distribution = UNTRUNCATED},
    {"TruncatedNormal truncated_normal", normal, .distribution = TRUNCATED},
    {"VarianceScaling variance_scaling", .read = variance_scaling},
    {"GlorotUniform glorot_uniform", scaled, 1, FAN_AVERAGE, .distribution = UNIFORM},
    {"GlorotNormal glorot_normal", scaled, 1, FAN_AVERAGE, .distribution = TRUNCATED},
    {"HeUniform he_uniform", scaled, 2, FAN_IN, .distribution = UNIFORM},
    {"HeNormal he_normal", scaled, 2, FAN_IN, .distribution = TRUNCATED},
    {"LecunUniform lecun_uniform", scaled, 1, FAN_IN, .distribution = UNIFORM},
    {"LecunNormal lecun_normal", scaled, 1, FAN_IN, .distribution = TRUNCATED},
    {"Orthogonal orthogonal OrthogonalInitializer", .read = orthogonal},
    {"Identity identity IdentityInitializer", .read = identity},
};

const Catalog initializer_catalog = CATALOG("keras.initializers", initializers);

Fill initializer_read(Config *c, const char *field, json_t *object, Shape shape, Fans fans,
                      bool needed) {
    Config inner;
    const Initializer *initializer = config_object(c, field, object, &initializer_catalog, &inner);
    if (!initializer || !needed) return (Fill){0};
    Initializer chosen = *initializer;
    chosen.fans = fans;
    const Fill fill = chosen.read(&chosen, &inner, shape);
    config_finish(&inner);
    return fill;
}
