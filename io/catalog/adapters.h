/* The adapters of a source, which lifting merges. */
#ifndef QD_ADAPTERS_H
#define QD_ADAPTERS_H

#include "catalog.h"
#include "peft.h"

typedef struct {
    qd_adapter *items; /* in the order of merging; the model owns them */
    size_t count;
} qd_adapters;

qd_status qd_has_adapter_beside(const qd_model *model, bool *is_found);

/* For `verify`. Fails if the copy has an adapter beside its weights that is not the original's. */
qd_status qd_check_carried_adapter(const qd_model *copy, const qd_model *original, bool *is_carried);

/* For an average, whose inputs each get their own adapter before the result gets those of --lora. */
qd_status qd_refuse_named_adapter_beside(qd_model *model, const qd_source_options *options);

/* If the options have the adapter beside the weights merged, its files leave the model. */
qd_status qd_list_adapters(qd_model *model, const qd_source_options *options, qd_adapters *adapters);

/* The model has Hugging Face's names by now. */
qd_status qd_merge_adapters(qd_model *model, qd_adapters adapters, const qd_recipe *recipe);

#endif
