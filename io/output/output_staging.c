/* The staging folder, in which an output grows. output_internal.h lists its entries. A job claims it thus:
 *
 *   1. It makes the folder if there is none, and locks `lock`, which keeps other jobs out. If the holder has
 *      removed that file or the folder meanwhile, it starts again.
 *   2. It waits until it can lock `writers`, which the ranks of a killed job hold for as long as they live.
 *   3. It repairs what a killed job left. `old` means that an exchange was under way, which is undone.
 *      `replaced` means that one was complete, so only its remains are removed. `new` is work to resume.
 *
 * At the end the folder is removed, unless it is kept for resuming or still holds files of the older output.
 */
#include "output_internal.h"

#include "checksum.h"
#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

/* A launcher takes a second or two to end the ranks of a job that was killed. */
enum { LOCK_TRIES_A_SECOND = 20, RESUMING_LOCK_SECONDS = 3, WRITERS_LOCK_SECONDS = 10 };

qd_status qd_staging_name(qd_output *output) {
    qd_arena *arena = &output->arena;
    const char *path = output->request.path, *base = qd_output_base_name(output);
    if (strlen(base) + strlen(QD_STAGING_SUFFIX) <= NAME_MAX)
        output->staging = qd_arena_format(arena, "%s" QD_STAGING_SUFFIX, path);
    else
        output->staging = qd_arena_format(arena, "%.*s%016" PRIx64 QD_STAGING_SUFFIX, (int)(base - path),
                                          path, qd_checksum_of(base, strlen(base)));
    QD_NEED(output->staging);
    /* Inside, because the folder may be a mount point or have a parent that is not the user's. */
    mode_t beside;
    QD_TRY(qd_examine(output->staging, &beside));
    if (output->folder_exists && !output->request.has_siblings && !beside)
        QD_NEED(output->staging = qd_arena_format(arena, "%s/" QD_STAGING_SUFFIX, path));
    const struct {
        const char **path, *name;
    } entries[] = {{&output->lock_path, "lock"},         {&output->writers_path, "writers"},
                   {&output->journal_path, "journal"},   {&output->new_path, "new"},
                   {&output->incoming_path, "incoming"}, {&output->old_path, "old"},
                   {&output->replaced_path, "replaced"}, {&output->frames_path, "frames"}};
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++)
        QD_NEED(*entries[i].path = qd_arena_format(arena, "%s/%s", output->staging, entries[i].name));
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
    mode_t mode;
    QD_TRY(qd_examine(output->staging, &mode));
    if (!mode) return QD_OK;
    char staging[PATH_MAX], input[PATH_MAX];
    const char *input_path = output->request.input->path;
    bool holds_input = input_path && realpath(output->staging, staging) && realpath(input_path, input) &&
                       qd_starts_with(input, staging);
    if (holds_input || !S_ISDIR(mode))
        return qd_fail("%s: qdist needs this name for its work in progress; move it away", output->staging);
    return QD_OK;
}

/* Lustre and NFS may be mounted without locks, which is no reason to stop. */
static bool wait_for_lock(qd_output *output, int fd, int seconds) {
    for (int n_tries = 0; flock(fd, LOCK_EX | LOCK_NB) != 0; n_tries++) {
        if (errno != EWOULDBLOCK) return output->lacks_locks = true;
        if (n_tries >= seconds * LOCK_TRIES_A_SECOND) return false;
        nanosleep(&(struct timespec){.tv_nsec = 1000000000 / LOCK_TRIES_A_SECOND}, NULL);
    }
    return true;
}

/* *is_gone says that the job which held the lock has ended meanwhile, and removed it. */
static qd_status take_locks(qd_output *output, int lock, int writers, bool *is_gone) {
    if (wait_for_lock(output, lock, output->request.resumes ? RESUMING_LOCK_SECONDS : 0)) {
        struct stat info;
        if (fstat(lock, &info) != 0) return qd_fail_errno("%s: cannot examine it", output->lock_path);
        *is_gone = !qd_is_same_file(output->lock_path, &info);
        if (!*is_gone && wait_for_lock(output, writers, WRITERS_LOCK_SECONDS)) return QD_OK;
    }
    return qd_fail("%s: another qdist is writing this output; wait for it, or choose another path",
                   output->request.path);
}

static qd_status lock_staging(qd_output *output, bool *is_new, bool *is_gone) {
    const char *path = output->request.path;
    *is_new = mkdir(output->staging, 0777 & ~output->request.privacy.withheld) == 0;
    if (!*is_new && errno != EEXIST) return qd_fail_errno("%s: cannot write there", path);
    int flags = O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW;
    int lock = open(output->lock_path, flags, 0666);
    if (lock < 0) {
        *is_gone = errno == ENOENT;
        qd_set_errno_message("%s: cannot write there", path);
        rmdir(output->staging);
        return QD_FAILED;
    }
    unsigned long n_failures = qd_count_system_failures();
    int writers = open(output->writers_path, flags, 0666);
    *is_gone = writers < 0 && errno == ENOENT;
    qd_status status = writers < 0 ? qd_fail_errno("%s: cannot write there", path)
                                   : take_locks(output, lock, writers, is_gone);
    if (writers >= 0) close(writers);
    if (status == QD_OK) {
        output->lock_fd = lock;
        return QD_OK;
    }
    if (*is_new && qd_count_system_failures() > n_failures) {
        unlink(output->writers_path);
        unlink(output->lock_path);
    }
    close(lock);
    rmdir(output->staging);
    return qd_unless_system_failed(n_failures, status);
}

qd_status qd_output_note_locks(const qd_output *output, qd_model *model) {
    if (!output->lacks_locks) return QD_OK;
    return qd_model_note(model,
                         "the file system of %s has no flock, so two jobs that write this output are not "
                         "excluded; start only one at a time",
                         output->request.path);
}

int qd_output_join_writers(const char *staging) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/writers", staging);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) flock(fd, LOCK_SH | LOCK_NB);
    return fd;
}

qd_status qd_staging_remove_frames(const qd_output *output) {
    if (remove_tree(output->frames_path)) return QD_OK;
    return qd_fail_errno("%s: cannot remove it", output->frames_path);
}

qd_status qd_staging_remove_files(const qd_output *output) {
    if (remove_tree(output->new_path) && remove_tree(output->incoming_path) &&
        remove_tree(output->replaced_path))
        return QD_OK;
    return qd_fail_errno("%s: cannot remove what an earlier run left", output->staging);
}

static qd_status take_over(qd_output *output) {
    mode_t journal, old, replaced, begun;
    output->is_kept = true;
    QD_TRY(qd_examine(output->old_path, &old));
    output->holds_older_files = old != 0;
    QD_TRY(qd_examine(output->journal_path, &journal));
    output->is_kept = journal != 0;
    if (old) QD_TRY(qd_output_put_back(output));
    QD_TRY(qd_examine(output->replaced_path, &replaced));
    if (replaced) QD_TRY(qd_staging_remove_files(output));
    QD_TRY(qd_examine(output->new_path, &begun));
    output->was_begun = begun != 0;
    return QD_OK;
}

qd_status qd_staging_claim(qd_output *output) {
    bool is_new, is_gone = false;
    QD_TRY(check_staging(output));
    qd_status status = lock_staging(output, &is_new, &is_gone);
    QD_TRY(is_gone ? lock_staging(output, &is_new, &is_gone) : status);
    return is_new ? QD_OK : take_over(output);
}

/* The journal goes first, so that it never speaks of files that are gone. */
qd_status qd_staging_forget(qd_output *output) {
    if (!remove_tree(output->journal_path))
        return qd_fail_errno("%s: cannot remove what an earlier run left", output->staging);
    output->is_kept = output->was_begun = false;
    return qd_staging_remove_files(output);
}

void qd_staging_release(qd_output *output) {
    if (output->lock_fd < 0) return;
    remove_tree(output->frames_path);
    if (!output->is_kept && !output->holds_older_files) {
        if (remove_tree(output->journal_path) && remove_tree(output->new_path))
            remove_tree(output->replaced_path);
        unlink(output->incoming_path);
        unlink(output->writers_path);
        unlink(output->lock_path);
    }
    /* NFS keeps a placeholder for an unlinked file until it is closed. */
    close(output->lock_fd);
    rmdir(output->staging);
}
