/* The weights that most families have. */
#include "family.h"

// clang-format off
const qd_weight qd_standard_weights[] = {
    {.role = QD_ROLE_EMBEDDING, .shape = {QD_VOCABULARY, QD_HIDDEN}, .is_outside_layers = true},
    {.role = QD_ROLE_FINAL_NORM, .shape = {QD_HIDDEN}, .bias = QD_HAS_NORM_BIASES, .is_outside_layers = true},
    {.role = QD_ROLE_HEAD, .shape = {QD_VOCABULARY, QD_HIDDEN}, .when = QD_HAS_HEAD, .is_outside_layers = true,
     .is_optional = true},

    {.role = QD_ROLE_ATTENTION_NORM, .shape = {QD_HIDDEN}, .bias = QD_HAS_NORM_BIASES},
    {.role = QD_ROLE_POST_ATTENTION_NORM, .shape = {QD_HIDDEN}, .when = QD_HAS_POST_NORMS,
     .bias = QD_HAS_NORM_BIASES},
    {.role = QD_ROLE_Q_NORM, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_K_NORM, .when = QD_IS_RECURRENT},
    {.role = QD_ROLE_Q_NORM, .shape = {QD_HEAD_DIM}, .when = QD_HAS_QK_NORMS},
    {.role = QD_ROLE_K_NORM, .shape = {QD_HEAD_DIM}, .when = QD_HAS_QK_NORMS},
    {.role = QD_ROLE_Q, .shape = {QD_QUERIES, QD_HIDDEN}, .when = QD_ATTENDS, .bias = QD_HAS_QKV_BIASES},
    {.role = QD_ROLE_K, .shape = {QD_KEYS, QD_HIDDEN}, .when = QD_ATTENDS, .bias = QD_HAS_QKV_BIASES},
    {.role = QD_ROLE_V, .shape = {QD_KEYS, QD_HIDDEN}, .when = QD_ATTENDS, .bias = QD_HAS_QKV_BIASES},
    {.role = QD_ROLE_ATTENTION_OUTPUT, .shape = {QD_HIDDEN, QD_QUERIES}, .when = QD_ATTENDS,
     .bias = QD_HAS_OUTPUT_BIAS},

    {.role = QD_ROLE_FFN_NORM, .shape = {QD_HIDDEN}, .bias = QD_HAS_NORM_BIASES},
    {.role = QD_ROLE_POST_FFN_NORM, .shape = {QD_HIDDEN}, .when = QD_HAS_POST_NORMS, .bias = QD_HAS_NORM_BIASES},
    {.role = QD_ROLE_GATE, .shape = {QD_FFN, QD_HIDDEN}, .when = QD_IS_DENSE, .bias = QD_HAS_FFN_BIASES},
    {.role = QD_ROLE_UP, .shape = {QD_FFN, QD_HIDDEN}, .when = QD_IS_DENSE, .bias = QD_HAS_FFN_BIASES},
    {.role = QD_ROLE_DOWN, .shape = {QD_HIDDEN, QD_FFN}, .when = QD_IS_DENSE, .bias = QD_HAS_FFN_BIASES},

    {.role = QD_ROLE_ROUTER, .shape = {QD_N_EXPERTS, QD_HIDDEN}, .when = QD_IS_ROUTED,
     .bias = QD_HAS_EXPERT_BIASES},
    {.role = QD_ROLE_CHOICE_BIAS, .when = QD_IS_DENSE},
    {.role = QD_ROLE_CHOICE_BIAS, .shape = {QD_N_EXPERTS}, .when = QD_HAS_CHOICE_BIAS},
    {.role = QD_ROLE_EXPERT_GATE, .shape = {QD_EXPERT_FFN, QD_HIDDEN}, .when = QD_IS_ROUTED,
     .bias = QD_HAS_EXPERT_BIASES, .is_per_expert = true},
    {.role = QD_ROLE_EXPERT_UP, .shape = {QD_EXPERT_FFN, QD_HIDDEN}, .when = QD_IS_ROUTED,
     .bias = QD_HAS_EXPERT_BIASES, .is_per_expert = true},
    {.role = QD_ROLE_EXPERT_DOWN, .shape = {QD_HIDDEN, QD_EXPERT_FFN}, .when = QD_IS_ROUTED,
     .bias = QD_HAS_EXPERT_BIASES, .is_per_expert = true},
    {.role = QD_ROLE_SHARED_ROUTER, .when = QD_IS_DENSE},
    {.role = QD_ROLE_SHARED_ROUTER, .shape = {QD_ONE, QD_HIDDEN}, .when = QD_HAS_SHARED_ROUTER},
    {.role = QD_ROLE_SHARED_GATE, .shape = {QD_SHARED_FFN, QD_HIDDEN}, .when = QD_IS_ROUTED},
    {.role = QD_ROLE_SHARED_UP, .shape = {QD_SHARED_FFN, QD_HIDDEN}, .when = QD_IS_ROUTED},
    {.role = QD_ROLE_SHARED_DOWN, .shape = {QD_HIDDEN, QD_SHARED_FFN}, .when = QD_IS_ROUTED},
    {0},
};
// clang-format on

const qd_weight qd_joint_gate_weights[] = {
    {.role = QD_ROLE_GATE},
    {.role = QD_ROLE_UP, .shape = {QD_GATE_AND_UP, QD_HIDDEN}},
    {0},
};
