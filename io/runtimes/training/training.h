/* From a trainer's state to a model that can be served. Messages give the cause; callers add the path. */
#ifndef QD_TRAINING_H
#define QD_TRAINING_H

#include "format.h"
#include "names.h"
#include "settings.h"

/* What the model should be: a config, and the tensors of --like if that has any. */
typedef struct {
    json_object *config;
    const qd_family *family;   /* or NULL */
    const qd_dialect *dialect; /* in which the model is sought, or NULL */
    const qd_model *like;      /* or NULL */
    qd_names names;            /* of its tensors */
    const char *no_weights;    /* why it has none, or NULL */
    const qd_recipe *recipe;
    bool needs_towers;
} qd_template;

/* Whether the tensors that the recipe keeps are more than a model under its own names. */
bool qd_holds_training_state(const qd_model *model, const qd_recipe *recipe);

/* Whether they seem to be a language model's. */
bool qd_holds_layers(const qd_model *model);

/* Whether a tensor beside the model, or in it, is one that only training uses. */
bool qd_is_trainers_tensor(const qd_tensor *tensor);

/* Keeps the tensors under the prefix at which the template's model lies, and takes that prefix and the
 * wrappers out of their names. */
qd_status qd_find_model(const qd_template *template, qd_model *model);

/* Whether it is the state of a PEFT model: a base, with an adapter's tensors among its own. */
bool qd_holds_adapter(const qd_model *model);

/* Gives the base's tensors the names that they had before PEFT wrapped them. */
qd_status qd_unwrap_base(qd_model *model);

/* Moves the adapter's tensors into a further input of the model. */
qd_status qd_part_adapter(const qd_recipe *recipe, qd_model *model, qd_model **adapter);

/* Checks every name and shape, and adds the towers and prediction layers that only --like has. */
qd_status qd_conform(const qd_template *template, qd_model *model);

/* Mends the model's config if that ties a head which has values of its own. `lifted` has its plain weights.
 */
qd_status qd_untie_own_head(const qd_settings *settings, const qd_model *lifted, qd_model *model);

/* Leaves the side files that loaders read: those of `like`, unless it is NULL, and otherwise the model's. */
qd_status qd_take_served_files(qd_model *model, const qd_model *like);

#endif
