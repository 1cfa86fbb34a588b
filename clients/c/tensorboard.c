/* JobService's DownloadTensorBoard. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "clients/c/results.h"

/* FOLDER/NAME, so that no server can name a place outside the directory. */
static bool is_plain(const char *path) {
    static const char letters[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    const char *slash = path + strspn(path, letters), *name = slash + 1;
    return slash > path && *slash == '/' && *path != '.' && *name && *name != '.' &&
           !name[strspn(name, letters)];
}

static Status make_parents(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        if (mkdir(path, 0777) != 0 && errno != EEXIST)
            return status_from_errno("cannot make %s", path);
        *slash = '/';
    }
    return OK;
}

static Status write_piece(const char *directory, const Fitd__V1__DownloadTensorBoardResponse *piece,
                          Arena *arena) {
    if (!is_plain(piece->path)) return bad_reply("a path that is not FOLDER/NAME");
    char *path = arena_printf(arena, "%s/%s", directory, piece->path);
    Status status = path ? make_parents(path) : status_out_of_memory();
    if (status) return status;
    const int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    ssize_t count = file;
    for (size_t at = 0; count >= 0 && at < piece->chunk.len; at += (size_t)count)
        count = pwrite(file, piece->chunk.data + at, piece->chunk.len - at,
                       (off_t)((uint64_t)piece->offset + at));
    if (count < 0) status = status_from_errno("cannot write %s", path);
    if (file >= 0 && close(file) != 0 && !status)
        status = status_from_errno("cannot write %s", path);
    return status;
}

static Status download_rest(fitd_client *client, Fitd__V1__DownloadTensorBoardRequest *request,
                            const char *directory) {
    Status status = OK;
    Call *call = NULL;
    Arena arena = {0};
    TRY(call_create(client, METHOD(job, "DownloadTensorBoard"), request, &call));
    for (void *message;; arena_clear(&arena)) {
        TRY(call_receive(call, &arena, &message));
        const Fitd__V1__DownloadTensorBoardResponse *piece = message;
        if (!piece) break;
        TRY(write_piece(directory, piece, &arena));
        request->after_number = piece->number;
    }
done:
    call_destroy(call);
    arena_clear(&arena);
    return status;
}

fitd_error *fitd_download_tensorboard(fitd_client *client, const char *job_id,
                                      const char *directory, int64_t *after_number) {
    Status status;
    Patience patience = {0};
    Fitd__V1__DownloadTensorBoardRequest request = FITD__V1__DOWNLOAD_TENSOR_BOARD_REQUEST__INIT;
    request.job_id = (char *)job_id;
    request.after_number = after_number ? *after_number : 0;
    if (!directory || !*directory) return as_error(INVALID("the directory is missing"));
    do status = download_rest(client, &request, directory);
    while (call_again(client, &patience, &status));
    if (after_number) *after_number = request.after_number;
    return as_error(status);
}
