#include "join_parts.h"

#include "boxes.h"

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

typedef struct {
    uint64_t origin[2], extent[2];
} box_lists;

/* The `piece`-th `length` entries of an axis of the part. A torch file gives a tensor at most one box. */
static qd_box cut_box(const qd_array *part, size_t axis, uint64_t piece, uint64_t length, box_lists *lists) {
    qd_box box = part->n_boxes ? part->boxes[0]
                               : (qd_box){.bytes = {part->store, part->offset_bytes, qd_array_bytes(part)}};
    memcpy(lists->extent, part->shape, part->n_dims * sizeof *part->shape);
    lists->extent[axis] = length;
    box.origin = lists->origin;
    box.extent = lists->extent;
    uint64_t stride = box.strides ? box.strides[0] : qd_shape_elements(part->shape + 1, part->n_dims - 1);
    uint64_t skipped_bytes = qd_dtype_bytes(part->dtype, piece * length * stride);
    box.bytes.offset_bytes += skipped_bytes;
    box.bytes.size_bytes -= skipped_bytes;
    return box;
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
    uint64_t shape[2], length = first->shape[axis] / n_pieces;
    memcpy(shape, first->shape, first->n_dims * sizeof *shape);
    shape[axis] *= n_parts;
    QD_TRY(qd_model_add_tensor(model, name, first->dtype, shape, first->n_dims, &joined));
    joined->parts->store = first->parts->store;
    qd_box *boxes;
    box_lists *lists;
    QD_NEW(&model->arena, boxes, n_pieces * n_parts);
    QD_NEW(&model->arena, lists, n_pieces * n_parts);
    for (size_t i = 0; i < n_pieces * n_parts; i++) {
        boxes[i] = cut_box(parts[i % n_parts]->parts, axis, i / n_parts, length, &lists[i]);
        lists[i].origin[axis] = i * length;
    }
    return qd_array_set_boxes(model, joined->parts, boxes, n_pieces * n_parts);
}
