/* Which of llama.cpp's architectures runs a Hugging Face model, and the entries that tell it how. */
#ifndef QD_GGUF_ARCHITECTURE_H
#define QD_GGUF_ARCHITECTURE_H

#include "entries.h"
#include "settings.h"

#define QD_SERVE_AS_HF "serve this model with --to hf"

/* Starts as zeros. */
typedef struct {
    json_object *config;
    qd_settings settings;
    const qd_architecture *architecture;
    bool
        is_run_with_betas; /* the user will give llama.cpp YaRN's, so entries that it ignores may hold them */
} qd_llm;

/* Reads what decides the tensors. The caller frees `config`, after a failure too. */
qd_status qd_llm_read(qd_llm *llm, const qd_model *model);

/* Refuses what llama.cpp would compute otherwise. */
qd_status qd_llm_check(const qd_llm *llm);

/* Refuses YaRN's betas where the architecture takes them only from its command line. */
qd_status qd_llm_check_betas(const qd_llm *llm);

/* What of its rope the architecture cannot follow, or NULL. */
const char *qd_llm_find_rope_misfit(const qd_llm *llm);

/* Adds the tensors of rope factors, if the model needs any. */
qd_status qd_llm_add_rope_factors(const qd_llm *llm, qd_model *model);

qd_status qd_llm_describe_rope(const qd_llm *llm, qd_model *model, qd_text *entries);

/* Marks as spare the lifted model's tensors that lie outside its language model, and says so in a note. */
qd_status qd_llm_leave_out(const qd_llm *llm, qd_model *model);

/* Appends the entries that come from the config, once the model is lowered. */
qd_status qd_llm_describe(const qd_llm *llm, qd_model *model, qd_text *entries);

typedef struct {
    char text[96];
} qd_key;

qd_key qd_key_for(const char *architecture, const char *setting);

#endif
