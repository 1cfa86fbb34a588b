#include "engine/step/optimizers.h"

#include "engine/step/schedules.h"

static float not_negative(Config *c, const char *field, double fallback) {
    return (float)config_number(c, field, fallback, 0, INFINITY);
}

static Optimizer sgd(Config *c) {
    const double momentum = config_number(c, "momentum", 0, 0, 1);
    const UpdateRule rule = config_bool(c, "nesterov", false) ? UPDATE_NESTEROV : UPDATE_MOMENTUM;
    return (Optimizer){
        .update = {.rule = momentum == 0 ? UPDATE_SGD : rule, .beta1 = (float)momentum}};
}

static Optimizer with_betas(Config *c, UpdateRule rule, double usual_beta2) {
    double beta1 = config_number(c, "beta_1", 0.9, 0, 1);
    double beta2 = config_number(c, "beta_2", usual_beta2, 0, 1);
    if (rule == UPDATE_NADAM || rule == UPDATE_LION) { /* these round before they subtract */
        beta1 = (float)beta1;
        beta2 = (float)beta2;
    }
    return (Optimizer){.update = {.rule = rule,
                                  .beta1 = (float)beta1,
                                  .beta2 = (float)beta2,
                                  .gain1 = (float)(1 - beta1),
                                  .gain2 = (float)(1 - beta2)}};
}

static Optimizer like_adam(Config *c, UpdateRule rule) {
    Optimizer o = with_betas(c, rule, 0.999);
    o.update.epsilon = not_negative(c, "epsilon", KERAS_EPSILON);
    o.interleaved = 2;
    return o;
}

static Optimizer adam(Config *c) {
    return like_adam(c, config_bool(c, "amsgrad", false) ? UPDATE_AMSGRAD : UPDATE_ADAM);
}

static Optimizer adamax(Config *c) {
    return like_adam(c, UPDATE_ADAMAX);
}

static Optimizer nadam(Config *c) {
    return like_adam(c, UPDATE_NADAM);
}

/* Its rule only keeps the moments, and update.c does the rest. */
static Optimizer lamb(Config *c) {
    return like_adam(c, UPDATE_MOMENTS);
}

static Optimizer lion(Config *c) {
    return with_betas(c, UPDATE_LION, 0.99);
}

static Optimizer with_rho(Config *c, UpdateRule rule, double usual_rho) {
    const double rho = config_number(c, "rho", usual_rho, 0, 1);
    return (Optimizer){.update = {.rule = rule,
                                  .beta2 = (float)rho,
                                  .gain2 = (float)(1 - rho),
                                  .epsilon = not_negative(c, "epsilon", KERAS_EPSILON)}};
}

static Optimizer rmsprop(Config *c) {
    static const UpdateRule rules[2][2] = {{UPDATE_RMSPROP, UPDATE_RMSPROP_MOMENTUM},
                                           {UPDATE_CENTERED, UPDATE_CENTERED_MOMENTUM}};
    const float momentum = not_negative(c, "momentum", 0);
    Optimizer o = with_rho(c, rules[config_bool(c, "centered", false)][momentum > 0], 0.9);
    o.update.beta1 = momentum;
    return o;
}

static Optimizer adadelta(Config *c) {
    Optimizer o = with_rho(c, UPDATE_ADADELTA, 0.95);
    o.interleaved = 2;
    return o;
}

static Optimizer adagrad(Config *c) {
    Optimizer o = {.update.rule = UPDATE_ADAGRAD};
    o.update.epsilon = not_negative(c, "epsilon", KERAS_EPSILON);
    o.first_slot = not_negative(c, "initial_accumulator_value", 0.1);
    return o;
}

static Optimizer ftrl(Config *c) {
    Optimizer o = {.update.rule = UPDATE_FTRL, .interleaved = 2};
    o.update.ftrl.power = (float)-config_number(c, "learning_rate_power", -0.5, -INFINITY, 0);
    o.update.ftrl.l1 = not_negative(c, "l1_regularization_strength", 0);
    o.update.ftrl.l2 = not_negative(c, "l2_regularization_strength", 0);
    o.update.ftrl.shrinkage = not_negative(c, "l2_shrinkage_regularization_strength", 0);
    o.update.ftrl.beta = (float)config_real(c, "beta", 0);
    o.first_slot = not_negative(c, "initial_accumulator_value", 0.1);
    return o;
}

typedef struct {
    const char *names;
    Optimizer (*read)(Config *c);
    double learning_rate, weight_decay; /* Keras's defaults */
} OptimizerClass;

static const OptimizerClass optimizers[] = {
    {"SGD sgd", sgd, 0.01, 0},
    {"RMSprop rmsprop RMSProp", rmsprop, 0.001, 0},
    {"Adam adam", adam, 0.001, 0},
    {"AdamW adamw", adam, 0.001, 0.004},
    {"Adagrad adagrad", adagrad, 0.001, 0},
    {"Adadelta adadelta", adadelta, 0.001, 0},
    {"Adamax adamax", adamax, 0.001, 0},
    {"Nadam nadam", nadam, 0.001, 0},
    {"Lion lion", lion, 0.001, 0},
    {"Lamb lamb", lamb, 0.001, 0},
    {"Ftrl ftrl", ftrl, 0.001, 0},
};

const Catalog optimizer_catalog = CATALOG("keras.optimizers", optimizers);

static void read_clipping(Config *c, Optimizer *o) {
    o->clip_norm = not_negative(c, "clipnorm", 0);
    o->clip_global_norm = not_negative(c, "global_clipnorm", 0);
    o->clip_value = not_negative(c, "clipvalue", 0);
    const int given = !!config_take(c, "clipnorm") + !!config_take(c, "global_clipnorm") +
                      !!config_take(c, "clipvalue");
    if (given > 1)
        config_problem(c, "", "takes only one of clipnorm, global_clipnorm and clipvalue");
}

static void read_averaging(Config *c, Optimizer *o) {
    o->accumulation_steps = (int32_t)config_int(c, "gradient_accumulation_steps", 0, 0, INT32_MAX);
    if (o->accumulation_steps == 1)
        config_problem(c, "gradient_accumulation_steps", "must be 2 or more");
    o->averages = config_bool(c, "use_ema", false);
    config_take(c, "ema_momentum");
    config_take(c, "ema_overwrite_frequency");
    if (!o->averages) return;
    o->average_momentum = config_number(c, "ema_momentum", 0.99, 0, 1);
    o->overwrite_frequency = (int32_t)config_size(c, "ema_overwrite_frequency", 0);
}

static void check_laziness(Config *c, const Optimizer *o) {
    const char *dense = "touches every row of an embedding, so it cannot go with sparse_adam";
    if (o->update.rule != UPDATE_ADAM && o->update.rule != UPDATE_AMSGRAD)
        config_problem(c, "", "sparse_adam needs Adam or AdamW");
    if (o->accumulation_steps) config_problem(c, "gradient_accumulation_steps", "%s", dense);
    if (o->averages) config_problem(c, "use_ema", "%s", dense);
}

bool optimizer_read(Lowering *lowering, Config *compile, Optimizer *o) {
    json_t *object = config_take(compile, "optimizer");
    if (!object) {
        config_problem(compile, "optimizer", "is required for training");
        return false;
    }
    Config c;
    const OptimizerClass *kind =
        config_object(compile, "optimizer", object, &optimizer_catalog, &c);
    if (!kind) return false;
    c.wants_floats = true;
    *o = kind->read(&c);
    o->update.weight_decay = not_negative(&c, "weight_decay", kind->weight_decay);
    if (kind->weight_decay > 0 && config_is_null(&c, "weight_decay"))
        config_problem(&c, "weight_decay", "must be a number");
    o->scheduled = json_is_object(config_take(&c, "learning_rate"));
    if (o->scheduled)
        schedule_build(lowering->g, &c, NULL);
    else
        o->learning_rate = not_negative(&c, "learning_rate", kind->learning_rate);
    read_clipping(&c, o);
    read_averaging(&c, o);
    o->update.lazy = lowering->sparse_adam;
    if (o->update.lazy) check_laziness(&c, o);
    config_real(&c, "loss_scale_factor", 1); /* it cancels out, and guards only float16 */
    config_take(&c, "name");
    config_finish(&c);
    o->config = c;
    return true;
}
