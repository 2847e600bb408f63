/* DeepSeek V2 and V3, and Kimi K2, which is a V3. */
#include "latent.h"
#include "megatron.h"

#include <string.h>

/* Where a token may use as many groups as experts, the best experts all lie in the best groups. */
static qd_status derive_v2(qd_settings *settings) {
    double *values = settings->values;
    const char *method = qd_json_get_string(settings->config, "topk_method");
    if (!method || strcmp(method, "greedy") == 0 || values[QD_N_USED_GROUPS] >= values[QD_N_USED_EXPERTS])
        values[QD_N_EXPERT_GROUPS] = 1;
    return qd_derive_latent(settings);
}

/* V2 ranks a group by its best expert, and llama.cpp by its best two. */
static const char *find_v2_misfit(const qd_settings *settings) {
    return settings->values[QD_N_EXPERT_GROUPS] > 1 ? "topk_method group_limited_greedy (with greedy there, "
                                                      "you get a model that chooses some other experts)"
                                                    : qd_find_deepseek2_misfit(settings);
}

static const qd_architecture deepseek2_for_v2 = {
    .name = "deepseek2",
    .dialect = &qd_latent_gguf,
    .activations = qd_silu,
    .log_multiplier = QD_REPLACES_YARN_SCALE,
    .find_misfit = find_v2_misfit,
};

static const qd_decoder v2_decoder = {.formula = {.experts = {.ranks_groups_by_best = true}},
                                      .adapt = qd_adapt_latent};

// clang-format off
const qd_family qd_family_deepseek_v2 = {
    .model_type = "deepseek_v2",
    .model_class = "DeepseekV2ForCausalLM",
    .base_class = "DeepseekV2Model",
    .is_released_with_code = true,
    .weights = {qd_latent_weights},
    .hf = &qd_latent_hf,
    .megatron = &qd_standard_megatron,
    .values = {[QD_HAS_EXPERTS] = true, [QD_GATING] = QD_SOFTMAX},
    .defaults = QD_JSON({
        "max_position_embeddings": 2048, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128, "v_head_dim": 128, "n_shared_experts": 2, "routed_scaling_factor": 1.0}),
    .derive = derive_v2,
    .recall = qd_recall_latent,
    .decoder = &v2_decoder,
    .gguf = &deepseek2_for_v2,
    .demands = QD_JSON({
        "topk_method": ["greedy", "group_limited_greedy"], "scoring_func": "softmax", "norm_topk_prob": false,
        "moe_layer_freq": 1, "rope_interleave": true, "attention_bias": false, "mlp_bias": false}),
    .limits = "not the 236B models: llama.cpp lacks their group_limited_greedy routing",
};

const qd_family qd_family_deepseek_v3 = {
    .model_type = "deepseek_v3",
    .synonyms = QD_WORDS("kimi_k2"),
    .wrappers = QD_WORDS("kimi_k25"),
    .model_class = "DeepseekV3ForCausalLM",
    .base_class = "DeepseekV3Model",
    .is_released_with_code = true,
    .weights = {qd_latent_weights},
    .hf = &qd_latent_hf,
    .megatron = &qd_standard_megatron,
    .values = {QD_SIGMOID_ROUTER},
    .defaults = QD_JSON({
        "max_position_embeddings": 4096, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128, "v_head_dim": 128, "first_k_dense_replace": 3, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5,
        "norm_topk_prob": true, "num_mtp_layers": 1}),
    .derive = qd_derive_latent,
    .recall = qd_recall_latent,
    .decoder = &qd_latent_decoder,
    .gguf = &qd_architecture_deepseek2,
    .demands = QD_JSON({
        "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1, "attention_bias": false}),
    .limits = "a Kimi K2 whose beta_fast is 1 needs --set deepseek2.rope.scaling.yarn_beta_fast=1, and "
              "llama.cpp then needs --yarn-beta-fast 1",
};
// clang-format on
