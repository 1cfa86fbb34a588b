#include "server/watchdog.h"

#include <errno.h>
#include <time.h>
#include <unistd.h>

static void *watch(void *context) {
    Watchdog *watchdog = context;
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_sec += watchdog->seconds;
    while (sem_timedwait(&watchdog->stopped, &end) != 0) {
        if (errno == EINTR) continue;
        log_printf(watchdog->logger, LOG_WARNING,
                   "out of time: jobs that are still at work keep an earlier checkpoint");
        _exit(watchdog->exit_status);
    }
    return NULL;
}

void watchdog_start(Watchdog *watchdog, int seconds, int exit_status, const Logger *logger) {
    *watchdog = (Watchdog){.seconds = seconds, .exit_status = exit_status, .logger = logger};
    sem_init(&watchdog->stopped, 0, 0);
    watchdog->started = pthread_create(&watchdog->thread, NULL, watch, watchdog) == 0;
}

void watchdog_stop(Watchdog *watchdog) {
    if (!watchdog->started) return;
    sem_post(&watchdog->stopped);
    pthread_join(watchdog->thread, NULL);
    sem_destroy(&watchdog->stopped);
}
