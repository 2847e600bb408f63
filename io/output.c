#include "output_internal.h"

#include "checksum.h"
#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

static bool is_same_file(const char *path, const struct stat *other) {
    struct stat info;
    return path && stat(path, &info) == 0 && info.st_dev == other->st_dev && info.st_ino == other->st_ino;
}

qd_status qd_output_check_not_input(const qd_output *output, const char *path) {
    const qd_model *input = output->request.input;
    struct stat info;
    if (stat(path, &info) != 0) return QD_OK;
    const char *match = is_same_file(input->path, &info) ? input->path : NULL;
    for (size_t i = 0; !match && i < input->stores.count; i++)
        if (is_same_file(input->stores.items[i]->path, &info)) match = input->stores.items[i]->path;
    if (match)
        return qd_fail(
            "%s: this output is the input %s, which even --force does not replace; choose another path", path,
            match);
    return QD_OK;
}

static qd_status check_existing(qd_output *output) {
    const qd_output_request *request = &output->request;
    const char *path = request->path;
    struct stat info;
    if (lstat(path, &info) != 0)
        return errno == ENOENT ? QD_OK : qd_fail_errno("%s: cannot write there", path);
    QD_TRY(qd_output_check_not_input(output, path));
    bool is_dangling = stat(path, &info) != 0, is_empty = false;
    output->folder_exists = !is_dangling && S_ISDIR(info.st_mode);
    if (output->folder_exists && !request->classify_entry)
        return qd_fail("%s: it is a folder, and this output is one file; give the file's path", path);
    if (!output->folder_exists && request->classify_entry)
        return qd_fail("%s: it exists and is not a folder, and this output is one; choose another path",
                       path);
    if (!is_dangling && !output->folder_exists && !S_ISREG(info.st_mode))
        return qd_fail("%s: not a regular file; ranks write at many offsets, so choose another path", path);
    if (output->folder_exists) QD_TRY(qd_output_is_empty_folder(output, &is_empty));
    if (!is_empty && !request->force)
        return qd_fail("%s: the output exists; add --force to replace it, or choose another path", path);
    return QD_OK;
}

static qd_status name_staging(qd_output *output) {
    qd_arena *arena = &output->arena;
    const char *path = output->request.path, *slash = strrchr(path, '/'), *base = slash ? slash + 1 : path;
    if (output->folder_exists) {
        /* Inside, because the folder may be a mount point or have a parent that is not the user's. */
        output->staging = qd_arena_format(arena, "%s/" QD_STAGING_SUFFIX, path);
    } else if (strlen(base) + strlen(QD_STAGING_SUFFIX) <= NAME_MAX) {
        output->staging = qd_arena_format(arena, "%s" QD_STAGING_SUFFIX, path);
    } else {
        output->staging = qd_arena_format(arena, "%.*s%016" PRIx64 QD_STAGING_SUFFIX, (int)(base - path),
                                          path, qd_checksum_of(base, strlen(base)));
    }
    QD_NEED(output->staging);
    QD_NEED(output->lock_path = qd_arena_format(arena, "%s/lock", output->staging));
    QD_NEED(output->new_path = qd_arena_format(arena, "%s/new", output->staging));
    QD_NEED(output->old_path = qd_arena_format(arena, "%s/old", output->staging));
    QD_NEED(output->replaced_path = qd_arena_format(arena, "%s/replaced", output->staging));
    return QD_OK;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *place) {
    (void)info, (void)type, (void)place;
    return remove(path);
}

static bool remove_tree(const char *path) {
    return nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) == 0 || errno == ENOENT;
}

static qd_status check_staging(const qd_output *output) {
    struct stat info;
    if (lstat(output->staging, &info) != 0) return QD_OK;
    char staging[PATH_MAX], input[PATH_MAX];
    const char *input_path = output->request.input->path;
    bool holds_input = input_path && realpath(output->staging, staging) && realpath(input_path, input) &&
                       qd_starts_with(input, staging);
    if (holds_input || !S_ISDIR(info.st_mode))
        return qd_fail("%s: qdist needs this name for its work in progress; move it away", output->staging);
    return QD_OK;
}

static qd_status claim_staging(qd_output *output) {
    const char *path = output->request.path;
    QD_TRY(check_staging(output));
    if (mkdir(output->staging, 0777) != 0 && errno != EEXIST)
        return qd_fail_errno("%s: cannot write there", path);
    int fd = open(output->lock_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (fd < 0) {
        qd_set_errno_message("%s: cannot write there", path);
        rmdir(output->staging);
        return QD_FAILED;
    }
    /* Lustre and NFS may be mounted without locks, which is no reason to stop. */
    struct stat info;
    if ((flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) || fstat(fd, &info) != 0 ||
        !is_same_file(output->lock_path, &info)) {
        close(fd);
        return qd_fail("%s: another qdist is writing this output; wait for it, or choose another path", path);
    }
    output->lock_fd = fd;
    QD_TRY(qd_output_put_back(output));
    QD_TRY(check_existing(output));
    if (!remove_tree(output->new_path) || !remove_tree(output->replaced_path))
        return qd_fail_errno("%s: cannot remove what an earlier run left", output->staging);
    if (output->request.classify_entry && mkdir(output->new_path, 0777) != 0)
        return qd_fail_errno("%s: cannot write there", path);
    return QD_OK;
}

static qd_status parent_folder(qd_output *output, const char **parent) {
    char *copy = qd_arena_string(&output->arena, output->staging);
    QD_NEED(copy);
    *parent = dirname(copy);
    return QD_OK;
}

qd_status qd_output_open(qd_output **opened, qd_output_request request) {
    qd_output *output = *opened = calloc(1, sizeof *output);
    QD_NEED(output);
    output->lock_fd = -1;
    size_t length = strlen(request.path);
    if (length == 0) return qd_fail_usage("the output's path is empty");
    while (length > 1 && request.path[length - 1] == '/') length--;
    if (request.path[length] && !request.classify_entry)
        return qd_fail_usage("%s: this output is one file, not a folder; give the file's path", request.path);
    QD_NEED(request.path = qd_arena_copy(&output->arena, request.path, length));
    output->request = request;
    QD_TRY(check_existing(output));
    QD_TRY(name_staging(output));
    const char *parent;
    QD_TRY(parent_folder(output, &parent));
    if (access(parent, W_OK | X_OK) != 0)
        return qd_fail_errno("%s: cannot write in %s", request.path, parent);
    return request.is_dry_run ? QD_OK : claim_staging(output);
}

qd_status qd_output_create(qd_output *output, const char *name, qd_store_kind kind,
                           qd_output_file **created) {
    qd_arena *arena = &output->arena;
    qd_output_file *file;
    QD_NEW(arena, file, 1);
    *file = (qd_output_file){.store = {kind, output->new_path, output->request.path}, .fd = -1};
    if (name) {
        if (!qd_is_inner_path(name) || qd_starts_with(name, QD_STAGING_SUFFIX))
            return qd_fail("%s: the path '%s' would leave the output folder; do not trust the input",
                           output->request.path, name);
        QD_NEED(file->name = qd_arena_string(arena, name));
        QD_NEED(file->store.path = qd_arena_format(arena, "%s/%s", output->new_path, name));
        QD_NEED(file->store.label = qd_arena_format(arena, "%s/%s", output->request.path, name));
    }
    QD_APPEND(output->files, file);
    *created = file;
    if (output->request.is_dry_run) return qd_open_scratch(&file->fd);
    if (name) QD_TRY(qd_output_make_parents(output, output->new_path, name));
    file->fd = open(file->store.path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return file->fd >= 0 ? QD_OK : qd_fail_errno("%s: cannot create it", file->store.label);
}

qd_status qd_output_write(const qd_output_file *file, const void *bytes, uint64_t n_bytes,
                          uint64_t offset_bytes) {
    return qd_write_at(file->fd, bytes, n_bytes, offset_bytes, file->store.label);
}

qd_status qd_output_seal(qd_output_file *file, uint64_t size_bytes) {
    int fd = file->fd;
    file->fd = -1;
    file->store.size_bytes = size_bytes;
    return close(fd) == 0 ? QD_OK : qd_fail_errno("%s: cannot write it", file->store.label);
}

qd_status qd_output_reopen(qd_output_file *file) {
    file->fd = open(file->store.path, O_RDWR | O_CLOEXEC);
    return file->fd >= 0 ? QD_OK : qd_fail_errno("%s: cannot open it", file->store.label);
}

static qd_status append_to_file(void *context, const void *bytes, size_t n_bytes) {
    qd_output_file *file = context;
    file->store.size_bytes += n_bytes;
    return qd_output_write(file, bytes, n_bytes, file->store.size_bytes - n_bytes);
}

qd_status qd_output_copy(qd_output *output, const char *name, const qd_side_file *original) {
    qd_output_file *file;
    QD_TRY(qd_output_create(output, name, QD_STORE_FILE, &file));
    if (!output->request.is_dry_run) QD_TRY(qd_side_file_stream(original, append_to_file, file));
    return qd_output_seal(file, original->size_bytes);
}

const char *qd_output_path(const qd_output *output) {
    return output->request.path;
}

uint64_t qd_output_bytes(const qd_output *output) {
    uint64_t n_bytes = 0;
    for (size_t i = 0; i < output->files.count; i++) n_bytes += output->files.items[i]->store.size_bytes;
    return n_bytes;
}

const qd_output_file *qd_output_file_at(const qd_output *output, size_t index) {
    return index < output->files.count ? output->files.items[index] : NULL;
}

static qd_status allocate(qd_output_file *file, bool is_in_memory) {
    QD_TRY(qd_output_reopen(file));
    off_t size = (off_t)file->store.size_bytes;
    /* On tmpfs, allocating is as slow as writing, and rank 0 would do it alone. */
    if (!is_in_memory && size > 0 && fallocate(file->fd, FALLOC_FL_KEEP_SIZE, 0, size) != 0 &&
        (errno == ENOSPC || errno == EDQUOT || errno == EFBIG))
        return qd_fail_errno("%s: cannot make room for its %s", file->store.label, qd_size_figure(size).text);
    /* HDF5 has already set the size that it expects to find. */
    if (file->store.kind == QD_STORE_FILE && ftruncate(file->fd, size) != 0)
        return qd_fail_errno("%s: cannot extend it to %s", file->store.label, qd_size_figure(size).text);
    return qd_output_seal(file, file->store.size_bytes);
}

qd_status qd_output_reserve(qd_output *output) {
    if (output->folder_exists) QD_TRY(qd_output_find_leaving(output));
    if (output->request.is_dry_run) return QD_OK;
    struct statfs disk;
    if (statfs(output->staging, &disk) != 0) return qd_fail_errno("%s: cannot examine it", output->staging);
    uint64_t free_bytes = (uint64_t)disk.f_bfree * (uint64_t)disk.f_bsize, needed_bytes = 0;
    for (size_t i = 0; i < output->files.count; i++) {
        const qd_store *store = &output->files.items[i]->store;
        struct stat info;
        uint64_t held_bytes = stat(store->path, &info) == 0 ? (uint64_t)info.st_blocks * 512 : 0;
        if (held_bytes < store->size_bytes) needed_bytes += store->size_bytes - held_bytes;
    }
    if (disk.f_blocks > 0 && needed_bytes > free_bytes) {
        errno = ENOSPC;
        return qd_fail_errno("%s: it needs %s, and %s are free", output->request.path,
                             qd_size_figure(needed_bytes).text, qd_size_figure(free_bytes).text);
    }
    for (size_t i = 0; i < output->files.count; i++)
        QD_TRY(allocate(output->files.items[i], disk.f_type == TMPFS_MAGIC));
    return QD_OK;
}

/* Some file systems cannot sync a folder, and the rename that this would harden has happened anyway. */
static void sync_folder(const char *path) {
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return;
    fsync(fd);
    close(fd);
}

qd_status qd_output_commit(qd_output *output) {
    const char *path = output->request.path, *parent;
    QD_TRY(parent_folder(output, &parent));
    for (size_t i = 0; i < output->files.count; i++) {
        qd_output_file *file = output->files.items[i];
        QD_TRY(qd_output_reopen(file));
        qd_status status = qd_sync_and_close(file->fd, QD_OK, file->store.label);
        file->fd = -1;
        QD_TRY(status);
    }
    sync_folder(output->new_path);
    /* Hours may have passed since the output was opened. */
    QD_TRY(check_existing(output));
    if (output->folder_exists) {
        QD_TRY(qd_output_find_leaving(output));
        QD_TRY(qd_output_exchange(output));
    } else if (rename(output->new_path, path) != 0) {
        return qd_fail_errno("%s: cannot give the output its name", path);
    }
    sync_folder(parent);
    return QD_OK;
}

void qd_output_close(qd_output *output) {
    if (!output) return;
    for (size_t i = 0; i < output->files.count; i++)
        if (output->files.items[i]->fd >= 0) close(output->files.items[i]->fd);
    if (output->lock_fd >= 0) {
        remove_tree(output->new_path);
        remove_tree(output->replaced_path);
        /* NFS keeps a placeholder for an unlinked file until it is closed. */
        unlink(output->lock_path);
        close(output->lock_fd);
        rmdir(output->staging);
    }
    free(output->files.items);
    free(output->leaving.items);
    qd_arena_free(&output->arena);
    free(output);
}
