#include "grouped_experts.h"

#include <string.h>

static const qd_tensor_row hf_tensors[] = {
    {.pattern = QD_HF_LAYER "mlp.shared_experts.gate_proj", .role = QD_ROLE_SHARED_GATE},
    {.pattern = QD_HF_LAYER "mlp.shared_experts.up_proj", .role = QD_ROLE_SHARED_UP},
    {.pattern = QD_HF_LAYER "mlp.shared_experts.down_proj", .role = QD_ROLE_SHARED_DOWN},
    {0},
};

static const qd_setting_row hf_settings[] = {
    {.key = "num_mtp_layers", .setting = QD_N_PREDICTION_LAYERS, .is_optional = true},
    {.key = "num_nextn_predict_layers", .setting = QD_N_PREDICTION_LAYERS, .is_optional = true},
    {.key = "first_k_dense_replace", .setting = QD_N_DENSE_LAYERS, .is_optional = true},
    {.key = "num_local_experts", .setting = QD_N_EXPERTS},
    {.key = "num_experts", .setting = QD_N_EXPERTS},
    {.key = "n_routed_experts", .setting = QD_N_EXPERTS},
    {.key = "n_shared_experts", .setting = QD_N_SHARED_EXPERTS},
    {.key = "n_group", .setting = QD_N_EXPERT_GROUPS, .is_optional = true},
    {.key = "topk_group", .setting = QD_N_USED_GROUPS, .is_optional = true},
    {.key = "routed_scaling_factor", .setting = QD_EXPERT_SCALE},
    {.key = "norm_topk_prob", .setting = QD_NORMALIZES_EXPERTS},
    {0},
};

static const qd_setting_row gguf_settings[] = {
    {.key = "leading_dense_block_count", .setting = QD_N_DENSE_LAYERS, .keeps_zero = true},
    {.key = "expert_shared_count", .setting = QD_N_SHARED_EXPERTS},
    {.key = "expert_shared_feed_forward_length"},
    {.key = "expert_group_count", .setting = QD_N_EXPERT_GROUPS},
    {.key = "expert_group_used_count", .setting = QD_N_USED_GROUPS},
    {.key = "expert_gating_func", .setting = QD_GATING},
    {.key = "expert_weights_scale", .setting = QD_EXPERT_SCALE},
    {.key = "expert_weights_norm", .setting = QD_NORMALIZES_EXPERTS},
    {0},
};

const qd_dialect qd_grouped_experts_hf = {
    .base = &qd_standard_hf, .tensors = hf_tensors, .settings = hf_settings};
const qd_dialect qd_grouped_experts_gguf = {.base = &qd_standard_gguf, .settings = gguf_settings};

qd_status qd_derive_grouped_experts(qd_settings *settings) {
    double *values = settings->values;
    values[QD_SHARED_FFN] = values[QD_N_SHARED_EXPERTS] * values[QD_EXPERT_FFN];
    if (qd_json_get(settings->config, "mlp_layer_types", json_type_array)) {
        uint32_t n_dense = 0;
        while (strcmp(qd_layer_word(settings, "mlp_layer_types", n_dense), "dense") == 0) n_dense++;
        values[QD_N_DENSE_LAYERS] = n_dense;
    }
    return qd_derive_groups(settings);
}

qd_status qd_derive_groups(qd_settings *settings) {
    double *values = settings->values;
    /* llama.cpp aborts if all of several groups are used. */
    if (values[QD_N_EXPERT_GROUPS] <= 1 || values[QD_N_USED_GROUPS] == values[QD_N_EXPERT_GROUPS]) {
        values[QD_N_EXPERT_GROUPS] = values[QD_N_USED_GROUPS] = 1;
        return QD_OK;
    }
    uint64_t n_experts = qd_count_of(settings, QD_N_EXPERTS);
    uint64_t n_groups = qd_count_of(settings, QD_N_EXPERT_GROUPS), group_size = n_experts / n_groups;
    uint64_t n_used_groups = qd_count_of(settings, QD_N_USED_GROUPS);
    if (n_experts % n_groups != 0 || group_size < 2)
        return qd_fail("n_group does not divide the experts into equal groups of two or more; mend it");
    if (n_used_groups > n_groups || n_used_groups * group_size < qd_count_of(settings, QD_N_USED_EXPERTS))
        return qd_fail("topk_group is more than n_group, or too few for num_experts_per_tok; mend it");
    return QD_OK;
}
