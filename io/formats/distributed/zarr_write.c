#include "zarr.h"

#include "arithmetic.h"
#include "chunks.h"
#include "file.h"
#include "names.h"

#include <string.h>

typedef struct {
    qd_model *model;
    qd_tree_writer *tree;
    const char *prefix;
    qd_names names;
    qd_text text, path;
    qd_tree bundle;
} zarr_writer;

const char *qd_zarr_dtype(qd_dtype dtype) {
    static const char *const spellings[QD_N_DTYPES] = {
        [QD_BOOL] = "|b1",
        [QD_U8] = "|u1",
        [QD_I8] = "|i1",
        [QD_U16] = "<u2",
        [QD_I16] = "<i2",
        [QD_U32] = "<u4",
        [QD_I32] = "<i4",
        [QD_U64] = "<u8",
        [QD_I64] = "<i8",
        [QD_F16] = "<f2",
        [QD_BF16] = "bfloat16",
        [QD_F32] = "<f4",
        [QD_F64] = "<f8",
        [QD_C64] = "<c8",
        [QD_F8_E4M3] = "float8_e4m3fn",
        [QD_F8_E5M2] = "float8_e5m2",
        [QD_F8_E4M3FNUZ] = "float8_e4m3fnuz",
        [QD_F8_E5M2FNUZ] = "float8_e5m2fnuz",
        [QD_F8_E8M0] = "float8_e8m0fnu",
    };
    return spellings[dtype];
}

static qd_status check_name(zarr_writer *w, const char *name) {
    if (!qd_is_inner_path(name) || qd_may_escape(name) || name[0] == '.' || strstr(name, "/."))
        return qd_fail("its name is not that of a visible folder, as zarr needs; use --rename");
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/')) {
        w->path.length = 0;
        qd_text_append(&w->path, name, (size_t)(slash - name));
        QD_TRY(qd_text_status(&w->path));
        if (qd_names_find(&w->names, w->path.data))
            return qd_fail("its folder would lie in that of tensor '%s'; use --rename", w->path.data);
    }
    return QD_OK;
}

static qd_status describe_array(const qd_array *array, qd_text *text) {
    const char *dtype = qd_zarr_dtype(array->dtype);
    if (!dtype)
        return qd_fail("zarr has no dtype %s; use --exclude, or another format", qd_dtype_name(array->dtype));
    uint64_t chunk[QD_MAX_DIMS];
    for (size_t i = 0; i < array->n_dims; i++) chunk[i] = qd_max(array->pieces->shape[i], 1);
    text->length = 0;
    qd_text_add(text, "{\"chunks\":");
    qd_text_add_shape(text, chunk, array->n_dims);
    qd_text_format(
        text,
        ",\"compressor\":null,\"dtype\":\"%s\",\"fill_value\":null,\"filters\":null,\"order\":\"C\","
        "\"shape\":",
        dtype);
    qd_text_add_shape(text, array->shape, array->n_dims);
    qd_text_add(text, ",\"zarr_format\":2}\n");
    return qd_text_status(text);
}

static qd_status set_path(zarr_writer *w, const char *name, const char *ending) {
    w->path.length = 0;
    qd_text_format(&w->path, "%s%s%s", w->prefix, name, ending);
    return qd_text_status(&w->path);
}

static qd_status lay_out_chunk(zarr_writer *w, const qd_tensor *tensor, size_t index) {
    qd_array *pieces = tensor->parts->pieces;
    QD_TRY(set_path(w, tensor->name, "/"));
    qd_text_format(&w->path, "%zu", index);
    for (size_t i = 1; i < tensor->n_dims; i++) qd_text_add(&w->path, ".0");
    QD_TRY(qd_text_status(&w->path));
    qd_place place;
    QD_TRY(qd_tree_begin_member(w->tree, w->path.data, &place));
    pieces[index].store = &place.file->store;
    pieces[index].offset_bytes = place.offset_bytes;
    /* The last chunk is padded to the size of the first. */
    return qd_tree_end_member(w->tree, qd_array_bytes(pieces));
}

static qd_status lay_out_array(zarr_writer *w, qd_tensor *tensor) {
    const qd_array *array = tensor->parts;
    QD_TRY(qd_cut_into_chunks(w->model, tensor));
    QD_TRY_IN(check_name(w, tensor->name), "tensor '%s'", tensor->name);
    QD_TRY_IN(describe_array(array, &w->text), "tensor '%s'", tensor->name);
    QD_TRY(set_path(w, tensor->name, "/" QD_ZARR_ARRAY));
    QD_TRY(qd_tree_add_bytes(w->tree, w->path.data, w->text.data, w->text.length));
    for (size_t i = 0; qd_array_bytes(array) > 0 && i < array->n_pieces; i++)
        QD_TRY(lay_out_chunk(w, tensor, i));
    return QD_OK;
}

static qd_status unpack_bundle(zarr_writer *w) {
    const qd_side_file *form = qd_model_find_file(w->model, QD_ZARR_FILES_FORM);
    if (!form) return QD_OK;
    w->text.length = 0;
    QD_TRY(qd_side_file_load(form, &w->text));
    qd_store store = {QD_STORE_MEMORY, "", form->name, w->text.length, .bytes = w->text.data};
    QD_TRY(qd_tree_open_tar(w->model, &(qd_reader){0}, (qd_range){&store, 0, store.size_bytes}, &w->bundle));
    for (size_t i = 0; i < w->bundle.members.count; i++) {
        const qd_tree_member *member = &w->bundle.members.items[i];
        QD_TRY(set_path(w, member->name, ""));
        QD_TRY(qd_tree_add_bytes(w->tree, w->path.data, w->text.data + member->range.offset_bytes,
                                 member->range.size_bytes));
    }
    return QD_OK;
}

qd_status qd_zarr_lay_out(qd_model *model, qd_tree_writer *tree, const char *prefix) {
    zarr_writer w = {model, tree, prefix};
    qd_status status = qd_names_index(model, &w.names);
    for (size_t i = 0; status == QD_OK && i < model->tensors.count; i++)
        status = lay_out_array(&w, &model->tensors.items[i]);
    if (status == QD_OK) status = unpack_bundle(&w);
    qd_tree_close(&w.bundle);
    qd_text_free(&w.text);
    qd_text_free(&w.path);
    qd_names_free(&w.names);
    return status;
}
