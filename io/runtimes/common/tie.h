/* Tied weights: several names for one tensor, and a head that is the embedding. */
#ifndef QD_TIE_H
#define QD_TIE_H

#include "family.h"
#include "model.h"

/* The index of the tensor that has this one's bytes, which is its own unless it is a tied name. */
static inline size_t qd_owner_index(const qd_model *model, const qd_tensor *tensor) {
    return tensor->tied_to == QD_UNTIED ? (size_t)(tensor - model->tensors.items) : tensor->tied_to;
}

static inline const qd_tensor *qd_owner_of(const qd_model *model, const qd_tensor *tensor) {
    return &model->tensors.items[qd_owner_index(model, tensor)];
}

/* Whether config.json ties the head to the embedding. Most leave it to their family's default. One that
 * cannot be read ties nothing. */
qd_status qd_ties_head(const qd_model *model, bool *is_tied);

/* Also gives the config's family, or NULL. */
qd_status qd_read_tie(const qd_model *model, const qd_family **family, bool *is_tied);

#define QD_NO_TENSOR SIZE_MAX

/* These two go by Hugging Face's names, for a role outside the layers. The first gives the index of the last
 * such tensor, if there is one.
 */
size_t qd_find_weight(const qd_family *family, const qd_model *model, qd_role role);
qd_spelling qd_name_of_weight(const qd_family *family, qd_role role);

/* Gives a tied matrix the embedding's name. It has the head's too only with `needs_head`, which also makes
 * the embedding stand in for any absent head. A head with bytes of its own stays, as in transformers. */
qd_status qd_tie_head(const qd_settings *settings, bool needs_head, qd_model *model);

#endif
