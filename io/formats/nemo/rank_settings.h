/* The settings that tell how a model is cut among ranks, under Megatron's keys wherever they come from. */
#ifndef QD_RANK_SETTINGS_H
#define QD_RANK_SETTINGS_H

#include "model_config.h"
#include "pickle.h"

#define QD_TENSOR_RANKS "tensor_model_parallel_size"
#define QD_PIPELINE_RANKS "pipeline_model_parallel_size"
#define QD_EXPERT_RANKS "expert_model_parallel_size"
#define QD_EXPERT_TENSOR_RANKS "expert_tensor_parallel_size"
#define QD_VIRTUAL_STAGES "virtual_pipeline_model_parallel_size"
#define QD_FIRST_STAGE_LAYERS "decoder_first_pipeline_num_layers"
#define QD_LAST_STAGE_LAYERS "decoder_last_pipeline_num_layers"
#define QD_VOCABULARY_MULTIPLE "make_vocab_size_divisible_by"

/* From the rank files' `args`, or else model_config.yaml, or else the config.json of `like`, which may be
 * NULL, or of the model. */
qd_status qd_read_rank_settings(qd_model *model, const qd_model *like, qd_model_config *config);

/* Adds the scalars of the pickle's `args`, and its checkpoint_version. */
qd_status qd_config_read_arguments(qd_model_config *config, const qd_py *root);

/* Adds the sizes in the model's config.json. */
qd_status qd_config_read_json(qd_model_config *config, const qd_model *model);

/* 0 if the settings do not say. */
uint64_t qd_config_experts(const qd_model_config *config);

/* Replaces the model's model_config.yaml, if `config` was read from it. */
qd_status qd_edit_nemo_config(qd_model *model, const qd_model_config *config, const qd_config_edit *edits,
                              size_t n_edits);

#endif
