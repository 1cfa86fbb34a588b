#include "server/store/partial.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define PREFIX "partial-"

static Path named_path(const Files *files, const Digest *name) {
    char text[sizeof PREFIX + sizeof *name];
    snprintf(text, sizeof text, PREFIX "%s", name->text);
    return files_incoming_path(files, text);
}

int64_t partial_size(const Files *files, const Digest *name) {
    struct stat about;
    return stat(named_path(files, name).text, &about) == 0 ? about.st_size : 0;
}

Status partial_open(const Files *files, const Digest *name, int64_t offset, Partial **opened) {
    Partial *partial = *opened = calloc(1, sizeof *partial);
    if (!partial) return status_out_of_memory();
    partial->path = name ? named_path(files, name) : files_incoming_path(files, "draft-XXXXXX");
    partial->descriptor = name ? open(partial->path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0600)
                               : mkostemp(partial->path.text, O_CLOEXEC);
    partial->keep = name || partial->descriptor < 0;
    if (partial->descriptor < 0)
        return status_from_errno("cannot make a file in the data directory");
    partial->found = lseek(partial->descriptor, 0, SEEK_END);
    partial->position = offset;
    if (partial->found >= offset) return OK;
    return status_new(STATUS_ABORTED,
                      "the upload goes on from byte %" PRId64 ", but the server has only %" PRId64
                      "; ask PrepareUpload again",
                      offset, partial->found);
}

Status partial_write(Partial *partial, const void *bytes, int64_t count) {
    Status status = OK;
    const int64_t start = partial->position, end = partial->position += count;
    flock(partial->descriptor, LOCK_EX);
    int64_t size = lseek(partial->descriptor, 0, SEEK_END);
    if (size < start) status = status_new(STATUS_ABORTED, "the upload's file was cut short");
    while (!status && size < end) {
        const ssize_t written =
            write(partial->descriptor, (const char *)bytes + (size - start), (size_t)(end - size));
        if (written < 0 && errno != EINTR)
            status = status_from_errno("cannot write to the data directory");
        if (written > 0) size += written;
    }
    flock(partial->descriptor, LOCK_UN);
    return status;
}

void partial_close(Partial *partial) {
    if (!partial) return;
    if (!partial->keep) unlink(partial->path.text);
    if (partial->descriptor >= 0) close(partial->descriptor);
    free(partial);
}

void partials_expire(const Files *files, int64_t seconds) {
    DIR *listing = opendir(files_incoming_path(files, "").text);
    if (!listing) return;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const Path path = files_incoming_path(files, entry->d_name);
        struct stat about;
        if (strncmp(entry->d_name, PREFIX, strlen(PREFIX)) == 0 && stat(path.text, &about) == 0 &&
            about.st_mtime < time(NULL) - seconds)
            unlink(path.text);
    }
    closedir(listing);
}
