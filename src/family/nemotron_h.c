/* Nemotron-H, Nano and Nemotron 3. A layer is a norm and one of Mamba-2's mixer, attention without a rope, an
 * FFN and a mixture. FFNs and experts have no gate, and the experts may work in a narrower, latent space. */
#include "recurrent.h"

#include "arithmetic.h"
#include "grouped_experts.h"

#include <math.h>
#include <string.h>

enum { LATENT = QD_OWN_COUNT, EXPERT_WIDTH };
enum { TO_LATENT = QD_OWN_ROLE, FROM_LATENT };

#define MIXER QD_BACKBONE_LAYER "mixer."

// clang-format off
static const qd_weight weights[] = {
    {.role = QD_ROLE_GATE},
    {.role = QD_ROLE_EXPERT_GATE},
    {.role = QD_ROLE_SHARED_GATE},
    {.role = QD_ROLE_CHOICE_BIAS, .shape = {QD_N_EXPERTS}, .when = QD_IS_ROUTED},
    {.role = TO_LATENT, .shape = {LATENT, QD_HIDDEN}, .when = QD_IS_ROUTED},
    {.role = QD_ROLE_EXPERT_UP, .shape = {QD_EXPERT_FFN, EXPERT_WIDTH}, .when = QD_IS_ROUTED, .is_per_expert = true},
    {.role = QD_ROLE_EXPERT_DOWN, .shape = {EXPERT_WIDTH, QD_EXPERT_FFN}, .when = QD_IS_ROUTED,
     .is_per_expert = true},
    {.role = FROM_LATENT, .shape = {QD_HIDDEN, LATENT}, .when = QD_IS_ROUTED},
    {0},
};

static const qd_tensor_row hf_tensors[] = {
    {.pattern = MIXER "q_proj", .role = QD_ROLE_Q},
    {.pattern = MIXER "k_proj", .role = QD_ROLE_K},
    {.pattern = MIXER "v_proj", .role = QD_ROLE_V},
    {.pattern = MIXER "o_proj", .role = QD_ROLE_ATTENTION_OUTPUT},
    {.pattern = MIXER "up_proj", .role = QD_ROLE_UP},
    {.pattern = MIXER "down_proj", .role = QD_ROLE_DOWN},
    {.pattern = MIXER "gate", .role = QD_ROLE_ROUTER},
    {.pattern = MIXER "gate.e_score_correction_bias", .role = QD_ROLE_CHOICE_BIAS, .is_bare = true},
    {.pattern = MIXER "fc1_latent_proj", .role = TO_LATENT},
    {.pattern = MIXER "fc2_latent_proj", .role = FROM_LATENT},
    {.pattern = MIXER "experts.{E}.up_proj", .role = QD_ROLE_EXPERT_UP},
    {.pattern = MIXER "experts.{E}.down_proj", .role = QD_ROLE_EXPERT_DOWN},
    {.pattern = MIXER "experts.up_proj", .role = QD_ROLE_EXPERT_UP, .is_stacked = true, .is_bare = true},
    {.pattern = MIXER "experts.down_proj", .role = QD_ROLE_EXPERT_DOWN, .is_stacked = true, .is_bare = true},
    {.pattern = MIXER "shared_experts.up_proj", .role = QD_ROLE_SHARED_UP},
    {.pattern = MIXER "shared_experts.down_proj", .role = QD_ROLE_SHARED_DOWN},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.setting = QD_N_LAYERS},
    {.key = "num_attention_heads", .setting = QD_N_HEADS},
    {.key = "num_key_value_heads", .setting = QD_N_KEY_HEADS},
    {.key = "max_position_embeddings", .setting = QD_CONTEXT},
    {.key = "intermediate_size", .setting = QD_FFN},
    {.key = "head_dim", .setting = QD_HEAD_DIM},
    {.key = "n_routed_experts", .setting = QD_N_EXPERTS},
    {.key = "num_experts_per_tok", .setting = QD_N_USED_EXPERTS},
    {.key = "moe_intermediate_size", .setting = QD_EXPERT_FFN},
    {.key = "moe_shared_expert_intermediate_size", .setting = QD_SHARED_FFN},
    {.key = "moe_latent_size", .setting = LATENT, .is_optional = true},
    {.key = "n_group", .setting = QD_N_EXPERT_GROUPS},
    {.key = "topk_group", .setting = QD_N_USED_GROUPS},
    {.key = "conv_kernel", .setting = QD_CONV_KERNEL},
    {.key = "mamba_d_conv", .setting = QD_CONV_KERNEL},
    {.key = "ssm_state_size", .setting = QD_SSM_STATE},
    {.key = "n_groups", .setting = QD_SSM_GROUPS},
    {.key = "mamba_n_groups", .setting = QD_SSM_GROUPS},
    {.key = "mamba_num_heads", .setting = QD_SSM_HEADS},
    {.key = "mamba_head_dim", .setting = QD_SSM_HEAD_DIM},
    {.key = "routed_scaling_factor", .setting = QD_EXPERT_SCALE},
    {.key = "norm_topk_prob", .setting = QD_NORMALIZES_EXPERTS},
    {.key = "mlp_bias", .setting = QD_HAS_FFN_BIASES},
    {0},
};

/* Without a rope the order of a head's rows is free. Adapters made for llama.cpp expect Llama's. */
static const qd_tensor_row gguf_tensors[] = {
    {.pattern = QD_GGUF_LAYER "attn_q", .role = QD_ROLE_Q, .form = &qd_paired_halves},
    {.pattern = QD_GGUF_LAYER "attn_k", .role = QD_ROLE_K, .form = &qd_paired_halves},
    {.pattern = QD_GGUF_LAYER "ffn_latent_down", .role = TO_LATENT},
    {.pattern = QD_GGUF_LAYER "ffn_latent_up", .role = FROM_LATENT},
    {0},
};

/* llama.cpp tells a layer's kind by the zeros in the two lists. Its builds differ in which epsilon they need. */
static const qd_setting_row gguf_settings[] = {
    {.key = "feed_forward_length", .setting = QD_FFN, .is_per_layer = true},
    {.key = "attention.head_count_kv", .setting = QD_N_KEY_HEADS, .when = QD_ATTENDS, .is_per_layer = true},
    {.key = "attention.layer_norm_epsilon", .setting = QD_NORM_EPSILON},
    {.key = "rope.dimension_count"},
    {.key = "expert_shared_count", .setting = QD_ONE, .when = QD_HAS_EXPERTS},
    {.key = "expert_group_count", .setting = QD_N_EXPERT_GROUPS},
    {.key = "expert_group_used_count", .setting = QD_N_USED_GROUPS},
    {.key = "expert_weights_norm", .setting = QD_NORMALIZES_EXPERTS, .when = QD_HAS_EXPERTS},
    {.key = "expert_weights_scale", .setting = QD_EXPERT_SCALE, .when = QD_HAS_EXPERTS},
    {.key = "moe_latent_size", .setting = LATENT},
    {0},
};
// clang-format on

static const qd_dialect hf = {.base = &qd_backbone_hf, .tensors = hf_tensors, .settings = hf_settings};
static const qd_dialect gguf = {.base = &qd_mamba2_gguf, .tensors = gguf_tensors, .settings = gguf_settings};

static const struct {
    qd_setting_id flag;
    char letter;
    const char *word, *older_word;
} kinds[] = {
    {.flag = QD_IS_RECURRENT, .letter = 'M', .word = "linear_attention", .older_word = "mamba"},
    {.flag = QD_ATTENDS, .letter = '*', .word = "full_attention", .older_word = "attention"},
    {.flag = QD_IS_DENSE, .letter = '-', .word = "mlp", .older_word = "mlp"},
    {.flag = QD_IS_ROUTED, .letter = 'E', .word = "moe", .older_word = "moe"},
};

#define LIST "layers_block_type"
#define PATTERN "hybrid_override_pattern"

/* The pattern counts only without the list. */
static json_object *layers_of(const qd_settings *settings) {
    json_object *list = qd_json_get(settings->config, LIST, json_type_array);
    return list ? list : qd_json_get(settings->config, PATTERN, json_type_string);
}

static qd_setting_id kind_of(const qd_settings *settings, uint32_t index) {
    const char *pattern = qd_json_as_string(layers_of(settings)),
               *word = qd_layer_word(settings, LIST, index);
    for (size_t i = 0; i < QD_COUNT(kinds); i++)
        if (pattern ? pattern[index] == kinds[i].letter
                    : strcmp(word, kinds[i].word) == 0 || strcmp(word, kinds[i].older_word) == 0)
            return kinds[i].flag;
    return QD_NO_SETTING;
}

static void describe_layer(qd_settings *layer, uint32_t index) {
    double *values = layer->values;
    for (size_t i = 0; i < QD_COUNT(kinds); i++)
        values[kinds[i].flag] = kind_of(layer, index) == kinds[i].flag;
    if (!qd_has(layer, QD_IS_DENSE)) values[QD_FFN] = qd_has(layer, QD_IS_ROUTED) ? values[QD_EXPERT_FFN] : 0;
}

static qd_status derive(qd_settings *settings) {
    double *values = settings->values;
    const char *pattern = qd_json_as_string(layers_of(settings));
    size_t n_layers = pattern ? strlen(pattern) : qd_json_length(layers_of(settings));
    if (n_layers == 0) return qd_fail("it has neither " LIST " nor " PATTERN "; add the model's");
    for (uint32_t i = 0; i < n_layers; i++) {
        if (!kind_of(settings, i))
            return qd_fail("%s has an unknown kind for layer %u; mend it", pattern ? PATTERN : LIST, i);
        if (kind_of(settings, i) == QD_IS_ROUTED) values[QD_HAS_EXPERTS] = true;
    }
    values[QD_N_LAYERS] = (double)n_layers;
    values[QD_ROTARY] = values[QD_HEAD_DIM] - fmod(values[QD_HEAD_DIM], 2);
    values[EXPERT_WIDTH] = values[qd_has(settings, LATENT) ? LATENT : QD_HIDDEN];
    QD_TRY(qd_derive_mamba2(settings));
    if (qd_has(settings, QD_HAS_EXPERTS)) return qd_derive_groups(settings);
    /* A dense model's config has the defaults of a mixture. */
    for (qd_setting_id id = QD_N_EXPERTS; id <= QD_N_USED_GROUPS; id++) values[id] = 0;
    return QD_OK;
}

static qd_status recall(qd_settings *settings, const json_object *entries) {
    qd_text pattern = {0};
    for (uint32_t i = 0; i < qd_count_of(settings, QD_N_LAYERS); i++) {
        if (qd_layer_entry(entries, "feed_forward_length", i) != 0)
            qd_text_add(&pattern, qd_has(settings, QD_N_EXPERTS) ? "E" : "-");
        else
            qd_text_add(&pattern, qd_layer_entry(entries, "attention.head_count_kv", i) != 0 ? "*" : "M");
    }
    qd_status status = qd_text_status(&pattern);
    if (status == QD_OK) status = qd_suggest(settings, PATTERN, "\"%s\"", pattern.data ? pattern.data : "");
    qd_text_free(&pattern);
    QD_TRY(status);
    qd_recall_mamba2(settings);
    /* The release's own code, which vLLM follows, needs the count beside the pattern. */
    return qd_suggest(settings, "num_hidden_layers", "%.0f", settings->values[QD_N_LAYERS]);
}

static const char *find_misfit(const qd_settings *settings) {
    if (qd_has(settings, QD_HAS_EXPERTS) && !qd_has_period(settings, QD_IS_DENSE, 1))
        return "both mlp and moe among the layers";
    if (qd_has(settings, QD_HAS_EXPERTS) && qd_has(settings, QD_HAS_FFN_BIASES))
        return "mlp_bias in a mixture";
    return qd_find_hybrid_misfit(settings) ? qd_find_hybrid_misfit(settings)
                                           : qd_find_mamba2_misfit(settings);
}

static const char *find_dense_misfit(const qd_settings *settings) {
    return qd_has(settings, QD_HAS_EXPERTS) ? "experts" : find_misfit(settings);
}

static const char *const squared_relu[] = {"relu2", NULL};

static const qd_architecture dense = {
    .name = "nemotron_h",
    .dialect = &gguf,
    .activations = squared_relu,
    .find_misfit = find_dense_misfit,
};

static const qd_architecture mixture = {
    .name = "nemotron_h_moe",
    .dialect = &gguf,
    .activations = squared_relu,
    .has_dense_layers_anywhere = true, /* find_misfit words that refusal */
    .find_misfit = find_misfit,
};

// clang-format off
const qd_family qd_family_nemotron_h = {
    .model_type = "nemotron_h",
    .model_class = "NemotronHForCausalLM",
    .base_class = "NemotronHModel",
    .is_released_with_code = true,
    .weights = {weights, qd_mamba2_weights},
    .values = {[QD_HAS_NO_ROPE] = true},
    .hf = &hf,
    .defaults = QD_JSON({
        "vocab_size": 131072, "max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128,
        "intermediate_size": 21504, "layer_norm_epsilon": 1e-5, "ssm_state_size": 128, "mamba_num_heads": 128,
        "mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4, "n_routed_experts": 8, "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688, "routed_scaling_factor": 1.0,
        "n_group": 1, "topk_group": 1, "norm_topk_prob": true}),
    .activation_key = "mlp_hidden_act",
    .derive = derive,
    .describe_layer = describe_layer,
    .gguf = &dense,
    .gguf_fallback = &mixture,
    .recall = recall,
    .demands = QD_JSON({"use_bias": false, "use_conv_bias": true, "mamba_conv_bias": true,
                        "mamba_hidden_act": ["silu", "swish"]}),
    .limits = "not both mlp and moe layers; no time_step_limit",
};
// clang-format on
