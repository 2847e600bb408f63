#include "types_file.h"

#include "arithmetic.h"
#include "file.h"
#include "output.h"
#include "scheme.h"

#include <unistd.h>

#define HEADING "# Each tensor's type, for qdist convert --types-from\n"

qd_status qd_list_types(const qd_item *items, size_t n_items, qd_text *types) {
    types->length = 0;
    qd_text_add(types, HEADING);
    for (const qd_item *item = items; item < items + n_items; item++)
        qd_text_format(types, "%s=%s\n", item->name, qd_spec_text(item->offers[item->chosen].spec).text);
    return qd_text_status(types);
}

static qd_status check_replaceable(const char *path) {
    char head[sizeof HEADING] = "";
    uint64_t size_bytes;
    mode_t mode;
    int fd;
    QD_TRY(qd_examine(path, &mode));
    if (mode == 0) return QD_OK;
    QD_TRY(qd_open_input(path, &fd, &size_bytes));
    qd_status status = qd_read_at(fd, head, qd_min(size_bytes, sizeof head - 1), 0, path);
    close(fd);
    if (status != QD_OK || strcmp(head, HEADING) == 0) return status;
    return qd_fail("%s: it exists and is no list of types; give --save-types another name", path);
}

static qd_status write_list(qd_output *output, const qd_text *types) {
    qd_output_file *file;
    QD_TRY(qd_output_begin(output, QD_CREATE));
    QD_TRY(qd_output_create(output, NULL, QD_STORE_FILE, &file));
    QD_TRY(qd_output_write(file, types->data, types->length, 0));
    QD_TRY(qd_output_seal(file, types->length));
    return qd_output_commit(output);
}

qd_status qd_save_types(const qd_text *types, const char *path, qd_privacy privacy, bool is_dry_run) {
    static const qd_model no_input = {0};
    qd_output_request request = {
        .path = path, .force = true, .is_dry_run = is_dry_run, .input = &no_input, .privacy = privacy};
    qd_output *output = NULL;
    QD_TRY(check_replaceable(path));
    qd_status status = qd_output_open(&output, request);
    if (status == QD_OK && !is_dry_run) status = write_list(output, types);
    qd_output_close(output);
    return status;
}
