/* An imatrix is a GGUF file with the F32 tensor NAME.in_sum2 for each weight, or has the older form:
 *
 *   i32 entries
 *   each entry: i32 length, the name, i32 calls, i32 count, that many F32
 *
 * Only ratios within a row of weights matter, so the sums are not divided by the calls. */
#include "imatrix.h"

#include "arithmetic.h"
#include "checksum.h"
#include "dictionary.h"
#include "family.h"
#include "file.h"
#include "gguf.h"
#include "reader.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define SUMS_ENDING ".in_sum2"
#define NOT_AN_IMATRIX "not an importance matrix, or a truncated one; make one with llama-imatrix"
/* Times a squared error, a larger sum could overflow. */
#define LARGEST_SUM 0x1p70F

typedef struct {
    qd_model *model;
    qd_model gguf;
    qd_reader reader;
    qd_range file;
    qd_dictionary indices;
    QD_LIST(qd_range) sums;
    qd_checksum checksum;
} imatrix_reader;

static qd_status check_sums(void *checksum, const void *bytes, size_t n_bytes) {
    const float *sums = bytes;
    for (size_t i = 0; i < n_bytes / sizeof *sums; i++)
        if (!(sums[i] >= 0 && sums[i] < LARGEST_SUM))
            return qd_fail(
                "%g is no sum of squares; run llama-imatrix again, on a model that does not overflow",
                sums[i]);
    qd_checksum_add(checksum, bytes, n_bytes);
    return QD_OK;
}

static qd_status add_entry(imatrix_reader *r, const char *name, uint64_t offset_bytes, uint64_t n_bytes) {
    if (qd_dictionary_find(&r->indices, name, &(uint64_t){0}))
        return qd_fail("it has '%s' twice; " QD_DAMAGED, name);
    qd_checksum_add(&r->checksum, name, strlen(name));
    qd_side_file sums = {
        .name = name, .size_bytes = n_bytes, .store = r->file.store, .offset_bytes = offset_bytes};
    QD_TRY_IN(qd_side_file_stream(&sums, check_sums, &r->checksum), "tensor '%s'", name);
    QD_TRY(qd_dictionary_add(&r->indices, name, r->sums.count));
    QD_APPEND(r->sums, qd_subrange(r->file, offset_bytes, n_bytes));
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
        QD_TRY(add_entry(r, name, tensor->parts->offset_bytes, qd_tensor_bytes(tensor)));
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
        QD_TRY(add_entry(r, name, at - n_bytes, n_bytes));
    }
    return QD_OK;
}

static qd_status attach(imatrix_reader *r, qd_tensor *tensor, qd_identity identity, qd_range sums) {
    uint64_t n_cols = tensor->view.n_cols, row_bytes = n_cols * sizeof(float),
             n_sets = sums.size_bytes / row_bytes;
    uint64_t shape[] = {tensor->n_dims == 3 ? tensor->shape[0] : 1, n_cols};
    if (sums.size_bytes % row_bytes != 0 ||
        (identity.has_expert ? identity.expert >= n_sets : n_sets != shape[0]) ||
        tensor->view.n_rows % shape[0] != 0)
        return qd_fail("tensor '%s': it has %" PRIu64 " columns, and its entry %" PRIu64
                       " values; use an imatrix of this model",
                       tensor->name, n_cols, sums.size_bytes / sizeof(float));
    qd_array array = {.dtype = QD_F32,
                      .n_dims = 2,
                      .shape = qd_arena_copy(&r->model->arena, shape, sizeof shape),
                      .store = sums.store,
                      .offset_bytes = sums.offset_bytes + identity.expert * row_bytes};
    QD_NEED(array.shape && (tensor->importance = qd_arena_copy(&r->model->arena, &array, sizeof array)));
    r->model->importance_checksum = qd_checksum_value(&r->checksum) | 1;
    return QD_OK;
}

static qd_status read_and_attach(imatrix_reader *r, bool is_gguf) {
    qd_checksum_start(&r->checksum);
    QD_TRY(is_gguf ? read_gguf_form(r) : read_older_form(r));
    if (r->sums.count == 0) return qd_fail(NOT_AN_IMATRIX);
    for (size_t i = 0; i < r->model->tensors.count; i++) {
        qd_tensor *tensor = &r->model->tensors.items[i];
        qd_identity identity = qd_standard_identity(tensor);
        qd_spelling standard = qd_spell(&qd_standard_gguf, identity);
        const char *name = tensor->alias ? tensor->alias : identity.is_known ? standard.text : tensor->name;
        uint64_t index;
        if (qd_tensor_elements(tensor) > 0 && qd_dictionary_find(&r->indices, name, &index))
            QD_TRY(attach(r, tensor, identity, r->sums.items[index]));
    }
    return r->model->importance_checksum
               ? QD_OK
               : qd_fail("it names none of the model's tensors; use an imatrix of this model");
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
    free(r.sums.items);
    return status;
}
