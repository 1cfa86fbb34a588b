#include "engine/selftest/ops.h"

#include "kernels/check/check.h"

/* Each device may be off by a case's tolerance, in opposite directions. */
enum { TWO_DEVICES_SLACK = 2 };

static Status run(Stream *stream, const CheckCase *c, Arena *arena, CheckData *data) {
    const DeviceOps *ops = stream->device->ops;
    Status status = OK;
    TRY(check_data(arena, c, data));
    TRY(ops->enter(stream));
    status = check_run(stream, c, data, NULL);
    ops->leave(stream);
done:
    return status;
}

static Status compare(Stream *gpu, Stream *cpu, const CheckCase *c, double slack) {
    Status status = OK;
    Arena arena = {0};
    CheckData wanted, first, second;
    TRY(status_context(run(cpu, c, &arena, &wanted), "on the CPU"));
    TRY(run(gpu, c, &arena, &first));
    TRY(check_compare(c, &first, &wanted, slack));
    TRY(run(gpu, c, &arena, &second));
    TRY(status_context(check_compare(c, &second, &first, 0), "on a second run"));
done:
    arena_clear(&arena);
    return status;
}

Status selftest_ops(Device *gpu, bool tf32, Device *cpu, const Logger *logger, int *failures) {
    Status status = OK;
    Arena arena = {0};
    Stream *on_gpu = NULL, *on_cpu = NULL;
    CheckCase *cases = NULL;
    int count = 0, tried = 0, failed = 0;
    TRY(check_cases(&arena, &cases, &count));
    TRY(gpu->ops->stream_create(gpu, 1, &on_gpu));
    TRY(cpu->ops->stream_create(cpu, 1, &on_cpu));
    for (const CheckCase *c = cases; c < cases + count; c++) {
        if (tf32 && !check_may_use_tf32(c)) continue;
        tried++;
        Status failure = compare(on_gpu, on_cpu, c, tf32 ? CHECK_TF32_SLACK : TWO_DEVICES_SLACK);
        if (!failure) continue;
        failed++;
        log_printf(logger, LOG_ERROR, "  FAILED %s", status_message(failure));
        status_free(failure);
        TRY(gpu->ops->health(gpu));
    }
    log_printf(logger, LOG_INFO, "  %d of %d op cases agree with the CPU", tried - failed, tried);
done:
    *failures += failed;
    gpu->ops->stream_destroy(on_gpu);
    cpu->ops->stream_destroy(on_cpu);
    arena_clear(&arena);
    return status;
}
