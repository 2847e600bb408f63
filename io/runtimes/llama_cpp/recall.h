/* The way back: from a GGUF file's entries to the config.json that would give them. */
#ifndef QD_RECALL_H
#define QD_RECALL_H

#include "architecture.h"

/* The entries under an architecture's name, without that, as a JSON object that the caller frees. */
qd_status qd_read_own_entries(const qd_text *entries, const char *architecture, json_object **object);

/* Makes a config for `llm`'s family and architecture, which are set. The caller frees `llm->config`. */
qd_status qd_recall_config(qd_llm *llm, const qd_model *model, const json_object *entries);

/* Adds the rope's settings, from the entries and from any tensors of factors. */
qd_status qd_recall_rope(const qd_settings *settings, const qd_model *model, const json_object *entries);

/* Suggests those of the first token, of the tokens that end a text, and of padding. */
qd_status qd_recall_token_ids(const qd_text *entries, const qd_settings *settings);

/* Fails unless the settings, once they are read from that config and checked, give these entries again. */
qd_status qd_check_recalled(const qd_llm *llm, const json_object *entries);

/* The runtime's `lift`. */
qd_status qd_gguf_lift(qd_model *model, const qd_model *like);

#endif
