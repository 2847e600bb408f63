/* Finding the files that only repeat a model's weights, as pytorch_model.bin often does beside
 * model.safetensors. A name proves nothing, since either may be left from an earlier save, so every byte is
 * compared. That costs less than carrying the file would. Shards and their index stay or go together. */
#include "side_file_choice.h"

#include "access.h"
#include "arithmetic.h"
#include "hf_names.h"
#include "names.h"
#include "safetensors.h"
#include "stop.h"
#include "tensor_parallel.h"
#include "tie.h"
#include "torch.h"

#include <stdlib.h>
#include <string.h>

enum { PIECE_BYTES = 1 << 20 };

typedef struct {
    qd_model *model;
    qd_names names;
    char *pieces; /* two */
} comparer;

static qd_status compare_bytes(const comparer *c, qd_access *access, const qd_tensor *a, const qd_tensor *b,
                               bool *is_equal) {
    *is_equal = qd_have_one_shape(a, b) && qd_same_spec(a->scheme, b->scheme);
    for (uint64_t at = 0, n_bytes = qd_array_bytes(b->parts), n; *is_equal && at < n_bytes; at += n) {
        QD_TRY(qd_check_stop());
        n = qd_min(PIECE_BYTES, n_bytes - at);
        QD_TRY(qd_access_read(access, a->parts, at, n, c->pieces, NULL));
        QD_TRY(qd_access_read(access, b->parts, at, n, c->pieces + PIECE_BYTES, NULL));
        *is_equal = memcmp(c->pieces, c->pieces + PIECE_BYTES, n) == 0;
    }
    return QD_OK;
}

/* A safetensors file keeps one of a tensor's tied names, and a torch file all. */
static qd_status compare_models(const comparer *c, qd_access *access, qd_model *other, bool *is_copy) {
    bool *is_matched;
    QD_NEW(&other->arena, is_matched, other->tensors.count);
    *is_copy = other->tensors.count > 0 && !qd_model_find_file(other, QD_TORCH_FORM QD_TORCH_TREE_ENDING);
    for (size_t i = 0; *is_copy && i < other->tensors.count; i++) {
        const qd_tensor *ours = qd_names_find(&c->names, other->tensors.items[i].name);
        if (!ours) continue;
        const qd_tensor *theirs = qd_owner_of(other, &other->tensors.items[i]);
        QD_TRY(compare_bytes(c, access, qd_owner_of(c->model, ours), theirs, is_copy));
        is_matched[theirs - other->tensors.items] = true;
    }
    for (size_t i = 0; i < other->tensors.count; i++)
        *is_copy &= is_matched[i] || other->tensors.items[i].tied_to != QD_UNTIED;
    return QD_OK;
}

/* A file that cannot be read as weights is no copy. The caller sees to failures of the system. */
static qd_status examine(const comparer *c, const char *name, bool *is_copy) {
    qd_hf_name parsed;
    *is_copy = false;
    if (!qd_hf_parse_name(name, &parsed) || strchr(name, '/')) return QD_OK;
    if ((*is_copy = parsed.is_index)) return QD_OK;
    const char *path = qd_arena_format(&c->model->arena, "%s/%s", c->model->folder, name);
    QD_NEED(path);
    qd_model other = {.path = path};
    qd_access *access = NULL;
    const qd_format *format = qd_format_named(parsed.is_bin ? "pt" : "safetensors");
    qd_status status = qd_access_open(&access, 4 * QD_MIB, false, true);
    if (status == QD_OK)
        status = format->open(path, &other) == QD_OK ? compare_models(c, access, &other, is_copy)
                                                     : qd_check_stop();
    qd_access_close(access);
    qd_model_free(&other);
    return status;
}

static bool belong_together(const char *a, const char *b) {
    qd_hf_name x, y;
    return qd_hf_parse_name(a, &x) && qd_hf_parse_name(b, &y) && (x.is_shard || x.is_index) &&
           (y.is_shard || y.is_index) && x.is_bin == y.is_bin && strcmp(x.stem, y.stem) == 0 &&
           strcmp(x.variant, y.variant) == 0;
}

static qd_status drop_copies(comparer *c) {
    qd_model *model = c->model;
    const char **names = model->spare_files.items;
    size_t count = model->spare_files.count, n_kept = 0;
    bool *is_kept;
    QD_NEW(&model->arena, is_kept, count);
    QD_TRY(qd_names_index(model, &c->names));
    QD_NEED(c->pieces = malloc(2 * PIECE_BYTES));
    for (size_t i = 0; i < count; i++) {
        bool is_copy = true;
        if (!is_kept[i]) QD_TRY(examine(c, names[i], &is_copy));
        is_kept[i] |= !is_copy;
        if (is_copy || !belong_together(names[i], names[i])) continue;
        for (size_t j = 0; j < count; j++) is_kept[j] |= belong_together(names[i], names[j]);
    }
    qd_mention copies = {0};
    for (size_t i = 0; i < count; i++) {
        if (is_kept[i])
            names[n_kept++] = names[i];
        else
            qd_mention_add(&copies, names[i]);
    }
    model->spare_files.count = n_kept;
    return qd_mention_note(&copies, model,
                           "left out, as exact copies of the weights, or an index of no others");
}

qd_status qd_drop_copies(qd_model *model) {
    comparer c = {.model = model};
    qd_status status = model->spare_files.count ? drop_copies(&c) : QD_OK;
    qd_names_free(&c.names);
    free(c.pieces);
    return status;
}
