/* An npz file: a zip with a member NAME.npy for each array. */
#include "format.h"

#include "file.h"
#include "file_roles.h"
#include "npy.h"
#include "zip.h"

#include <stdlib.h>
#include <string.h>

#define SUFFIX ".npy"

/* A member that is no tensor is the form file OTHERS + its position + "-" + its name. In that name a slash
 * is "%s" and a percent sign "%p", so that any name makes a harmless path. */
#define OTHERS QD_FORM_PREFIX "npz/"

static int bid(const qd_probe *probe) {
    static const char empty_zip[22] = "PK\5\6";
    if (probe->size_bytes == sizeof empty_zip && memcmp(probe->head, empty_zip, sizeof empty_zip) == 0)
        return 40;
    return qd_zip_holds(probe->path, probe->head, probe->n_head_bytes, (const char *[]){"*" SUFFIX, NULL})
               ? 40
               : 0;
}

static bool is_secret(const char *name) {
    return !qd_ends_with(name, SUFFIX) && qd_file_role_of(name, &(qd_iteration){0}) == QD_FILE_SECRET;
}

static qd_status keep_other(const qd_npy_source *source, const qd_zip *zip, const qd_zip_member *member) {
    qd_text path = {0};
    qd_text_format(&path, OTHERS "%td-", member - zip->members.items);
    for (const char *c = member->name; *c; c++) {
        if (*c == '/' || *c == '%')
            qd_text_add(&path, *c == '/' ? "%s" : "%p");
        else
            qd_text_append(&path, c, 1);
    }
    qd_status status = qd_text_status(&path);
    if (status == QD_OK) status = qd_zip_keep(source->reader, source->model, zip, member, path.data);
    qd_text_free(&path);
    return status;
}

static qd_status read_array(qd_npy_source *source, const qd_zip *zip, const qd_zip_member *member,
                            bool *is_tensor) {
    qd_range content;
    qd_crc *crc;
    QD_TRY(qd_zip_content(source->reader, source->model, zip, member, &content, &crc));
    const char *name =
        qd_arena_copy(&source->model->arena, member->name, strlen(member->name) - strlen(SUFFIX));
    QD_NEED(name);
    return qd_npy_read(source, name, content, crc, is_tensor);
}

static qd_status read_members(qd_reader *reader, qd_model *model, const qd_zip *zip) {
    qd_npy_source source = {.reader = reader, .model = model};
    qd_mention others = {0}, secrets = {0};
    bool has_array = zip->members.count == 0;
    for (size_t i = 0; i < zip->members.count; i++) {
        const qd_zip_member *member = &zip->members.items[i];
        bool is_tensor = false;
        has_array |= qd_ends_with(member->name, SUFFIX);
        if (qd_ends_with(member->name, SUFFIX)) QD_TRY(read_array(&source, zip, member, &is_tensor));
        if (is_tensor) continue;
        if (!is_secret(member->name)) QD_TRY(keep_other(&source, zip, member));
        qd_mention_add(is_secret(member->name) ? &secrets : &others, member->name);
    }
    if (!has_array) return qd_fail("its directory lacks the array that it starts with; " QD_DAMAGED);
    QD_TRY(qd_mention_note(&others, model, "not tensors, so kept only for npz output"));
    QD_TRY(qd_mention_note(&secrets, model, qd_why_left_out(QD_FILE_SECRET)));
    return qd_npy_add_notes(&source);
}

static qd_status open_file(const char *path, qd_model *model) {
    return qd_zip_read_file(path, model, read_members);
}

typedef struct {
    qd_model *model;
    qd_output_file *file;
    qd_zip_writer *zip;
    qd_names names;
    size_t n_members, n_files_seen;
    qd_mention opaque, secrets, renamed;
    qd_text name, header;
} npz_writer;

/* --rename cannot reach such a member, so a refusal would have no way out. */
static qd_status flatten_name(npz_writer *w) {
    const char *name = qd_arena_format(&w->model->arena, "%zu-%s", w->n_members, w->name.data);
    QD_NEED(name);
    w->name.length = 0;
    for (const char *c = name; *c; c++) qd_text_append(&w->name, strchr("/\\", *c) ? "_" : c, 1);
    QD_TRY(qd_text_status(&w->name));
    qd_mention_add(&w->renamed, w->name.data);
    return QD_OK;
}

static qd_status add_other(npz_writer *w, const qd_side_file *file, const char *escaped) {
    w->name.length = 0;
    qd_text_add(&w->name, "");
    for (const char *c = escaped; *c; c++) {
        bool is_escape = c[0] == '%' && c[1];
        qd_text_append(&w->name, is_escape && c[1] == 's' ? "/" : c, 1);
        c += is_escape;
    }
    QD_TRY(qd_text_status(&w->name));
    if (is_secret(w->name.data)) {
        qd_mention_add(&w->secrets, w->name.data);
        return QD_OK;
    }
    if (qd_may_escape(w->name.data)) QD_TRY(flatten_name(w));
    QD_TRY(qd_zip_add_file(w->zip, w->name.data, file));
    w->n_members++;
    if (!qd_ends_with(w->name.data, SUFFIX)) return QD_OK;
    w->name.data[w->name.length - strlen(SUFFIX)] = '\0';
    if (!qd_names_find(&w->names, w->name.data)) return QD_OK;
    return qd_fail("tensor '%s': an array that is no tensor has this name too; choose another with --rename",
                   w->name.data);
}

/* Adds those whose turn has come, or all that are left. */
static qd_status add_others(npz_writer *w, bool is_at_end) {
    for (; w->n_files_seen < w->model->files.count; w->n_files_seen++) {
        const qd_side_file *file = &w->model->files.items[w->n_files_seen];
        if (!qd_starts_with(file->name, OTHERS)) continue;
        char *rest;
        if (strtoull(file->name + strlen(OTHERS), &rest, 10) > w->n_members && !is_at_end) break;
        QD_TRY(add_other(w, file, rest + (*rest == '-')));
    }
    return QD_OK;
}

static qd_status add_members(npz_writer *w) {
    QD_TRY(qd_names_index(w->model, &w->names));
    for (size_t i = 0; i < w->model->tensors.count; i++, w->n_members++) {
        qd_tensor *tensor = &w->model->tensors.items[i];
        QD_TRY(add_others(w, false));
        w->name.length = w->header.length = 0;
        qd_text_format(&w->name, "%s" SUFFIX, tensor->name);
        QD_TRY(qd_text_status(&w->name));
        if (qd_may_escape(w->name.data))
            return qd_fail("tensor '%s': unzipping a member of this name could write outside the folder; "
                           "choose another with --rename",
                           tensor->name);
        QD_TRY(qd_npy_add_header(&w->header, tensor, &w->opaque));
        QD_TRY(qd_zip_add(w->zip, w->name.data, w->header.data, w->header.length, tensor));
    }
    QD_TRY(add_others(w, true));
    QD_TRY(qd_mention_note(&w->secrets, w->model, qd_why_left_out(QD_FILE_SECRET)));
    QD_TRY(qd_mention_note(&w->renamed, w->model, "renamed, as they would be unzipped outside the folder"));
    return qd_npy_note_opaque(&w->opaque, w->model);
}

static qd_status lay_out(qd_sink *sink) {
    npz_writer *w;
    QD_NEW(&sink->model->arena, w, 1);
    sink->state = w;
    w->model = sink->model;
    QD_TRY(qd_output_create(sink->output, NULL, QD_STORE_FILE, &w->file));
    QD_TRY(qd_zip_start(&w->model->arena, &w->file->store, 0, &w->zip));
    qd_status status = add_members(w);
    qd_names_free(&w->names);
    qd_text_free(&w->name);
    qd_text_free(&w->header);
    QD_TRY_IN(status, "%s", w->file->store.label);
    return qd_output_seal(w->file, qd_zip_end(w->zip));
}

static qd_status finish(qd_sink *sink) {
    const npz_writer *w = sink->state;
    QD_TRY(qd_output_reopen(w->file));
    QD_TRY(qd_zip_write(w->zip, w->file->fd));
    return qd_output_seal(w->file, qd_zip_end(w->zip));
}

const qd_format qd_format_npz = {
    .name = "npz",
    .summary = "a zip of NumPy arrays",
    .suffixes = {".npz"},
    .bid = bid,
    .open = open_file,
    .lay_out = lay_out,
    .finish = finish,
    .form_files = OTHERS "*",
    .form_summary = "the npz members that are not tensors",
    .needs_crcs = true,
};
