/* Times the CPU's ops one by one, on the shapes of some real models.
 *
 *     ./run build bench_ops
 *     build/bench/bench_ops THREADS MODEL [WORD [ISA]]      WORD picks ops by name
 *
 * Every implementation that supports an op is timed, the one in use first. Times are the least of
 * many, with packing included and operands in the cache, so they bound a real step from below. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/checked.h"
#include "kernels/check/build.h"
#include "kernels/cpu/cpu.h"

static void dense(CaseList *list, int64_t rows, int64_t in, int64_t out, bool is_first) {
    case_matmul(list, (MatmulCase){1, rows, in, out, .bias = false});
    if (!is_first) case_matmul(list, (MatmulCase){1, rows, out, in, .transpose_b = true});
    case_matmul(list, (MatmulCase){1, in, rows, out, .transpose_a = true});
}

static void conv(CaseList *list, WindowCase w, bool is_first) {
    case_conv(list, OP_CONV, w);
    if (!is_first) case_conv(list, OP_CONV_GRAD_INPUT, w);
    case_conv(list, OP_CONV_GRAD_FILTER, w);
}

static void bias(CaseList *list, Shape shape) {
    CheckCase *c = case_map(list, "bias", FN_ADD, layout_dense(DTYPE_F32, shape));
    case_floats(&c->inputs, shape, FILL_SIGNED);
    case_operand(&c->inputs, (Layout){DTYPE_F32, shape, {0, 1}}, FILL_SIGNED);
    c = case_reduce(list, "sum", FN_LOAD, REDUCE_SUM, DTYPE_F32, shape, 1);
    case_floats(&c->inputs, shape, FILL_SIGNED);
}

static void max_pool(CaseList *list, Shape x) {
    for (OpKind kind = OP_POOL; kind <= OP_POOL_GRAD; kind++)
        case_pool(list, kind, POOL_MAX, (WindowCase){x, .size = {2, 2}, .stride = {2, 2}});
}

static void normalize(CaseList *list, int64_t rows, int64_t channels) {
    case_batch_norm(list, OP_BATCH_NORM, SHAPE(rows, channels), 6);
    case_batch_norm(list, OP_BATCH_NORM_GRAD, SHAPE(rows, channels), 6);
}

/* What every classifier does around its layers. */
static void classifier(CaseList *list, Shape x, int64_t classes, int64_t weights) {
    const Shape logits = SHAPE(x.dims[0], classes);
    case_gather(list, DTYPE_F32, DTYPE_F32, 64, x);
    bias(list, logits);
    case_softmax(list, logits, true);
    CheckCase *c = case_reduce(list, "sum", FN_LOAD, REDUCE_SUM, DTYPE_F32, logits, 2);
    case_floats(&c->inputs, logits, FILL_SIGNED);
    c = case_reduce(list, "argmax", FN_LOAD, REDUCE_ARGMAX, DTYPE_I32, logits, 2);
    case_floats(&c->inputs, logits, FILL_SIGNED);
    case_update(list, UPDATE_ADAM, &weights, 1);
}

static void mlp(CaseList *list) {
    dense(list, 32, 784, 128, true);
    bias(list, SHAPE(32, 128));
    dense(list, 32, 128, 10, false);
    classifier(list, SHAPE(32, 784), 10, 101770);
}

static void convnet(CaseList *list) {
    conv(list, (WindowCase){SHAPE(128, 28, 28, 1), 32, .size = {3, 3}}, true);
    max_pool(list, SHAPE(128, 26, 26, 32));
    bias(list, SHAPE(21632, 32));
    conv(list, (WindowCase){SHAPE(128, 13, 13, 32), 64, .size = {3, 3}}, false);
    max_pool(list, SHAPE(128, 11, 11, 64));
    bias(list, SHAPE(3200, 64));
    dense(list, 128, 1600, 10, false);
    classifier(list, SHAPE(128, 784), 10, 34826);
}

static void mobilenet(CaseList *list) {
    static const int32_t widths[] = {64,  128, 128, 256, 256,  512, 512,
                                     512, 512, 512, 512, 1024, 1024};
    int64_t side = 112;
    int32_t channels = 32;
    conv(list,
         (WindowCase){SHAPE(1, 224, 224, 3), 32, .size = {3, 3}, .stride = {2, 2}, .after = {1, 1}},
         true);
    normalize(list, side * side, channels);
    for (int i = 0; i < COUNT_OF(widths); channels = widths[i++]) {
        const int32_t stride = i > 0 && widths[i] > channels ? 2 : 1;
        conv(list,
             (WindowCase){SHAPE(1, side, side, channels), channels, channels, .size = {3, 3},
                          .stride = {stride, stride}, .before = {2 - stride, 2 - stride},
                          .after = {1, 1}},
             false);
        side /= stride;
        normalize(list, side * side, channels);
        dense(list, side * side, channels, widths[i], false);
        normalize(list, side * side, widths[i]);
    }
    dense(list, 1, 1024, 120, false);
    classifier(list, SHAPE(1, 150528), 120, 3329976);
}

/* Shapes from elsewhere, to show that what was tuned for the models above holds in general. */
static void others(CaseList *list) {
    static const int32_t sides[] = {56, 28, 14, 7};
    conv(list, (WindowCase){SHAPE(4, 230, 230, 3), 64, .size = {7, 7}, .stride = {2, 2}}, true);
    for (int i = 0; i < COUNT_OF(sides); i++) {
        conv(list,
             (WindowCase){SHAPE(8, sides[i], sides[i], 64 << i), 64 << i, .size = {3, 3},
                          .before = {1, 1}, .after = {1, 1}},
             false);
    }
    conv(list,
         (WindowCase){SHAPE(32, 32, 32, 16), 32, .size = {3, 3}, .stride = {2, 2}, .after = {1, 1}},
         false);
    conv(list, (WindowCase){SHAPE(64, 14, 14, 6), 16, .size = {5, 5}}, false);
    conv(list,
         (WindowCase){SHAPE(8, 28, 28, 240), 240, 240, .size = {5, 5}, .before = {2, 2},
                      .after = {2, 2}},
         false);
    dense(list, 1024, 1024, 1024, false);
    dense(list, 6272, 128, 512, false);
    dense(list, 32, 2048, 512, false);
    dense(list, 256, 64, 1, false);
    dense(list, 1, 2048, 1000, false);
    const Shape square = SHAPE(500, 500);
    CheckCase *c = case_map(list, "transpose", FN_LOAD, layout_dense(DTYPE_F32, square));
    case_operand(&c->inputs, (Layout){DTYPE_F32, square, {1, 500}}, FILL_SIGNED);
    c = case_map(list, "tanh", FN_TANH, layout_dense(DTYPE_F32, square));
    case_floats(&c->inputs, square, FILL_SIGNED);
}

/* Prints a line for the case, and adds the time of the implementation in use to `total`. */
static Status time_case(Stream *stream, const CheckCase *c, double *total) {
    Device *device = stream->device;
    const DeviceOps *all = device->ops;
    const OpSpec spec = check_spec(c);
    Status status = OK;
    Arena arena = {0};
    CheckData data;
    DeviceOps only = *all;
    TRY(check_data(&arena, c, &data));
    printf("%-84s", c->name);
    for (const KernelImpl *const *impl = all->kernels[c->kind]; *impl; impl++) {
        if ((*impl)->supports && !(*impl)->supports(device, &spec)) continue;
        const char *name = NULL;
        double seconds = 0;
        only.kernels[c->kind] = impl;
        device->ops = &only;
        TRY(check_time(stream, c, &data, 0.03, &seconds, &name));
        printf(" %9.2f us %s", 1e6 * seconds, name);
        if (total) *total += seconds;
        total = NULL;
    }
    putchar('\n');
done:
    device->ops = all;
    arena_clear(&arena);
    return status;
}

static Status time_cases(Stream *stream, const CaseList *list, const char *word) {
    double totals[OP_KIND_COUNT] = {0}, sum = 0;
    Status status = stream->device->ops->enter(stream);
    if (status) return status;
    for (const CheckCase *c = list->cases; c < list->cases + list->count; c++)
        if (strstr(c->name, word)) TRY(time_case(stream, c, &totals[c->kind]));
    for (int kind = 0; kind < OP_KIND_COUNT; sum += totals[kind++])
        if (totals[kind] > 0) printf("total %-18s %9.2f us\n", op_name(kind), 1e6 * totals[kind]);
    printf("total %-18s %9.2f us\n", "", 1e6 * sum);
done:
    stream->device->ops->leave(stream);
    return status;
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*add)(CaseList *list);
    } models[] = {{"mlp", mlp}, {"convnet", convnet}, {"mobilenet", mobilenet}, {"others", others}};
    Status status = OK;
    Arena arena = {0};
    CaseList list = {.arena = &arena};
    Device *device = NULL;
    Stream *stream = NULL;
    for (int i = 0; i < COUNT_OF(models) && argc > 2; i++)
        if (strcmp(argv[2], models[i].name) == 0) models[i].add(&list);
    if (list.failed) TRY(status_out_of_memory());
    const int threads = list.count ? (int)strtol(argv[1], NULL, 10) : 0;
    if (threads < 1)
        TRY(INVALID("usage: bench_ops THREADS mlp|convnet|mobilenet|others [WORD [ISA]]"));
    TRY(cpu_device_create(argc > 4 ? argv[4] : NULL, &device));
    TRY(device->ops->stream_create(device, threads, &stream));
    TRY(time_cases(stream, &list, argc > 3 ? argv[3] : ""));
done:
    if (stream) device->ops->stream_destroy(stream);
    device_destroy(device);
    arena_clear(&arena);
    if (status) fprintf(stderr, "%s\n", status_message(status));
    const bool failed = status != OK;
    status_free(status);
    return failed;
}
