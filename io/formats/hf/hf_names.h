/* The names of the weights' files in a Hugging Face folder. The variant, such as ".fp16", is usually empty:
 *
 *   STEM VARIANT .safetensors     STEM VARIANT -00001-of-00002.safetensors     STEM .safetensors.index
 * VARIANT .json
 *
 * and the same with .bin. */
#ifndef QD_HF_NAMES_H
#define QD_HF_NAMES_H

#include "model.h"

#include <limits.h>

/* A PEFT adapter. Where a folder holds one beside its weights, transformers loads the two as one model. */
#define QD_HF_ADAPTER_STEM "adapter_model"
#define QD_HF_SAFE_ADAPTER QD_HF_ADAPTER_STEM ".safetensors"
#define QD_HF_BIN_ADAPTER QD_HF_ADAPTER_STEM ".bin"
#define QD_HF_ADAPTER_CONFIG "adapter_config.json"

typedef struct {
    char stem[NAME_MAX + 1], variant[NAME_MAX + 1];
    bool is_bin, is_shard, is_index;
} qd_hf_name;

/* False if it is no such name. */
bool qd_hf_parse_name(const char *text, qd_hf_name *name);

/* Gives it the stem under which its library looks for the other kind of file. If no library is known to look
 * for it, the result is false, and the name is that of transformers. */
bool qd_hf_translate_name(qd_hf_name *name, bool to_bin);

/* Whether a loader would take either for the same weights. */
bool qd_hf_are_rivals(qd_hf_name a, qd_hf_name b);

/* `shard` counts from 0. Both return NULL if memory runs out. */
const char *qd_hf_shard_name(qd_arena *arena, const qd_hf_name *name, uint32_t shard, uint32_t n_shards);
const char *qd_hf_index_name(qd_arena *arena, const qd_hf_name *name);

#endif
