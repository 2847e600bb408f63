/* A Hugging Face folder's tokenizer as GGUF entries. */
#ifndef QD_GGUF_TOKENIZER_H
#define QD_GGUF_TOKENIZER_H

#include "json_text.h"
#include "model.h"

/* `pre_tokenizer` is the user's choice, or NULL. */
qd_status qd_describe_tokenizer(qd_model *model, const json_object *config, uint64_t n_tokens,
                                const char *pre_tokenizer, qd_text *entries);

#endif
