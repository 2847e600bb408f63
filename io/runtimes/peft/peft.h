/* PEFT's LoRA adapters, merged into a model that has Hugging Face's names. Nothing here reads a weight: the
 * tensors that change become expressions over the model's and the adapter's. */
#ifndef QD_PEFT_H
#define QD_PEFT_H

#include "model.h"

/* An adapter, before or after it is opened. */
typedef struct {
    const char *path; /* for messages */
    qd_side_file config, weights;
    const qd_model *folder; /* whose tokenizer comes with it, or NULL */
    qd_model *tensors;      /* NULL until it is open */
} qd_adapter;

/* Whether an adapter lies beside the model's weights, where transformers would apply it. */
qd_status qd_find_adapter_beside(const qd_model *model, qd_adapter *adapter, bool *is_found);

/* Takes that adapter's files out of the model. */
void qd_drop_adapter_files(qd_model *model);

/* Finds the adapter in a folder. `model` owns the memory, here and below. */
qd_status qd_find_adapter(qd_model *model, const char *folder, qd_adapter *adapter);

/* For an adapter whose tensors are open already, from an archive or from a file beside its config. */
qd_status qd_find_adapter_config(qd_model *model, qd_model *tensors, qd_adapter *adapter);

/* Reads its list of tensors, unless it is open. */
qd_status qd_open_adapter(qd_model *model, qd_adapter *adapter);

/* The model's codes are joined with their scales. Fails unless each of the adapter's tensors has its place.
 */
qd_status qd_merge_adapter(qd_model *model, qd_adapter *adapter);

#endif
