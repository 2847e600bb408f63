/* Which ranks get each tensor of a whole model, and whether the sizes of --parallel divide it. */
#ifndef QD_SHARES_H
#define QD_SHARES_H

#include "parallel.h"
#include "tensor_parallel.h"

#define QD_EVERY_STAGE UINT64_MAX

typedef struct {
    const qd_tensor *whole;
    const char *name; /* with its number in its stage and among its rank's experts */
    qd_cut cut;
    uint64_t stage; /* counts the chunks of all pipeline ranks, in the order of the layers */
    bool is_expert;
    uint64_t expert_rank;
} qd_share;

/* Starts as zeros, and its owner frees `items`. */
typedef QD_LIST(qd_share) qd_shares;

typedef struct {
    bool is_for_nemo;
    bool pads;         /* the vocabulary is padded afterwards, so its rows need not divide */
    bool confirms_all; /* even a tensor that is not cut must be in the table of cuts */
} qd_share_terms;

/* The model's names start as a rank's do. Settles `etp`. Names live in the model. */
qd_status qd_share_out(qd_model *model, const qd_model_config *config, qd_parallel *parallel,
                       qd_share_terms terms, qd_shares *shares);

#endif
