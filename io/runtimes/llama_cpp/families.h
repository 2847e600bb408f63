/* What transformers makes of a model_type, and what llama.cpp can do with each of its architectures. */
#ifndef QD_GGUF_FAMILIES_H
#define QD_GGUF_FAMILIES_H

#include "json_text.h"
#include "tensor_names.h"

typedef struct {
    const char *name;
    bool pairs_neighbours;   /* it rotates adjacent rows of a head, and Hugging Face its two halves */
    bool normalizes_experts; /* it scales the chosen experts' weights to a sum of 1 */
    bool takes_rope_factors, needs_square_queries, needs_head;
} qd_architecture;

typedef struct {
    const char *model_type;
    const char *base_class;                         /* the one without a head */
    const qd_architecture *architecture, *fallback; /* the second, or NULL, if the first cannot run a model */
    unsigned needed_sets, optional_sets;            /* of tensors; a setting turns an optional one on */
    const char *defaults;                           /* JSON: the settings that a config may leave out */
    const char *fixed;        /* JSON: those that this family's code does not read, with their effect */
    bool slides_first_layers; /* max_window_layers is where the windows end, not where they start */
} qd_family;

/* Finds the config's family, and gives the config that family's default and fixed settings. */
qd_status qd_find_family(json_object *config, const qd_family **family);

#endif
