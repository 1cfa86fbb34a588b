#include "engine/train/options.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/checked.h"
#include "common/json.h"

typedef enum { COUNT, FLAG, FRACTION, SEED, USE, NUMBERS, TEXTS, YIELD } FieldType;

typedef struct {
    const char *name;
    size_t offset;
    FieldType type;
} Field;

#define FIELD(name, type) {#name, offsetof(JobOptions, name), type}
static const Field fields[] = {
    FIELD(use, USE),
    FIELD(batch_size, COUNT),
    FIELD(validation_batch_size, COUNT),
    FIELD(epochs, COUNT),
    FIELD(initial_epoch, COUNT),
    FIELD(steps, COUNT),
    FIELD(validation_steps, COUNT),
    FIELD(validation_freq, COUNT),
    FIELD(validation_epochs, NUMBERS),
    FIELD(class_weight, NUMBERS),
    FIELD(callbacks, TEXTS),
    FIELD(shuffle, FLAG),
    FIELD(cache_frozen, FLAG),
    FIELD(reset_states, FLAG),
    FIELD(validation_split, FRACTION),
    FIELD(seed, SEED),
    FIELD(split_seed, SEED),
    FIELD(steps_per_execution, COUNT),
    FIELD(unrolled_steps_per_execution, COUNT),
    FIELD(adapts_steps, FLAG),
    FIELD(threads, COUNT),
    FIELD(yield_every, YIELD),
    FIELD(num_processes, COUNT),
    FIELD(choose_processes, FLAG),
};

static const char *const uses[] = {
    [USE_PREDICT] = "predict", [USE_EVALUATE] = "evaluate", [USE_FIT] = "fit"};

static const char *const yield_modes[] = {[YIELD_AUTO] = "auto",
                                          [YIELD_BATCH] = "batch",
                                          [YIELD_EPOCH] = "epoch",
                                          [YIELD_NEVER] = "never"};

static json_t *yield_to_json(const YieldEvery *every) {
    return every->mode == YIELD_TIMED ? json_real(every->milliseconds)
                                      : json_string(yield_modes[every->mode]);
}

static bool yield_from_json(const json_t *json, YieldEvery *every) {
    *every = (YieldEvery){YIELD_TIMED, json_number_value(json)};
    for (int i = 0; json_is_string(json) && i < COUNT_OF(yield_modes); i++)
        if (strcmp(json_string_value(json), yield_modes[i]) == 0) every->mode = (YieldMode)i;
    return every->mode != YIELD_TIMED || json_is_number(json);
}

static json_t *numbers_to_json(const Numbers *numbers) {
    json_t *list = json_array();
    for (int i = 0; list && i < numbers->count; i++)
        list = json_with(list, json_real(numbers->items[i]));
    return list;
}

static bool numbers_from_json(const json_t *list, Arena *arena, Numbers *numbers) {
    double *items = ARENA_NEW(arena, double, json_array_size(list));
    *numbers = (Numbers){items, (int)json_array_size(list)};
    for (int i = 0; items && i < numbers->count; i++)
        items[i] = json_number_value(json_array_get(list, (size_t)i));
    return items && json_is_array(list);
}

static json_t *texts_to_json(const Texts *texts) {
    return json_string_array(texts->items, texts->count);
}

static bool texts_from_json(const json_t *list, Arena *arena, Texts *texts) {
    const char **items = ARENA_NEW(arena, const char *, json_array_size(list));
    *texts = (Texts){items, (int)json_array_size(list)};
    for (int i = 0; items && i < texts->count; i++) {
        const char *text = json_string_value(json_array_get(list, (size_t)i));
        items[i] = text ? arena_printf(arena, "%s", text) : NULL;
        if (!items[i]) return false;
    }
    return items && json_is_array(list);
}

static json_t *field_to_json(FieldType type, const void *field) {
    switch (type) {
    case COUNT: return json_integer(*(const int64_t *)field);
    case FLAG: return json_boolean(*(const bool *)field);
    case FRACTION: return json_real(*(const double *)field);
    case SEED: return json_sprintf("%" PRIu64, *(const uint64_t *)field); /* past JSON's integers */
    case NUMBERS: return numbers_to_json(field);
    case TEXTS: return texts_to_json(field);
    case YIELD: return yield_to_json(field);
    case USE: return json_string(uses[*(const ModelUse *)field]);
    }
    return NULL;
}

static bool field_from_json(FieldType type, const json_t *json, Arena *arena, void *field) {
    const char *text = json_string_value(json);
    char *end = NULL;
    switch (type) {
    case COUNT: *(int64_t *)field = json_integer_value(json); return json_is_integer(json);
    case FLAG: *(bool *)field = json_is_true(json); return json_is_boolean(json);
    case FRACTION: *(double *)field = json_number_value(json); return json_is_number(json);
    case NUMBERS: return numbers_from_json(json, arena, field);
    case TEXTS: return texts_from_json(json, arena, field);
    case YIELD: return yield_from_json(json, field);
    case SEED:
        if (text) *(uint64_t *)field = strtoull(text, &end, 10);
        return text && end != text && !*end;
    case USE:
        for (int i = 0; text && i < COUNT_OF(uses); i++) {
            if (strcmp(text, uses[i]) != 0) continue;
            *(ModelUse *)field = (ModelUse)i;
            return true;
        }
    }
    return false;
}

json_t *job_options_to_json(const JobOptions *options) {
    json_t *json = json_object();
    for (const Field *f = fields; f < fields + COUNT_OF(fields); f++) {
        json_t *member = field_to_json(f->type, (const char *)options + f->offset);
        if (json_object_set_new(json, f->name, member) == 0) continue;
        json_decref(json);
        return NULL;
    }
    return json;
}

Status job_options_from_json(const json_t *json, Arena *arena, JobOptions *options) {
    *options = (JobOptions){0};
    for (const Field *f = fields; f < fields + COUNT_OF(fields); f++) {
        const json_t *member = json_object_get(json, f->name);
        if (member && !field_from_json(f->type, member, arena, (char *)options + f->offset))
            return status_new(STATUS_DATA_LOSS, "the stored option %s is damaged", f->name);
    }
    return OK;
}

static Status check_lists(const JobOptions *options) {
    const Numbers epochs = options->validation_epochs, weights = options->class_weight;
    if (options->callbacks.count > MAX_CALLBACKS)
        return INVALID("there are %d callbacks, and the limit is %d", options->callbacks.count,
                       MAX_CALLBACKS);
    for (int i = 0; i < options->callbacks.count; i++)
        if (strlen(options->callbacks.items[i]) > MAX_CALLBACK_BYTES)
            return INVALID("callbacks[%d] is longer than %d bytes", i, MAX_CALLBACK_BYTES);
    if (epochs.count && options->validation_freq)
        return INVALID("give validation_freq or validation_epochs, not both");
    for (int i = 0; i < epochs.count; i++)
        if (epochs.items[i] < 1)
            return INVALID("the epochs to validate after count from 1, and one is %g",
                           epochs.items[i]);
    for (int i = 0; i < weights.count; i += 2)
        if (!(fabs(weights.items[i + 1]) <= FLT_MAX))
            return INVALID("class_weight gives class %.0f the weight %g", weights.items[i],
                           weights.items[i + 1]);
    return OK;
}

Status job_options_check(const JobOptions *options) {
    for (const Field *f = fields; f < fields + COUNT_OF(fields); f++) {
        const void *field = (const char *)options + f->offset;
        if (f->type == COUNT) {
            int64_t count = *(const int64_t *)field;
            if (count < 0 || count > INT32_MAX)
                return INVALID("%s must be from %d to %d, not %" PRId64, f->name,
                               field != &options->initial_epoch, INT32_MAX, count);
        } else if (f->type == FRACTION) {
            double share = *(const double *)field;
            if (!(share >= 0 && share < 1))
                return INVALID("%s must be at least 0 and below 1, not %g", f->name, share);
        }
    }
    const YieldEvery every = options->yield_every;
    if (every.mode == YIELD_TIMED && !(every.milliseconds > 0 && isfinite(every.milliseconds)))
        return INVALID("yield_every must be a positive number of milliseconds, not %g",
                       every.milliseconds);
    return check_lists(options);
}
