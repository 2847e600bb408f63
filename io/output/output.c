#include "output_internal.h"

#include "file.h"
#include "nfs.h"
#include "stop.h"
#include "watch.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <libgen.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

bool qd_is_same_file(const char *path, const struct stat *other) {
    struct stat info;
    return path && qd_is_found(stat(path, &info), path) && info.st_dev == other->st_dev &&
           info.st_ino == other->st_ino;
}

static qd_status check_not_input(const qd_model *input, const char *path) {
    struct stat info;
    if (!qd_is_found(stat(path, &info), path)) return QD_OK;
    const char *match = qd_is_same_file(input->path, &info) ? input->path : NULL;
    for (size_t i = 0; !match && i < input->stores.count; i++)
        if (qd_is_same_file(input->stores.items[i]->path, &info)) match = input->stores.items[i]->path;
    if (match)
        return qd_fail(
            "%s: this output is the input %s, which even --force does not replace; choose another path", path,
            match);
    return QD_OK;
}

qd_status qd_output_check_not_input(const qd_output *output, const char *path) {
    unsigned long n_failures = qd_count_system_failures();
    return qd_unless_system_failed(n_failures, check_not_input(output->request.input, path));
}

static qd_status examine_existing(qd_output *output) {
    const qd_output_request *request = &output->request;
    const char *path = request->path;
    struct stat info;
    output->exists = false;
    output->folder_exists = request->has_siblings;
    if (request->has_siblings) return qd_output_examine_folder(output);
    if (lstat(path, &info) != 0)
        return errno == ENOENT ? QD_OK : qd_fail_errno("%s: cannot write there", path);
    QD_TRY(qd_output_check_not_input(output, path));
    bool is_dangling = stat(path, &info) != 0;
    if (is_dangling && !qd_means_absent(errno)) return qd_fail_errno("%s: cannot examine it", path);
    output->folder_exists = !is_dangling && S_ISDIR(info.st_mode);
    if (output->folder_exists && !request->classify_entry)
        return qd_fail("%s: it is a folder, and this output is one file; give the file's path", path);
    if (!output->folder_exists && request->classify_entry)
        return qd_fail("%s: it exists and is not a folder, and this output is one; choose another path",
                       path);
    if (!is_dangling && !output->folder_exists && !S_ISREG(info.st_mode))
        return qd_fail("%s: not a regular file; ranks write at many offsets, so choose another path", path);
    output->exists = true;
    return output->folder_exists ? qd_output_examine_folder(output) : QD_OK;
}

static qd_status check_existing(qd_output *output) {
    QD_TRY(examine_existing(output));
    if (!output->exists || output->request.force) return QD_OK;
    return qd_fail("%s: the output exists; add --force to replace it, or choose another path",
                   output->request.path);
}

static qd_status parent_folder(qd_output *output, const char *path, const char **parent) {
    char *copy = qd_arena_string(&output->arena, path);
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
    if (request.path[length] && (!request.classify_entry || request.has_siblings))
        return qd_fail_usage("%s: this output is one file, not a folder; give the file's path", request.path);
    QD_NEED(request.path = qd_arena_copy(&output->arena, request.path, length));
    output->request = request;
    output->folder = request.path;
    if (request.has_siblings) QD_TRY(parent_folder(output, request.path, &output->folder));
    QD_TRY(examine_existing(output));
    QD_TRY(qd_staging_name(output));
    /* In the middle of an exchange, the folder is not as the user left it. */
    mode_t old;
    QD_TRY(qd_examine(output->old_path, &old));
    if (!request.resumes && !old) QD_TRY(check_existing(output));
    const char *parent;
    QD_TRY(parent_folder(output, output->staging, &parent));
    if (access(parent, W_OK | X_OK) != 0)
        return qd_fail_errno("%s: cannot write in %s", request.path, parent);
    if (request.is_dry_run) return QD_OK;
    QD_TRY(qd_privacy_add_model(&output->request.privacy, request.input));
    QD_TRY(qd_staging_claim(output));
    QD_TRY(qd_privacy_apply(output->request.privacy, output->staging, output->staging));
    QD_TRY(request.resumes ? examine_existing(output) : check_existing(output));
    return request.keeps_work ? QD_OK : qd_staging_forget(output);
}

static void close_files(qd_output *output) {
    for (size_t i = 0; i < output->files.count; i++)
        if (output->files.items[i]->fd >= 0) close(output->files.items[i]->fd);
    output->files.count = 0;
}

static bool is_in_memory(const qd_output *output) {
    return output->mode == QD_REHEARSE;
}

static const char *layout_path(const qd_output *output) {
    return output->mode == QD_CONTINUE ? output->frames_path : output->new_path;
}

qd_status qd_output_begin(qd_output *output, qd_output_mode mode) {
    close_files(output);
    output->mode = mode;
    if (mode == QD_CREATE || mode == QD_CONTINUE) QD_TRY(check_existing(output));
    if (is_in_memory(output)) return QD_OK;
    QD_TRY(mode == QD_CONTINUE ? qd_staging_remove_frames(output) : qd_staging_remove_files(output));
    if (output->request.classify_entry && mkdir(layout_path(output), 0777) != 0)
        return qd_fail_errno("%s: cannot write there", output->request.path);
    return QD_OK;
}

bool qd_output_exists(const qd_output *output) {
    return output->exists;
}

bool qd_output_is_comparing(const qd_output *output) {
    return output->mode == QD_VERIFY_ONLY;
}

bool qd_output_was_begun(const qd_output *output) {
    return output->was_begun;
}

qd_status qd_output_create(qd_output *output, const char *name, qd_store_kind kind,
                           qd_output_file **created) {
    qd_arena *arena = &output->arena;
    qd_output_file *file;
    QD_TRY(qd_check_stop());
    QD_NEW(arena, file, 1);
    *file = (qd_output_file){.store = {kind, layout_path(output), output->request.path},
                             .fd = -1,
                             .privacy = output->request.privacy};
    if (name) {
        if (!qd_is_inner_path(name) || qd_starts_with(name, QD_STAGING_SUFFIX))
            return qd_fail("%s: the path '%s' would leave the output folder; do not trust the input",
                           output->request.path, name);
        QD_NEED(file->name = qd_arena_string(arena, name));
        QD_NEED(file->store.path = qd_arena_format(arena, "%s/%s", layout_path(output), name));
        QD_NEED(file->store.label = qd_arena_format(arena, "%s/%s", output->folder, name));
    }
    QD_APPEND(output->files, file);
    *created = file;
    file->staged_path = file->store.path;
    if (is_in_memory(output)) return qd_open_scratch(&file->fd);
    if (name) QD_TRY(qd_output_make_parents(output, layout_path(output), name));
    qd_striping striping = output->request.striping;
    if (striping.create) {
        QD_TRY(striping.create(striping.context, file->store.path, file->store.label));
        return qd_output_reopen(file);
    }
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
    if (file->fd < 0) return qd_fail_errno("%s: cannot open it", file->store.label);
    qd_nfs_drop_cache(file->fd);
    return QD_OK;
}

static qd_status append_to_file(void *context, const void *bytes, size_t n_bytes) {
    qd_output_file *file = context;
    file->store.size_bytes += n_bytes;
    return qd_output_write(file, bytes, n_bytes, file->store.size_bytes - n_bytes);
}

qd_status qd_output_copy(qd_output *output, const char *name, const qd_side_file *original) {
    qd_output_file *file;
    QD_TRY(qd_output_create(output, name, QD_STORE_FILE, &file));
    if (original->store && original->store->is_incidental)
        QD_TRY(qd_privacy_add_file(&file->privacy, output->request.input->folder, original->store->path));
    if (!is_in_memory(output)) {
        QD_TRY(qd_privacy_apply(file->privacy, file->store.path, file->store.label));
        QD_TRY(qd_side_file_stream(original, append_to_file, file));
    }
    return qd_output_seal(file, original->size_bytes);
}

const qd_model *qd_output_input(const qd_output *output) {
    return output->request.input;
}

const char *qd_output_path(const qd_output *output) {
    return output->request.path;
}

const char *qd_output_base_name(const qd_output *output) {
    const char *slash = strrchr(output->request.path, '/');
    return slash ? slash + 1 : output->request.path;
}

const char *qd_output_staging(const qd_output *output) {
    return output->staging;
}

const char *qd_output_writers(const qd_output *output) {
    return output->writers_path;
}

const char *qd_output_journal(const qd_output *output) {
    return output->journal_path;
}

uint64_t qd_output_bytes(const qd_output *output) {
    uint64_t n_bytes = 0;
    for (size_t i = 0; i < output->files.count; i++) n_bytes += output->files.items[i]->store.size_bytes;
    return n_bytes;
}

uint64_t qd_output_stripe_bytes(const qd_output *output) {
    return output->request.striping.stripe_bytes;
}

const qd_output_file *qd_output_file_at(const qd_output *output, size_t index) {
    return index < output->files.count ? output->files.items[index] : NULL;
}

static qd_status allocate(qd_output_file *file, bool takes_space) {
    QD_TRY(qd_check_stop());
    QD_TRY(qd_output_reopen(file));
    off_t size = (off_t)file->store.size_bytes;
    if (takes_space && size > 0 && fallocate(file->fd, FALLOC_FL_KEEP_SIZE, 0, size) != 0 &&
        (errno == ENOSPC || errno == EDQUOT || errno == EFBIG))
        return qd_fail_errno("%s: cannot make room for its %s", file->store.label, qd_size_figure(size).text);
    /* HDF5 has already set the size that it expects to find. */
    if (file->store.kind == QD_STORE_FILE && ftruncate(file->fd, size) != 0)
        return qd_fail_errno("%s: cannot extend it to %s", file->store.label, qd_size_figure(size).text);
    return qd_output_seal(file, file->store.size_bytes);
}

/* Some file systems cannot sync a folder, and what this would harden has happened anyway. */
static void sync_folder(const char *path) {
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return;
    fsync(fd);
    close(fd);
}

/* The staging folder has hidden the files so far. Those of a resumed job may be from before a chmod. */
static qd_status restrict_files(const qd_output *output) {
    for (size_t i = 0; i < output->files.count; i++) {
        const qd_output_file *file = output->files.items[i];
        QD_TRY(qd_privacy_apply(file->privacy, file->store.path, file->store.label));
    }
    return qd_privacy_apply(output->request.privacy, output->new_path, output->request.path);
}

static qd_status sync_files(qd_output *output) {
    QD_TRY(restrict_files(output));
    for (size_t i = 0; i < output->files.count; i++) {
        qd_output_file *file = output->files.items[i];
        QD_TRY(qd_output_reopen(file));
        qd_status status = qd_sync_and_close(file->fd, QD_OK, file->store.label);
        file->fd = -1;
        QD_TRY(status);
    }
    sync_folder(output->new_path);
    return QD_OK;
}

static qd_status claim_space(qd_output *output) {
    struct statfs disk;
    if (statfs(output->staging, &disk) != 0) return qd_fail_errno("%s: cannot examine it", output->staging);
    /* Some blocks are kept for root. */
    uint64_t n_free_blocks = geteuid() == 0 ? disk.f_bfree : disk.f_bavail;
    uint64_t free_bytes = n_free_blocks * (uint64_t)disk.f_bsize, needed_bytes = 0;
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
    /* On tmpfs, allocating is as slow as writing, and rank 0 would do it alone. */
    for (size_t i = 0; i < output->files.count; i++)
        QD_TRY(allocate(output->files.items[i], disk.f_type != TMPFS_MAGIC));
    return QD_OK;
}

qd_status qd_output_reserve(qd_output *output) {
    for (size_t i = 0;
         (output->mode == QD_VERIFY_ONLY || output->mode == QD_CONTINUE) && i < output->files.count; i++)
        QD_TRY(allocate(output->files.items[i], false));
    if (output->mode == QD_VERIFY_ONLY) return QD_OK;
    if (output->folder_exists) QD_TRY(qd_output_find_leaving(output));
    if (output->mode != QD_CREATE) return QD_OK;
    QD_TRY(claim_space(output));
    QD_TRY(sync_files(output));
    sync_folder(output->staging);
    return QD_OK;
}

qd_status qd_output_find_files(const qd_output *output) {
    for (size_t i = 0; i < output->files.count; i++) {
        const qd_store *store = &output->files.items[i]->store;
        const char *path = store->label;
        struct stat info;
        if (stat(path, &info) != 0)
            return qd_means_absent(errno) ? qd_fail("%s is missing", path)
                                          : qd_fail_errno("%s: cannot examine it", path);
        if ((uint64_t)info.st_size != store->size_bytes) return qd_fail("%s has another size", path);
    }
    return QD_OK;
}

qd_status qd_output_commit(qd_output *output) {
    const char *path = output->request.path, *parent;
    QD_TRY(parent_folder(output, output->staging, &parent));
    QD_TRY(sync_files(output));
    /* Hours may have passed since the output was opened. */
    QD_TRY(check_existing(output));
    if (output->folder_exists) {
        QD_TRY(qd_output_find_leaving(output));
        QD_TRY(qd_output_exchange(output));
    } else if (rename(output->new_path, path) != 0) {
        return qd_fail_errno("%s: cannot give the output its name", path);
    }
    sync_folder(parent);
    /* Any other output, such as a list of types, is written again by every run. */
    if (output->request.keeps_work) qd_note_progress();
    return QD_OK;
}

uint64_t qd_output_stamp(const qd_output *output) {
    FTS *tree = fts_open((char *[]){(char *)output->new_path, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    uint64_t sum = 1;
    bool is_known = tree != NULL;
    for (const FTSENT *entry; is_known && (entry = fts_read(tree));) {
        bool is_absent = entry->fts_info == FTS_NS && entry->fts_errno == ENOENT;
        is_known =
            entry->fts_info == FTS_F || entry->fts_info == FTS_D || entry->fts_info == FTS_DP || is_absent;
        if (entry->fts_info == FTS_F) sum += qd_stamp_of(entry->fts_path, entry->fts_statp);
    }
    if (tree) fts_close(tree);
    return is_known ? sum : 0;
}

qd_status qd_output_scratch(qd_output *output, const char **folder) {
    *folder = output->new_path;
    if (mkdir(*folder, 0777) == 0 || errno == EEXIST) return QD_OK;
    return qd_fail_errno("%s: cannot write there", output->staging);
}

bool qd_output_has_scratch(const qd_output *output) {
    return rmdir(output->new_path) != 0 && errno != ENOENT;
}

void qd_output_keep(qd_output *output, bool keeps) {
    output->is_kept = keeps;
}

bool qd_output_is_kept(const qd_output *output) {
    return output->is_kept;
}

bool qd_output_holds_older_files(const qd_output *output) {
    return output->holds_older_files;
}

void qd_output_close(qd_output *output) {
    if (!output) return;
    close_files(output);
    qd_staging_release(output);
    free(output->files.items);
    free(output->leaving.items);
    qd_arena_free(&output->arena);
    free(output);
}
