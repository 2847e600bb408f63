/* Meta's folder, as a source: params.json, and a consolidated.NN.pth for each tensor-parallel rank. The files
 * say neither how many they are nor how a tensor is cut, so the first follows from the sizes in params.json,
 * and the second from the tensor's name. */
#include "meta.h"

#include "arithmetic.h"
#include "expr.h"
#include "file.h"
#include "hf_config.h"
#include "json_text.h"
#include "names.h"
#include "side_files.h"
#include "small_tensor.h"
#include "torch.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RANK_FILE "%s/consolidated.%02zu.pth"
#define ONE_SAVE "check that the files are of one model"

enum { MAX_RANKS = 100 };
enum { ROWS, COLUMNS };

typedef struct {
    qd_model *model;
    const char *folder;
    qd_model ranks[MAX_RANKS]; /* only their tensors */
    qd_names names[MAX_RANKS];
    size_t n_ranks;
    uint64_t width, n_queries, n_keys; /* the last two count rows */
} joiner;

json_object *qd_meta_settings(json_object *params) {
    json_object *inner = qd_json_get(params, "model", json_type_object);
    return inner ? inner : params;
}

/* One more than the last rank that has a file. */
static size_t count_ranks(const char *path) {
    size_t count = 0;
    DIR *folder = qd_open_folder(path);
    for (const struct dirent *entry; folder && (entry = qd_next_entry(folder, path));)
        if (qd_matches_any(entry->d_name, (const char *const[]){"consolidated.[0-9][0-9].pth", NULL}))
            count = qd_max(count, strtoul(strchr(entry->d_name, '.') + 1, NULL, 10) + 1);
    if (folder) closedir(folder);
    return count;
}

/* Weights under Hugging Face's names win. */
static int bid(const qd_probe *probe) {
    return probe->is_folder && count_ranks(probe->path) ? 33 : 0;
}

static qd_status read_rank(joiner *j, size_t rank) {
    qd_model *model = j->model;
    const char *path = qd_arena_format(&model->arena, RANK_FILE, j->folder, rank);
    QD_NEED(path);
    if (!qd_is_found(access(path, F_OK), path))
        return qd_fail("%s: this rank's file is missing; copy or download it", path);
    const qd_format *format;
    QD_TRY(qd_take_bids(path, (const qd_format *const[]){&qd_format_torch, NULL}, &format));
    QD_TRY(qd_torch_read_file(model, path, NULL));
    if (j->n_ranks == 1) return QD_OK;
    j->ranks[rank].tensors = model->tensors;
    memset(&model->tensors, 0, sizeof model->tensors);
    model->n_elements = 0;
    QD_TRY_IN(qd_names_index(&j->ranks[rank], &j->names[rank]), "%s", path);
    if (j->names[rank].count == j->names[0].count) return QD_OK;
    return qd_fail("%s: it has other tensors than rank 0; " ONE_SAVE, path);
}

static qd_status read_sizes(joiner *j) {
    json_object *params;
    QD_TRY(qd_load_json_file(j->model, QD_META_PARAMS, &params));
    const json_object *settings = qd_meta_settings(params);
    uint64_t n_heads = 0, n_key_heads, head;
    bool is_whole = qd_json_get_count(settings, "dim", &j->width) &&
                    qd_json_get_count(settings, "n_heads", &n_heads) && n_heads > 0;
    if (!qd_json_get_count(settings, "n_kv_heads", &n_key_heads)) n_key_heads = n_heads;
    if (!qd_json_get_count(settings, "head_dim", &head)) head = j->width / qd_max(n_heads, 1);
    json_object_put(params);
    if (is_whole && qd_multiply(n_heads, head, &j->n_queries) && qd_multiply(n_key_heads, head, &j->n_keys))
        return QD_OK;
    return qd_fail("it has no " QD_META_PARAMS
                   " with dim and n_heads, to tell how the tensors are cut; copy or "
                   "download that");
}

/* Only this shows that the last files are missing. */
static qd_status check_count(const joiner *j) {
    const qd_model *first = j->n_ranks == 1 ? j->model : j->ranks;
    for (size_t i = 0; i < first->tensors.count; i++) {
        const qd_tensor *t = &first->tensors.items[i];
        if (t->n_dims != 2 || !qd_ends_with(t->name, ".attention.wq.weight")) continue;
        if (t->shape[0] * j->n_ranks == j->n_queries) return QD_OK;
        return qd_fail("tensor '%s': with %zu consolidated files it has %zu rows, where " QD_META_PARAMS
                       " gives it %zu; copy or download the files of all ranks",
                       t->name, j->n_ranks, (size_t)(t->shape[0] * j->n_ranks), (size_t)j->n_queries);
    }
    return QD_OK;
}

/* It is joined from every step-th rank. Where ranks outnumber the key heads, neighbours hold the same head.
 */
static qd_status choose_cut(const joiner *j, const qd_tensor *part, size_t *axis, size_t *step) {
    static const char *const copies[] = {"*norm.weight", "*rope.freqs", "*.feed_forward.gate.weight", NULL},
                             *const by_rows[] = {"layers.*.w[q13].weight", "output.weight", NULL},
                             *const by_columns[] = {"layers.*.w[o2].weight", NULL},
                             *const keys[] = {"layers.*.attention.w[kv].weight", NULL};
    bool is_copied = qd_matches_any(part->name, copies);
    *axis = ROWS;
    *step = is_copied ? j->n_ranks : 1;
    if (is_copied || (part->n_dims == 2 && qd_matches_any(part->name, by_rows))) return QD_OK;
    if (part->n_dims == 2 && qd_matches_any(part->name, keys)) {
        uint64_t n_rows = part->shape[0] * j->n_ranks;
        *step = j->n_keys && n_rows % j->n_keys == 0 ? n_rows / j->n_keys : 0;
        if (*step && j->n_ranks % *step == 0) return QD_OK;
        return qd_fail("its rows do not fit n_kv_heads in " QD_META_PARAMS "; " ONE_SAVE);
    }
    bool is_embedding = strcmp(part->name, "tok_embeddings.weight") == 0;
    if (part->n_dims != 2 || !(is_embedding || qd_matches_any(part->name, by_columns)))
        return qd_fail("qdist does not know how it is cut, since Llama 1 to 3 have no such tensor; use the "
                       "model's Hugging Face folder");
    /* Llama 3 cuts the vocabulary, and its forerunners the width. */
    *axis = is_embedding && part->shape[1] == j->width ? ROWS : COLUMNS;
    return QD_OK;
}

/* Every rank holds the norms, and nothing else in the files tells one training's from another's. */
static qd_status check_copies(const joiner *j, const qd_tensor *first) {
    qd_text expected = {0};
    qd_status status = qd_load_small_tensor(first, &expected);
    for (size_t rank = 1; status == QD_OK && rank < j->n_ranks; rank++) {
        qd_text copy = {0};
        status = qd_load_small_tensor(qd_names_find(&j->names[rank], first->name), &copy);
        if (status == QD_OK &&
            (copy.length != expected.length || memcmp(copy.data, expected.data, copy.length) != 0))
            status = qd_fail("ranks 0 and %zu should hold copies of it, and differ; " ONE_SAVE, rank);
        qd_text_free(&copy);
    }
    qd_text_free(&expected);
    return status;
}

static qd_status join(joiner *j, const qd_tensor *first) {
    size_t axis, step, n_parts = 0;
    QD_TRY(choose_cut(j, first, &axis, &step));
    qd_array parts[MAX_RANKS], whole = *first->parts;
    for (size_t rank = 0; rank < j->n_ranks; rank++) {
        const qd_tensor *part = qd_names_find(&j->names[rank], first->name);
        if (!part || part->n_dims != first->n_dims ||
            memcmp(part->shape, first->shape, part->n_dims * sizeof *part->shape) != 0)
            return qd_fail("rank %zu lacks it, or has another shape; " ONE_SAVE, rank);
        if (rank % step == 0) parts[n_parts++] = *part->parts;
    }
    if (j->n_ranks > 1 && qd_ends_with(first->name, "norm.weight")) QD_TRY(check_copies(j, first));
    if (n_parts > 1) QD_TRY(qd_expr_concat(&j->model->arena, parts, n_parts, axis, &whole));
    qd_tensor *joined;
    QD_TRY(qd_model_add_tensor(j->model, first->name, whole.dtype, whole.shape, whole.n_dims, &joined));
    *joined->parts = whole;
    return QD_OK;
}

static qd_status read_folder(joiner *j) {
    for (size_t rank = 0; rank < j->n_ranks; rank++) QD_TRY(read_rank(j, rank));
    QD_TRY(qd_add_folder_side_files(j->model, j->folder));
    QD_TRY_IN(read_sizes(j), "%s", j->folder);
    QD_TRY_IN(check_count(j), "%s", j->folder);
    for (size_t i = 0; i < j->ranks->tensors.count; i++) {
        const qd_tensor *first = &j->ranks->tensors.items[i];
        QD_TRY_IN(join(j, first), "%s: tensor '%s'", j->folder, first->name);
    }
    return QD_OK;
}

static qd_status open_folder(const char *path, qd_model *model) {
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    joiner *j;
    QD_NEW(&model->arena, j, 1);
    j->model = model;
    j->n_ranks = qd_max(count_ranks(path), 1);
    QD_NEED(j->folder = qd_arena_copy(&model->arena, path, length));
    qd_status status = read_folder(j);
    for (size_t rank = 0; rank < j->n_ranks; rank++) {
        qd_names_free(&j->names[rank]);
        qd_model_free(&j->ranks[rank]);
    }
    return status;
}

const qd_format qd_format_meta = {
    .name = "meta",
    .origin = QD_FROM_TRAINER,
    .summary = "a folder of Meta's consolidated.NN.pth and params.json; only read",
    .bid = bid,
    .open = open_folder,
};
