/* Qwen3-Next and Qwen3.5. Most layers are gated delta nets, and the others attend, with a gate beside each
 * head's queries. Norms add 1 to what they learned, but for the delta net's own. */
#include "recurrent.h"

#include <string.h>

enum { GATED_QUERIES = QD_OWN_COUNT, TWO_PER_HEAD, INTERVAL };
enum { QKV = QD_OWN_ROLE, OUTPUT_GATE, BETA, ALPHA, BETA_ALPHA };

#define DELTA_NET QD_HF_LAYER "linear_attn."

// clang-format off
static const qd_weight weights[] = {
    {.role = QD_ROLE_Q, .shape = {GATED_QUERIES, QD_HIDDEN}, .when = QD_ATTENDS},
    {.role = QD_ROLE_SSM_CONV, .shape = {QD_SSM_CHANNELS, QD_ONE, QD_CONV_KERNEL}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_SSM_STEP_BIAS, .shape = {QD_SSM_HEADS}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_SSM_DECAY, .shape = {QD_SSM_HEADS}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_SSM_NORM, .shape = {QD_SSM_HEAD_DIM}, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_SSM_OUT, .shape = {QD_HIDDEN, QD_SSM_INNER}, .when = QD_IS_RECURRENT},
    {0},
};

static const qd_weight joined_inputs[] = {
    {.role = QD_ROLE_SSM_IN, .shape = {QD_SSM_INPUTS, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {.role = BETA_ALPHA, .shape = {TWO_PER_HEAD, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {0},
};

static const qd_weight split_inputs[] = {
    {.role = QKV, .shape = {QD_SSM_CHANNELS, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {.role = OUTPUT_GATE, .shape = {QD_SSM_INNER, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {.role = BETA, .shape = {QD_SSM_HEADS, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {.role = ALPHA, .shape = {QD_SSM_HEADS, QD_HIDDEN}, .when = QD_IS_RECURRENT},
    {0},
};

static const qd_tensor_row hf_tensors[] = {
    {.pattern = DELTA_NET "in_proj_qkvz", .role = QD_ROLE_SSM_IN},
    {.pattern = DELTA_NET "in_proj_ba", .role = BETA_ALPHA},
    {.pattern = DELTA_NET "in_proj_qkv", .role = QKV},
    {.pattern = DELTA_NET "in_proj_z", .role = OUTPUT_GATE},
    {.pattern = DELTA_NET "in_proj_b", .role = BETA},
    {.pattern = DELTA_NET "in_proj_a", .role = ALPHA},
    {.pattern = DELTA_NET "conv1d", .role = QD_ROLE_SSM_CONV},
    {.pattern = DELTA_NET "dt_bias", .role = QD_ROLE_SSM_STEP_BIAS, .is_bare = true},
    {.pattern = DELTA_NET "A_log", .role = QD_ROLE_SSM_DECAY, .is_bare = true},
    {.pattern = DELTA_NET "norm", .role = QD_ROLE_SSM_NORM},
    {.pattern = DELTA_NET "out_proj", .role = QD_ROLE_SSM_OUT},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "intermediate_size", .setting = QD_FFN, .is_optional = true},
    {.key = "linear_conv_kernel_dim", .setting = QD_CONV_KERNEL},
    {.key = "linear_key_head_dim", .setting = QD_SSM_STATE},
    {.key = "linear_num_key_heads", .setting = QD_SSM_GROUPS},
    {.key = "linear_num_value_heads", .setting = QD_SSM_HEADS},
    {.key = "linear_value_head_dim", .setting = QD_SSM_HEAD_DIM},
    {.key = "full_attention_interval", .setting = INTERVAL},
    {0},
};

static const qd_dialect hf = {.base = &qd_standard_hf, .tensors = hf_tensors, .settings = hf_settings};

static const qd_dialect gguf = {
    .base = &qd_recurrent_gguf,
    .tensors = (const qd_tensor_row[]){
        {.pattern = "output_norm", .role = QD_ROLE_FINAL_NORM, .form = &qd_plus_one},
        {.pattern = QD_GGUF_LAYER "attn_norm", .role = QD_ROLE_ATTENTION_NORM, .form = &qd_plus_one},
        {.pattern = QD_GGUF_LAYER "attn_q_norm", .role = QD_ROLE_Q_NORM, .form = &qd_plus_one},
        {.pattern = QD_GGUF_LAYER "attn_k_norm", .role = QD_ROLE_K_NORM, .form = &qd_plus_one},
        {.pattern = QD_GGUF_LAYER "post_attention_norm", .role = QD_ROLE_FFN_NORM, .form = &qd_plus_one},
        {0}},
    .settings = (const qd_setting_row[]){
        {.key = "full_attention_interval", .setting = INTERVAL},
        {.key = "attention.recurrent_layers", .setting = QD_IS_RECURRENT, .is_per_layer = true},
        {0}},
};
// clang-format on

/* Qwen3-Next keeps together each key head's queries, keys, values and gate. GGUF has all the queries, all the
 * keys and all the values in one tensor, and the gates in another. */
static uint64_t ungroup(const qd_settings *settings, uint64_t i) {
    uint64_t n_groups = qd_count_of(settings, QD_SSM_GROUPS), keys = qd_count_of(settings, QD_SSM_STATE),
             values = qd_count_of(settings, QD_SSM_INNER) / n_groups, start = 0;
    const uint64_t sizes[] = {keys, keys, values, values}, *size = sizes;
    for (; size < sizes + 3 && i >= n_groups * *size; size++) {
        i -= n_groups * *size;
        start += *size;
    }
    return i / *size * 2 * (keys + values) + start + i % *size;
}

static uint64_t ungroup_gates(const qd_settings *settings, uint64_t i) {
    return ungroup(settings, qd_count_of(settings, QD_SSM_CHANNELS) + i);
}

/* In Qwen3.5 the value heads of one key head are neighbours. In its GGUF they cycle through the key heads. */
static uint64_t cycle_heads(const qd_settings *settings, uint64_t i) {
    uint64_t n_groups = qd_count_of(settings, QD_SSM_GROUPS);
    return i % n_groups * (qd_count_of(settings, QD_SSM_HEADS) / n_groups) + i / n_groups;
}

static uint64_t cycle_values(const qd_settings *settings, uint64_t i) {
    uint64_t size = qd_count_of(settings, QD_SSM_HEAD_DIM);
    return cycle_heads(settings, i / size) * size + i % size;
}

static uint64_t cycle_channels(const qd_settings *settings, uint64_t i) {
    uint64_t first = qd_count_of(settings, QD_SSM_CHANNELS) - qd_count_of(settings, QD_SSM_INNER);
    return i < first ? i : first + cycle_values(settings, i - first);
}

static uint64_t cycle_channels_and_gates(const qd_settings *settings, uint64_t i) {
    uint64_t first = qd_count_of(settings, QD_SSM_CHANNELS);
    return i < first ? cycle_channels(settings, i) : first + cycle_values(settings, i - first);
}

static uint64_t cycle_heads_twice(const qd_settings *settings, uint64_t i) {
    uint64_t head = i % qd_count_of(settings, QD_SSM_HEADS);
    return i - head + cycle_heads(settings, head);
}

// clang-format off
static const qd_tensor_row next_tensors[] = {
    {.pattern = QD_GGUF_LAYER "attn_qkv", .role = QD_ROLE_SSM_IN, .form = &(const qd_form){.rows = ungroup},
     .shape = {QD_SSM_CHANNELS, QD_HIDDEN}, .is_continued = true},
    {.pattern = QD_GGUF_LAYER "attn_gate", .role = QD_ROLE_SSM_IN, .form = &(const qd_form){.rows = ungroup_gates},
     .shape = {QD_SSM_INNER, QD_HIDDEN}},
    {.pattern = QD_GGUF_LAYER "ssm_ba", .role = BETA_ALPHA},
    {0},
};

static const qd_form cycled_heads = {.rows = cycle_heads}, cycled_channels = {.rows = cycle_channels};

static const qd_tensor_row qwen35_tensors[] = {
    {.pattern = QD_GGUF_LAYER "attn_qkv", .role = QKV, .form = &cycled_channels},
    {.pattern = QD_GGUF_LAYER "attn_gate", .role = OUTPUT_GATE, .form = &(const qd_form){.rows = cycle_values}},
    {.pattern = QD_GGUF_LAYER "ssm_beta", .role = BETA, .form = &cycled_heads},
    {.pattern = QD_GGUF_LAYER "ssm_alpha", .role = ALPHA, .form = &cycled_heads},
    {.pattern = QD_GGUF_LAYER "ssm_conv1d", .role = QD_ROLE_SSM_CONV, .form = &cycled_channels,
     .shape = {QD_SSM_CHANNELS, QD_CONV_KERNEL}},
    {.pattern = QD_GGUF_LAYER "ssm_dt.bias", .role = QD_ROLE_SSM_STEP_BIAS, .form = &cycled_heads, .is_bare = true},
    {.pattern = QD_GGUF_LAYER "ssm_a", .role = QD_ROLE_SSM_DECAY,
     .form = &(const qd_form){.rows = cycle_heads, .map = QD_NEGATED_EXP}, .is_bare = true},
    {.pattern = QD_GGUF_LAYER "ssm_out", .role = QD_ROLE_SSM_OUT, .form = &(const qd_form){.columns = cycle_values}},
    /* As newer versions of llama.cpp's converter fuse them. */
    {.pattern = QD_GGUF_LAYER "attn_qkv_gate", .role = QKV, .with = {OUTPUT_GATE},
     .form = &(const qd_form){.rows = cycle_channels_and_gates}},
    {.pattern = QD_GGUF_LAYER "ssm_beta_alpha", .role = BETA, .with = {ALPHA},
     .form = &(const qd_form){.rows = cycle_heads_twice}},
    {0},
};
// clang-format on

static const qd_setting_row qwen35_settings[] = {
    {.key = "rope.dimension_sections", .setting = QD_ROPE_SECTIONS, .n_listed = 4}, {0}};
static const qd_dialect next_gguf = {.base = &gguf, .tensors = next_tensors};
static const qd_dialect qwen35_gguf = {.base = &gguf, .tensors = qwen35_tensors, .settings = qwen35_settings};

static bool is_recurrent(const qd_settings *settings, uint32_t index) {
    const char *type = qd_layer_word(settings, "layer_types", index);
    return *type ? strcmp(type, "linear_attention") == 0 : (index + 1) % qd_count_of(settings, INTERVAL) != 0;
}

static void describe_layer(qd_settings *layer, uint32_t index) {
    layer->values[QD_IS_RECURRENT] = is_recurrent(layer, index);
    layer->values[QD_ATTENDS] = !qd_has(layer, QD_IS_RECURRENT);
}

static qd_status derive(qd_settings *settings) {
    double *values = settings->values;
    QD_TRY(qd_count_channels(settings));
    values[QD_SSM_INPUTS] = values[QD_SSM_CHANNELS] + values[QD_SSM_INNER];
    values[GATED_QUERIES] = 2 * values[QD_N_HEADS] * values[QD_HEAD_DIM];
    values[TWO_PER_HEAD] = 2 * values[QD_SSM_HEADS];
    uint32_t first = 0;
    while (first < values[QD_N_LAYERS] && is_recurrent(settings, first)) first++;
    values[INTERVAL] = first + 1;
    return QD_OK;
}

static const char *find_misfit(const qd_settings *settings) {
    if (settings->values[QD_SSM_STATE] != settings->values[QD_SSM_HEAD_DIM])
        return "a linear_value_head_dim other than linear_key_head_dim";
    if (!qd_has_period(settings, QD_IS_RECURRENT, qd_count_of(settings, INTERVAL)))
        return "layer_types in which full attention does not come at a fixed interval";
    return qd_find_delta_net_misfit(settings);
}

static const qd_architecture qwen3next = {
    .name = "qwen3next", .dialect = &next_gguf, .activations = qd_silu, .find_misfit = find_misfit};
static const qd_architecture qwen35 = {
    .name = "qwen35", .dialect = &qwen35_gguf, .activations = qd_silu, .find_misfit = find_misfit};
static const qd_architecture qwen35moe = {
    .name = "qwen35moe", .dialect = &qwen35_gguf, .activations = qd_silu, .find_misfit = find_misfit};

// clang-format off
#define SHARED_VALUES [QD_HAS_QK_NORMS] = true, [QD_TURNS_PART] = true, [QD_HEAD_DIM] = 256, [INTERVAL] = 4, \
    [QD_CONV_KERNEL] = 4, [QD_SSM_STATE] = 128, [QD_SSM_HEAD_DIM] = 128, [QD_SSM_GROUPS] = 16, [QD_SSM_HEADS] = 32

const qd_family qd_family_qwen3_next = {
    .model_type = "qwen3_next",
    .model_class = "Qwen3NextForCausalLM",
    .base_class = "Qwen3NextModel",
    .weights = {weights, joined_inputs},
    .values = {SHARED_VALUES, [QD_HAS_EXPERTS] = true, [QD_HAS_SHARED_ROUTER] = true},
    .hf = &hf,
    .defaults = QD_JSON({"num_key_value_heads": 2, "partial_rotary_factor": 0.25, "num_experts_per_tok": 10}),
    .fixed = QD_JSON({"use_sliding_window": false}),
    .layer_types = QD_WORDS("linear_attention"),
    .derive = derive,
    .describe_layer = describe_layer,
    .gguf = &qwen3next,
    .demands = QD_JSON({"attention_bias": false, "norm_topk_prob": true}),
};

const qd_family qd_family_qwen3_5 = {
    .model_type = "qwen3_5_text",
    .wrappers = QD_WORDS("qwen3_5"),
    .model_class = "Qwen3_5ForCausalLM",
    .base_class = "Qwen3_5TextModel",
    .weights = {weights, split_inputs},
    .values = {SHARED_VALUES, [QD_INTERLEAVES_SECTIONS] = true},
    .hf = &hf,
    .defaults = QD_JSON({"num_key_value_heads": 4, "partial_rotary_factor": 0.25, "intermediate_size": 12288}),
    .fixed = QD_JSON({"use_sliding_window": false}),
    .layer_types = QD_WORDS("linear_attention"),
    .derive = derive,
    .describe_layer = describe_layer,
    .gguf = &qwen35,
    .demands = QD_JSON({"attention_bias": false}),
};

const qd_family qd_family_qwen3_5_moe = {
    .model_type = "qwen3_5_moe_text",
    .wrappers = QD_WORDS("qwen3_5_moe"),
    .model_class = "Qwen3_5MoeForCausalLM",
    .base_class = "Qwen3_5MoeTextModel",
    .weights = {weights, split_inputs},
    .values = {SHARED_VALUES, [QD_INTERLEAVES_SECTIONS] = true, [QD_HAS_EXPERTS] = true,
               [QD_HAS_SHARED_ROUTER] = true},
    .hf = &hf,
    .defaults = QD_JSON({"num_key_value_heads": 2, "partial_rotary_factor": 0.25, "num_experts_per_tok": 8}),
    .fixed = QD_JSON({"use_sliding_window": false, "mlp_only_layers": null, "decoder_sparse_step": 1}),
    .layer_types = QD_WORDS("linear_attention"),
    .derive = derive,
    .describe_layer = describe_layer,
    .gguf = &qwen35moe,
    .demands = QD_JSON({"attention_bias": false}),
};
// clang-format on
