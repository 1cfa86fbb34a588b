#include "server/access/text_file.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_BYTES = 16 << 20 };

Status text_file_read(const char *path, Arena *arena, TextFile *file) {
    Status status = OK;
    struct stat about;
    const int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0 || fstat(descriptor, &about) != 0)
        TRY(status_from_errno("cannot read %s", path));
    if (!S_ISREG(about.st_mode) || about.st_size > MAX_BYTES)
        TRY(INVALID("%s is not a small, regular file", path));
    char *text = ARENA_NEW(arena, char, about.st_size + 1);
    TRY(allocated(text));
    const ssize_t size = read(descriptor, text, (size_t)about.st_size);
    if (size < 0) TRY(status_from_errno("cannot read %s", path));
    *file = (TextFile){text, (size_t)size};
    if (strlen(text) != file->size) TRY(INVALID("%s is not text", path));
done:
    if (descriptor >= 0) close(descriptor);
    return status;
}

Status text_file_lock(const char *path, bool create, int *descriptor) {
    /* The editor before may have put another file in its place. */
    for (struct stat locked, current;; close(*descriptor)) {
        *descriptor = open(path, O_RDWR | O_CLOEXEC | (create ? O_CREAT : 0), 0600);
        if (*descriptor < 0 || flock(*descriptor, LOCK_EX) != 0 ||
            fstat(*descriptor, &locked) != 0 || stat(path, &current) != 0)
            return status_from_errno("cannot edit %s", path);
        if (locked.st_ino == current.st_ino) return OK;
    }
}

static bool sync_directory(char *path) {
    const int descriptor = open(dirname(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    const bool synced = descriptor >= 0 && fsync(descriptor) == 0;
    if (descriptor >= 0) close(descriptor);
    return synced;
}

Status text_file_replace(const char *path, const char *text) {
    char target[PATH_MAX], draft[PATH_MAX + sizeof ".XXXXXX"];
    struct stat old;
    if (!realpath(path, target) || stat(target, &old) != 0)
        return status_from_errno("cannot edit %s", path);
    snprintf(draft, sizeof draft, "%s.XXXXXX", target);
    const int descriptor = mkostemp(draft, O_CLOEXEC);
    if (descriptor < 0) return status_from_errno("cannot make a file beside %s", path);
    const bool replaced = dprintf(descriptor, "%s", text) >= 0 &&
                          fchown(descriptor, old.st_uid, old.st_gid) == 0 &&
                          fchmod(descriptor, old.st_mode & 0777) == 0 && fsync(descriptor) == 0 &&
                          rename(draft, target) == 0 && sync_directory(target);
    Status status = replaced ? OK : status_from_errno("cannot write %s", path);
    if (!replaced) unlink(draft);
    close(descriptor);
    return status;
}
