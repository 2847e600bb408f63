/* The names that most families share, in Hugging Face's dialect and in GGUF's. */
#include "family.h"

#include "arithmetic.h"
#include "text.h"

#include <fnmatch.h>

static const qd_tensor_row hf_tensors[] = {
    {.pattern = "model.embed_tokens", .role = QD_ROLE_EMBEDDING},
    {.pattern = "model.norm", .role = QD_ROLE_FINAL_NORM},
    {.pattern = "lm_head", .role = QD_ROLE_HEAD},
    {.pattern = QD_HF_LAYER "input_layernorm", .role = QD_ROLE_ATTENTION_NORM},
    {.pattern = QD_HF_LAYER "self_attn.q_proj", .role = QD_ROLE_Q},
    {.pattern = QD_HF_LAYER "self_attn.k_proj", .role = QD_ROLE_K},
    {.pattern = QD_HF_LAYER "self_attn.v_proj", .role = QD_ROLE_V},
    {.pattern = QD_HF_LAYER "self_attn.o_proj", .role = QD_ROLE_ATTENTION_OUTPUT},
    {.pattern = QD_HF_LAYER "self_attn.q_norm", .role = QD_ROLE_Q_NORM},
    {.pattern = QD_HF_LAYER "self_attn.k_norm", .role = QD_ROLE_K_NORM},
    {.pattern = QD_HF_LAYER "post_attention_layernorm", .role = QD_ROLE_FFN_NORM},
    {.pattern = QD_HF_LAYER "mlp.gate_proj", .role = QD_ROLE_GATE},
    {.pattern = QD_HF_LAYER "mlp.up_proj", .role = QD_ROLE_UP},
    {.pattern = QD_HF_LAYER "mlp.down_proj", .role = QD_ROLE_DOWN},
    {.pattern = QD_HF_LAYER "mlp.gate", .role = QD_ROLE_ROUTER},
    {.pattern = QD_HF_LAYER "mlp.experts.{E}.gate_proj", .role = QD_ROLE_EXPERT_GATE},
    {.pattern = QD_HF_LAYER "mlp.experts.{E}.up_proj", .role = QD_ROLE_EXPERT_UP},
    {.pattern = QD_HF_LAYER "mlp.experts.{E}.down_proj", .role = QD_ROLE_EXPERT_DOWN},
    {.pattern = QD_HF_LAYER "mlp.shared_expert_gate", .role = QD_ROLE_SHARED_ROUTER},
    {.pattern = QD_HF_LAYER "mlp.shared_expert.gate_proj", .role = QD_ROLE_SHARED_GATE},
    {.pattern = QD_HF_LAYER "mlp.shared_expert.up_proj", .role = QD_ROLE_SHARED_UP},
    {.pattern = QD_HF_LAYER "mlp.shared_expert.down_proj", .role = QD_ROLE_SHARED_DOWN},
    {.pattern = QD_HF_LAYER "mlp.gate.e_score_correction_bias", .role = QD_ROLE_CHOICE_BIAS, .is_bare = true},
    /* As transformers holds them in memory, whatever the family. */
    {.pattern = QD_HF_LAYER "mlp.experts.gate_up_proj",
     .role = QD_ROLE_EXPERT_GATE,
     .with = {QD_ROLE_EXPERT_UP},
     .is_stacked = true,
     .is_bare = true},
    {.pattern = QD_HF_LAYER "mlp.experts.down_proj",
     .role = QD_ROLE_EXPERT_DOWN,
     .is_stacked = true,
     .is_bare = true},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "num_hidden_layers", .setting = QD_N_LAYERS},
    {.key = "num_attention_heads", .setting = QD_N_HEADS},
    {.key = "num_key_value_heads", .setting = QD_N_KEY_HEADS},
    {.key = "max_position_embeddings", .setting = QD_CONTEXT},
    {.key = "hidden_size", .setting = QD_HIDDEN},
    {.key = "vocab_size", .setting = QD_VOCABULARY},
    {.key = "intermediate_size", .setting = QD_FFN},
    {.key = "head_dim", .setting = QD_HEAD_DIM},
    {.key = "rms_norm_eps", .setting = QD_NORM_EPSILON},
    {.key = "tie_word_embeddings", .setting = QD_IS_TIED},
    {.key = "num_local_experts", .setting = QD_N_EXPERTS, .when = QD_HAS_EXPERTS},
    {.key = "num_experts", .setting = QD_N_EXPERTS, .when = QD_HAS_EXPERTS},
    {.key = "num_experts_per_tok", .setting = QD_N_USED_EXPERTS, .when = QD_HAS_EXPERTS},
    {.key = "moe_intermediate_size", .setting = QD_EXPERT_FFN, .when = QD_HAS_EXPERTS},
    {.key = "shared_expert_intermediate_size", .setting = QD_SHARED_FFN, .when = QD_HAS_SHARED_ROUTER},
    {0},
};

/* Other mixtures have taken these over, so every family reads them. */
const qd_tensor_row qd_mixtral_tensors[] = {
    {.pattern = QD_HF_LAYER "block_sparse_moe.gate", .role = QD_ROLE_ROUTER},
    {.pattern = QD_HF_LAYER "block_sparse_moe.experts.{E}.w1", .role = QD_ROLE_EXPERT_GATE},
    {.pattern = QD_HF_LAYER "block_sparse_moe.experts.{E}.w3", .role = QD_ROLE_EXPERT_UP},
    {.pattern = QD_HF_LAYER "block_sparse_moe.experts.{E}.w2", .role = QD_ROLE_EXPERT_DOWN},
    {0},
};

static const qd_dialect older_hf = {.tensors = qd_mixtral_tensors};

const qd_dialect qd_standard_hf = {
    .base = &older_hf,
    .prefixes = QD_WORDS("model.language_model.", "model.", "language_model.model.", "language_model."),
    .tensors = hf_tensors,
    .settings = hf_settings,
};

static const qd_tensor_row gguf_tensors[] = {
    {.pattern = "token_embd", .role = QD_ROLE_EMBEDDING},
    {.pattern = "output_norm", .role = QD_ROLE_FINAL_NORM},
    {.pattern = "output", .role = QD_ROLE_HEAD},
    {.pattern = "rope_freqs", .role = QD_ROLE_ROPE_FACTORS},
    {.pattern = "rope_factors_short", .role = QD_ROLE_SHORT_ROPE_FACTORS},
    {.pattern = "rope_factors_long", .role = QD_ROLE_LONG_ROPE_FACTORS},
    {.pattern = QD_GGUF_LAYER "attn_norm", .role = QD_ROLE_ATTENTION_NORM},
    {.pattern = QD_GGUF_LAYER "post_attention_norm", .role = QD_ROLE_POST_ATTENTION_NORM},
    {.pattern = QD_GGUF_LAYER "attn_q", .role = QD_ROLE_Q},
    {.pattern = QD_GGUF_LAYER "attn_k", .role = QD_ROLE_K},
    {.pattern = QD_GGUF_LAYER "attn_v", .role = QD_ROLE_V},
    {.pattern = QD_GGUF_LAYER "attn_output", .role = QD_ROLE_ATTENTION_OUTPUT},
    {.pattern = QD_GGUF_LAYER "attn_q_norm", .role = QD_ROLE_Q_NORM},
    {.pattern = QD_GGUF_LAYER "attn_k_norm", .role = QD_ROLE_K_NORM},
    {.pattern = QD_GGUF_LAYER "ffn_norm", .role = QD_ROLE_FFN_NORM},
    {.pattern = QD_GGUF_LAYER "post_ffw_norm", .role = QD_ROLE_POST_FFN_NORM},
    {.pattern = QD_GGUF_LAYER "ffn_gate", .role = QD_ROLE_GATE},
    {.pattern = QD_GGUF_LAYER "ffn_up", .role = QD_ROLE_UP},
    {.pattern = QD_GGUF_LAYER "ffn_down", .role = QD_ROLE_DOWN},
    {.pattern = QD_GGUF_LAYER "ffn_gate_inp", .role = QD_ROLE_ROUTER},
    {.pattern = QD_GGUF_LAYER "exp_probs_b.bias", .role = QD_ROLE_CHOICE_BIAS, .is_bare = true},
    {.pattern = QD_GGUF_LAYER "ffn_gate_exps", .role = QD_ROLE_EXPERT_GATE, .is_stacked = true},
    {.pattern = QD_GGUF_LAYER "ffn_up_exps", .role = QD_ROLE_EXPERT_UP, .is_stacked = true},
    {.pattern = QD_GGUF_LAYER "ffn_down_exps", .role = QD_ROLE_EXPERT_DOWN, .is_stacked = true},
    {.pattern = QD_GGUF_LAYER "ffn_gate_inp_shexp", .role = QD_ROLE_SHARED_ROUTER},
    {.pattern = QD_GGUF_LAYER "ffn_gate_shexp", .role = QD_ROLE_SHARED_GATE},
    {.pattern = QD_GGUF_LAYER "ffn_up_shexp", .role = QD_ROLE_SHARED_UP},
    {.pattern = QD_GGUF_LAYER "ffn_down_shexp", .role = QD_ROLE_SHARED_DOWN},
    {0},
};

/* In a file, a key starts with the architecture's name. */
static const qd_setting_row gguf_settings[] = {
    {.key = "block_count", .setting = QD_N_LAYERS},
    {.key = "context_length", .setting = QD_CONTEXT},
    {.key = "embedding_length", .setting = QD_HIDDEN},
    {.key = "feed_forward_length", .setting = QD_FFN},
    {.key = "vocab_size", .setting = QD_VOCABULARY},
    {.key = "attention.head_count", .setting = QD_N_HEADS},
    {.key = "attention.head_count_kv", .setting = QD_N_KEY_HEADS},
    {.key = "attention.key_length", .setting = QD_HEAD_DIM},
    {.key = "attention.value_length", .setting = QD_HEAD_DIM},
    {.key = "rope.dimension_count", .setting = QD_ROTARY},
    {.key = "expert_count", .setting = QD_N_EXPERTS},
    {.key = "expert_used_count", .setting = QD_N_USED_EXPERTS},
    {.key = "expert_feed_forward_length", .setting = QD_EXPERT_FFN},
    {.key = "expert_shared_feed_forward_length", .setting = QD_SHARED_FFN},
    {.key = "attention.layer_norm_rms_epsilon", .setting = QD_NORM_EPSILON},
    {0},
};

const qd_dialect qd_standard_gguf = {.tensors = gguf_tensors, .settings = gguf_settings};

/* GGUF's other architectures build their names from the same words. The first match counts. */
static const struct {
    const char *glob;
    qd_role role;
} gguf_words[] = {
    {.glob = "*_norm.weight", .role = QD_ROLE_SOME_NORM},
    {.glob = "*ffn_gate_inp.weight", .role = QD_ROLE_ROUTER},
    {.glob = "*ffn_gate_inp*", .role = QD_ROLE_SHARED_ROUTER},
    {.glob = "position_embd.*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "token_types.*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "*.position_embd.*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "*conv*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "*attn_rel_b.*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "*_compressor_ape.*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "*hc_*fn.weight", .role = QD_ROLE_ROUTER}, /* among residual streams */
    {.glob = "*altup*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "*laurel*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "per_layer_token_embd.*", .role = QD_ROLE_EMBEDDING},
    {.glob = "per_layer_model_proj.*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "*time_mix_[wvag][012].*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "*time_mix_first.*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "*time_mix_decay_w[12].*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "*time_mix_lerp_fused.*", .role = QD_ROLE_UNMULTIPLIED},
    {.glob = "*attn_q.weight", .role = QD_ROLE_Q},
    {.glob = "*attn_k.weight", .role = QD_ROLE_K},
    {.glob = "*attn_v.weight", .role = QD_ROLE_V},
    {.glob = "*attn_qkv.weight", .role = QD_ROLE_QKV},
    {.glob = "*attn_kv_b.weight", .role = QD_ROLE_LATENT_KV},
    {.glob = "*attn_output.weight", .role = QD_ROLE_ATTENTION_OUTPUT},
    {.glob = "*ffn_up*", .role = QD_ROLE_UP},
    {.glob = "*ffn_gate*", .role = QD_ROLE_GATE},
    {.glob = "*ffn_down*", .role = QD_ROLE_DOWN},
};

qd_identity qd_standard_identity(const qd_tensor *tensor) {
    const char *name = tensor->alias ? tensor->alias : tensor->name;
    qd_identity identity = tensor->identity;
    if (!identity.is_known || tensor->alias) identity = qd_parse_name(&qd_standard_gguf, name);
    if (!identity.is_known) identity = qd_parse_name(&qd_standard_hf, name);
    if (qd_is_in_stack(tensor)) {
        identity.has_expert = true;
        identity.expert = tensor->identity.expert;
    }
    if (identity.is_known) return identity;
    identity.parameter = qd_ends_with(name, "bias")     ? QD_PARAMETER_BIAS
                         : qd_ends_with(name, "weight") ? QD_PARAMETER_WEIGHT
                                                        : QD_PARAMETER_OTHER;
    static const char *const layers[] = {QD_GGUF_LAYER, "enc." QD_GGUF_LAYER, "dec." QD_GGUF_LAYER,
                                         QD_HF_LAYER, "layers.{L}."};
    for (size_t i = 0; i < QD_COUNT(layers); i++) qd_match_pattern(layers[i], name, &identity);
    for (size_t i = 0; i < QD_COUNT(gguf_words) && !identity.role; i++)
        if (fnmatch(gguf_words[i].glob, name, 0) == 0) identity.role = gguf_words[i].role;
    return identity;
}
