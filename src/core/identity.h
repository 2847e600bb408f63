/* What a tensor is to its model, whatever a format calls it. src/family finds out; all other code asks. */
#ifndef QD_IDENTITY_H
#define QD_IDENTITY_H

#include <stdbool.h>
#include <stdint.h>

/* The module that a tensor belongs to. */
typedef enum {
    QD_ROLE_UNKNOWN,

    QD_ROLE_EMBEDDING,
    QD_ROLE_HEAD,
    QD_ROLE_ROPE_FACTORS,
    QD_ROLE_SHORT_ROPE_FACTORS,
    QD_ROLE_LONG_ROPE_FACTORS,

    QD_ROLE_Q,
    QD_ROLE_K,
    QD_ROLE_V,
    QD_ROLE_QKV,
    QD_ROLE_Q_DOWN, /* these two give latent vectors */
    QD_ROLE_KV_DOWN,
    QD_ROLE_LATENT_Q,
    QD_ROLE_LATENT_KV, /* expands a latent vector to keys and values */
    QD_ROLE_ATTENTION_OUTPUT,

    QD_ROLE_GATE,
    QD_ROLE_UP,
    QD_ROLE_DOWN,

    QD_ROLE_ROUTER,
    QD_ROLE_CHOICE_BIAS, /* counts when experts are chosen, and not when they are weighted */
    QD_ROLE_EXPERT_GATE,
    QD_ROLE_EXPERT_UP,
    QD_ROLE_EXPERT_DOWN,
    QD_ROLE_SHARED_ROUTER,
    QD_ROLE_SHARED_GATE,
    QD_ROLE_SHARED_UP,
    QD_ROLE_SHARED_DOWN,

    QD_ROLE_SSM_IN,
    QD_ROLE_SSM_CONV,
    QD_ROLE_SSM_STEP_BIAS,
    QD_ROLE_SSM_DECAY, /* A, as its logarithm */
    QD_ROLE_SSM_SKIP,  /* D */
    QD_ROLE_SSM_OUT,

    QD_FIRST_NORM,
    QD_ROLE_FINAL_NORM = QD_FIRST_NORM,
    QD_ROLE_ATTENTION_NORM,
    QD_ROLE_POST_ATTENTION_NORM,
    QD_ROLE_Q_NORM,
    QD_ROLE_K_NORM,
    QD_ROLE_LATENT_Q_NORM,
    QD_ROLE_LATENT_KV_NORM,
    QD_ROLE_FFN_NORM,
    QD_ROLE_POST_FFN_NORM,
    QD_ROLE_SSM_NORM,

    /* A guess may tell no more than this. */
    QD_ROLE_SOME_NORM,
    QD_ROLE_SOME_EMBEDDING,
    QD_ROLE_UNMULTIPLIED, /* a kernel, a table of positions or the like, which no matrix product takes */

    /* A family numbers from here the roles that only its own tables need to tell apart. */
    QD_OWN_ROLE,
    QD_N_ROLES = QD_OWN_ROLE + 48
} qd_role;

static inline bool qd_is_norm(qd_role role) {
    return role >= QD_FIRST_NORM && role <= QD_ROLE_SOME_NORM;
}

/* Which of its module's tensors it is. */
typedef enum {
    QD_PARAMETER_OTHER,
    QD_PARAMETER_WEIGHT,
    QD_PARAMETER_BIAS,
    QD_PARAMETER_SCALE,
    QD_PARAMETER_BUFFER
} qd_parameter;

/* A small module inside a layer, which may have matrices of its own. */
typedef enum {
    QD_IN_NO_SUBMODULE,
    QD_IN_ROUTER,
    QD_IN_EMBEDDING,
    QD_IN_HEAD,
    QD_IN_INDEXER, /* chooses the tokens that sparse attention sees */
    QD_N_SUBMODULES
} qd_submodule;

/* What its values do, which tells whether an infinity can be meant. */
typedef enum {
    QD_VALUES_UNKNOWN,
    QD_VALUES_FACTORS,
    QD_VALUES_MASK_OR_BOUND,
    QD_VALUES_SCORES /* added before a softmax */
} qd_value_kind;

/* Zeros mean that nothing is known. */
typedef struct {
    qd_role role : 8;
    qd_parameter parameter : 8;
    qd_submodule submodule : 8;
    qd_value_kind values : 8;
    uint32_t layer, expert;
    bool has_layer, has_expert;
    bool is_known : 1;      /* from a family's table, and not guessed from the name */
    bool is_in_experts : 1; /* routed ones, whether they come one by one or stacked */
    bool is_in_shared_expert : 1;
    bool is_in_side_network : 1; /* beside the language model: a tower, a projector or a prediction layer */
    bool is_in_prediction_layer : 1;
    bool is_in_encoder : 1;
    bool stacks_layers : 1, stacks_experts : 1; /* along its first axis */
    bool is_inputs_first : 1;                   /* as in GPT-2's Conv1D */
    bool has_touchy_columns : 1; /* errors in a few outweigh the rest: GPT-2's tied embedding */
    bool is_optimizer_state : 1;
    bool is_static_scale : 1; /* calibrated for activations, so it means nothing once weights are recoded */
    bool is_recomputed : 1;   /* by every runtime, as rotary tables and causal masks are */
} qd_identity;

_Static_assert(QD_N_ROLES <= 256, "a role must fit its field");

/* Orders known ones by layer, and makes a module's experts neighbours. */
static inline int qd_compare_identities(qd_identity a, qd_identity b) {
    int64_t order = (int64_t)a.layer - b.layer;
    if (order == 0) order = (int64_t)a.parameter - b.parameter;
    if (order == 0) order = (int64_t)a.role - b.role;
    if (order == 0) order = (int64_t)a.expert - b.expert;
    return (order > 0) - (order < 0);
}

#endif
