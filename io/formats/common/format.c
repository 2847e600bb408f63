/* Recognising an input by its content. */
#include "format.h"

#include "arithmetic.h"
#include "file.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static qd_status check_not_packed(const qd_probe *probe) {
    static const struct {
        const char *magic, *program;
    } packers[] = {{"\3757zXZ", "xz"}, {"BZh", "bzip2"}, {"\x28\xB5\x2F\xFD", "zstd"}, {"7z\xBC\xAF", "7z"}};
    for (size_t i = 0; i < QD_COUNT(packers); i++)
        if (strncmp((const char *)probe->head, packers[i].magic, strlen(packers[i].magic)) == 0)
            return qd_fail("%s: it is compressed with %s; unpack it first", probe->path, packers[i].program);
    return QD_OK;
}

static bool is_hub_cache(const char *folder) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/snapshots/", folder) < PATH_MAX && access(path, F_OK) == 0;
}

static qd_status explain_no_bid(const qd_probe *probe) {
    const char *path = probe->path;
    if (probe->is_folder && is_hub_cache(path))
        return qd_fail("%s: no checkpoint in this folder; in a Hugging Face cache, give a folder under "
                       "snapshots/",
                       path);
    if (probe->is_folder)
        return qd_fail(
            "%s: no checkpoint in this folder; give the folder that holds the weights, or their file", path);
    if (probe->size_bytes == 0) return qd_fail("%s: the file is empty; copy or download it again", path);
    QD_TRY(qd_check_not_placeholder(probe->head, probe->n_head_bytes, path));
    QD_TRY(check_not_packed(probe));
    if (qd_ends_with(path, ".json"))
        return qd_fail("%s: not a checkpoint; give the folder that holds it", path);
    return QD_OK;
}

qd_status qd_take_bids(const char *path, const qd_format *const *bidders, const qd_format **format) {
    struct stat info;
    *format = NULL;
    if (stat(path, &info) != 0) return qd_fail_errno("%s: cannot open it", path);
    qd_probe probe = {.path = path, .is_folder = S_ISDIR(info.st_mode), .fd = -1};
    qd_status status = QD_OK;
    if (!probe.is_folder) {
        QD_TRY(qd_open_input(path, &probe.fd, &probe.size_bytes));
        probe.n_head_bytes = qd_min(probe.size_bytes, sizeof probe.head);
        status = qd_read_at(probe.fd, probe.head, probe.n_head_bytes, 0, path);
    }
    int best = 0;
    for (const qd_format *const *bidder = bidders; status == QD_OK && *bidder; bidder++) {
        int bid = (*bidder)->bid ? (*bidder)->bid(&probe) : 0;
        if (bid <= best) continue;
        best = bid;
        *format = *bidder;
    }
    if (probe.fd >= 0) close(probe.fd);
    return status == QD_OK && !*format ? explain_no_bid(&probe) : status;
}
