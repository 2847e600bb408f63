/* Megatron's settings, to and from a config.json. Messages name the settings' file; callers add the model. */
#ifndef QD_MEGATRON_SETTINGS_H
#define QD_MEGATRON_SETTINGS_H

#include "model.h"
#include "pickle.h"

struct json_object;

/* Who saved the settings. Each has its own names and defaults for some. */
typedef enum { QD_NO_TRAINER, QD_MEGATRON_LM, QD_BRIDGE, QD_NEMO_1, QD_NEMO_2 } qd_megatron_trainer;

/* Starts as zeros. */
typedef struct {
    qd_megatron_trainer trainer; /* QD_NO_TRAINER with no settings, or only those of layout_mark.h */
    const char *label;           /* what messages call them */
    struct json_object *values;  /* under the names of Megatron Core's TransformerConfig, where it has one */

    /* How the tensors lie. Without settings these are 0, and the family's own habits hold. */
    bool has_zero_centered_norms; /* a norm multiplies by 1 + weight */
    bool interleaves_rope;        /* rotary_interleaved: row 2j of a head is paired with row 2j + 1 */
    uint64_t n_tensor_ranks, n_pipeline_ranks, n_expert_ranks;
} qd_megatron_settings;

void qd_megatron_settings_free(qd_megatron_settings *settings);

/* From the model's side files and form files, so it comes before ranks are merged. */
qd_status qd_megatron_read_settings(qd_model *model, qd_megatron_settings *settings);

/* Puts the `args` of a distributed checkpoint where qd_nemo_saved_state finds them. */
qd_status qd_megatron_keep_arguments(qd_model *model);

/* Holds the config.json of `like`, or else the model's own, to the settings; without either it gives the
 * model one, or fails and names --like. It also gives the checkpoint's tokenizer the names that transformers
 * loads. The tensors are whole and still have Megatron's names, under any prefix, stacked or not. */
qd_status qd_megatron_settle_config(const qd_megatron_settings *settings, qd_model *model,
                                    const qd_model *like);

/* What a writer has decided. A number of ranks may be 0 for 1. */
typedef struct {
    qd_dtype dtype;
    uint64_t n_embedding_rows; /* with any padding; 0 for the config's vocab_size */
    uint64_t n_tensor_ranks, n_pipeline_ranks, n_expert_ranks;
} qd_megatron_layout;

/* The settings with which Megatron computes what the model's config.json says; it fails if there are none.
 * They take norms as Hugging Face's dialect has them, so Gemma's are zero-centred, and interleave nothing. */
qd_status qd_megatron_settings_of_config(const qd_model *model, qd_megatron_layout layout,
                                         qd_megatron_settings *settings);

/* These spell such settings for a trainer, and fail where it has no way to say them. The first two add
 * run_config.yaml and model_config.yaml to the side files, or replace them. */
qd_status qd_megatron_add_run_config(const qd_megatron_settings *settings, qd_model *model);
qd_status qd_megatron_add_nemo_config(const qd_megatron_settings *settings, qd_model *model);

/* An argparse.Namespace. It is NULL if Megatron-LM's arguments cannot say the settings, as for Gemma. */
qd_status qd_megatron_arguments(const qd_megatron_settings *settings, qd_arena *arena, qd_py **arguments);

#endif
