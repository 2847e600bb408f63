#include "zarr.h"

#include "arithmetic.h"
#include "boxes.h"
#include "file.h"
#include "json_text.h"
#include "names.h"
#include "stop.h"
#include "tar.h"

#include <inttypes.h>
#include <string.h>

#define MAX_DESCRIPTION_BYTES QD_MIB
#define MAX_STATE_BYTES (2048 * QD_MIB)

typedef struct {
    qd_dtype dtype;
    unsigned flags;
    size_t n_dims;
    uint64_t shape[QD_MAX_DIMS], chunk[QD_MAX_DIMS], strides[QD_MAX_DIMS];
    uint64_t chunk_bytes;
    const char *separator;
} array_layout;

typedef struct {
    qd_tree *tree;
    const char *prefix;
    qd_text text;
    qd_arena scratch; /* for one array */
} zarr_reader;

static qd_status read_dtype(const char *text, array_layout *layout) {
    for (int dtype = 0; text && dtype < QD_N_DTYPES; dtype++) {
        const char *known = qd_zarr_dtype((qd_dtype)dtype);
        if (!known) continue;
        bool is_swapped = text[0] == '>' && known[0] == '<' && strcmp(text + 1, known + 1) == 0;
        if (!is_swapped && strcmp(text, known) != 0) continue;
        layout->dtype = (qd_dtype)dtype;
        layout->flags = is_swapped ? QD_BOX_BIG_ENDIAN : 0;
        return QD_OK;
    }
    return qd_fail("its dtype '%s' is not a type of weights; save it as one", text ? text : "(a record)");
}

static qd_status check_uncompressed(const json_object *description) {
    json_object *codec = qd_json_get(description, "compressor", json_type_object);
    json_object *filters = qd_json_get(description, "filters", json_type_array);
    if (!codec && filters && json_object_array_length(filters) > 0)
        codec = json_object_array_get_idx(filters, 0);
    if (!codec) return QD_OK;
    const char *id = qd_json_get_string(codec, "id");
    return qd_fail(
        "it is compressed or filtered with '%s', and qdist reads raw chunks, as Megatron writes them; "
        "save it with compressor=None and no filters",
        id ? id : "?");
}

static qd_status read_layout(const json_object *description, array_layout *layout) {
    QD_TRY(check_uncompressed(description));
    QD_TRY(read_dtype(qd_json_get_string(description, "dtype"), layout));
    const char *order = qd_json_get_string(description, "order");
    const char *separator = qd_json_get_string(description, "dimension_separator");
    layout->separator = separator && strcmp(separator, "/") == 0 ? "/" : ".";
    size_t n_dims;
    if (!qd_json_get_counts(description, "shape", layout->shape, QD_MAX_DIMS, &layout->n_dims) ||
        !qd_json_get_counts(description, "chunks", layout->chunk, QD_MAX_DIMS, &n_dims) ||
        n_dims != layout->n_dims || !order || (strcmp(order, "C") != 0 && strcmp(order, "F") != 0))
        return qd_fail("it lacks an order, or a shape and chunks of at most %d axes; " QD_DAMAGED,
                       QD_MAX_DIMS);
    uint64_t n_elements = 1;
    for (size_t i = 0; i < n_dims; i++) {
        size_t axis = order[0] == 'F' ? i : n_dims - 1 - i;
        layout->strides[axis] = n_elements;
        if ((layout->chunk[axis] == 0 && layout->shape[axis] > 0) ||
            !qd_multiply(n_elements, layout->chunk[axis], &n_elements) || n_elements > QD_MAX_ELEMENTS)
            return qd_fail("its chunks are empty or pass the limit of 2^48 elements; " QD_DAMAGED);
    }
    layout->chunk_bytes = qd_dtype_bytes(layout->dtype, n_elements);
    return QD_OK;
}

static qd_status read_chunk(zarr_reader *r, const char *folder, const array_layout *layout, uint64_t index,
                            qd_box *box) {
    QD_TRY(qd_check_stop());
    uint64_t *origin, *extent;
    QD_NEW(&r->scratch, origin, layout->n_dims);
    QD_NEW(&r->scratch, extent, layout->n_dims);
    for (size_t i = layout->n_dims; i-- > 0;) {
        uint64_t n_steps = qd_ceil_div(layout->shape[i], layout->chunk[i]);
        origin[i] = index % n_steps * layout->chunk[i];
        extent[i] = qd_min(layout->chunk[i], layout->shape[i] - origin[i]);
        index /= n_steps;
    }
    qd_text *name = &r->text;
    name->length = 0;
    for (size_t i = 0; i < layout->n_dims; i++)
        qd_text_format(name, "%s%" PRIu64, i ? layout->separator : "", origin[i] / layout->chunk[i]);
    if (layout->n_dims == 0) qd_text_add(name, "0");
    QD_TRY(qd_text_status(name));
    qd_tree_member *member = qd_tree_find(r->tree, folder, name->data);
    if (!member)
        return qd_fail("its chunk %s is missing, so the checkpoint is incomplete; copy it, or save again",
                       name->data);
    QD_TRY(qd_tree_use(r->tree, member));
    if (member->range.size_bytes != layout->chunk_bytes)
        return qd_fail("its chunk %s has %" PRIu64 " bytes instead of %" PRIu64
                       ", so it is truncated or damaged; copy it again",
                       name->data, member->range.size_bytes, layout->chunk_bytes);
    *box = (qd_box){.bytes = member->range,
                    .origin = origin,
                    .extent = extent,
                    .strides = layout->strides,
                    .flags = layout->flags};
    return QD_OK;
}

static qd_status read_chunks(zarr_reader *r, const char *folder, const array_layout *layout,
                             qd_array *array) {
    uint64_t n_chunks = 1;
    for (size_t i = 0; i < layout->n_dims; i++)
        n_chunks *= qd_ceil_div(layout->shape[i], qd_max(layout->chunk[i], 1));
    if (n_chunks > QD_MAX_BOXES)
        return qd_fail("it passes the limit of %d chunks; save it in fewer", QD_MAX_BOXES);
    qd_box *boxes;
    QD_NEW(&r->scratch, boxes, n_chunks);
    for (uint64_t i = 0; i < n_chunks; i++) QD_TRY(read_chunk(r, folder, layout, i, &boxes[i]));
    return qd_array_set_boxes(&r->tree->model->arena, array, boxes, n_chunks);
}

static qd_status parse_layout(const qd_text *text, array_layout *layout) {
    json_object *description;
    if (qd_json_parse(text->data, text->length, &description) != QD_OK)
        return qd_fail("%s; " QD_DAMAGED, qd_message());
    qd_status status = read_layout(description, layout);
    json_object_put(description);
    return status;
}

static qd_status read_array(zarr_reader *r, qd_tree_member *member) {
    qd_arena_free(&r->scratch);
    size_t n_folder = strlen(member->name) - strlen(QD_ZARR_ARRAY), n_prefix = strlen(r->prefix);
    const char *folder = qd_arena_copy(&r->scratch, member->name, n_folder), *label = r->tree->label;
    const char *name = qd_arena_copy(&r->scratch, member->name + n_prefix, n_folder - n_prefix - 1);
    QD_NEED(folder && name);
    r->text.length = 0;
    QD_TRY(qd_tree_load(r->tree, member, MAX_DESCRIPTION_BYTES, &r->text));
    array_layout layout = {0};
    qd_tensor *tensor;
    QD_TRY_IN(parse_layout(&r->text, &layout), "%s/%s: tensor '%s'", label, member->name, name);
    QD_TRY_IN(qd_model_add_tensor(r->tree->model, name, layout.dtype, layout.shape, layout.n_dims, &tensor),
              "%s/%s", label, member->name);
    tensor->parts[0].store = member->range.store; /* until it has a chunk */
    QD_TRY_IN(read_chunks(r, folder, &layout, tensor->parts), "%s/%s: tensor '%s'", label, folder, name);
    return QD_OK;
}

static qd_status add_to_bundle(zarr_reader *r, qd_tree_member *member) {
    QD_TRY(qd_check_stop());
    qd_text *bundle = &r->text;
    QD_TRY(qd_tree_use(r->tree, member));
    if (!qd_within(bundle->length, member->range.size_bytes, MAX_STATE_BYTES))
        return qd_fail(
            "%s/%s: with it the files that are not tensors pass the limit of 2 GiB; move some away",
            r->tree->label, member->name);
    qd_tar_add_header(bundle, member->name + strlen(r->prefix), member->range.size_bytes, 0);
    QD_TRY(qd_range_load(r->tree->reader, member->range, bundle));
    qd_text_repeat(bundle, '\0', qd_round_up(bundle->length, QD_TAR_BLOCK_BYTES) - bundle->length);
    return QD_OK;
}

static qd_status read_other_files(zarr_reader *r, qd_tree_span span) {
    static const char *const state_files[] = {"shard_*.pt", ".zattrs", ".zgroup", NULL};
    r->text.length = 0;
    for (qd_tree_member *member = span.first; member != span.end; member++) {
        if (member->is_used) continue;
        const char *name = member->name + strlen(r->prefix), *slash = strrchr(name, '/');
        if (slash && slash[1 + strspn(slash + 1, "0123456789.")] == '\0')
            return qd_fail("%s/%s: no " QD_ZARR_ARRAY
                           " describes this chunk, so the checkpoint is incomplete or "
                           "mixed with another; copy it again, with its hidden files",
                           r->tree->label, member->name);
        if (qd_matches_any(slash ? slash + 1 : name, state_files)) QD_TRY(add_to_bundle(r, member));
    }
    if (r->text.length == 0) return qd_text_status(&r->text);
    qd_text_repeat(&r->text, '\0', QD_TAR_END_BYTES);
    return qd_add_side_text(r->tree->model, QD_ZARR_FILES_FORM, &r->text);
}

/* zarr.open_consolidated would trust this copy of the .zarray files over an output's own, whose chunks
 * differ. */
static qd_status pass_over_consolidated(qd_tree *tree, const char *prefix) {
    qd_tree_member *member = qd_tree_find(tree, prefix, ".zmetadata");
    if (!member) return QD_OK;
    QD_TRY(qd_tree_use(tree, member));
    return qd_model_note(tree->model, "left out .zmetadata, which describes the old chunks; "
                                      "zarr.consolidate_metadata makes a new one");
}

qd_status qd_zarr_read(qd_tree *tree, const char *prefix) {
    zarr_reader r = {.tree = tree, .prefix = prefix};
    qd_tree_span span = qd_tree_under(tree, prefix);
    qd_status status = pass_over_consolidated(tree, prefix);
    for (qd_tree_member *member = span.first; status == QD_OK && member != span.end; member++)
        if (qd_ends_with(member->name + strlen(prefix), "/" QD_ZARR_ARRAY)) status = read_array(&r, member);
    if (status == QD_OK) status = read_other_files(&r, span);
    qd_text_free(&r.text);
    qd_arena_free(&r.scratch);
    return status;
}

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
    QD_TRY(qd_check_stop());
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
    QD_TRY(qd_tree_open_tar(w->model, &(qd_reader){0},
                            (qd_range){.store = &store, .offset_bytes = 0, .size_bytes = store.size_bytes},
                            &w->bundle));
    for (size_t i = 0; i < w->bundle.members.count; i++) {
        const qd_tree_member *member = &w->bundle.members.items[i];
        QD_TRY(set_path(w, member->name, ""));
        QD_TRY(qd_tree_add_bytes(w->tree, w->path.data, w->text.data + member->range.offset_bytes,
                                 member->range.size_bytes));
    }
    return QD_OK;
}

qd_status qd_zarr_lay_out(qd_model *model, qd_tree_writer *tree, const char *prefix) {
    zarr_writer w = {.model = model, .tree = tree, .prefix = prefix};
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
