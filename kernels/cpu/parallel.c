/* Runs the parts of an op on the calling thread's team.
 *
 * A team meets after every op. Where another program holds one of its cores, each meeting can cost
 * a time slice of the kernel, and the team is then far slower than one thread. So each caller keeps
 * a balance of what its team has saved, and does the parts by itself for a while when that runs
 * out. They are the same parts, so they give the same bits. */
#include <math.h>
#include <stdatomic.h>

#include "common/clock.h"
#include "kernels/cpu/backend.h"

enum { PARALLEL_ELEMENTS = 1 << 14 };

static const double long_part_seconds = 1e-4; /* shorter ones are not worth adding up */
static const double most_balance = 0.05, first_balance = 0.005;
static const double alone_per_loss = 20, most_alone_seconds = 2;

static _Thread_local struct {
    double balance, alone_until;
} team = {first_balance, 0};

int cpu_parts(const Kernel *kernel, int64_t elements) {
    /* All or one: libgomp ends the threads that a smaller team leaves out. */
    return elements < PARALLEL_ELEMENTS ? 1 : kernel->threads;
}

static void settle(double saved, double now) {
    team.balance = fmin(team.balance + saved, most_balance);
    if (team.balance >= 0) return;
    const double lost = first_balance - team.balance;
    team.alone_until = now + fmin(alone_per_loss * lost, most_alone_seconds);
    team.balance = first_balance;
}

void cpu_parallel(int parts, void (*task)(const void *context, Part part), const void *context) {
    const double began = parts > 1 ? clock_seconds() : 0;
    if (parts == 1 || began < team.alone_until) {
        for (int i = 0; i < parts; i++) task(context, (Part){i, parts});
        return;
    }
    struct {
        _Alignas(64) atomic_llong nanoseconds; /* apart from what the threads only read */
    } long_parts = {0};
#pragma omp parallel for num_threads(parts) schedule(static, 1)
    for (int i = 0; i < parts; i++) {
        const double start = clock_seconds();
        task(context, (Part){i, parts});
        const double seconds = clock_seconds() - start;
        if (seconds > long_part_seconds) long_parts.nanoseconds += (long long)(seconds * 1e9);
    }
    const double now = clock_seconds(), took = now - began;
    const double alone =
        parts * fmin(took, long_part_seconds) + (double)long_parts.nanoseconds * 1e-9;
    settle(alone - took, now);
}
