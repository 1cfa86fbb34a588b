/* fitd-gpu: the self-test and the timings for a real GPU, with none of the server's libraries. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/checked.h"
#include "engine/selftest/selftest.h"
#include "engine/selftest/trial.h"
#include "kernels/cpu/cpu.h"

#define L TRIAL_LAYER
#define SAME ",\"padding\":\"same\",\"use_bias\":false"
#define NORMALIZE L("BatchNormalization", ""), L("ReLU", "\"max_value\":6")
#define MIX(filters)                                                                               \
    NORMALIZE, L("Conv2D", "\"filters\":" #filters ",\"kernel_size\":1" SAME), NORMALIZE
#define KEEP(filters) L("DepthwiseConv2D", "\"kernel_size\":3" SAME), MIX(filters)
#define HALVE(filters)                                                                             \
    L("ZeroPadding2D", "\"padding\":[[0,1],[0,1]]"),                                               \
        L("DepthwiseConv2D", "\"kernel_size\":3,\"strides\":2,\"use_bias\":false"), MIX(filters)

/* The models of tests/bench/workloads.py. `main` sets the number of rows. */
static const Trial workloads[] = {
    {"mlp",
     (const char *const[]){L("Flatten", ""), L("Dense", "\"units\":128,\"activation\":\"relu\""),
                           L("Dense", "\"units\":10,\"activation\":\"softmax\""), NULL},
     "adam", DTYPE_F32, .x = {3, {0, 28, 28}}, .classes = 10, .options.batch_size = 32},
    {"mobilenet",
     (const char *const[]){L("Conv2D", "\"filters\":32,\"kernel_size\":3,\"strides\":2" SAME),
                           NORMALIZE,
                           KEEP(64),
                           HALVE(128),
                           KEEP(128),
                           HALVE(256),
                           KEEP(256),
                           HALVE(512),
                           KEEP(512),
                           KEEP(512),
                           KEEP(512),
                           KEEP(512),
                           KEEP(512),
                           HALVE(1024),
                           KEEP(1024),
                           L("GlobalAveragePooling2D", "\"keepdims\":true"),
                           L("Dropout", "\"rate\":0.001"),
                           L("Conv2D", "\"filters\":120,\"kernel_size\":1"),
                           L("Flatten", ""),
                           L("Activation", "\"activation\":\"softmax\""),
                           NULL},
     "adam", DTYPE_F32, .x = {4, {0, 224, 224, 3}}, .classes = 120, .options.batch_size = 1},
};

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median over all epochs but the first. */
static double milliseconds_per_step(const Trial *trial, const TrialResult *result) {
    double seconds[TRIAL_MAX_EPOCHS];
    const int64_t count = trial->options.epochs - 1;
    for (int i = 0; i < count; i++) seconds[i] = result->epochs[1 + i].seconds;
    qsort(seconds, (size_t)count, sizeof *seconds, compare_doubles);
    return 1e3 * seconds[count / 2] * (double)trial->options.batch_size / (double)trial->x.dims[0];
}

static Status time_workload(const CudaModule *module, Trial trial, long steps, long epochs) {
    static const int unrollings[] = {0, 1, 4, 16}; /* 0 for no graph */
    Status status = OK;
    Device *gpu = NULL;
    int count;
    double plain = 0;
    trial.x.dims[0] = steps * trial.options.batch_size;
    trial.options.epochs = epochs;
    trial.options.shuffle = true;
    trial.options.steps_per_execution = 32;
    TRY(status_context(module->device_count(&count), "there is no GPU to time"));
    TRY(module->device_create(0, true, &gpu));
    printf("%s on %s\n", trial.name, gpu->description);
    for (int i = 0; i < COUNT_OF(unrollings); i++) {
        TrialResult result;
        trial.without_graphs = !unrollings[i];
        trial.options.unrolled_steps_per_execution = max_i64(unrollings[i], 1);
        TRY(trial_run(&trial, gpu, &result));
        archive_destroy(result.trained);
        const double taken = milliseconds_per_step(&trial, &result);
        char name[32] = "no graph";
        if (unrollings[i])
            snprintf(name, sizeof name, "unrolled by %d", unrollings[i]);
        else
            plain = taken;
        printf("  %-16s %9.4f ms a step  %5.2fx  loss %.9g\n", name, taken, plain / taken,
               result.epochs[epochs - 1].loss);
    }
done:
    device_destroy(gpu);
    return status;
}

static void print_line(void *context, LogLevel level, const char *line) {
    (void)context;
    (void)level;
    puts(line);
}

static Status run(int argc, char **argv) {
    const bool tests = argc == 2 && strcmp(argv[1], "selftest") == 0;
    const Trial *workload = NULL;
    for (int i = 0; argc == 5 && strcmp(argv[1], "time") == 0 && i < COUNT_OF(workloads); i++)
        if (strcmp(argv[2], workloads[i].name) == 0) workload = &workloads[i];
    const long steps = workload ? strtol(argv[3], NULL, 10) : 0;
    const long epochs = workload ? strtol(argv[4], NULL, 10) : 0;
    if (!tests && (steps < 1 || steps > 4096 || epochs < 2 || epochs > TRIAL_MAX_EPOCHS))
        return INVALID("usage: fitd-gpu selftest\n"
                       "       fitd-gpu time mlp|mobilenet STEPS EPOCHS   (1 to 4096, 2 to %d)",
                       TRIAL_MAX_EPOCHS);

    Status status = OK;
    const CudaModule *module = NULL;
    Device *cpu = NULL;
    TRY(cuda_module_open(getenv("FITD_CUDA_MODULE"), &module));
    if (workload) return time_workload(module, *workload, steps, epochs);
    TRY(cpu_device_create(NULL, &cpu));
    TRY(selftest_fully(module, cpu, &(Logger){print_line, NULL}));
done:
    device_destroy(cpu);
    return status;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    Status status = run(argc, argv);
    if (!status) return EXIT_SUCCESS;
    fprintf(stderr, "%s\n", status_message(status));
    status_free(status);
    return EXIT_FAILURE;
}
