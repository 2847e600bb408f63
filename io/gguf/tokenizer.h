/* A Hugging Face folder's tokenizer as GGUF entries. */
#ifndef QD_GGUF_TOKENIZER_H
#define QD_GGUF_TOKENIZER_H

#include "json_text.h"
#include "model.h"

/* `pre_tokenizer` is the user's choice, or NULL. */
qd_status qd_describe_tokenizer(qd_model *model, const json_object *config, uint64_t n_tokens,
                                const char *pre_tokenizer, qd_text *entries);

/* llama.cpp's name for the way in which a tokenizer.json splits text. */
qd_status qd_name_pre_tokenizer(const json_object *tokenizer, const char **name);
bool qd_is_known_pre_tokenizer(const char *name);

/* `settings` is tokenizer_config.json, or NULL. */
qd_status qd_describe_chat_templates(const qd_model *model, const json_object *settings, qd_text *entries);

#endif
