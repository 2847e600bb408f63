/* The files do not say along which axis a tensor was cut. So the end of its module's name proposes a cut and
 * the lengths of the axes, the config's sizes have to confirm those lengths, and anything else is refused.
 *
 * The whole tensor is then a concatenation of the parts. Where each part holds several matrices, such as gate
 * and up, all ranks' rows of the first come before those of the second. No data is moved. Splitting
 * goes by the same table, and takes the same pieces out again. */
#include "tensor_parallel.h"

#include "arithmetic.h"
#include "boxes.h"
#include "experts.h"
#include "tensors.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

/* The length of an axis in the unsplit model. */
typedef enum {
    ABSENT,
    ANY,
    HIDDEN,
    HEADS,
    HEAD,
    QUERY_NORM,
    QUERIES,
    KEYS_AND_VALUES,
    QKV,
    ATTENDED,
    QUERY_RANK,
    KV_RANK,
    LATENT_KEY,
    LATENT_QUERIES,
    EXPANDED,
    FFN,
    FIRST_MLP,
    VOCABULARY
} axis_size;

typedef struct {
    const char *module; /* the end of the module's path */
    qd_split split;     /* of the weight; the bias is cut only with the rows */
    axis_size rows, cols;
    bool may_be_copied; /* as Transformer Engine does, where Megatron's own layers cut it */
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
    {"linear_q_proj", QD_SPLIT_ROWS, LATENT_QUERIES, HIDDEN},
    {"linear_q_down_proj", QD_SPLIT_ROWS, QUERY_RANK, HIDDEN, .may_be_copied = true},
    {"linear_q_up_proj", QD_SPLIT_ROWS, LATENT_QUERIES, QUERY_RANK},
    {"linear_kv_down_proj", QD_SPLIT_ROWS, LATENT_KEY, HIDDEN, .may_be_copied = true},
    {"linear_kv_up_proj", QD_SPLIT_ROWS, EXPANDED, KV_RANK},
    {"linear_proj", QD_SPLIT_COLUMNS, HIDDEN, ATTENDED},
    {"attention.dense", QD_SPLIT_COLUMNS, HIDDEN, QUERIES},
    {"linear_fc1", QD_SPLIT_ROWS, FIRST_MLP, HIDDEN},
    {"dense_h_to_4h", QD_SPLIT_ROWS, FIRST_MLP, HIDDEN},
    {"dense_h_to_4h_2", QD_SPLIT_ROWS, FFN, HIDDEN},
    {"linear_fc2", QD_SPLIT_COLUMNS, HIDDEN, FFN},
    {"dense_4h_to_h", QD_SPLIT_COLUMNS, HIDDEN, FFN},
    {"eh_proj", QD_SPLIT_ROWS, HIDDEN, ANY},
    {".q_layernorm", QD_SPLIT_COPIES, QUERY_NORM, ABSENT},
    {".kv_layernorm", QD_SPLIT_COPIES, KV_RANK, ABSENT},
    {".k_layernorm", QD_SPLIT_COPIES, HEAD, ABSENT},
    {"norm", QD_SPLIT_COPIES, HIDDEN, ABSENT},
    {"position_embeddings", QD_SPLIT_COPIES, ANY, HIDDEN},
    {"tokentype_embeddings", QD_SPLIT_COPIES, ANY, HIDDEN},
    {"router", QD_SPLIT_COPIES, ANY, HIDDEN},
    {"pooler.dense", QD_SPLIT_COPIES, HIDDEN, HIDDEN},
    {"lm_head.dense", QD_SPLIT_COPIES, HIDDEN, HIDDEN},
    {"binary_head", QD_SPLIT_COPIES, ANY, HIDDEN},
};

/* Parameters that are no module's weight or bias, by a glob. Transformer Engine fuses a norm into the matrix
 * after it. */
static const module_rule parameter_rules[] = {
    {"*.linear_q_up_proj.layer_norm_*", QD_SPLIT_COPIES, QUERY_RANK, ABSENT},
    {"*.linear_kv_up_proj.layer_norm_*", QD_SPLIT_COPIES, KV_RANK, ABSENT},
    {"*.layer_norm_*", QD_SPLIT_COPIES, HIDDEN, ABSENT},
    {"*.core_attention.softmax_offset", QD_SPLIT_ROWS, HEADS, ABSENT},
    {"*.shared_experts.gate_weight", QD_SPLIT_COPIES, ANY, HIDDEN},
};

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

/* Megatron-LM saves a default of one group even when it does not use groups. */
static uint64_t count_groups(const question *q, uint64_t n_heads) {
    return qd_config_is(q->config, q->section, "group_query_attention", false)
               ? n_heads
               : count_or(q, "num_query_groups", n_heads);
}

static qd_status attention_size(const question *q, axis_size size, uint64_t *length) {
    uint64_t hidden, n_heads;
    QD_TRY(need(q, "hidden_size", &hidden));
    QD_TRY(need(q, "num_attention_heads", &n_heads));
    uint64_t n_queries = size == KEYS_AND_VALUES ? 0 : n_heads;
    uint64_t n_keys = size == QUERIES ? 0 : count_groups(q, n_heads);
    if (size == QKV && qd_config_is(q->config, q->section, "attention_output_gate", true)) n_queries *= 2;
    *length = count_or(q, "kv_channels", hidden / n_heads) * (size == HEAD ? 1 : n_queries + 2 * n_keys);
    return QD_OK;
}

/* The sum of one or two settings, for each head or once. */
static qd_status latent_size(const question *q, axis_size size, uint64_t *length) {
    static const struct {
        const char *first, *second;
        bool is_per_head;
    } sums[] = {[ATTENDED] = {"v_head_dim", NULL, true},
                [QUERY_RANK] = {"q_lora_rank"},
                [KV_RANK] = {"kv_lora_rank"},
                [LATENT_KEY] = {"kv_lora_rank", "qk_pos_emb_head_dim"},
                [LATENT_QUERIES] = {"qk_head_dim", "qk_pos_emb_head_dim", true},
                [EXPANDED] = {"qk_head_dim", "v_head_dim", true}};
    uint64_t first, second = 0, n_heads = 1;
    QD_TRY(need(q, sums[size].first, &first));
    if (sums[size].second) QD_TRY(need(q, sums[size].second, &second));
    if (sums[size].is_per_head) QD_TRY(need(q, "num_attention_heads", &n_heads));
    *length = (first + second) * n_heads;
    return QD_OK;
}

static qd_status mlp_size(const question *q, uint64_t *length) {
    if (strstr(q->part->name, ".shared_experts."))
        return need(q, "moe_shared_expert_intermediate_size", length);
    *length = qd_expert_of(q->part->name).start ? count_or(q, "moe_ffn_hidden_size", 0) : 0;
    return *length ? QD_OK : need(q, "ffn_hidden_size", length);
}

static axis_size settle_size(const question *q, axis_size size) {
    bool is_latent = qd_config_is(q->config, q->section, "multi_latent_attention", true);
    if (size == QUERY_NORM) return is_latent ? QUERY_RANK : HEAD;
    return size == ATTENDED && !is_latent ? QUERIES : size;
}

/* 0 stands for any length. */
static qd_status length_of(const question *q, axis_size size, uint64_t *length) {
    *length =
        size == VOCABULARY ? count_or(q, "override_vocab_size", count_or(q, "padded_vocab_size", 0)) : 0;
    if (size == ANY || size == VOCABULARY) return QD_OK;
    if (size == HIDDEN) return need(q, "hidden_size", length);
    if (size == HEADS) return need(q, "num_attention_heads", length);
    if (size == FFN || size == FIRST_MLP) return mlp_size(q, length);
    return size >= ATTENDED ? latent_size(q, size, length) : attention_size(q, size, length);
}

static qd_status settle_gate(const question *q, uint64_t n_rows, uint64_t *length, qd_split *split) {
    const char *activation = qd_config_text(q->config, q->section, "activation");
    bool is_gated = qd_config_is(q->config, q->section, "swiglu", true) ||
                    qd_config_is(q->config, q->section, "gated_linear_unit", true) ||
                    qd_config_is(q->config, q->section, "quick_geglu", true);
    /* Before Megatron Core, NeMo gave the gate a matrix of its own, except under a "fast-" activation. */
    if (activation && qd_ends_with(activation, "glu"))
        is_gated |= qd_starts_with(activation, "fast-") || !strstr(q->part->name, "dense_h_to_4h.");
    if (!is_gated) return activation || n_rows == *length ? QD_OK : lacks(q, "activation");
    const char *interleave = strstr(q->part->name, ".shared_experts.")
                                 ? "moe_shared_expert_glu_interleave_size"
                                 : "moe_mlp_glu_interleave_size";
    if (strstr(q->part->name, "experts.") && count_or(q, interleave, 0))
        return qd_fail("%s leaves the order of its gate and up rows in doubt", interleave);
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
    size = settle_size(q, size);
    QD_TRY(length_of(q, size, &expected));
    if (size == FIRST_MLP) QD_TRY(settle_gate(q, found, &expected, split));
    if (size == QKV || size == KEYS_AND_VALUES) settle_head_order(q, size, split);
    if (q->part->shape[0] % qd_split_pieces(*split))
        return qd_fail("its rows do not divide among the %zu matrices that are fused in it",
                       qd_split_pieces(*split));
    if (expected == 0 || expected == found) return QD_OK;
    static const char *const sources[] = {[HIDDEN] = "hidden_size",
                                          [HEADS] = "num_attention_heads",
                                          [HEAD] = "kv_channels",
                                          [ATTENDED] = "num_attention_heads and v_head_dim",
                                          [QUERY_RANK] = "q_lora_rank",
                                          [KV_RANK] = "kv_lora_rank",
                                          [LATENT_KEY] = "kv_lora_rank and qk_pos_emb_head_dim",
                                          [LATENT_QUERIES] =
                                              "num_attention_heads, qk_head_dim and qk_pos_emb_head_dim",
                                          [EXPANDED] = "num_attention_heads, qk_head_dim and v_head_dim",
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
    for (const module_rule *rule = parameter_rules; rule < parameter_rules + QD_COUNT(parameter_rules);
         rule++)
        if (fnmatch(rule->module, name, 0) == 0) return rule;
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

/* The tensor is one of `n_parts`, or the whole if that is 1. */
static qd_status confirm(const question *q, uint64_t n_parts, qd_split *split, const module_rule **found) {
    const qd_tensor *part = q->part;
    *split = QD_SPLIT_COPIES;
    *found = NULL;
    if (part->n_dims == 0 || qd_matches_any(part->name, copied_state)) return QD_OK;
    bool is_bias = false;
    const module_rule *rule = *found = find_rule(part->name, &is_bias);
    if (!rule || part->n_dims != (is_bias || rule->cols == ABSENT ? 1 : 2))
        return qd_fail("neither its name nor %s tells along which axis it is split", q->config->label);
    if (!is_bias || rule->split == QD_SPLIT_ROWS) *split = rule->split;
    if (rule->may_be_copied && n_parts > 1) {
        uint64_t n_rows;
        QD_TRY(length_of(q, rule->rows, &n_rows));
        if (n_rows == part->shape[0]) *split = QD_SPLIT_COPIES;
    }
    QD_TRY(confirm_axis(q, rule->rows, 0, *split == QD_SPLIT_ROWS ? n_parts : 1, split));
    if (part->n_dims == 1) return QD_OK;
    return confirm_axis(q, rule->cols, 1, rule->split == QD_SPLIT_COLUMNS ? n_parts : 1, split);
}

qd_status qd_choose_split(const qd_model_config *config, const qd_tensor *part, uint64_t n_parts,
                          qd_split *split) {
    question q = {.config = config, .part = part, .section = qd_config_section_of(part->name)};
    const module_rule *rule;
    *split = QD_SPLIT_COPIES;
    return n_parts == 1 ? QD_OK : confirm(&q, n_parts, split, &rule);
}

qd_status qd_choose_cut(const qd_model_config *config, const qd_tensor *whole, bool is_for_engine,
                        qd_cut *cut) {
    question q = {.config = config, .part = whole, .section = qd_config_section_of(whole->name)};
    const module_rule *rule;
    *cut = (qd_cut){0};
    QD_TRY(confirm(&q, 1, &cut->split, &rule));
    if (rule && rule->may_be_copied && is_for_engine) cut->split = QD_SPLIT_COPIES;
    if (!rule || cut->split == QD_SPLIT_COPIES) return QD_OK;
    size_t axis = cut->split == QD_SPLIT_COLUMNS;
    axis_size size = axis ? rule->cols : rule->rows;
    cut->length = whole->shape[axis] / qd_split_pieces(cut->split);
    if (size == QUERIES || size == ATTENDED || size == QKV || size == KEYS_AND_VALUES)
        cut->n_heads = count_or(&q, "num_attention_heads", 1);
    if (size == QKV || size == KEYS_AND_VALUES) cut->n_groups = count_groups(&q, cut->n_heads);
    cut->shares_groups = strstr(whole->name, ".linear_qkv.") != NULL;
    return QD_OK;
}

bool qd_cut_allows(const qd_cut *cut, uint64_t n_parts) {
    bool fits_groups = cut->n_groups % n_parts == 0 || (cut->shares_groups && n_parts % cut->n_groups == 0);
    return fits_groups && cut->length % n_parts == 0 && cut->n_heads % n_parts == 0;
}

bool qd_has_vocabulary_rows(const char *name) {
    bool is_bias;
    const module_rule *rule = find_rule(name, &is_bias);
    return rule && rule->rows == VOCABULARY;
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
    if (a->checksums && b->checksums && memcmp(&a->slice, &b->slice, sizeof a->slice) == 0) {
        for (uint64_t i = 0; i < qd_tensor_slices(a); i++)
            if (a->checksums[i].source != b->checksums[i].source) return QD_COPIES_DIFFERENT;
        return QD_COPIES_EQUAL;
    }
    if (!crc_of(a) || !crc_of(b)) return QD_COPIES_UNKNOWN;
    return crc_of(a)->value == crc_of(b)->value ? QD_COPIES_EQUAL : QD_COPIES_DIFFERENT;
}

qd_status qd_join_parts(qd_model *model, const char *name, const qd_tensor *const *parts, size_t n_parts,
                        qd_split split) {
    if (split == QD_SPLIT_COPIES) return qd_add_renamed(model, name, parts[0]);
    size_t axis = split == QD_SPLIT_COLUMNS, n_pieces = qd_split_pieces(split);
    uint64_t length = parts[0]->shape[axis] / n_pieces;
    qd_array *pieces, whole;
    QD_NEW(&model->arena, pieces, n_pieces * n_parts);
    bool is_mixed = false;
    for (size_t i = 0; i < n_pieces * n_parts; i++) {
        QD_TRY(qd_expr_values(&model->arena, parts[i % n_parts], &whole));
        QD_TRY(qd_expr_slice(&model->arena, &whole, axis, i / n_parts * length, length, &pieces[i]));
        is_mixed |= pieces[i].dtype != pieces->dtype;
    }
    /* An archive may have quantized only some of the parts. */
    for (size_t i = 0; is_mixed && i < n_pieces * n_parts; i++)
        QD_TRY(qd_expr_map(&model->arena, &pieces[i], (qd_map){.scale = 1}, QD_F32, &pieces[i]));
    for (size_t i = 0; i < n_parts; i++)
        if (parts[i]->checksums) QD_APPEND(model->replaced, *parts[i]);
    QD_TRY(qd_expr_concat(&model->arena, pieces, n_pieces * n_parts, axis, &whole));
    qd_tensor joined;
    QD_TRY(qd_tensor_of_values(&model->arena, parts[0], &whole, &joined));
    return qd_add_renamed(model, name, &joined);
}

qd_status qd_add_part(qd_model *model, const char *name, const qd_tensor *whole, qd_split split,
                      uint64_t index, uint64_t n_parts) {
    size_t axis = split == QD_SPLIT_COLUMNS, n_pieces = qd_split_pieces(split);
    qd_array values, pieces[3];
    qd_tensor part;
    QD_TRY(qd_expr_values(&model->arena, whole, &values));
    if (split != QD_SPLIT_COPIES && n_parts > 1) {
        uint64_t length = whole->shape[axis] / n_pieces / n_parts;
        for (size_t i = 0; i < n_pieces; i++)
            QD_TRY(qd_expr_slice(&model->arena, &values, axis, (i * n_parts + index) * length, length,
                                 &pieces[i]));
        QD_TRY(qd_expr_concat(&model->arena, pieces, n_pieces, axis, &values));
    }
    QD_TRY(qd_tensor_of_values(&model->arena, whole, &values, &part));
    /* A part that is all padding would stay F32, while the computed ones are rounded. */
    if (qd_is_computed(whole) && !qd_is_computed(&part)) {
        QD_TRY(qd_expr_map(&model->arena, &values, (qd_map){.scale = 1}, whole->dtype, &values));
        QD_TRY(qd_tensor_of_values(&model->arena, whole, &values, &part));
    }
    return qd_add_renamed(model, name, &part);
}
