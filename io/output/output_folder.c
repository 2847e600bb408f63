/* Replacing the checkpoint in a folder that exists. Files are exchanged one by one, so that those which are
 * not the checkpoint's are never moved, whenever the job is killed:
 *
 *   1. The new files' names are written to `incoming`, and synced.
 *   2. The older checkpoint's files move to `old`.
 *   3. The new files move in, the index last.
 *   4. `old` is renamed `replaced`. That one rename is the commit.
 *
 * While `old` exists, this job or the next can undo it all: the files of `incoming` that `new` lacks go back
 * there, and then those of `old` return. */
#include "output_internal.h"

#include "file.h"
#include "reader.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

qd_status qd_output_make_parents(qd_output *output, const char *root, const char *name) {
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/')) {
        const char *path = qd_arena_format(&output->arena, "%s/%.*s", root, (int)(slash - name), name);
        QD_NEED(path);
        if (mkdir(path, 0777) != 0 && errno != EEXIST) return qd_fail_errno("%s: cannot create it", path);
    }
    return QD_OK;
}

typedef qd_status (*entry_visitor)(void *context, const char *name);

static qd_status each_entry(const char *path, entry_visitor visit, void *context) {
    DIR *folder = opendir(path);
    if (!folder) return qd_fail_errno("%s: cannot list it", path);
    qd_status status = QD_OK;
    unsigned long n_failures = qd_count_system_failures();
    for (const struct dirent *entry; status == QD_OK && (entry = qd_next_entry(folder, path));)
        if (qd_is_inner_path(entry->d_name) && strcmp(entry->d_name, QD_STAGING_SUFFIX) != 0)
            status = visit(context, entry->d_name);
    closedir(folder);
    return qd_unless_system_failed(n_failures, status);
}

static qd_entry_role role_of(const qd_output *output, const char *name) {
    const char *main_name = output->request.has_siblings ? qd_output_base_name(output)
                                                         : output->files.items[output->files.count - 1]->name;
    return output->request.classify_entry(name, main_name);
}

static qd_status note_entry(void *context, const char *name) {
    qd_output *output = context;
    output->exists |= !output->request.has_siblings || role_of(output, name) == QD_ENTRY_WEIGHTS;
    return QD_OK;
}

qd_status qd_output_examine_folder(qd_output *output) {
    output->exists = false;
    return each_entry(output->folder, note_entry, output);
}

static qd_status add_leaving(qd_output *output, const char *name) {
    for (size_t i = 0; i < output->leaving.count; i++)
        if (strcmp(output->leaving.items[i], name) == 0) return QD_OK;
    const char *path = qd_arena_format(&output->arena, "%s/%s", output->folder, name);
    QD_NEED(path);
    QD_TRY(qd_output_check_not_input(output, path));
    mode_t mode;
    QD_TRY(qd_examine(path, &mode));
    if (S_ISDIR(mode))
        return qd_fail("%s: a folder is in the way of this file; move it, or choose another output", path);
    QD_APPEND(output->leaving, path + strlen(output->folder) + 1);
    return QD_OK;
}

typedef struct {
    qd_output *output;
    qd_entry_role role;
    const char *folder; /* within the output: empty, or ending in a slash */
} role_search;

static qd_status add_if_role(void *context, const char *base) {
    const role_search *search = context;
    qd_output *output = search->output;
    const char *name = qd_arena_format(&output->arena, "%s%s", search->folder, base);
    QD_NEED(name);
    qd_entry_role role = role_of(output, name);
    if (role != QD_ENTRY_WEIGHTS_FOLDER) return role == search->role ? add_leaving(output, name) : QD_OK;
    const char *path = qd_arena_format(&output->arena, "%s/%s", output->folder, name);
    const char *folder = qd_arena_format(&output->arena, "%s/", name);
    QD_NEED(path && folder);
    mode_t mode;
    QD_TRY(qd_examine(path, &mode));
    if (!S_ISDIR(mode)) return QD_OK;
    return each_entry(path, add_if_role,
                      &(role_search){.output = output, .role = search->role, .folder = folder});
}

/* A link among the parents would send the file somewhere else. */
static qd_status find_collision(qd_output *output, const char *name, bool *collides) {
    *collides = false;
    for (const char *end = name;; end++) {
        end += strcspn(end, "/");
        const char *path =
            qd_arena_format(&output->arena, "%s/%.*s", output->folder, (int)(end - name), name);
        QD_NEED(path);
        mode_t mode;
        QD_TRY(qd_examine(path, &mode));
        if (!mode) return QD_OK;
        if (!*end) break;
        if (!S_ISDIR(mode))
            return qd_fail("%s: the output needs a real folder here; move this, or choose another output",
                           path);
    }
    *collides = true;
    return QD_OK;
}

static int depth_of(const char *name) {
    int depth = 0;
    for (; *name; name++) depth += *name == '/';
    return depth;
}

static int compare_depths(const void *a, const void *b) {
    return depth_of(*(const char *const *)a) - depth_of(*(const char *const *)b);
}

qd_status qd_output_find_leaving(qd_output *output) {
    const char *path = output->folder;
    output->leaving.count = 0;
    QD_TRY(each_entry(path, add_if_role,
                      &(role_search){.output = output, .role = QD_ENTRY_WEIGHTS, .folder = ""}));
    bool holds_checkpoint = output->leaving.count > 0, brings_companions = false;
    /* Readers of zarr take a missing chunk for zeros, so the files above the chunks leave first. */
    if (holds_checkpoint)
        qsort(output->leaving.items, output->leaving.count, sizeof *output->leaving.items, compare_depths);
    for (size_t i = 0; i < output->files.count; i++) {
        const qd_output_file *file = output->files.items[i];
        qd_entry_role role = role_of(output, file->name);
        brings_companions |= role == QD_ENTRY_COMPANION;
        bool collides;
        QD_TRY(find_collision(output, file->name, &collides));
        if (collides) QD_TRY(add_leaving(output, file->name));
        if (collides && !holds_checkpoint)
            return qd_fail("%s: it is in the way and is not part of a checkpoint, so even --force does not "
                           "replace it; move it, or choose another output",
                           file->store.label);
    }
    /* The old model's tokenizer or generation settings would otherwise be taken for the new one's. */
    if (!holds_checkpoint || !brings_companions) return QD_OK;
    QD_TRY(each_entry(path, add_if_role,
                      &(role_search){.output = output, .role = QD_ENTRY_COMPANION, .folder = ""}));
    return each_entry(path, add_if_role,
                      &(role_search){.output = output, .role = QD_ENTRY_DEPENDENT, .folder = ""});
}

static qd_status move(qd_output *output, const char *from, const char *to, const char *name) {
    const char *from_path = qd_arena_format(&output->arena, "%s/%s", from, name);
    const char *to_path = qd_arena_format(&output->arena, "%s/%s", to, name);
    QD_NEED(from_path && to_path);
    QD_TRY(qd_output_make_parents(output, to, name));
    if (rename(from_path, to_path) == 0) return QD_OK;
    return qd_fail_errno("%s/%s: cannot replace it", output->folder, name);
}

typedef struct {
    qd_output *output;
    const char *folder; /* within `old`: empty, or ending in a slash */
    bool takes_files;
} old_folder;

static qd_status put_back_folder(qd_output *output, const char *path, const char *folder);

static qd_status put_back(void *context, const char *base) {
    const old_folder *old = context;
    qd_output *output = old->output;
    const char *name = qd_arena_format(&output->arena, "%s%s", old->folder, base);
    const char *path = qd_arena_format(&output->arena, "%s/%s%s", output->old_path, old->folder, base);
    const char *folder = qd_arena_format(&output->arena, "%s%s/", old->folder, base);
    QD_NEED(name && path && folder);
    mode_t mode;
    QD_TRY(qd_examine(path, &mode));
    if (S_ISDIR(mode)) return put_back_folder(output, path, folder);
    return old->takes_files ? move(output, output->old_path, output->folder, name) : QD_OK;
}

/* The deepest files return first. */
static qd_status put_back_folder(qd_output *output, const char *path, const char *folder) {
    QD_TRY(
        each_entry(path, put_back, &(old_folder){.output = output, .folder = folder, .takes_files = false}));
    QD_TRY(
        each_entry(path, put_back, &(old_folder){.output = output, .folder = folder, .takes_files = true}));
    return rmdir(path) == 0 ? QD_OK : qd_fail_errno("%s: cannot remove it", path);
}

static void remove_empty_parents(qd_output *output, const char *name) {
    char *path = qd_arena_format(&output->arena, "%s/%s", output->folder, name);
    for (char *slash; path && (slash = strrchr(path + strlen(output->folder) + 1, '/'));) {
        *slash = '\0';
        rmdir(path);
    }
}

/* A new file that the staging folder lacks has been moved in. */
static qd_status take_back_file(qd_output *output, const char *name) {
    const char *staged = qd_arena_format(&output->arena, "%s/%s", output->new_path, name);
    const char *moved = qd_arena_format(&output->arena, "%s/%s", output->folder, name);
    QD_NEED(staged && moved);
    mode_t staged_mode, moved_mode;
    QD_TRY(qd_examine(staged, &staged_mode));
    QD_TRY(qd_examine(moved, &moved_mode));
    if (moved_mode && !staged_mode) QD_TRY(move(output, output->folder, output->new_path, name));
    remove_empty_parents(output, name);
    return QD_OK;
}

/* The last to arrive, which is the index, goes first. */
static qd_status take_back(qd_output *output, qd_reader *reader, qd_text *names) {
    const char *path = output->incoming_path;
    struct stat info;
    if (stat(path, &info) != 0) return errno == ENOENT ? QD_OK : qd_fail_errno("%s: cannot examine it", path);
    qd_store store = {QD_STORE_FILE, path, path, (uint64_t)info.st_size};
    QD_TRY(qd_range_load(
        reader, (qd_range){.store = &store, .offset_bytes = 0, .size_bytes = store.size_bytes}, names));
    for (size_t at = names->length; at-- > 0;)
        if ((at == 0 || names->data[at - 1] == '\0') && qd_is_inner_path(names->data + at))
            QD_TRY(take_back_file(output, names->data + at));
    return unlink(path) == 0 ? QD_OK : qd_fail_errno("%s: cannot remove it", path);
}

qd_status qd_output_put_back(qd_output *output) {
    qd_reader reader = {0};
    qd_text names = {0};
    qd_status status = take_back(output, &reader, &names);
    qd_text_free(&names);
    qd_reader_close(&reader);
    QD_TRY(status);
    QD_TRY(put_back_folder(output, output->old_path, ""));
    output->holds_older_files = false;
    return QD_OK;
}

static qd_status list_incoming(const qd_output *output) {
    const char *path = output->incoming_path;
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (fd < 0) return qd_fail_errno("%s: cannot create it", path);
    qd_text names = {0};
    for (size_t i = 0; i < output->files.count; i++)
        qd_text_append(&names, output->files.items[i]->name, strlen(output->files.items[i]->name) + 1);
    qd_status status = qd_text_status(&names);
    if (status == QD_OK) status = qd_write_at(fd, names.data, names.length, 0, path);
    qd_text_free(&names);
    return qd_sync_and_close(fd, status, path);
}

qd_status qd_output_exchange(qd_output *output) {
    const char *path = output->folder;
    QD_TRY(list_incoming(output));
    if (mkdir(output->old_path, 0777) != 0) return qd_fail_errno("%s: cannot write there", path);
    output->holds_older_files = true;
    qd_status status = QD_OK;
    for (size_t i = 0; status == QD_OK && i < output->leaving.count; i++)
        status = move(output, path, output->old_path, output->leaving.items[i]);
    /* In the order of their creation, so that a sink's index arrives last. */
    for (size_t i = 0; status == QD_OK && i < output->files.count; i++)
        status = move(output, output->new_path, path, output->files.items[i]->name);
    if (status == QD_OK && rename(output->old_path, output->replaced_path) == 0) {
        output->holds_older_files = false;
        for (size_t i = 0; i < output->leaving.count; i++)
            remove_empty_parents(output, output->leaving.items[i]);
        return QD_OK;
    }
    if (status == QD_OK) qd_set_errno_message("%s: cannot replace it", path);
    char cause[QD_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", qd_message());
    qd_output_put_back(output);
    return qd_fail("%s", cause);
}
