#include "recurrent.h"

const qd_form qd_negated_exp = {.map = QD_NEGATED_EXP};

// clang-format off
static const qd_tensor_row gguf_tensors[] = {
    {.pattern = QD_GGUF_LAYER "ssm_in", .role = QD_ROLE_SSM_IN},
    {.pattern = QD_GGUF_LAYER "ssm_conv1d", .role = QD_ROLE_SSM_CONV, .shape = {QD_SSM_CHANNELS, QD_CONV_KERNEL}},
    {.pattern = QD_GGUF_LAYER "ssm_dt.bias", .role = QD_ROLE_SSM_STEP_BIAS, .is_bare = true},
    {.pattern = QD_GGUF_LAYER "ssm_a", .role = QD_ROLE_SSM_DECAY, .form = &qd_negated_exp, .is_bare = true},
    {.pattern = QD_GGUF_LAYER "ssm_d", .role = QD_ROLE_SSM_SKIP, .is_bare = true},
    {.pattern = QD_GGUF_LAYER "ssm_norm", .role = QD_ROLE_SSM_NORM},
    {.pattern = QD_GGUF_LAYER "ssm_out", .role = QD_ROLE_SSM_OUT},
    {0},
};
// clang-format on

static const qd_setting_row gguf_settings[] = {
    {.key = "ssm.conv_kernel", .setting = QD_CONV_KERNEL},
    {.key = "ssm.inner_size", .setting = QD_SSM_INNER},
    {.key = "ssm.state_size", .setting = QD_SSM_STATE},
    {.key = "ssm.time_step_rank", .setting = QD_SSM_HEADS},
    {.key = "ssm.group_count", .setting = QD_SSM_GROUPS},
    {0},
};

const qd_dialect qd_recurrent_gguf = {
    .base = &qd_standard_gguf, .tensors = gguf_tensors, .settings = gguf_settings};

qd_status qd_count_channels(qd_settings *settings) {
    double *values = settings->values;
    values[QD_SSM_INNER] = values[QD_SSM_HEADS] * values[QD_SSM_HEAD_DIM];
    values[QD_SSM_CHANNELS] = values[QD_SSM_INNER] + 2 * values[QD_SSM_GROUPS] * values[QD_SSM_STATE];
    if (qd_count_of(settings, QD_SSM_HEADS) % qd_count_of(settings, QD_SSM_GROUPS) == 0) return QD_OK;
    const qd_dialect *hf = settings->family->hf;
    return qd_fail("%s is not a multiple of %s; mend it", qd_config_rows_for(hf, QD_SSM_HEADS)->key,
                   qd_config_rows_for(hf, QD_SSM_GROUPS)->key);
}

const char *qd_find_hybrid_misfit(const qd_settings *settings) {
    if (qd_has_period(settings, QD_ATTENDS, 1)) return "layer types without full_attention";
    return qd_has_period(settings, QD_IS_RECURRENT, 1) ? "layer types without linear_attention" : NULL;
}

const char *qd_find_delta_net_misfit(const qd_settings *settings) {
    return qd_is_near_epsilon(settings, 1e-6) ? qd_find_hybrid_misfit(settings)
                                              : "an rms_norm_eps above 1e-5";
}
