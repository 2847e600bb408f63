/* llama.cpp, and what is built on it, as a runtime: what the files of this folder share. */
#ifndef QD_LLAMA_CPP_H
#define QD_LLAMA_CPP_H

#include "gguf.h"
#include "json_text.h"

/* The runtime's `amend` and `presets`. */
qd_status qd_gguf_amend(const qd_proposal *proposal);
extern const qd_preset qd_gguf_presets[];

/* The values are those of GGUF's pooling_type. */
typedef enum {
    QD_POOLING_NONE,
    QD_POOLING_MEAN,
    QD_POOLING_CLS,
    QD_POOLING_LAST,
    QD_POOLING_RANK
} qd_pooling;

/* Refuses the modules and poolings that llama.cpp would not apply. */
qd_status qd_read_pooling(const qd_model *model, const json_object *config, qd_pooling *pooling);

/* Appends general.sampling.* from generation_config.json, or from `config` if there is no such file. */
qd_status qd_describe_sampling(const qd_model *model, const json_object *config, uint64_t context,
                               qd_text *entries);

/* The reverse of those two: they add a folder's side files, if there is anything to say. */
qd_status qd_restore_pooling(qd_model *model, qd_pooling pooling, uint64_t width);
qd_status qd_restore_sampling(qd_model *model, const qd_text *entries);

/* Applies --set. */
qd_status qd_override_entries(qd_model *model, const qd_format_options *options, qd_text *entries);

#endif
