/* A Hugging Face model's config, as llama.cpp needs it. */
#ifndef QD_GGUF_ARCHITECTURE_H
#define QD_GGUF_ARCHITECTURE_H

#include "families.h"
#include "rope.h"

/* Starts as zeros. */
typedef struct {
    json_object *config; /* with its family's defaults */
    const qd_family *family;
    const qd_architecture *architecture;
    unsigned sets; /* of the tensors that it may have */
    uint64_t n_layers, n_heads, n_key_heads, context;
    uint64_t sizes[QD_N_SIZES];
    qd_rope rope;
    bool is_tied;
} qd_llm;

/* Reads what decides the tensors. The caller frees `config`, after a failure too. */
qd_status qd_llm_read(qd_llm *llm, const qd_model *model);

/* Whether it was saved from the class that has no head. */
bool qd_llm_is_base_model(const qd_llm *llm);

/* Refuses what llama.cpp would compute otherwise. */
qd_status qd_llm_check(const qd_llm *llm);

/* Appends the entries that come from the config, once the model's tensors have their aliases. */
qd_status qd_llm_describe(const qd_llm *llm, qd_model *model, qd_text *entries);

#endif
