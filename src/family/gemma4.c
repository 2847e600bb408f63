/* Gemma 4's norms multiply by their plain weight. Its layers differ:
 *
 * - Those that do not slide have wider heads, and may have fewer for keys, which then serve as values too.
 * - The last ones may take the keys and values of an earlier layer, and have an FFN of twice the width.
 * - The small models mix a second embedding of the token into each layer.
 * - The mixture has experts beside the FFN of each layer, not in its place.
 *
 * The model's QD_HEAD_DIM is the wider one, as in GGUF. */
#include "gemma.h"

#include <stdlib.h>

enum {
    LAYER_SCALE = QD_OWN_ROLE,
    INPUTS_EMBEDDING,
    INPUTS_PROJECTION,
    INPUTS_NORM,
    INPUT_GATE,
    INPUT_PROJECTION,
    POST_INPUT_NORM,
    ROUTER_SCALE,
    EXPERT_SCALES,
    EXPERTS_NORM,
    POST_EXPERTS_NORM,
    POST_DENSE_NORM
};

/* INPUT is the width of a layer's own embedding, and INPUTS that of all layers'. */
enum {
    SLIDING_HEAD_DIM = QD_OWN_COUNT,
    N_FULL_KEY_HEADS,
    N_SHARING_LAYERS,
    INPUT,
    INPUTS,
    INPUTS_VOCABULARY
};
enum { KEYS_ARE_VALUES = QD_OWN_FLAG, DOUBLES_FFN, SHARES_KEYS, LACKS_VALUES };
enum { WINDOW_PERIOD = 6 };

// clang-format off
static const qd_weight weights[] = {
    {.role = QD_ROLE_K, .when = SHARES_KEYS},
    {.role = QD_ROLE_K_NORM, .when = SHARES_KEYS},
    {.role = QD_ROLE_V, .when = LACKS_VALUES},
    {.role = LAYER_SCALE, .shape = {QD_ONE}},
    {.role = INPUTS_EMBEDDING, .shape = {INPUTS_VOCABULARY, INPUTS}, .is_outside_layers = true},
    {.role = INPUTS_PROJECTION, .shape = {INPUTS, QD_HIDDEN}, .is_outside_layers = true},
    {.role = INPUTS_NORM, .shape = {INPUT}, .is_outside_layers = true},
    {.role = INPUT_GATE, .shape = {INPUT, QD_HIDDEN}},
    {.role = INPUT_PROJECTION, .shape = {QD_HIDDEN, INPUT}},
    {.role = POST_INPUT_NORM, .shape = {QD_HIDDEN}, .when = INPUT},
    {.role = ROUTER_SCALE, .shape = {QD_HIDDEN}, .when = QD_IS_ROUTED},
    {.role = EXPERT_SCALES, .shape = {QD_N_EXPERTS}, .when = QD_IS_ROUTED},
    {.role = EXPERTS_NORM, .shape = {QD_HIDDEN}, .when = QD_IS_ROUTED},
    {.role = POST_EXPERTS_NORM, .shape = {QD_HIDDEN}, .when = QD_IS_ROUTED},
    {.role = POST_DENSE_NORM, .shape = {QD_HIDDEN}, .when = QD_IS_ROUTED},
    {0},
};

static const qd_tensor_row hf_tensors[] = {
    {.pattern = "model.embed_tokens_per_layer", .role = INPUTS_EMBEDDING},
    {.pattern = "model.per_layer_model_projection", .role = INPUTS_PROJECTION},
    {.pattern = "model.per_layer_projection_norm", .role = INPUTS_NORM},
    {.pattern = QD_HF_LAYER "layer_scalar", .role = LAYER_SCALE, .is_bare = true},
    {.pattern = QD_HF_LAYER "per_layer_input_gate", .role = INPUT_GATE},
    {.pattern = QD_HF_LAYER "per_layer_projection", .role = INPUT_PROJECTION},
    {.pattern = QD_HF_LAYER "post_per_layer_input_norm", .role = POST_INPUT_NORM},
    {.pattern = QD_HF_LAYER "router.proj", .role = QD_ROLE_ROUTER},
    {.pattern = QD_HF_LAYER "router.scale", .role = ROUTER_SCALE, .is_bare = true},
    {.pattern = QD_HF_LAYER "router.per_expert_scale", .role = EXPERT_SCALES, .is_bare = true},
    {.pattern = QD_HF_LAYER "pre_feedforward_layernorm_2", .role = EXPERTS_NORM},
    {.pattern = QD_HF_LAYER "post_feedforward_layernorm_2", .role = POST_EXPERTS_NORM},
    {.pattern = QD_HF_LAYER "post_feedforward_layernorm_1", .role = POST_DENSE_NORM},
    {.pattern = QD_HF_LAYER "experts.gate_up_proj", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP},
     .is_stacked = true, .is_bare = true},
    {.pattern = QD_HF_LAYER "experts.down_proj", .role = QD_ROLE_EXPERT_DOWN, .is_stacked = true, .is_bare = true},
    {.pattern = QD_HF_LAYER "experts.{E}.gate_proj", .role = QD_ROLE_EXPERT_GATE},
    {.pattern = QD_HF_LAYER "experts.{E}.up_proj", .role = QD_ROLE_EXPERT_UP},
    {.pattern = QD_HF_LAYER "experts.{E}.down_proj", .role = QD_ROLE_EXPERT_DOWN},
    {0},
};

static const qd_tensor_row gguf_tensors[] = {
    {.pattern = "per_layer_token_embd", .role = INPUTS_EMBEDDING},
    {.pattern = "per_layer_model_proj", .role = INPUTS_PROJECTION},
    {.pattern = "per_layer_proj_norm", .role = INPUTS_NORM},
    {.pattern = QD_GGUF_LAYER "layer_output_scale", .role = LAYER_SCALE},
    {.pattern = QD_GGUF_LAYER "inp_gate", .role = INPUT_GATE},
    {.pattern = QD_GGUF_LAYER "proj", .role = INPUT_PROJECTION},
    {.pattern = QD_GGUF_LAYER "post_norm", .role = POST_INPUT_NORM},
    {.pattern = QD_GGUF_LAYER "ffn_gate_inp.scale", .role = ROUTER_SCALE, .is_bare = true},
    {.pattern = QD_GGUF_LAYER "ffn_down_exps.scale", .role = EXPERT_SCALES, .is_bare = true},
    {.pattern = QD_GGUF_LAYER "pre_ffw_norm_2", .role = EXPERTS_NORM},
    {.pattern = QD_GGUF_LAYER "post_ffw_norm_2", .role = POST_EXPERTS_NORM},
    {.pattern = QD_GGUF_LAYER "post_ffw_norm_1", .role = POST_DENSE_NORM},
    {.pattern = QD_GGUF_LAYER "ffn_gate_up_exps", .role = QD_ROLE_EXPERT_GATE, .with = {QD_ROLE_EXPERT_UP},
     .is_stacked = true},
    {0},
};
// clang-format on

static const qd_setting_row hf_settings[] = {
    {.key = "sliding_window", .setting = QD_WINDOW},
    {.key = "global_head_dim", .setting = QD_HEAD_DIM},
    {.key = "head_dim", .setting = SLIDING_HEAD_DIM},
    {.key = "num_global_key_value_heads", .setting = N_FULL_KEY_HEADS, .is_optional = true},
    {.key = "num_kv_shared_layers", .setting = N_SHARING_LAYERS, .is_optional = true},
    {.key = "hidden_size_per_layer_input", .setting = INPUT, .is_optional = true},
    {.key = "vocab_size_per_layer_input", .setting = INPUTS_VOCABULARY, .when = INPUT},
    {.key = "num_experts", .setting = QD_N_EXPERTS, .is_optional = true},
    {.key = "top_k_experts", .setting = QD_N_USED_EXPERTS, .when = QD_N_EXPERTS},
    {.key = "moe_intermediate_size", .setting = QD_EXPERT_FFN, .when = QD_N_EXPERTS},
    {.key = "final_logit_softcapping", .setting = QD_LOGIT_CAP, .is_optional = true},
    {.key = "rope_parameters.sliding_attention.rope_theta", .setting = QD_SLIDING_THETA},
    {.key = "enable_moe_block", .setting = QD_HAS_EXPERTS},
    {.key = "attention_k_eq_v", .setting = KEYS_ARE_VALUES},
    {.key = "use_double_wide_mlp", .setting = DOUBLES_FFN},
    {0},
};

/* Without an entry for the cap, llama.cpp would take 30. */
static const qd_setting_row gguf_settings[] = {
    {.key = "feed_forward_length", .setting = QD_FFN, .is_per_layer = true},
    {.key = "embedding_length_per_layer_input", .setting = INPUT, .keeps_zero = true},
    {.key = "attention.head_count_kv", .setting = QD_N_KEY_HEADS, .is_per_layer = true},
    {.key = "attention.key_length_swa", .setting = SLIDING_HEAD_DIM},
    {.key = "attention.value_length_swa", .setting = SLIDING_HEAD_DIM},
    {.key = "attention.shared_kv_layers", .setting = N_SHARING_LAYERS, .keeps_zero = true},
    {.key = "attention.sliding_window", .setting = QD_WINDOW},
    {.key = "attention.sliding_window_pattern", .setting = QD_SLIDES, .is_per_layer = true},
    {.key = "final_logit_softcapping", .setting = QD_LOGIT_CAP, .keeps_zero = true},
    {.key = "rope.dimension_count_swa", .setting = SLIDING_HEAD_DIM},
    {.key = "rope.freq_base_swa", .setting = QD_SLIDING_THETA},
    {0},
};

static const qd_dialect hf = {.base = &qd_gemma_norms_hf, .tensors = hf_tensors, .settings = hf_settings};
static const qd_dialect gguf = {
    .base = &qd_standard_gguf, .tensors = gguf_tensors, .settings = gguf_settings};

static void describe_layer(qd_settings *layer, uint32_t index) {
    double *values = layer->values;
    if (index + 1 == values[QD_N_LAYERS]) values[QD_SLIDES] = false;
    bool slides = qd_has(layer, QD_SLIDES), shares = index + values[N_SHARING_LAYERS] >= values[QD_N_LAYERS];
    if (slides) values[QD_HEAD_DIM] = values[SLIDING_HEAD_DIM];
    if (!slides && qd_has(layer, N_FULL_KEY_HEADS)) values[QD_N_KEY_HEADS] = values[N_FULL_KEY_HEADS];
    if (shares && qd_has(layer, DOUBLES_FFN)) values[QD_FFN] *= 2;
    values[SHARES_KEYS] = shares;
    values[LACKS_VALUES] = shares || (!slides && qd_has(layer, KEYS_ARE_VALUES));
    values[QD_IS_DENSE] = true;
}

static bool slides(const qd_settings *settings, uint64_t index) {
    return qd_settings_of_layer(settings, (uint32_t)index).values[QD_SLIDES] != 0;
}

/* Where per_layer_config is there, it alone gives the heads of the layers that do not slide. It stays in the
 * config, and is refused, if it says more than that. */
static qd_status read_layers_heads(qd_settings *settings) {
    json_object *overrides = qd_json_get(settings->config, "per_layer_config", json_type_object),
                *heads = NULL;
    uint64_t n_layers = qd_count_of(settings, QD_N_LAYERS), n_told = 0;
    struct lh_entry *entry = overrides ? json_object_get_object(overrides)->head : NULL;
    for (; entry; entry = entry->next) {
        uint64_t index = strtoull(lh_entry_k(entry), NULL, 10);
        if (!heads) heads = qd_json_get(overrides, lh_entry_k(entry), json_type_object);
        if (index >= n_layers || slides(settings, index) || !json_object_equal(heads, lh_entry_v(entry)))
            return QD_OK;
        n_told++;
    }
    double *values = settings->values;
    values[QD_HEAD_DIM] = values[SLIDING_HEAD_DIM];
    values[N_FULL_KEY_HEADS] = values[QD_N_KEY_HEADS];
    if (!heads) return QD_OK;
    QD_TRY(qd_read_count(heads, "head_dim", &values[QD_HEAD_DIM]));
    QD_TRY(qd_read_count(heads, "num_key_value_heads", &values[N_FULL_KEY_HEADS]));
    for (uint64_t i = 0; i < n_layers; i++) n_told += slides(settings, i);
    int n_read = json_object_object_get_ex(heads, "head_dim", NULL) +
                 json_object_object_get_ex(heads, "num_key_value_heads", NULL);
    if (n_told == n_layers && n_read == json_object_object_length(heads))
        json_object_object_del(settings->config, "per_layer_config");
    return QD_OK;
}

static qd_status derive(qd_settings *settings) {
    double *values = settings->values;
    values[INPUTS] = values[INPUT] * values[QD_N_LAYERS];
    if (!qd_has(settings, KEYS_ARE_VALUES)) values[N_FULL_KEY_HEADS] = 0;
    if (qd_has(settings, QD_HAS_EXPERTS))
        QD_TRY(qd_read_count(settings->config, "num_experts", &values[QD_N_EXPERTS]));
    else
        values[QD_N_EXPERTS] = values[QD_N_USED_EXPERTS] = values[QD_EXPERT_FFN] = 0;
    return json_object_object_get_ex(settings->config, "per_layer_config", NULL) ? read_layers_heads(settings)
                                                                                 : QD_OK;
}

/* No entry says whether keys are values. In a config without per_layer_config, only then can the numbers of
 * their heads differ. */
static qd_status recall(qd_settings *settings, const json_object *entries) {
    double *values = settings->values;
    uint32_t n_layers = (uint32_t)qd_count_of(settings, QD_N_LAYERS);
    for (uint32_t i = 0; i < n_layers; i++) {
        bool is_sliding = qd_layer_entry(entries, "attention.sliding_window_pattern", i) != 0;
        values[is_sliding ? QD_N_KEY_HEADS : N_FULL_KEY_HEADS] =
            qd_layer_entry(entries, "attention.head_count_kv", i);
        if (qd_layer_entry(entries, "feed_forward_length", i) != values[QD_FFN]) values[DOUBLES_FFN] = true;
    }
    values[KEYS_ARE_VALUES] = values[N_FULL_KEY_HEADS] != values[QD_N_KEY_HEADS];
    values[QD_HAS_EXPERTS] = qd_has(settings, QD_N_EXPERTS);
    return QD_OK;
}

/* llama.cpp shares the keys of the last layer that has any, and for sliding layers those of the one before.
 */
static const char *find_misfit(const qd_settings *settings) {
    double n_own = settings->values[QD_N_LAYERS] - settings->values[N_SHARING_LAYERS];
    if (qd_has(settings, N_SHARING_LAYERS) &&
        (n_own < 2 || slides(settings, (uint64_t)n_own - 1) || !slides(settings, (uint64_t)n_own - 2)))
        return "a num_kv_shared_layers that does not start after a sliding layer and a full one";
    if (qd_has_period(settings, QD_SLIDES, 1)) return "layer_types without sliding_attention";
    if (settings->rope.type != QD_ROPE_PROPORTIONAL)
        return "a rope_type of full_attention other than proportional";
    if (qd_count_of(settings, SLIDING_HEAD_DIM) % 2 != 0) return "an odd head_dim";
    if (qd_has(settings, INPUT) && settings->values[INPUTS_VOCABULARY] != settings->values[QD_VOCABULARY])
        return "a vocab_size_per_layer_input other than vocab_size";
    return NULL;
}

static const qd_architecture gemma4 = {
    .name = "gemma4",
    .dialect = &gguf,
    .activations = qd_tanh_gelu,
    .window_period = WINDOW_PERIOD,
    .windows = QD_LISTED_WINDOWS,
    .takes_rope_factors = true,
    .has_dense_layers_anywhere = true,
    .find_misfit = find_misfit,
};

/* Each type of layer has a slot, in which the last with keys of its own leaves them. */
static qd_status adapt(const qd_settings *layer, uint32_t index, qd_formula *formula) {
    formula->attention.score_scale = 1;
    formula->attention.rotary.n_turned = qd_count_of(layer, QD_HEAD_DIM);
    if (qd_has(layer, N_SHARING_LAYERS))
        formula->handover = (qd_handover){.n_cols = 2 * qd_count_of(layer, QD_KEYS),
                                          .slot = qd_has(layer, QD_SLIDES),
                                          .is_read = qd_has(layer, SHARES_KEYS)};
    return qd_gemma_decoder.adapt(layer, index, formula);
}

// clang-format off
static const qd_decoder decoder = {
    .formula = {
        .layer_scale = LAYER_SCALE,
        .attention = {.norms_values = true},
        .activation = QD_TANH_GELU,
        .experts = {.normalizes = true, .output_scales = EXPERT_SCALES, .router_norm = ROUTER_SCALE,
                    .input_norm = EXPERTS_NORM, .output_norm = POST_EXPERTS_NORM,
                    .dense_output_norm = POST_DENSE_NORM},
        .layer_input = {.table = INPUTS_EMBEDDING, .projection = INPUTS_PROJECTION, .norm = INPUTS_NORM,
                        .gate = INPUT_GATE, .output = INPUT_PROJECTION, .output_norm = POST_INPUT_NORM}},
    .settings = qd_attention_biases,
    .adapt = adapt,
};
// clang-format on

/* The releases hold keys and values for the layers that share another's, too. */
// clang-format off
const qd_family qd_family_gemma4 = {
    .model_type = "gemma4_text",
    .wrappers = QD_WORDS("gemma4"),
    .model_class = "Gemma4ForCausalLM",
    .base_class = "Gemma4TextModel",
    .weights = {weights},
    .left_out = QD_WORDS("*.self_attn.[kv]_proj.weight", "*.self_attn.k_norm.weight", "*embed_vision.*",
                         "*embed_audio.*"),
    .values = {[QD_HAS_POST_NORMS] = true, [QD_HAS_QK_NORMS] = true, [QD_HAS_TWO_ROPES] = true,
               [QD_WINDOW_PERIOD] = WINDOW_PERIOD, [QD_SLIDING_THETA] = 1e4},
    .hf = &hf,
    .decoder = &decoder,
    .gguf = &gemma4,
    .defaults = QD_JSON({"vocab_size": 262144, "vocab_size_per_layer_input": 262144, "num_attention_heads": 8,
                         "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
                         "hidden_size_per_layer_input": 256, "max_position_embeddings": 131072,
                         "sliding_window": 512, "tie_word_embeddings": true, "rope_theta": 1e6,
                         "rope_parameters": {
                             "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
                             "sliding_attention": {"rope_theta": 1e4}}}),
    .fixed = QD_JSON({"use_sliding_window": true, "max_window_layers": 0}),
    .activation_key = "hidden_activation",
    .derive = derive,
    .recall = recall,
    .describe_layer = describe_layer,
    .demands = QD_JSON({"use_bidirectional_attention": [null, "vision", false], "attention_bias": false}),
};
// clang-format on
