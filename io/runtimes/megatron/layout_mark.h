/* A few settings tell how the tensors lie, and no config.json can stand in for them. A copy under Megatron's
 * names that lost them would later convert to a wrong model. */
#ifndef QD_LAYOUT_MARK_H
#define QD_LAYOUT_MARK_H

#include "format.h"
#include "megatron_settings.h"

/* Where they are unusual, and the sink would lose them, this marks a safetensors file and refuses any other.
 */
qd_status qd_megatron_mark_layout(qd_model *model, const qd_format *sink);

/* Gives values to settings that have none, if the model has the mark. Their trainer stays QD_NO_TRAINER. */
qd_status qd_read_layout_mark(const qd_model *model, qd_megatron_settings *settings);

#endif
