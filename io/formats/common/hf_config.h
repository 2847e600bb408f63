/* A Hugging Face config.json, and what it says of the weights' types. */
#ifndef QD_HF_CONFIG_H
#define QD_HF_CONFIG_H

#include "model.h"

#define QD_HF_CONFIG "config.json"
#define QD_MODELOPT_CONFIG "hf_quant_config.json" /* which vLLM takes for a quantization_config */
#define QD_GENERATION_CONFIG "generation_config.json"

struct json_object;

/* Parses a side file. *object is NULL if there is none, and is the caller's to free. */
qd_status qd_load_json_file(const qd_model *model, const char *name, struct json_object **object);

/* Gives every tensor its identity. A config that cannot be read names no family. */
qd_status qd_identify_by_config(qd_model *model);

/* NULL if the parsed config has none. */
struct json_object *qd_quantization_config(struct json_object *config);

/* Leaves `extent` alone unless the member is a block's rows and columns. */
void qd_read_block(const struct json_object *object, const char *key, qd_extent *extent);

/* Whether it is a description of ModelOpt, GPTQ, AWQ or AutoRound, which vLLM and those libraries go by. */
bool qd_is_quantization_file(const char *name);

/* Replaces the object in the config's text, or cuts it out if `object` is NULL, and leaves the rest as it was
 * written. *was_there may be NULL. */
qd_status qd_set_quantization_config(qd_model *model, const char *object, bool *was_there);

/* Sets a member to this JSON text, at the top level or in an object there that exists. `object` may be NULL.
 */
qd_status qd_set_config_member(qd_model *model, const char *object, const char *key, const char *value);

/* Cuts a member out of the top level. A config that is absent, or is no JSON, has none. */
qd_status qd_cut_config_member(qd_model *model, const char *key, bool *was_there);

/* Makes every `dtype` in the config name this wide float type, to which loaders convert the weights. */
qd_status qd_set_config_dtype(qd_model *model, qd_dtype dtype);

#endif
