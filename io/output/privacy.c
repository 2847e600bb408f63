#include "privacy.h"

#include "file.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static qd_status add_entry(qd_privacy *privacy, const char *path) {
    struct stat info;
    if (stat(path, &info) != 0)
        return qd_means_absent(errno) ? QD_OK : qd_fail_errno("%s: cannot examine it", path);
    bool is_folder = S_ISDIR(info.st_mode);
    if (info.st_mode & (is_folder ? S_IXOTH : S_IROTH)) return QD_OK;
    bool has_two_groups = privacy->withheld && privacy->group != info.st_gid;
    if (has_two_groups || !(info.st_mode & (is_folder ? S_IXGRP : S_IRGRP))) privacy->withheld |= S_IRWXG;
    privacy->withheld |= S_IRWXO;
    privacy->group = info.st_gid;
    return QD_OK;
}

static qd_status add_folders_between(qd_privacy *privacy, const char *root, const char *path) {
    if (!qd_starts_with(path, root) || strlen(path) <= strlen(root)) return QD_OK;
    for (const char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        QD_TRY(add_entry(privacy, folder));
    }
    return QD_OK;
}

qd_status qd_privacy_add_file(qd_privacy *privacy, const char *root, const char *path) {
    QD_TRY(add_entry(privacy, path));
    if (!root) return QD_OK;
    QD_TRY(add_folders_between(privacy, root, path));
    /* A link may lead into a private subfolder. */
    mode_t mode;
    QD_TRY(qd_examine(path, &mode));
    if (!S_ISLNK(mode)) return QD_OK;
    char real_root[PATH_MAX], target[PATH_MAX];
    if (!realpath(root, real_root) || !realpath(path, target))
        return qd_fail_errno("%s: cannot examine it", path);
    return add_folders_between(privacy, real_root, target);
}

qd_status qd_privacy_add_model(qd_privacy *privacy, const qd_model *model) {
    if (model->path) QD_TRY(add_entry(privacy, model->path));
    for (size_t i = 0; i < model->stores.count && !(privacy->withheld & S_IRWXG); i++) {
        const qd_store *store = model->stores.items[i];
        bool is_file = store->kind == QD_STORE_FILE || store->kind == QD_STORE_HDF5;
        if (is_file && !store->is_incidental)
            QD_TRY(qd_privacy_add_file(privacy, model->folder, store->path));
    }
    return QD_OK;
}

qd_status qd_privacy_apply(qd_privacy privacy, const char *path, const char *label) {
    if (!privacy.withheld) return QD_OK;
    struct stat info;
    if (stat(path, &info) != 0) return qd_fail_errno("%s: cannot examine it", label);
    mode_t withheld = privacy.withheld | (info.st_gid == privacy.group ? 0 : S_IRWXG);
    if (!(info.st_mode & withheld) || chmod(path, info.st_mode & ALLPERMS & ~withheld) == 0) return QD_OK;
    return qd_fail_errno("%s: cannot make it as private as the input", label);
}
