/* Runs a kernel's threads on the CPU, a block at a time.
 *
 * A thread runs until it ends or meets a barrier, and a warp gets as far ahead of the next one as
 * barriers allow. So a missing barrier gives a wrong result in one of the two orders. A fiber runs
 * one thread after another for as long as none waits, which makes kernels with no barrier cheap. */
#include <sys/mman.h>
#include <ucontext.h>

#include <cstring>

#include "tests/cuda_sim/sim/sim.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
thread_local float4 dynamic_shared[sim::SHARED_LIMIT / sizeof(float4)];

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 128 << 10, PAGE = 4096;

using Context = void *[5];

struct Fiber {
    Context context;
    bool exists;
};

enum class State { UNSTARTED, RUNNABLE, AT_BARRIER, AT_SHUFFLE, FINISHED };

struct Thread {
    State state;
    Fiber *fiber;
    const void *barrier; /* the place in the code where it waits */
    uint32_t value;
    unsigned from;
};

Context scheduler;
Fiber fibers[MAX_THREADS];
Thread threads[MAX_THREADS];
unsigned thread_count, fibers_in_use, running;
bool in_reverse;
const sim::Work *body;

/* These are many times faster than swapcontext, which makes a system call. ASan would take the jump
 * for an exception, and try to clean a stack that it does not know. */
#define UNWATCHED __attribute__((noipa, no_sanitize("address")))

UNWATCHED void jump(Context to) {
    __builtin_longjmp(to, 1);
}

UNWATCHED void switch_context(Context from, Context to) {
    if (!__builtin_setjmp(from)) jump(to);
}

unsigned in_order(unsigned i, unsigned count) {
    return in_reverse ? count - 1 - i : i;
}

void become(unsigned thread) {
    running = thread;
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
                 thread / blockDim.x / blockDim.y};
}

void fiber_main() {
    for (Fiber *self = threads[running].fiber;;) {
        threads[running].fiber = self;
        (*body)();
        threads[running].state = State::FINISHED;
        const unsigned next = in_reverse ? running - 1 : running + 1;
        if (next < thread_count && threads[next].state == State::UNSTARTED)
            become(next);
        else
            switch_context(self->context, scheduler);
    }
}

UNWATCHED void start_fiber() {
    char *stack = (char *)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, PAGE, PROT_NONE) != 0) sim::fail("no fiber stack");
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = STACK_BYTES};
    makecontext(&start, fiber_main, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

void resume(unsigned number) {
    Thread &thread = threads[number];
    become(number);
    if (thread.state == State::UNSTARTED) thread.fiber = &fibers[fibers_in_use++];
    if (std::exchange(thread.fiber->exists, true))
        switch_context(scheduler, thread.fiber->context);
    else
        start_fiber();
}

void wait_in(State state) {
    threads[running].state = state;
    switch_context(threads[running].fiber->context, scheduler);
}

/* Until all its threads have ended or are at a barrier. */
void run_warp(unsigned first, unsigned size) {
    for (Thread *lanes = threads + first;;) {
        unsigned shuffling = 0;
        for (unsigned i = 0; i < size; i++) {
            const unsigned lane = in_order(i, size);
            if (lanes[lane].state <= State::RUNNABLE) resume(first + lane);
            shuffling += lanes[lane].state == State::AT_SHUFFLE;
        }
        if (!shuffling) return;
        REQUIRE(shuffling == WARP, "only %u threads of a warp reach a shuffle", shuffling);
        uint32_t given[WARP];
        for (unsigned i = 0; i < WARP; i++) given[i] = lanes[i].value;
        for (unsigned i = 0; i < WARP; i++) {
            lanes[i].value = given[lanes[i].from];
            lanes[i].state = State::RUNNABLE;
        }
    }
}

void run_block() {
    const unsigned warps = (thread_count + WARP - 1) / WARP;
    fibers_in_use = 0;
    for (unsigned i = 0; i < thread_count; i++) threads[i].state = State::UNSTARTED;
    for (;;) {
        for (unsigned i = 0; i < warps; i++) {
            const unsigned first = in_order(i, warps) * WARP;
            run_warp(first, std::min(WARP, thread_count - first));
        }
        for (unsigned i = 1; i < thread_count; i++)
            REQUIRE(threads[i].state == threads[0].state &&
                        (threads[i].state == State::FINISHED ||
                         threads[i].barrier == threads[0].barrier),
                    "threads 0 and %u of a block do not reach the same barrier", i);
        if (threads[0].state == State::FINISHED) return;
        for (unsigned i = 0; i < thread_count; i++) threads[i].state = State::RUNNABLE;
    }
}

} // namespace

__attribute__((noinline)) void __syncthreads() {
    threads[running].barrier = __builtin_return_address(0);
    wait_in(State::AT_BARRIER);
}

uint32_t sim::shuffle(unsigned mask, uint32_t value, unsigned from) {
    REQUIRE(mask == 0xffffffff, "a shuffle of part of a warp is not simulated");
    threads[running].value = value;
    threads[running].from = from;
    wait_in(State::AT_SHUFFLE);
    return threads[running].value;
}

void sim::run_grid(const Work &thread, dim3 grid, dim3 block, size_t shared_bytes) {
    static const bool reverse = setting("CUDA_SIM_ORDER", "forward") == "reverse";
    in_reverse = reverse;
    body = &thread;
    gridDim = grid;
    blockDim = block;
    thread_count = block.x * block.y * block.z;
    char *shared = (char *)dynamic_shared;
    ASAN_POISON_MEMORY_REGION(shared + shared_bytes, SHARED_LIMIT - shared_bytes);
    for (unsigned i = 0, count = grid.x * grid.y * grid.z; i < count; i++) {
        const unsigned n = in_order(i, count);
        blockIdx = {n % grid.x, n / grid.x % grid.y, n / grid.x / grid.y};
        memset(shared, 0xff, shared_bytes);
        run_block();
    }
    ASAN_UNPOISON_MEMORY_REGION(shared, SHARED_LIMIT);
}
