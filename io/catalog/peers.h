/* Checkpoints of one model that are to be taken tensor by tensor, for an average or a diff. */
#ifndef QD_PEERS_H
#define QD_PEERS_H

#include "catalog.h"

/* Gives opened models the same names for the same weights, and values in place of codes as `wish` says.
 * `target` is the format that they are bound for, or NULL. The options' adapters are for the first. */
qd_status qd_align_peers(qd_model *const *models, size_t n_models, const qd_format *target,
                         const qd_source_options *options, const qd_recipe *recipe, qd_wish wish);

/* Whether it came from a Hugging Face folder, or has been lifted to the model of one. */
bool qd_is_from_hf_folder(const qd_model *model);

/* Gives `model` the names of `peer` that it lacks only because it stores tied weights once. */
qd_status qd_add_tied_names(qd_model *model, const qd_model *peer);

/* Fails, naming the setting, if the two compute otherwise with the same weights. */
qd_status qd_require_same_settings(const qd_model *first, const qd_model *other);

/* The same for the parsed configs of a checkpoint and of --like, which it changes. It gives only the cause.
 */
qd_status qd_compare_with_like(struct json_object *own, struct json_object *like);

#endif
