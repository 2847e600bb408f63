/* Between plain weights and the tensors that a dialect's rows make of them. Messages give the cause alone. */
#ifndef QD_FORMS_H
#define QD_FORMS_H

#include "family.h"

typedef struct {
    uint32_t n_dims;
    uint64_t axes[QD_MAX_AXES + 1];
} qd_shape;

/* A row in one layer, for weights or for biases. The layer has them for all of its roles. */
typedef struct {
    const qd_settings *settings;
    const qd_tensor_row *row;
    qd_parameter parameter;
} qd_use;

/* Of one expert, if the row is stacked. */
qd_shape qd_shape_in_dialect(qd_use use);

/* Whether the dialect's tensor is just the plain weight. */
bool qd_is_plain_row(const qd_tensor_row *row);

/* From a plain weight for each of the row's roles. */
qd_status qd_give_form(qd_arena *arena, qd_use use, const qd_tensor *weights, qd_tensor *result);

/* The reverse, from a tensor for `use.row` and for each row that continues it. It gives a weight for each
 * role, and does that for each expert if the row is stacked. */
qd_status qd_undo_form(qd_arena *arena, qd_use use, const qd_tensor *tensors, qd_tensor *weights);

/* The number of experts in a stacked row, and otherwise 1. */
size_t qd_count_stacked(qd_use use);

size_t qd_count_continued(const qd_tensor_row *row);

#endif
