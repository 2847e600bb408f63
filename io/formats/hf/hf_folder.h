/* Reading a Hugging Face folder: weights in one file or in shards with an index, and side files. */
#ifndef QD_HF_FOLDER_H
#define QD_HF_FOLDER_H

#include "format.h"
#include "hf_names.h"

/* A form file: {"shards": [names], "index": name, "fingerprint": qd_hf_fingerprint}. */
#define QD_HF_FORM_FILE QD_FORM_PREFIX "hf.json"

/* A form file: the original index, which is written back for as long as it is true. */
#define QD_HF_INDEX_FILE QD_FORM_PREFIX "hf-index.json"

/* With a shard's number after it, the form of one of several torch files. */
#define QD_HF_SHARD_FORM QD_FORM_PREFIX "hf-shard-"

/* The two formats differ in the files that hold their weights. */
typedef struct {
    const char *format;
    const qd_format *shard_format;
    /* For the index or the only file, in the loaders' order of preference: transformers' two names, then
     * diffusers', then any. */
    const char *entry_globs[7];
    int bid;
} qd_hf_kind;

extern const qd_format qd_format_hf, qd_format_hf_bin;
extern const qd_hf_kind qd_hf_safetensors, qd_hf_bin;

/* From the name of the model's format. */
const qd_hf_kind *qd_hf_kind_of(const qd_model *model);

/* The form of a shard that is a torch file. NULL if memory runs out. */
const char *qd_hf_shard_form(qd_model *model, size_t shard, size_t n_shards);

/* The key by which a config names the weights' file or index, whatever else the folder holds. */
#define QD_HF_WEIGHTS_KEY "transformers_weights"

/* Of the index or the only file in the folder that the model came from. The stem is empty if there was none.
 */
qd_status qd_hf_original_name(const qd_model *model, qd_hf_name *name);

int qd_hf_bid(const qd_hf_kind *kind, const qd_probe *probe);
qd_status qd_hf_open(const char *path, qd_model *model);
qd_entry_role qd_hf_classify_entry(const char *name, const char *main_name);

/* What ZeRO-3 leaves of a weight that is spread over the ranks. A bias may really be empty, and a pruned
 * matrix keeps its two axes. */
static inline bool qd_is_zero_placeholder(const qd_tensor *tensor) {
    return tensor->n_dims == 1 && tensor->shape[0] == 0 && qd_ends_with(tensor->name, ".weight");
}

/* Of all that an index says: each tensor's name, shard and size. */
uint64_t qd_hf_fingerprint(const qd_model *model);

/* The folder's config, which the caller releases; or NULL if it has none that can be read. */
struct json_object *qd_hf_peek_config(const char *folder);

#endif
