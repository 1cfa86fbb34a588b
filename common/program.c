#include "common/program.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <unistd.h>

static Status not_found(void) {
    return status_from_errno("finding the program's directory");
}

Status program_path(char path[PATH_MAX]) {
    const ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - 1);
    if (length <= 0) return not_found();
    path[length] = '\0';
    return OK;
}

Status program_neighbour(const char *name, char path[PATH_MAX]) {
    Status status = program_path(path);
    if (status) return status;
    char *last = strrchr(path, '/') + 1;
    if (memccpy(last, name, '\0', (size_t)(path + PATH_MAX - last))) return OK;
    errno = ENAMETOOLONG;
    return not_found();
}

int program_spawn(char *const *arguments, char *const *environment, const int streams[3],
                  Detachment detachment, pid_t *child) {
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    const int own = detachment == OWN_SESSION ? POSIX_SPAWN_SETSID : POSIX_SPAWN_SETPGROUP;
    int error = posix_spawnattr_setflags(
        &attributes, (short)(POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | own));
    for (int i = 0; i < 3 && !error; i++)
        error = posix_spawn_file_actions_adddup2(&actions, streams[i], i);
    if (!error) error = posix_spawn_file_actions_addclosefrom_np(&actions, 3);
    if (!error)
        error = posix_spawn(child, arguments[0], &actions, &attributes, arguments, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return error;
}
