/* An npy file: one tensor, whose name is empty. */
#include "format.h"

#include "npy.h"

#include <string.h>

static int bid(const qd_probe *probe) {
    size_t n_bytes = strlen(QD_NPY_MAGIC);
    return probe->n_head_bytes >= n_bytes && memcmp(probe->head, QD_NPY_MAGIC, n_bytes) == 0 ? 48 : 0;
}

static qd_status open_file(const char *path, qd_model *model) {
    qd_range content;
    QD_TRY(qd_add_file_range(model, path, &content));
    qd_reader reader = {0};
    qd_npy_source source = {.reader = &reader, .model = model};
    bool is_tensor = false;
    qd_status status = qd_npy_read(&source, "", content, NULL, &is_tensor);
    qd_reader_close(&reader);
    QD_TRY_IN(status, "%s", path);
    if (!is_tensor)
        return qd_fail("%s: not a tensor: it holds pickled objects, text, records or numbers of a dtype that "
                       "qdist lacks; save the numeric arrays with numpy.savez",
                       path);
    return qd_npy_add_notes(&source);
}

static qd_status lay_out(qd_sink *sink) {
    qd_model *model = sink->model;
    if (model->tensors.count != 1)
        return qd_fail_usage(
            "an npy file holds one tensor, and there are %zu; pick one with --include, or write an .npz",
            model->tensors.count);
    qd_array *data = &model->tensors.items[0].parts[0];
    qd_output_file *file;
    QD_TRY(qd_output_create(sink->output, NULL, QD_STORE_FILE, &file));
    qd_text header = {0};
    qd_mention opaque = {0};
    qd_status status = qd_npy_add_header(&header, &model->tensors.items[0], &opaque);
    if (status == QD_OK) status = qd_output_write(file, header.data, header.length, 0);
    data->store = &file->store;
    data->offset_bytes = header.length;
    qd_text_free(&header);
    QD_TRY(status);
    QD_TRY(qd_npy_note_opaque(&opaque, model));
    const char *name = model->tensors.items[0].name;
    if (*name)
        QD_TRY(qd_model_note(model, "left out the name '%s', because an npy file has no place for it", name));
    return qd_output_seal(file, data->offset_bytes + qd_array_bytes(data));
}

const qd_format qd_format_npy = {
    .name = "npy",
    .summary = "one NumPy array",
    .suffixes = {".npy"},
    .bid = bid,
    .open = open_file,
    .lay_out = lay_out,
};
