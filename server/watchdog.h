/* Ends the process if it takes too long to stop. A step, a compilation or a write may, and to cut
 * one off loses no more than the work since that job's checkpoint. */
#ifndef SERVER_WATCHDOG_H
#define SERVER_WATCHDOG_H

#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>

#include "common/log.h"

/* It starts zeroed, and is private. */
typedef struct {
    bool started;
    int seconds, exit_status;
    const Logger *logger;
    pthread_t thread;
    sem_t stopped;
} Watchdog;

/* Does nothing if there is no thread to be had. */
void watchdog_start(Watchdog *watchdog, int seconds, int exit_status, const Logger *logger);
void watchdog_stop(Watchdog *watchdog);

#endif
