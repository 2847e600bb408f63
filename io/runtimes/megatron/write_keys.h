/* What a distributed checkpoint calls the tensors and objects of a model that megatron_lower.h has made. */
#ifndef QD_MEGATRON_WRITE_KEYS_H
#define QD_MEGATRON_WRITE_KEYS_H

#include "model.h"
#include "text.h"

/* Megatron's own layers save a few norms under other names than Transformer Engine's. A second copy under
 * those lets either load the checkpoint. */
qd_status qd_add_local_norms(qd_model *model);

/* Puts the prefix before each name, and gives what is stacked the stack's key as its alias. */
qd_status qd_give_saved_keys(qd_model *model, const char *prefix, bool stacks_layers);

/* Appends a line for each `_extra_state` that either kind of layer asks for. */
qd_status qd_list_extra_states(qd_model *model, qd_text *names);

#endif
