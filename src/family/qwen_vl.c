/* The language models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3 with a rope in sections. A token
 * has a time, a height and a width, which are equal in a text, and each pair of a head's rows turns with one
 * of them. */
#include "formula.h"

extern const qd_family qd_family_qwen2, qd_family_qwen3, qd_family_qwen3_moe;

enum { N_DEEPSTACK_LAYERS = QD_OWN_COUNT }; /* to whose outputs the tower adds features */

// clang-format off
static const qd_dialect gguf = {
    .base = &qd_standard_gguf,
    .settings = (const qd_setting_row[]){
        {.key = "rope.dimension_sections", .setting = QD_ROPE_SECTIONS, .n_listed = 4},
        {.key = "n_deepstack_layers", .setting = N_DEEPSTACK_LAYERS},
        {0}},
};

/* The released experts have their inputs first. Where both fit, transformers takes its own layout. */
static const qd_tensor_row moe_tensors[] = {
    {.pattern = QD_HF_LAYER "mlp.experts.gate_up_proj", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP},
     .is_stacked = true, .is_bare = true},
    {.pattern = QD_HF_LAYER "mlp.experts.gate_up_proj", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP},
     .form = &qd_transposed, .is_stacked = true, .is_bare = true},
    {.pattern = QD_HF_LAYER "mlp.experts.down_proj", .role = QD_ROLE_EXPERT_DOWN, .is_stacked = true,
     .is_bare = true},
    {.pattern = QD_HF_LAYER "mlp.experts.down_proj", .role = QD_ROLE_EXPERT_DOWN, .form = &qd_transposed,
     .is_stacked = true, .is_bare = true},
    {0},
};
// clang-format on

static const qd_dialect moe_hf = {.base = &qd_standard_hf, .tensors = moe_tensors};

/* transformers 4 saved the tie in text_config, and transformers 5 still heeds that here. */
static qd_status derive_qwen2(qd_settings *settings) {
    json_object *inner = qd_json_get(settings->config, "text_config", json_type_object);
    if (qd_json_get_flag(inner, "tie_word_embeddings", false)) settings->values[QD_IS_TIED] = true;
    return QD_OK;
}

static qd_status derive_qwen3(qd_settings *settings) {
    json_object *tower = qd_json_get(settings->config, "vision_config", json_type_object);
    json_object *layers = qd_json_get(tower, "deepstack_visual_indexes", json_type_array);
    settings->values[N_DEEPSTACK_LAYERS] = layers ? (double)qd_json_length(layers) : tower ? 3 : 0;
    return QD_OK;
}

/* This architecture never reads its epsilon. The released 1e-6 moves the norm of an embedding with values
 * around 0.02 by 0.13%, less than BF16 does. For a text, qwen2 computes the same with any epsilon. */
static const char *find_qwen2_misfit(const qd_settings *settings) {
    return settings->values[QD_NORM_EPSILON] < 1.01e-6 ? NULL : "an rms_norm_eps above 1e-6";
}

static const qd_architecture qwen2vl = {
    .name = "qwen2vl",
    .dialect = &gguf,
    .activations = qd_silu,
    .needs_square_queries = true,
    .find_misfit = find_qwen2_misfit,
};

static const qd_architecture qwen3vl = {.name = "qwen3vl", .dialect = &gguf, .activations = qd_silu};
static const qd_architecture qwen3vlmoe = {.name = "qwen3vlmoe", .dialect = &gguf, .activations = qd_silu};

static const qd_decoder moe_decoder = {.formula = {.experts = {.normalizes = true}},
                                       .settings = qd_attention_biases};

// clang-format off
const qd_family qd_family_qwen2_5_vl = {
    .model_type = "qwen2_5_vl_text",
    .synonyms = QD_WORDS("qwen2_vl_text"),
    .wrappers = QD_WORDS("qwen2_5_vl", "qwen2_vl"),
    .model_class = "Qwen2_5_VLForConditionalGeneration",
    .base_class = "Qwen2_5_VLTextModel",
    .values = {[QD_HAS_QKV_BIASES] = true, [QD_ROPE_SECTIONS] = 16, 24, 24},
    .hf = &qd_standard_hf,
    .defaults = QD_JSON({"vocab_size": 152064, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
                         "max_window_layers": 80}),
    .derive = derive_qwen2,
    .decoder = &qd_plain_decoder,
    .gguf = &qwen2vl,
    .gguf_fallback = &qd_architecture_qwen2,
    .text_family = &qd_family_qwen2,
    .limits = "llama.cpp takes rms_norm_eps for 0 there, so above 1e-6 the file is a qwen2, for text alone",
};

const qd_family qd_family_qwen3_vl = {
    .model_type = "qwen3_vl_text",
    .wrappers = QD_WORDS("qwen3_vl"),
    .model_class = "Qwen3VLForConditionalGeneration",
    .base_class = "Qwen3VLTextModel",
    .values = {[QD_HAS_QK_NORMS] = true, [QD_INTERLEAVES_SECTIONS] = true},
    .hf = &qd_standard_hf,
    .defaults = QD_JSON({"num_key_value_heads": 32, "head_dim": 128, "rope_theta": 5e5,
                         "max_position_embeddings": 128000}),
    .fixed = QD_JSON({"use_sliding_window": false}),
    .derive = derive_qwen3,
    .decoder = &qd_biased_decoder,
    .gguf = &qwen3vl,
    .text_family = &qd_family_qwen3,
    .demands = QD_JSON({"attention_bias": false}),
};

const qd_family qd_family_qwen3_vl_moe = {
    .model_type = "qwen3_vl_moe_text",
    .wrappers = QD_WORDS("qwen3_vl_moe"),
    .model_class = "Qwen3VLMoeForConditionalGeneration",
    .base_class = "Qwen3VLMoeTextModel",
    .values = {[QD_HAS_QK_NORMS] = true, [QD_INTERLEAVES_SECTIONS] = true, [QD_HAS_EXPERTS] = true},
    .hf = &moe_hf,
    .defaults = QD_JSON({"num_key_value_heads": 16, "num_experts_per_tok": 4, "rope_theta": 5e5,
                         "max_position_embeddings": 128000}),
    .fixed = QD_JSON({"use_sliding_window": false}),
    .derive = derive_qwen3,
    .decoder = &moe_decoder,
    .gguf = &qwen3vlmoe,
    .text_family = &qd_family_qwen3_moe,
    .demands = QD_JSON({"attention_bias": false}),
};
// clang-format on
