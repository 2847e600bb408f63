#include "join_parts.h"

#include "boxes.h"
#include "expr.h"

#include <string.h>

bool qd_have_one_shape(const qd_tensor *a, const qd_tensor *b) {
    return a->dtype == b->dtype && a->n_dims == b->n_dims &&
           memcmp(a->shape, b->shape, a->n_dims * sizeof *a->shape) == 0;
}

static const qd_crc *crc_of(const qd_tensor *tensor) {
    const qd_array *array = tensor->parts;
    return array->n_boxes == 1 && qd_array_covers_its_crcs(array) ? array->boxes->crc : NULL;
}

qd_likeness qd_compare_copies(const qd_tensor *a, const qd_tensor *b) {
    if (!qd_have_one_shape(a, b)) return QD_COPIES_DIFFERENT;
    if (!crc_of(a) || !crc_of(b)) return QD_COPIES_UNKNOWN;
    return crc_of(a)->value == crc_of(b)->value ? QD_COPIES_EQUAL : QD_COPIES_DIFFERENT;
}

qd_status qd_join_parts(qd_model *model, const char *name, const qd_tensor *const *parts, size_t n_parts,
                        qd_split split) {
    const qd_tensor *first = parts[0];
    qd_tensor *joined;
    if (split == QD_SPLIT_COPIES) {
        QD_TRY(qd_model_add_tensor(model, name, first->dtype, first->shape, first->n_dims, &joined));
        joined->parts[0] = first->parts[0];
        return QD_OK;
    }
    size_t axis = split == QD_SPLIT_COLUMNS, n_pieces = qd_split_pieces(split);
    uint64_t length = first->shape[axis] / n_pieces;
    qd_array *pieces, whole;
    QD_NEW(&model->arena, pieces, n_pieces * n_parts);
    for (size_t i = 0; i < n_pieces * n_parts; i++)
        QD_TRY(qd_expr_slice(&model->arena, parts[i % n_parts]->parts, axis, i / n_parts * length, length,
                             &pieces[i]));
    QD_TRY(qd_expr_concat(&model->arena, pieces, n_pieces * n_parts, axis, &whole));
    QD_TRY(qd_model_add_tensor(model, name, whole.dtype, whole.shape, whole.n_dims, &joined));
    joined->parts[0] = whole;
    return QD_OK;
}
