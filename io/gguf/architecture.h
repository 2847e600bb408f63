/* A Hugging Face model's config, as llama.cpp needs it. */
#ifndef QD_GGUF_ARCHITECTURE_H
#define QD_GGUF_ARCHITECTURE_H

#include "json_text.h"
#include "tensor_names.h"

typedef struct {
    const char *model_type, *name; /* Hugging Face's, and GGUF's */
    unsigned needed_sets, optional_sets;
    bool pairs_neighbours;   /* llama.cpp rotates adjacent rows of a head, and Hugging Face its two halves */
    bool normalizes_experts; /* llama.cpp scales the chosen experts' weights to a sum of 1 */
    double rope_theta, norm_epsilon; /* unless the config says */
} qd_architecture;

/* Starts as zeros. */
typedef struct {
    json_object *config;
    const qd_architecture *architecture;
    uint64_t n_layers, n_heads, n_key_heads;
    uint64_t sizes[QD_N_SIZES];
} qd_llm;

/* Refuses what llama.cpp would compute otherwise. The caller frees `config`, after a failure too. */
qd_status qd_llm_read(qd_llm *llm, const qd_model *model);

/* Appends the entries but the tokenizer's. */
qd_status qd_llm_describe(const qd_llm *llm, qd_model *model, qd_text *entries);

/* Adds the tensor that a rope of the type llama3 needs. */
qd_status qd_llm_add_rope_tensor(const qd_llm *llm, qd_model *model);

#endif
