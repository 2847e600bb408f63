/* What params.json says, in Hugging Face's terms. Messages give the cause; callers add the path. */
#ifndef QD_META_PARAMS_H
#define QD_META_PARAMS_H

#include "settings.h"

#define QD_NAME_LIKE "add --like with the Hugging Face folder of the model, which needs no weights"

/* Adds config.json, and the tokenizer's files if it can. The model has Meta's names. */
qd_status qd_add_meta_config(qd_model *model, const json_object *params);

/* Refuses a config that would compute something else than the model does. */
qd_status qd_check_meta_params(const json_object *params, const qd_settings *settings);

/* Makes transformers' files from the vocabulary that the model has, or adds a note. */
qd_status qd_add_meta_tokenizer(qd_model *model, const json_object *config, uint64_t n_tokens);

#endif
