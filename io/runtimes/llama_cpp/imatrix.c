/* An imatrix is a GGUF file with the F32 tensor NAME.in_sum2 for each weight, or has the older form:
 *
 *   i32 entries
 *   each entry: i32 length, the name, i32 calls, i32 count, that many F32
 *
 * The first has the number of tokens in NAME.counts. The second has mean squares times the calls. An entry
 * has a set of sums for each expert. Those of an expert that no token reached are zeros, or in the older form
 * all alike. Only ratios within a set matter to the encoders, so they get the sums as they lie. */
#include "imatrix.h"

#include "arithmetic.h"
#include "checksum.h"
#include "dictionary.h"
#include "family.h"
#include "file.h"
#include "imatrix_check.h"
#include "imatrix_extras.h"
#include "imatrix_names.h"
#include "imatrix_places.h"
#include "llama_cpp.h"
#include "names.h"
#include "reader.h"
#include "stop.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define NOT_AN_IMATRIX "not an importance matrix, or a truncated one; make one with qdist calibrate"
/* Times a squared error, a larger sum could overflow. */
#define LARGEST_SUM 0x1p70F

typedef struct {
    qd_range sums;
    double n_calls; /* in the older form */
} imatrix_entry;

typedef struct {
    qd_model *model;
    qd_model gguf;
    qd_names names; /* of that */
    qd_reader reader;
    qd_range file;
    qd_dictionary indices;
    qd_imatrix_map map;
    QD_LIST(imatrix_entry) entries;
    qd_checksum checksum;
    bool has_sums; /* other than 0 */
    bool names_inputs_first, takes_hessians, has_hessians;
    qd_imatrix_depth depth;
    qd_unseen_experts unseen;
} imatrix_reader;

static qd_status check_sums(void *context, const void *bytes, size_t n_bytes) {
    imatrix_reader *r = context;
    const float *sums = bytes;
    for (size_t i = 0; i < n_bytes / sizeof *sums; i++) {
        r->has_sums |= sums[i] > 0;
        if (!(sums[i] >= 0 && sums[i] < LARGEST_SUM))
            return qd_fail("%g is no sum of squares; make it again, on a model that does not overflow",
                           sums[i]);
    }
    qd_checksum_add(&r->checksum, bytes, n_bytes);
    return QD_OK;
}

static qd_status add_entry(imatrix_reader *r, const char *name, uint64_t offset_bytes, uint64_t n_bytes,
                           double n_calls) {
    if (qd_dictionary_find(&r->indices, name, &(uint64_t){0}))
        return qd_fail("it has '%s' twice; " QD_DAMAGED, name);
    qd_checksum_add(&r->checksum, name, strlen(name));
    qd_side_file sums = {
        .name = name, .size_bytes = n_bytes, .store = r->file.store, .offset_bytes = offset_bytes};
    QD_TRY_IN(qd_side_file_stream(&sums, check_sums, r), "tensor '%s'", name);
    QD_TRY(qd_dictionary_add(&r->indices, name, r->entries.count));
    QD_APPEND(r->entries,
              (imatrix_entry){.sums = qd_subrange(r->file, offset_bytes, n_bytes), .n_calls = n_calls});
    qd_count_layer(&r->depth.measured, name);
    return QD_OK;
}

static qd_status read_gguf_form(imatrix_reader *r) {
    for (size_t i = 0; i < r->gguf.tensors.count; i++) {
        const qd_tensor *tensor = &r->gguf.tensors.items[i];
        if (!qd_ends_with(tensor->name, QD_SUMS_ENDING)) continue;
        if (tensor->parts->dtype != QD_F32 || r->gguf.stores.count > 1) return qd_fail(NOT_AN_IMATRIX);
        const char *name =
            qd_arena_copy(&r->gguf.arena, tensor->name, strlen(tensor->name) - strlen(QD_SUMS_ENDING));
        QD_NEED(name);
        QD_TRY(add_entry(r, name, tensor->parts->offset_bytes, qd_tensor_bytes(tensor), 0));
    }
    return QD_OK;
}

static qd_status take(imatrix_reader *r, uint64_t *at, void *bytes, uint64_t n_bytes) {
    if (!qd_within(*at, n_bytes, r->file.size_bytes)) return qd_fail(NOT_AN_IMATRIX);
    *at += n_bytes;
    return bytes ? qd_range_read(&r->reader, r->file, *at - n_bytes, n_bytes, bytes) : QD_OK;
}

static qd_status read_older_form(imatrix_reader *r) {
    uint64_t at = 0;
    uint32_t n_entries, length, calls_and_count[2];
    QD_TRY(take(r, &at, &n_entries, sizeof n_entries));
    for (uint32_t i = 0; i < n_entries; i++) {
        char name[QD_MAX_NAME_BYTES] = {0};
        QD_TRY(take(r, &at, &length, sizeof length));
        if (length == 0 || length >= sizeof name) return qd_fail(NOT_AN_IMATRIX);
        QD_TRY(take(r, &at, name, length));
        QD_TRY(take(r, &at, calls_and_count, sizeof calls_and_count));
        uint64_t n_bytes = calls_and_count[1] * sizeof(float);
        QD_TRY(take(r, &at, NULL, n_bytes));
        QD_TRY(add_entry(r, name, at - n_bytes, n_bytes, calls_and_count[0]));
    }
    return QD_OK;
}

/* Without a family, only Llama's names are known in Hugging Face's spelling as well. */
static const char *way_out(const imatrix_reader *r) {
    return r->map.layers || qd_is_from_gguf(r->model)
               ? "use an imatrix of this model"
               : "use an imatrix of this model, and if it is one, convert the model to a float GGUF first";
}

/* Gives the sums the tensor's order of columns. */
static qd_status reorder(qd_arena *arena, const qd_imatrix_place *place, qd_array *sums) {
    uint64_t n_cols = sums->shape[1], *indices;
    QD_NEW(arena, indices, n_cols);
    for (uint64_t i = 0; i < n_cols; i++) {
        uint64_t col = place->columns(place->settings, i);
        if (col >= n_cols)
            return qd_fail("the settings do not divide the columns of '%s' into their parts; use the config "
                           "that was saved with these weights",
                           place->name);
        indices[col] = i;
    }
    qd_array stored = *sums;
    return qd_expr_gather(arena, &stored, 1, indices, n_cols, sums);
}

static qd_imatrix_file file_of(imatrix_reader *r) {
    return (qd_imatrix_file){.names = &r->names, .reader = &r->reader, .file = r->file};
}

/* DeepSeek V4 stores the matrices of its groups of heads one under another. */
static uint64_t count_sets(const qd_tensor *tensor, const qd_imatrix_place *place, uint64_t n_stored) {
    if (tensor->n_dims == 3) return tensor->shape[0];
    return qd_ends_with(place->name, ".attn_output_a.weight") ? qd_max(n_stored, 1) : 1;
}

/* Every tensor that gets an importance gets it here. */
static qd_status attach(imatrix_reader *r, qd_tensor *tensor, const qd_imatrix_place *place) {
    qd_identity identity = place->identity;
    qd_range sums = r->entries.items[place->entry].sums;
    uint64_t n_cols = tensor->view.n_cols, row_bytes = n_cols * sizeof(float),
             n_sets = sums.size_bytes / row_bytes;
    uint64_t shape[] = {count_sets(tensor, place, n_sets), n_cols};
    if (sums.size_bytes % row_bytes != 0 ||
        (identity.has_expert ? identity.expert >= n_sets : n_sets != shape[0]) ||
        tensor->view.n_rows % shape[0] != 0)
        return qd_fail("tensor '%s': it has %" PRIu64 " columns, and its entry %" PRIu64 " values; %s",
                       tensor->name, n_cols, sums.size_bytes / sizeof(float), way_out(r));
    float common = -1;
    if (n_sets == 1) QD_TRY(qd_find_common_sum(&r->reader, sums, 0, n_cols, &common));
    if (n_sets > 1 && qd_is_of_experts(place->name))
        QD_TRY(qd_list_unseen(&r->unseen, &r->reader, identity.layer, sums, n_cols));
    if (common == 0) return QD_OK;
    qd_arena *arena = &r->model->arena;
    qd_array array = {.dtype = QD_F32,
                      .n_dims = 2,
                      .shape = qd_arena_copy(arena, shape, sizeof shape),
                      .store = sums.store,
                      .offset_bytes = sums.offset_bytes + identity.expert * row_bytes};
    QD_NEED(array.shape);
    if (place->columns) QD_TRY(reorder(arena, place, &array));
    qd_importance importance = {.sums = array};
    if (r->takes_hessians && !place->columns)
        QD_TRY(qd_find_hessian(file_of(r), place->name, identity.expert, arena, &importance));
    r->has_hessians |= importance.has_hessian;
    QD_NEED(tensor->importance = qd_arena_copy(arena, &importance, sizeof importance));
    r->model->importance_checksum = (qd_checksum_value(&r->checksum) + 2 * (uint64_t)r->has_hessians) | 1;
    return QD_OK;
}

static qd_status count_tokens(void *context, const qd_tensor *tensor, double *n_tokens) {
    imatrix_reader *r = context;
    qd_spelling room;
    const char *name = qd_gguf_name_of(tensor, &room);
    uint64_t index = 0;
    qd_dictionary_find(&r->indices, name, &index);
    *n_tokens = r->entries.items[index].n_calls;
    const char *counts_name = qd_arena_format(&r->gguf.arena, "%s" QD_COUNTS_ENDING, name);
    QD_NEED(counts_name);
    const qd_tensor *counts = qd_names_find(&r->names, counts_name);
    if (!counts || counts->parts->dtype != QD_F32 || qd_tensor_elements(counts) != 1) return QD_OK;
    float count;
    QD_TRY(qd_range_read(&r->reader, r->file, counts->parts->offset_bytes, sizeof count, &count));
    *n_tokens = count;
    return QD_OK;
}

static qd_status attach_all(imatrix_reader *r) {
    for (size_t i = 0; i < r->model->tensors.count; i++) {
        qd_tensor *tensor = &r->model->tensors.items[i];
        qd_imatrix_place place;
        QD_TRY(qd_check_stop());
        qd_find_imatrix_place(&r->map, i, &place);
        if (!tensor->identity.is_in_prediction_layer) qd_count_layer(&r->depth.own, place.name);
        QD_TRY(qd_find_sensitivity(file_of(r), place.name, tensor));
        if (!place.has_entry || qd_tensor_elements(tensor) == 0)
            qd_count_lacking(&r->depth, tensor, place.identity);
        else if (place.is_inputs_first)
            r->names_inputs_first = true;
        else
            QD_TRY(attach(r, tensor, &place));
    }
    if (r->model->importance_checksum) return QD_OK;
    if (r->names_inputs_first)
        return qd_fail("it names only matrices that are stored with their inputs first, which it cannot "
                       "guide; drop --imatrix, or write GGUF");
    return qd_fail("it names none of the model's tensors; %s", way_out(r));
}

static qd_status read_and_attach(imatrix_reader *r, bool is_gguf) {
    qd_checksum_start(&r->checksum);
    QD_TRY(is_gguf ? read_gguf_form(r) : read_older_form(r));
    if (r->entries.count == 0) return qd_fail(NOT_AN_IMATRIX);
    if (!r->has_sums) return qd_fail("all its sums are 0; make it again, on some text");
    QD_TRY(qd_names_index(&r->gguf, &r->names));
    QD_TRY(attach_all(r));
    QD_TRY(qd_check_depth(&r->depth, r->entries.count));
    QD_TRY(qd_check_norms(r->model, count_tokens, r));
    return qd_note_unseen(&r->unseen, r->model);
}

static qd_status read_file(imatrix_reader *r, const char *path) {
    char head[64] = {0};
    QD_TRY(qd_add_file_range(r->model, path, &r->file));
    QD_TRY(qd_range_read(&r->reader, r->file, 0, qd_min(sizeof head - 1, r->file.size_bytes), head));
    QD_TRY(qd_check_not_placeholder(head, sizeof head, path));
    bool is_gguf = qd_starts_with(head, QD_GGUF_MAGIC);
    if (is_gguf) QD_TRY(qd_gguf_open(path, &r->gguf));
    QD_TRY_IN(read_and_attach(r, is_gguf), "%s", path);
    return QD_OK;
}

qd_status qd_read_imatrix(qd_model *model, const char *path, const qd_recipe *recipe) {
    imatrix_reader r = {.model = model, .takes_hessians = !recipe->ignores_hessians};
    qd_status status = qd_imatrix_map_open(&r.map, model, recipe, &r.indices);
    if (status == QD_OK) status = read_file(&r, path);
    qd_imatrix_map_free(&r.map);
    qd_model_free(&r.gguf);
    qd_reader_close(&r.reader);
    qd_dictionary_free(&r.indices);
    qd_names_free(&r.names);
    qd_unseen_free(&r.unseen);
    free(r.entries.items);
    return status;
}

qd_status qd_expect_imatrix(qd_model *model) {
    qd_layer_count layers = {0};
    for (size_t i = 0; i < model->tensors.count; i++) qd_count_layer(&layers, model->tensors.items[i].name);
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        qd_identity identity = qd_standard_identity(t);
        bool is_multiplied = t->identity.has_layer || identity.has_layer || identity.role == QD_ROLE_HEAD;
        bool is_run = !layers.first_predicting || identity.layer < layers.first_predicting;
        if (t->n_dims < 2 || !is_multiplied || !is_run || t->identity.is_inputs_first) continue;
        qd_importance importance = {.sums = {.dtype = QD_F32, .n_dims = 2}, .has_hessian = true};
        QD_NEED(importance.sums.shape =
                    qd_arena_copy(&model->arena, (uint64_t[]){1, t->view.n_cols}, 2 * sizeof(uint64_t)));
        QD_NEED(t->importance = qd_arena_copy(&model->arena, &importance, sizeof importance));
    }
    model->importance_checksum = 1;
    return QD_OK;
}
