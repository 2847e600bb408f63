/* The files do not say along which axis a tensor was cut. So the end of its module's name proposes a cut and
 * the lengths of the axes, the config's sizes have to confirm those lengths, and anything else is refused.
 *
 * The whole tensor is then a concatenation of the parts. Where each part holds several matrices, such as gate
 * and up, all ranks' rows of the first come before those of the second. No data is moved. */
#include "tensor_parallel.h"

#include "arithmetic.h"
#include "boxes.h"
#include "expr.h"
#include "identify.h"

#include <inttypes.h>
#include <string.h>

/* The length of an axis in the unsplit model. */
typedef enum { ANY, HIDDEN, HEAD, QUERIES, KEYS_AND_VALUES, QKV, FFN, FIRST_MLP, VOCABULARY } axis_size;

typedef struct {
    const char *module; /* the end of the module's path */
    qd_split split;     /* of the weight; the bias is cut only with the rows */
    axis_size rows, cols;
} module_rule;

/* The names of Megatron Core, and those that Megatron-LM and NeMo used before it. */
static const module_rule rules[] = {
    {"word_embeddings", QD_SPLIT_ROWS, VOCABULARY, HIDDEN},
    {"word_embeddings_for_head", QD_SPLIT_ROWS, VOCABULARY, HIDDEN},
    {"output_layer", QD_SPLIT_ROWS, VOCABULARY, HIDDEN},
    {"lm_head", QD_SPLIT_ROWS, VOCABULARY, HIDDEN},
    {"tokens_head", QD_SPLIT_ROWS, VOCABULARY, HIDDEN},
    {"linear_qkv", QD_SPLIT_ROWS, QKV, HIDDEN},
    {"query_key_value", QD_SPLIT_ROWS, QKV, HIDDEN},
    {"linear_q", QD_SPLIT_ROWS, QUERIES, HIDDEN},
    {"attention.query", QD_SPLIT_ROWS, QUERIES, HIDDEN},
    {"linear_kv", QD_SPLIT_ROWS, KEYS_AND_VALUES, HIDDEN},
    {"attention.key_value", QD_SPLIT_ROWS, KEYS_AND_VALUES, HIDDEN},
    {"linear_proj", QD_SPLIT_COLUMNS, HIDDEN, QUERIES},
    {"attention.dense", QD_SPLIT_COLUMNS, HIDDEN, QUERIES},
    {"linear_fc1", QD_SPLIT_ROWS, FIRST_MLP, HIDDEN},
    {"dense_h_to_4h", QD_SPLIT_ROWS, FIRST_MLP, HIDDEN},
    {"dense_h_to_4h_2", QD_SPLIT_ROWS, FFN, HIDDEN},
    {"linear_fc2", QD_SPLIT_COLUMNS, HIDDEN, FFN},
    {"dense_4h_to_h", QD_SPLIT_COLUMNS, HIDDEN, FFN},
    {".q_layernorm", QD_SPLIT_COPIES, HEAD, ANY},
    {".k_layernorm", QD_SPLIT_COPIES, HEAD, ANY},
    {"norm", QD_SPLIT_COPIES, HIDDEN, ANY},
    {"position_embeddings", QD_SPLIT_COPIES, ANY, HIDDEN},
    {"tokentype_embeddings", QD_SPLIT_COPIES, ANY, HIDDEN},
    {"router", QD_SPLIT_COPIES, ANY, HIDDEN},
    {"pooler.dense", QD_SPLIT_COPIES, HIDDEN, HIDDEN},
    {"lm_head.dense", QD_SPLIT_COPIES, HIDDEN, HIDDEN},
    {"binary_head", QD_SPLIT_COPIES, ANY, HIDDEN},
};

/* Transformer Engine fuses a norm into the matrix after it. */
static const module_rule fused_norm = {"", QD_SPLIT_COPIES, HIDDEN, ANY};

static const char *const copied_state[] = {"*.inv_freq", "*.router.expert_bias",
                                           "*.relative_position_embedding.weight", NULL};

typedef struct {
    const qd_model_config *config;
    const qd_tensor *part;
    const char *section;
} question;

const char *qd_config_section_of(const char *name) {
    if (!strstr(name, "enc_dec_model.")) return "";
    return strstr(name, ".decoder") ? "decoder" : "encoder";
}

static qd_status lacks(const question *q, const char *key) {
    return qd_fail("%s gives no %s, so its split is in doubt", q->config->label, key);
}

static qd_status need(const question *q, const char *key, uint64_t *count) {
    return (*count = qd_config_count(q->config, q->section, key)) ? QD_OK : lacks(q, key);
}

static uint64_t count_or(const question *q, const char *key, uint64_t otherwise) {
    uint64_t count = qd_config_count(q->config, q->section, key);
    return count ? count : otherwise;
}

static qd_status attention_size(const question *q, axis_size size, uint64_t *length) {
    uint64_t hidden, n_heads;
    QD_TRY(need(q, "hidden_size", &hidden));
    QD_TRY(need(q, "num_attention_heads", &n_heads));
    /* Megatron-LM saves a default of one group even when it does not use groups. */
    uint64_t n_groups = qd_config_is(q->config, q->section, "group_query_attention", false)
                            ? n_heads
                            : count_or(q, "num_query_groups", n_heads);
    uint64_t n_queries = size == KEYS_AND_VALUES ? 0 : n_heads, n_keys = size == QUERIES ? 0 : n_groups;
    *length = count_or(q, "kv_channels", hidden / n_heads) * (size == HEAD ? 1 : n_queries + 2 * n_keys);
    return QD_OK;
}

static qd_status mlp_size(const question *q, uint64_t *length) {
    qd_identity identity = qd_identity_of(q->part);
    if (identity.is_in_shared_expert) return need(q, "moe_shared_expert_intermediate_size", length);
    *length = identity.is_in_experts ? count_or(q, "moe_ffn_hidden_size", 0) : 0;
    return *length ? QD_OK : need(q, "ffn_hidden_size", length);
}

/* 0 stands for any length. */
static qd_status length_of(const question *q, axis_size size, uint64_t *length) {
    *length =
        size == VOCABULARY ? count_or(q, "override_vocab_size", count_or(q, "padded_vocab_size", 0)) : 0;
    if (size == ANY || size == VOCABULARY) return QD_OK;
    if (size == HIDDEN) return need(q, "hidden_size", length);
    return size == FFN || size == FIRST_MLP ? mlp_size(q, length) : attention_size(q, size, length);
}

static qd_status settle_gate(const question *q, uint64_t n_rows, uint64_t *length, qd_split *split) {
    const char *activation = qd_config_text(q->config, q->section, "activation");
    bool is_gated = qd_config_is(q->config, q->section, "swiglu", true) ||
                    qd_config_is(q->config, q->section, "gated_linear_unit", true);
    /* Before Megatron Core, NeMo gave the gate a matrix of its own, except under a "fast-" activation. */
    if (activation && qd_ends_with(activation, "glu"))
        is_gated |= qd_starts_with(activation, "fast-") || !strstr(q->part->name, "dense_h_to_4h.");
    if (!is_gated) return activation || n_rows == *length ? QD_OK : lacks(q, "activation");
    *length *= 2;
    *split = QD_SPLIT_ROW_HALVES;
    return QD_OK;
}

/* The rows normally go head by head. Under megatron_legacy a rank has all its Q rows, then its K, then its V.
 */
static void settle_head_order(const question *q, axis_size size, qd_split *split) {
    if (qd_config_is(q->config, q->section, "megatron_legacy", true) && !strstr(q->part->name, ".linear_"))
        *split = size == QKV ? QD_SPLIT_ROW_THIRDS : QD_SPLIT_ROW_HALVES;
}

static qd_status confirm_axis(const question *q, axis_size size, size_t axis, uint64_t n_parts,
                              qd_split *split) {
    uint64_t expected, found = q->part->shape[axis] * n_parts;
    QD_TRY(length_of(q, size, &expected));
    if (size == FIRST_MLP) QD_TRY(settle_gate(q, found, &expected, split));
    if (size == QKV || size == KEYS_AND_VALUES) settle_head_order(q, size, split);
    if (q->part->shape[0] % qd_split_pieces(*split))
        return qd_fail("its rows do not divide among the %zu matrices that are fused in it",
                       qd_split_pieces(*split));
    if (expected == 0 || expected == found) return QD_OK;
    static const char *const sources[] = {[HIDDEN] = "hidden_size",
                                          [HEAD] = "kv_channels",
                                          [QUERIES] = "num_attention_heads and kv_channels",
                                          [KEYS_AND_VALUES] = "num_query_groups and kv_channels",
                                          [QKV] = "num_attention_heads, num_query_groups and kv_channels",
                                          [FFN] = "ffn_hidden_size",
                                          [FIRST_MLP] = "ffn_hidden_size and activation",
                                          [VOCABULARY] = "the vocabulary's size"};
    return qd_fail("joined, its axis %zu would have %" PRIu64 " entries, but %" PRIu64
                   " follow from %s in %s, so its split is in doubt",
                   axis, found, expected, sources[size], q->config->label);
}

static const module_rule *find_rule(const char *name, bool *is_bias) {
    const char *leaf = strrchr(name, '.');
    if (!leaf) return NULL;
    if (qd_starts_with(leaf, ".layer_norm_")) return &fused_norm;
    /* Grouped experts number their parameters. */
    static const char *const weights[] = {".weight", ".weight[0-9]*", NULL};
    static const char *const biases[] = {".bias", ".bias[0-9]*", NULL};
    *is_bias = qd_matches_any(leaf, biases);
    if (!*is_bias && !qd_matches_any(leaf, weights)) return NULL;
    for (const module_rule *rule = rules; rule < rules + QD_COUNT(rules); rule++) {
        size_t length = strlen(rule->module);
        if ((size_t)(leaf - name) >= length && strncmp(leaf - length, rule->module, length) == 0) return rule;
    }
    return NULL;
}

qd_status qd_choose_split(const qd_model_config *config, const qd_tensor *part, uint64_t n_parts,
                          qd_split *split) {
    *split = QD_SPLIT_COPIES;
    if (n_parts == 1 || part->n_dims == 0 || qd_matches_any(part->name, copied_state)) return QD_OK;
    bool is_bias = false;
    const module_rule *rule = find_rule(part->name, &is_bias);
    if (!rule || part->n_dims != (is_bias || rule->cols == ANY ? 1 : 2))
        return qd_fail("neither its name nor %s tells along which axis it is split", config->label);
    if (!is_bias || rule->split == QD_SPLIT_ROWS) *split = rule->split;
    question q = {.config = config, .part = part, .section = qd_config_section_of(part->name)};
    QD_TRY(confirm_axis(&q, rule->rows, 0, rule->split == QD_SPLIT_ROWS ? n_parts : 1, split));
    if (part->n_dims == 1) return QD_OK;
    return confirm_axis(&q, rule->cols, 1, rule->split == QD_SPLIT_COLUMNS ? n_parts : 1, split);
}

bool qd_have_one_shape(const qd_tensor *a, const qd_tensor *b) {
    return a->dtype == b->dtype && a->n_dims == b->n_dims &&
           memcmp(a->shape, b->shape, a->n_dims * sizeof *a->shape) == 0;
}

static const qd_crc *crc_of(const qd_tensor *tensor) {
    const qd_array *array = tensor->parts;
    return array->n_boxes == 1 && qd_array_covers_its_crcs(array) ? array->boxes->crc : NULL;
}

qd_likeness qd_compare_copies(const qd_tensor *a, const qd_tensor *b) {
    if (!qd_have_one_shape(a, b)) return QD_COPIES_DIFFERENT;
    if (!crc_of(a) || !crc_of(b)) return QD_COPIES_UNKNOWN;
    return crc_of(a)->value == crc_of(b)->value ? QD_COPIES_EQUAL : QD_COPIES_DIFFERENT;
}

qd_status qd_join_parts(qd_model *model, const char *name, const qd_tensor *const *parts, size_t n_parts,
                        qd_split split) {
    const qd_tensor *first = parts[0];
    qd_tensor *joined;
    if (split == QD_SPLIT_COPIES) {
        QD_TRY(qd_model_add_tensor(model, name, first->dtype, first->shape, first->n_dims, &joined));
        joined->parts[0] = first->parts[0];
        return QD_OK;
    }
    size_t axis = split == QD_SPLIT_COLUMNS, n_pieces = qd_split_pieces(split);
    uint64_t length = first->shape[axis] / n_pieces;
    qd_array *pieces, whole;
    QD_NEW(&model->arena, pieces, n_pieces * n_parts);
    for (size_t i = 0; i < n_pieces * n_parts; i++)
        QD_TRY(qd_expr_slice(&model->arena, parts[i % n_parts]->parts, axis, i / n_parts * length, length,
                             &pieces[i]));
    QD_TRY(qd_expr_concat(&model->arena, pieces, n_pieces * n_parts, axis, &whole));
    QD_TRY(qd_model_add_tensor(model, name, whole.dtype, whole.shape, whole.n_dims, &joined));
    joined->parts[0] = whole;
    return QD_OK;
}
