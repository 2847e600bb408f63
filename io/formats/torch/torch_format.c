/* One file of torch.save as a format. */
#include "format.h"

#include "torch.h"
#include "torch_container.h"

#include <string.h>

/* Any zip gets a low bid, since repacking can put any member first. */
static int bid(const qd_probe *probe) {
    if (qd_torch_is_legacy(probe->head, probe->n_head_bytes)) return 96;
    if (!qd_torch_is_zip(probe->head, probe->n_head_bytes)) return 0;
    enum { FIRST_NAME_AT = 30 };
    static const char pickle[] = "/data.pkl";
    const unsigned char *name = probe->head + FIRST_NAME_AT;
    size_t length = probe->head[26] | (size_t)probe->head[27] << 8;
    bool starts_with_pickle = length >= strlen(pickle) && FIRST_NAME_AT + length <= probe->n_head_bytes &&
                              memcmp(name + length - strlen(pickle), pickle, strlen(pickle)) == 0;
    return starts_with_pickle ? 96 : 8;
}

qd_status qd_torch_read_file(qd_model *model, const char *path, const char *form) {
    qd_range range;
    QD_TRY(qd_add_file_range(model, path, &range));
    qd_reader reader = {0};
    qd_status status = qd_torch_read(&reader, model, range, "", form);
    qd_reader_close(&reader);
    QD_TRY_IN(status, "%s", path);
    return QD_OK;
}

static qd_status open_file(const char *path, qd_model *model) {
    return qd_torch_read_file(model, path, QD_TORCH_FORM);
}

qd_status qd_torch_create_file(qd_model *model, qd_output *output, const char *name,
                               qd_tensor *const *tensors, size_t n_tensors, const char *form,
                               qd_torch_file *created) {
    QD_TRY(qd_output_create(output, name, QD_STORE_FILE, &created->file));
    QD_TRY(qd_torch_lay_out_list(model, (qd_torch_place){.file = created->file}, tensors, n_tensors, form,
                                 &created->zip));
    return qd_output_seal(created->file, qd_torch_zip_bytes(created->zip));
}

qd_status qd_torch_finish_file(const qd_torch_file *created) {
    QD_TRY(qd_output_reopen(created->file));
    QD_TRY(qd_torch_write(created->zip));
    return qd_output_seal(created->file, qd_torch_zip_bytes(created->zip));
}

static qd_status lay_out(qd_sink *sink) {
    qd_model *model = sink->model;
    qd_tensor **tensors;
    QD_NEW(&model->arena, tensors, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++) tensors[i] = &model->tensors.items[i];
    QD_NEED(sink->state = qd_arena_allocate(&model->arena, 1, sizeof(qd_torch_file)));
    return qd_torch_create_file(model, sink->output, NULL, tensors, model->tensors.count, QD_TORCH_FORM,
                                sink->state);
}

static qd_status finish(qd_sink *sink) {
    return qd_torch_finish_file(sink->state);
}

const qd_format qd_format_torch = {
    .name = "pt",
    .origin = QD_FROM_TORCH,
    .summary = "a file of torch.save, such as a Lightning checkpoint",
    .suffixes = {".pt", ".pth", ".ckpt", ".bin"},
    .bid = bid,
    .open = open_file,
    .lay_out = lay_out,
    .finish = finish,
    .form_files = QD_TORCH_FORM QD_TORCH_TREE_ENDING,
    .form_summary = "the torch file's objects that are not tensors",
    .holds_tied_names = true,
    .needs_crcs = true,
};
