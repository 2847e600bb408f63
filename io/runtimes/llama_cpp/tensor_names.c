#include "tensor_names.h"

#include "arithmetic.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DIGITS = 6 };

/* The last spelling of an expert's weight is that of all experts in one tensor. */
const qd_tensor_kind qd_tensor_kinds[] = {
    {"token_embd.weight", {"embed_tokens.weight"}, QD_HAS_BASICS, {QD_VOCABULARY, QD_HIDDEN}},
    {"output_norm.weight", {"norm.weight"}, QD_HAS_BASICS, {QD_HIDDEN}},
    {"output.weight", {"lm_head.weight"}, QD_HAS_HEAD, {QD_VOCABULARY, QD_HIDDEN}},
    {"attn_norm.weight", {"input_layernorm.weight"}, QD_HAS_BASICS, {QD_HIDDEN}},
    {"ffn_norm.weight", {"post_attention_layernorm.weight"}, QD_HAS_BASICS, {QD_HIDDEN}},
    {"attn_q.weight", {"self_attn.q_proj.weight"}, QD_HAS_BASICS, {QD_QUERIES, QD_HIDDEN}, true},
    {"attn_k.weight", {"self_attn.k_proj.weight"}, QD_HAS_BASICS, {QD_KEYS, QD_HIDDEN}, true},
    {"attn_v.weight", {"self_attn.v_proj.weight"}, QD_HAS_BASICS, {QD_KEYS, QD_HIDDEN}},
    {"attn_output.weight", {"self_attn.o_proj.weight"}, QD_HAS_BASICS, {QD_HIDDEN, QD_QUERIES}},
    {"attn_q.bias", {"self_attn.q_proj.bias"}, QD_HAS_QKV_BIASES, {QD_QUERIES}, true},
    {"attn_k.bias", {"self_attn.k_proj.bias"}, QD_HAS_QKV_BIASES, {QD_KEYS}, true},
    {"attn_v.bias", {"self_attn.v_proj.bias"}, QD_HAS_QKV_BIASES, {QD_KEYS}},
    {"attn_output.bias", {"self_attn.o_proj.bias"}, QD_HAS_OUTPUT_BIAS, {QD_HIDDEN}},
    {"attn_q_norm.weight", {"self_attn.q_norm.weight"}, QD_HAS_QK_NORMS, {QD_HEAD}},
    {"attn_k_norm.weight", {"self_attn.k_norm.weight"}, QD_HAS_QK_NORMS, {QD_HEAD}},
    {"ffn_gate.weight", {"mlp.gate_proj.weight"}, QD_HAS_DENSE_FFN, {QD_FFN, QD_HIDDEN}},
    {"ffn_up.weight", {"mlp.up_proj.weight"}, QD_HAS_DENSE_FFN, {QD_FFN, QD_HIDDEN}},
    {"ffn_down.weight", {"mlp.down_proj.weight"}, QD_HAS_DENSE_FFN, {QD_HIDDEN, QD_FFN}},
    {"ffn_gate.bias", {"mlp.gate_proj.bias"}, QD_HAS_FFN_BIASES, {QD_FFN}},
    {"ffn_up.bias", {"mlp.up_proj.bias"}, QD_HAS_FFN_BIASES, {QD_FFN}},
    {"ffn_down.bias", {"mlp.down_proj.bias"}, QD_HAS_FFN_BIASES, {QD_HIDDEN}},
    {"ffn_gate_inp.weight",
     {"mlp.gate.weight", "block_sparse_moe.gate.weight"},
     QD_HAS_EXPERTS,
     {QD_EXPERTS, QD_HIDDEN}},
    {"ffn_gate_exps.weight",
     {"mlp.experts.#.gate_proj.weight", "block_sparse_moe.experts.#.w1.weight"},
     QD_HAS_EXPERTS,
     {QD_EXPERT_FFN, QD_HIDDEN}},
    {"ffn_up_exps.weight",
     {"mlp.experts.#.up_proj.weight", "block_sparse_moe.experts.#.w3.weight"},
     QD_HAS_EXPERTS,
     {QD_EXPERT_FFN, QD_HIDDEN}},
    {"ffn_down_exps.weight",
     {"mlp.experts.#.down_proj.weight", "block_sparse_moe.experts.#.w2.weight", "mlp.experts.down_proj"},
     QD_HAS_EXPERTS,
     {QD_HIDDEN, QD_EXPERT_FFN}},
    {"ffn_gate_inp_shexp.weight",
     {"mlp.shared_expert_gate.weight"},
     QD_HAS_SHARED_EXPERT,
     {QD_ONE, QD_HIDDEN}},
    {"ffn_gate_shexp.weight",
     {"mlp.shared_expert.gate_proj.weight"},
     QD_HAS_SHARED_EXPERT,
     {QD_SHARED_FFN, QD_HIDDEN}},
    {"ffn_up_shexp.weight",
     {"mlp.shared_expert.up_proj.weight"},
     QD_HAS_SHARED_EXPERT,
     {QD_SHARED_FFN, QD_HIDDEN}},
    {"ffn_down_shexp.weight",
     {"mlp.shared_expert.down_proj.weight"},
     QD_HAS_SHARED_EXPERT,
     {QD_HIDDEN, QD_SHARED_FFN}},
    {0},
};

/* Returns what follows the match at the name's start, or NULL. */
static const char *match(const char *pattern, const char *name, uint32_t *number) {
    for (; *pattern; pattern++) {
        size_t n = *pattern == '#' ? strspn(name, "0123456789") : *pattern == *name;
        if (n == 0 || n > MAX_DIGITS) return NULL;
        if (*pattern == '#') *number = (uint32_t)strtoul(name, NULL, 10);
        name += n;
    }
    return name;
}

qd_gguf_name qd_gguf_name_of_kind(const qd_tensor_kind *kind, uint32_t layer) {
    qd_gguf_name name = {kind, layer};
    if (kind < qd_tensor_kinds + QD_N_OUTER_KINDS)
        snprintf(name.text, sizeof name.text, "%s", kind->gguf);
    else
        snprintf(name.text, sizeof name.text, "blk.%" PRIu32 ".%s", layer, kind->gguf);
    return name;
}

qd_gguf_name qd_gguf_name_for(const char *name) {
    qd_gguf_name found = {0};
    const char *bare = name + (qd_starts_with(name, "model.") ? strlen("model.") : 0);
    const char *in_layer = match("layers.#.", bare, &found.layer);
    for (const qd_tensor_kind *kind = qd_tensor_kinds; kind->gguf; kind++) {
        if ((in_layer != NULL) == (kind < qd_tensor_kinds + QD_N_OUTER_KINDS)) continue;
        for (size_t i = 0; i < QD_COUNT(kind->hf) && kind->hf[i]; i++) {
            uint32_t expert = UINT32_MAX;
            const char *rest = match(kind->hf[i], in_layer ? in_layer : bare, &expert);
            if (!rest || *rest) continue;
            found = qd_gguf_name_of_kind(kind, found.layer);
            found.expert = expert + 1;
            return found;
        }
    }
    match("blk.#.", name, &found.layer);
    snprintf(found.text, sizeof found.text, "%s", name);
    return found;
}

const char *qd_gguf_reason_for_floats(const char *name, const qd_tensor *tensor) {
    static const char *const unmultiplied[] = {"position_embd.*",
                                               "token_types.*",
                                               "*.position_embd.*",
                                               "*conv*",
                                               "*attn_rel_b.*",
                                               "*altup*",
                                               "*laurel*",
                                               "per_layer_model_proj.*",
                                               "*time_mix_[wvag][012].*",
                                               "*time_mix_first.*",
                                               "*time_mix_decay_w[12].*",
                                               "*time_mix_lerp_fused.*",
                                               NULL};
    if (qd_ends_with(name, "bias")) return "bias";
    if (qd_ends_with(name, "_norm.weight")) return "norm";
    if (strstr(name, "ffn_gate_inp")) return "router";
    bool is_matrix = tensor->n_dims >= 2 && qd_tensor_elements(tensor) > tensor->shape[tensor->n_dims - 1];
    if (!is_matrix) return "not a matrix";
    return qd_ends_with(name, "weight") && !qd_matches_any(name, unmultiplied) ? NULL
                                                                               : "not a product's matrix";
}
