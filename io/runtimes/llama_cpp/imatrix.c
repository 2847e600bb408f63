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
#include "llama_cpp.h"
#include "names.h"
#include "reader.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SUMS_ENDING ".in_sum2"
#define NOT_AN_IMATRIX "not an importance matrix, or a truncated one; make one with llama-imatrix"
/* Times a squared error, a larger sum could overflow. */
#define LARGEST_SUM 0x1p70F

enum { MOST_NAMED = 400 }; /* experts, which fit a note */

/* Layers that predict further tokens come last, and either side may be without them. */
typedef struct {
    uint64_t n_layers, first_predicting;
} depth;

static void add_layer(depth *d, const char *name) {
    if (!qd_starts_with(name, "blk.")) return;
    uint64_t layer = qd_min(strtoull(name + strlen("blk."), NULL, 10), UINT32_MAX);
    d->n_layers = qd_max(d->n_layers, layer + 1);
    if (strstr(name, ".nextn."))
        d->first_predicting = d->first_predicting ? qd_min(d->first_predicting, layer) : layer;
}

static uint64_t main_layers(depth d) {
    return d.first_predicting ? d.first_predicting : d.n_layers;
}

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
    qd_dictionary indices, listed_layers;
    QD_LIST(imatrix_entry) entries;
    qd_checksum checksum;
    bool has_sums; /* other than 0 */
    depth measured;
    qd_text unseen; /* the experts, for a note */
    size_t n_unseen;
} imatrix_reader;

static qd_status check_sums(void *context, const void *bytes, size_t n_bytes) {
    imatrix_reader *r = context;
    const float *sums = bytes;
    for (size_t i = 0; i < n_bytes / sizeof *sums; i++) {
        r->has_sums |= sums[i] > 0;
        if (!(sums[i] >= 0 && sums[i] < LARGEST_SUM))
            return qd_fail(
                "%g is no sum of squares; run llama-imatrix again, on a model that does not overflow",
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
    add_layer(&r->measured, name);
    return QD_OK;
}

static qd_status read_gguf_form(imatrix_reader *r) {
    for (size_t i = 0; i < r->gguf.tensors.count; i++) {
        const qd_tensor *tensor = &r->gguf.tensors.items[i];
        if (!qd_ends_with(tensor->name, SUMS_ENDING)) continue;
        if (tensor->parts->dtype != QD_F32 || r->gguf.stores.count > 1) return qd_fail(NOT_AN_IMATRIX);
        const char *name =
            qd_arena_copy(&r->gguf.arena, tensor->name, strlen(tensor->name) - strlen(SUMS_ENDING));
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

/* Gives the value that all the set's sums have, or -1. */
static qd_status find_common_sum(imatrix_reader *r, qd_range sums, uint64_t set, uint64_t n_cols,
                                 float *common) {
    *common = 0;
    for (uint64_t done = 0, n; *common >= 0 && done < n_cols; done += n) {
        float some[256];
        n = qd_min(QD_COUNT(some), n_cols - done);
        QD_TRY(qd_range_read(&r->reader, sums, (set * n_cols + done) * sizeof *some, n * sizeof *some, some));
        if (done == 0) *common = some[0];
        for (uint64_t i = 0; i < n; i++) *common = some[i] == *common ? *common : -1;
    }
    return QD_OK;
}

/* A layer's matrices see the same tokens, so each expert is named once. */
static qd_status list_unseen(imatrix_reader *r, qd_identity identity, qd_range sums, uint64_t n_cols) {
    char key[32];
    snprintf(key, sizeof key, "%" PRIu32, identity.layer);
    if (qd_dictionary_find(&r->listed_layers, key, &(uint64_t){0})) return QD_OK;
    QD_TRY(qd_dictionary_add(&r->listed_layers, key, 0));
    size_t n_before = r->n_unseen;
    for (uint64_t expert = 0; expert < sums.size_bytes / sizeof(float) / n_cols; expert++) {
        float common;
        QD_TRY(find_common_sum(r, sums, expert, n_cols, &common));
        if (common < 0 || r->n_unseen++ >= MOST_NAMED) continue;
        if (r->n_unseen == n_before + 1)
            qd_text_format(&r->unseen, "%slayer %s: %" PRIu64, n_before ? "; " : "", key, expert);
        else
            qd_text_format(&r->unseen, ", %" PRIu64, expert);
    }
    return qd_text_status(&r->unseen);
}

static qd_status note_unseen(imatrix_reader *r) {
    if (r->n_unseen == 0) return QD_OK;
    if (r->n_unseen > MOST_NAMED) qd_text_format(&r->unseen, " and %zu more", r->n_unseen - MOST_NAMED);
    QD_TRY(qd_text_status(&r->unseen));
    return qd_model_note(r->model, "experts that the imatrix never saw, so they are quantized without it: %s",
                         r->unseen.data);
}

/* Only Llama's names are known in Hugging Face's spelling as well. */
static const char *way_out(const qd_model *model) {
    bool has_gguf_names = qd_is_from_gguf(model);
    for (size_t i = 0; i < model->tensors.count; i++) has_gguf_names |= model->tensors.items[i].alias != NULL;
    return has_gguf_names
               ? "use an imatrix of this model"
               : "use an imatrix of this model, and if it is one, convert the model to a float GGUF first";
}

static qd_status attach(imatrix_reader *r, qd_tensor *tensor, const char *name, qd_range sums) {
    qd_identity identity = qd_standard_identity(tensor);
    uint64_t n_cols = tensor->view.n_cols, row_bytes = n_cols * sizeof(float),
             n_sets = sums.size_bytes / row_bytes;
    uint64_t shape[] = {tensor->n_dims == 3 ? tensor->shape[0] : 1, n_cols};
    if (sums.size_bytes % row_bytes != 0 ||
        (identity.has_expert ? identity.expert >= n_sets : n_sets != shape[0]) ||
        tensor->view.n_rows % shape[0] != 0)
        return qd_fail("tensor '%s': it has %" PRIu64 " columns, and its entry %" PRIu64 " values; %s",
                       tensor->name, n_cols, sums.size_bytes / sizeof(float), way_out(r->model));
    float common = -1;
    if (n_sets == 1) QD_TRY(find_common_sum(r, sums, 0, n_cols, &common));
    if (n_sets > 1 && qd_is_of_experts(name)) QD_TRY(list_unseen(r, identity, sums, n_cols));
    if (common == 0) return QD_OK;
    qd_array array = {.dtype = QD_F32,
                      .n_dims = 2,
                      .shape = qd_arena_copy(&r->model->arena, shape, sizeof shape),
                      .store = sums.store,
                      .offset_bytes = sums.offset_bytes + identity.expert * row_bytes};
    QD_NEED(array.shape && (tensor->importance = qd_arena_copy(&r->model->arena, &array, sizeof array)));
    r->model->importance_checksum = qd_checksum_value(&r->checksum) | 1;
    return QD_OK;
}

static qd_status count_tokens(void *context, const qd_tensor *tensor, double *n_tokens) {
    imatrix_reader *r = context;
    qd_spelling room;
    const char *name = qd_gguf_name_of(tensor, &room);
    uint64_t index = 0;
    qd_dictionary_find(&r->indices, name, &index);
    *n_tokens = r->entries.items[index].n_calls;
    const char *counts_name = qd_arena_format(&r->gguf.arena, "%s.counts", name);
    QD_NEED(counts_name);
    const qd_tensor *counts = qd_names_find(&r->names, counts_name);
    if (!counts || counts->parts->dtype != QD_F32 || qd_tensor_elements(counts) != 1) return QD_OK;
    float count;
    QD_TRY(qd_range_read(&r->reader, r->file, counts->parts->offset_bytes, sizeof count, &count));
    *n_tokens = count;
    return QD_OK;
}

/* A file that was cut down to some tensors on purpose may end early, so only a full one counts as too short.
 */
static qd_status check_depth(const imatrix_reader *r, depth own, size_t n_lacking) {
    uint64_t n_measured = main_layers(r->measured), n_layers = main_layers(own);
    bool is_deeper = own.n_layers && n_measured > own.n_layers;
    bool is_shallower = n_measured && n_measured < n_layers && n_lacking < r->entries.count / 2;
    if (!is_deeper && !is_shallower) return QD_OK;
    return qd_fail("it has %" PRIu64 " layers, and the model %" PRIu64 "; " QD_FOREIGN_IMATRIX, n_measured,
                   n_layers);
}

static qd_status read_and_attach(imatrix_reader *r, bool is_gguf) {
    qd_checksum_start(&r->checksum);
    QD_TRY(is_gguf ? read_gguf_form(r) : read_older_form(r));
    if (r->entries.count == 0) return qd_fail(NOT_AN_IMATRIX);
    if (!r->has_sums) return qd_fail("all its sums are 0; run llama-imatrix again, on some text");
    depth own = {0};
    size_t n_lacking = 0; /* matrices of the layers that it has */
    for (size_t i = 0; i < r->model->tensors.count; i++) {
        qd_tensor *tensor = &r->model->tensors.items[i];
        qd_spelling room;
        const char *name = qd_gguf_name_of(tensor, &room);
        qd_identity identity = qd_standard_identity(tensor);
        uint64_t index;
        if (!tensor->identity.is_in_prediction_layer) add_layer(&own, name);
        if (qd_tensor_elements(tensor) > 0 && qd_dictionary_find(&r->indices, name, &index))
            QD_TRY(attach(r, tensor, name, r->entries.items[index].sums));
        else
            n_lacking += identity.has_layer && identity.layer < r->measured.n_layers &&
                         identity.expert == 0 && !qd_gguf_reason_for_floats(tensor);
    }
    if (!r->model->importance_checksum)
        return qd_fail("it names none of the model's tensors; %s", way_out(r->model));
    QD_TRY(check_depth(r, own, n_lacking));
    QD_TRY(qd_names_index(&r->gguf, &r->names));
    QD_TRY(qd_check_norms(r->model, count_tokens, r));
    return note_unseen(r);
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

qd_status qd_read_imatrix(qd_model *model, const char *path) {
    imatrix_reader r = {.model = model};
    qd_status status = read_file(&r, path);
    qd_model_free(&r.gguf);
    qd_reader_close(&r.reader);
    qd_dictionary_free(&r.indices);
    qd_dictionary_free(&r.listed_layers);
    qd_names_free(&r.names);
    qd_text_free(&r.unseen);
    free(r.entries.items);
    return status;
}
