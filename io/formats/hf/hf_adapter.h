/* PEFT adapters. Where a folder holds one beside its weights, transformers loads the two as one model. */
#ifndef QD_HF_ADAPTER_H
#define QD_HF_ADAPTER_H

#include "format.h"

#define QD_HF_ADAPTER_CONFIG "adapter_config.json"

/* Whether the tensors are named as in a saved LoRA adapter, whatever file holds them now. */
bool qd_has_adapter_tensors(const qd_model *model);

/* The weights of an adapter that lies among the side files, or NULL. */
const qd_side_file *qd_find_adapter(const qd_model *model);

/* Fails if an adapter in the existing output folder would stay, and be applied to the new weights. */
qd_status qd_check_older_adapter(const qd_model *model, const char *folder, const char *weights_name);

#endif
