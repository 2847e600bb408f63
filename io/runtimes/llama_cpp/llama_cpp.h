/* llama.cpp, and what is built on it, as a runtime: what the files of this folder share. */
#ifndef QD_LLAMA_CPP_H
#define QD_LLAMA_CPP_H

#include "family.h"
#include "gguf.h"
#include "json_text.h"

/* The runtime's `amend`, `approve` and `presets`. */
qd_status qd_gguf_amend(const qd_proposal *proposal);
qd_status qd_gguf_approve(const qd_proposal *proposal);
extern const qd_preset qd_gguf_presets[];

/* Whether the mix, which may be NULL, needs an imatrix for its base whatever that is. */
bool qd_mix_needs_imatrix(const qd_preset *preset);

/* Applies --types-from. */
qd_status qd_copy_types(const qd_proposal *proposal);

/* The file gets this general.file_type if that describes it. */
qd_status qd_ask_for_file_type(qd_model *target, uint32_t file_type);

/* What the tensor, or the stack that it is in, would be called in a GGUF file. The result may lie in `room`.
 */
const char *qd_gguf_name_of(const qd_tensor *tensor, qd_spelling *room);

static inline bool qd_is_of_experts(const char *gguf_name) {
    return strstr(gguf_name, "_exps.") != NULL;
}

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

/* Lifts a GGUF file's model as for a folder, but leaves its tensors plain weights. Lifting a folder's again
 * would transpose some of them twice, which is very slow to read. */
qd_status qd_gguf_lift_to_plain(qd_model *model);

/* Applies --set. */
qd_status qd_override_entries(qd_model *model, const qd_format_options *options, qd_text *entries);

#endif
