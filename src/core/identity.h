/* What a tensor is to its model, whatever a format calls it. src/family finds out; all other code asks. */
#ifndef QD_IDENTITY_H
#define QD_IDENTITY_H

#include <stdbool.h>
#include <stdint.h>

/* The module that a tensor belongs to. src/family/roles.c has a row for each. */
typedef enum {
    QD_ROLE_UNKNOWN,

    QD_ROLE_EMBEDDING,
    QD_ROLE_FINAL_NORM,
    QD_ROLE_HEAD,
    QD_ROLE_ROPE_FACTORS,

    QD_ROLE_ATTENTION_NORM,
    QD_ROLE_POST_ATTENTION_NORM,
    QD_ROLE_Q,
    QD_ROLE_K,
    QD_ROLE_V,
    QD_ROLE_QKV,
    QD_ROLE_LATENT_KV, /* expands a latent vector to keys and values */
    QD_ROLE_ATTENTION_OUTPUT,
    QD_ROLE_Q_NORM,
    QD_ROLE_K_NORM,

    QD_ROLE_FFN_NORM,
    QD_ROLE_POST_FFN_NORM,
    QD_ROLE_GATE,
    QD_ROLE_UP,
    QD_ROLE_DOWN,

    QD_ROLE_ROUTER,
    QD_ROLE_EXPERT_GATE,
    QD_ROLE_EXPERT_UP,
    QD_ROLE_EXPERT_DOWN,
    QD_ROLE_SHARED_ROUTER,
    QD_ROLE_SHARED_GATE,
    QD_ROLE_SHARED_UP,
    QD_ROLE_SHARED_DOWN,

    /* A guess may tell no more than this. */
    QD_ROLE_SOME_NORM,
    QD_ROLE_SOME_EMBEDDING,
    QD_ROLE_UNMULTIPLIED, /* a kernel, a table of positions or the like, which no matrix product takes */

    QD_N_ROLES
} qd_role;

/* Which of its module's tensors it is. */
typedef enum {
    QD_PARAMETER_OTHER,
    QD_PARAMETER_WEIGHT,
    QD_PARAMETER_BIAS,
    QD_PARAMETER_SCALE,
    QD_PARAMETER_BUFFER
} qd_parameter;

/* Zeros mean that nothing is known. */
typedef struct {
    qd_role role;
    qd_parameter parameter;
    bool has_layer, has_expert;
    bool is_known; /* from a family's table, and not guessed from the name */
    uint32_t layer, expert;
} qd_identity;

#endif
