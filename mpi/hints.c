#include "hints.h"

#include "arithmetic.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* MPI-IO keeps a stripe's size in an int. */
enum { PAGE_BYTES = 4096, MAX_STRIPE_BYTES = 1 << 30 };
enum { MAX_PLAIN_NAME_BYTES = 128 };

/* MPI ends the job over a key or a value that is empty or too long. */
qd_status qd_hints_add(qd_hints *hints, const char *text) {
    qd_hint hint;
    size_t key_length = strcspn(text, "= ");
    if (key_length == 0 || text[key_length] != '=' || !text[key_length + 1])
        return qd_fail_usage("not KEY=VALUE, such as striping_factor=16");
    const char *value = text + key_length + 1;
    if (key_length >= sizeof hint.key || strlen(value) >= sizeof hint.value)
        return qd_fail_usage("this MPI takes keys of up to %zu bytes and values of up to %zu",
                             sizeof hint.key - 1, sizeof hint.value - 1);
    snprintf(hint.key, sizeof hint.key, "%.*s", (int)key_length, text);
    snprintf(hint.value, sizeof hint.value, "%s", value);
    QD_APPEND(hints->list, hint);
    return QD_OK;
}

qd_status qd_hints_set_stripe(qd_hints *hints, uint64_t n_bytes) {
    if (n_bytes % PAGE_BYTES != 0 || n_bytes > MAX_STRIPE_BYTES)
        return qd_fail_usage("a stripe is a multiple of 4KiB, up to 1GiB, such as 4MiB");
    hints->stripe_bytes = n_bytes;
    qd_hint hint = {.key = QD_STRIPE_HINT};
    snprintf(hint.value, sizeof hint.value, "%" PRIu64, n_bytes);
    QD_APPEND(hints->list, hint);
    return QD_OK;
}

MPI_Info qd_hints_info(const qd_hints *hints) {
    MPI_Info info;
    MPI_Info_create(&info);
    for (size_t i = 0; i < hints->list.count; i++)
        MPI_Info_set(info, hints->list.items[i].key, hints->list.items[i].value);
    return info;
}

static qd_status create_in(const qd_hints *hints, int folder, const char *name, const char *label) {
    char path[PATH_MAX], cause[MPI_MAX_ERROR_STRING];
    snprintf(path, sizeof path, "/proc/self/fd/%d/%s", folder, name);
    MPI_Info info = qd_hints_info(hints);
    MPI_File file;
    errno = 0;
    int code =
        MPI_File_open(MPI_COMM_SELF, path, MPI_MODE_CREATE | MPI_MODE_EXCL | MPI_MODE_RDWR, info, &file);
    if (code == MPI_SUCCESS) code = MPI_File_close(&file);
    int error = errno;
    MPI_Info_free(&info);
    if (code == MPI_SUCCESS) return QD_OK;
    /* errno may be left from MPI-IO's look for the file. */
    if ((errno = error) != 0 && error != ENOENT) return qd_fail_errno("%s: cannot create it", label);
    MPI_Error_string(code, cause, &(int){0});
    return qd_fail("%s: MPI-IO cannot create it: %s; check the values of --io-hint", label, cause);
}

/* ROMIO takes a ':' in a path for a file-system prefix, and OMPIO copies a path into 256 bytes. So MPI-IO
 * gets the folder by its descriptor, and a file with a ':' or a long name is made under another and renamed.
 */
qd_status qd_hints_create_file(const void *hints, const char *path, const char *label) {
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    const char *name = strrchr(path, '/') + 1;
    const char *first_name =
        strchr(name, ':') || strlen(name) > MAX_PLAIN_NAME_BYTES ? ".qdist-partial" : name;
    int folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return qd_fail_errno("%s: cannot create it", label);
    qd_status status = create_in(hints, folder, first_name, label);
    if (status == QD_OK && first_name != name && renameat(folder, first_name, folder, name) != 0)
        status = qd_fail_errno("%s: cannot create it", label);
    close(folder);
    return status;
}
