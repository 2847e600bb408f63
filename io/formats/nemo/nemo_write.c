/* Writing the side files, and the weights where the source had them. */
#include "nemo.h"

#include "distributed.h"
#include "file.h"
#include "stop.h"
#include "torch.h"

#include <string.h>

typedef struct {
    qd_rank_file file;
    qd_place place;
    qd_torch_zip *zip;
} torch_member;

typedef struct {
    qd_model *model;
    qd_tree_writer *tree;
    torch_member *members;
    size_t n_members;
    const char *distributed_folder;
    qd_distributed_writer *distributed;
} nemo_writer;

static qd_status use_one_file(nemo_writer *w) {
    QD_NEW(&w->model->arena, w->members, 1);
    w->members->file = (qd_rank_file){QD_NEMO_WEIGHTS, "", QD_TORCH_FORM, .end = w->model->tensors.count};
    w->n_members = 1;
    return QD_OK;
}

/* The tensors come in the order of their files. Returns whether each has one. */
static bool assign_tensors(const nemo_writer *w) {
    size_t next = 0;
    for (size_t i = 0; i < w->n_members; i++) {
        qd_rank_file *file = &w->members[i].file;
        file->first = next;
        while (next < w->model->tensors.count &&
               qd_starts_with(w->model->tensors.items[next].name, file->prefix))
            next++;
        file->end = next;
    }
    return next == w->model->tensors.count;
}

static qd_status use_rank_files(nemo_writer *w, char *lines) {
    size_t n_lines = 1;
    for (const char *c = lines; *c; c++) n_lines += *c == '\n';
    QD_NEW(&w->model->arena, w->members, n_lines);
    for (const char *line; (line = strsep(&lines, "\n"));)
        QD_TRY_IN(qd_rank_file_describe(&w->model->arena, line, &w->members[w->n_members++].file), "%s",
                  QD_NEMO_LAYOUT_FILE);
    if (assign_tensors(w)) return QD_OK;
    QD_TRY(qd_model_note(
        w->model,
        "the names no longer start with their rank folders, so all tensors are in one " QD_NEMO_WEIGHTS
        ", without the ranks' other objects"));
    return use_one_file(w);
}

/* Its layers are stacked, and NeMo unstacks only a distributed checkpoint. */
static bool is_from_megatron(const qd_model *model) {
    return qd_model_find_file(model, QD_DCP_FORM "metadata.json") ||
           qd_model_find_file(model, QD_ZARR_FORM "metadata.json");
}

static qd_status choose_layout(nemo_writer *w) {
    char *lines;
    QD_TRY(qd_nemo_load_layout(w->model, &lines));
    if (!lines && is_from_megatron(w->model)) {
        w->distributed_folder = QD_NEMO_DISTRIBUTED;
        return QD_OK;
    }
    if (!lines || strcmp(lines, QD_NEMO_WEIGHTS) == 0) return use_one_file(w);
    if (!qd_ends_with(lines, "/")) return use_rank_files(w, lines);
    w->distributed_folder = lines;
    return QD_OK;
}

static qd_status add_side_files(nemo_writer *w) {
    for (size_t i = 0; i < w->model->files.count; i++) {
        const qd_side_file *file = &w->model->files.items[i];
        if (qd_is_form_file(file)) continue;
        if (w->n_members == 1 && strcmp(file->name, w->members->file.path) == 0)
            return qd_fail("the side file '%s' has the name that the weights need; move it away", file->name);
        QD_TRY(qd_check_stop());
        QD_TRY(qd_tree_add_file(w->tree, file->name, file));
    }
    return QD_OK;
}

static qd_status add_torch_member(nemo_writer *w, torch_member *member) {
    QD_TRY(qd_check_stop());
    size_t n_tensors = member->file.end - member->file.first;
    qd_tensor *first = n_tensors ? &w->model->tensors.items[member->file.first] : NULL;
    QD_TRY(qd_tree_begin_member(w->tree, member->file.path, &member->place));
    QD_TRY(qd_torch_lay_out(
        w->model, (qd_torch_place){.file = member->place.file, .offset_bytes = member->place.offset_bytes},
        first, n_tensors, member->file.prefix, member->file.form, &member->zip));
    return qd_tree_end_member(w->tree, qd_torch_zip_bytes(member->zip));
}

qd_status qd_nemo_lay_out(qd_sink *sink, bool is_tar) {
    qd_model *model = sink->model;
    nemo_writer *w;
    QD_NEW(&model->arena, w, 1);
    sink->state = w;
    w->model = model;
    QD_TRY(choose_layout(w));
    bool needs_config = is_tar || (w->n_members == 1 && !w->members->file.is_megatron_lm);
    if (needs_config && !qd_model_find_file(model, QD_NEMO_CONFIG))
        QD_TRY(qd_model_note(model, "the input has no " QD_NEMO_CONFIG
                                    ", without which NeMo's restore_from cannot build the model"));
    QD_TRY(qd_tree_writer_start(sink, is_tar, &w->tree));
    QD_TRY(add_side_files(w));
    for (size_t i = 0; i < w->n_members; i++) QD_TRY(add_torch_member(w, &w->members[i]));
    if (w->distributed_folder)
        QD_TRY(qd_distributed_lay_out(sink, w->tree, w->distributed_folder, qd_distributed_kind_of(model),
                                      &w->distributed));
    return qd_tree_writer_end(w->tree);
}

static qd_status write_zip(const void *zip, int fd) {
    (void)fd;
    return qd_torch_write(zip);
}

qd_status qd_nemo_finish(qd_sink *sink) {
    const nemo_writer *w = sink->state;
    for (size_t i = 0; i < w->n_members; i++) {
        QD_TRY(qd_check_stop_while_writing(i + 1));
        QD_TRY(qd_tree_write_at(w->members[i].place, write_zip, w->members[i].zip));
    }
    if (w->distributed) QD_TRY(qd_distributed_finish(w->distributed));
    return qd_tree_writer_finish(w->tree);
}
