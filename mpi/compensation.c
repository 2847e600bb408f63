#include "compensation.h"

#include "arithmetic.h"
#include "compensate.h"

typedef struct {
    qd_access *access;
    const qd_importance *importance;
    uint64_t set;
} hessian_reader;

static qd_status read_hessian(void *context, qd_hessian_part part, uint64_t first, uint64_t count,
                              void *elements) {
    const hessian_reader *r = context;
    const qd_importance *of = r->importance;
    const qd_array *array = part == QD_SUMS ? &of->sums : part == QD_ORDER ? &of->order : &of->factor;
    uint64_t set = array->shape[0] > 1 ? r->set : 0;
    return qd_access_read(r->access, array, qd_dtype_bytes(array->dtype, set * array->shape[1] + first),
                          qd_dtype_bytes(array->dtype, count), elements, NULL);
}

qd_status qd_encode_compensated(qd_access *access, const qd_importance *importance, const qd_side *to,
                                qd_region tile, qd_tile_values values, void *room, qd_error_sums *sums) {
    uint64_t set_rows = to->codec->matrix.view.n_rows / importance->sums.shape[0];
    for (qd_region rows = tile; rows.row < tile.row + tile.n_rows; rows.row += rows.n_rows) {
        hessian_reader reader = {.access = access, .importance = importance, .set = rows.row / set_rows};
        rows.n_rows = qd_min((reader.set + 1) * set_rows, tile.row + tile.n_rows) - rows.row;
        qd_region before = {.row = tile.row, .n_rows = rows.row - tile.row, .n_cols = tile.n_cols};
        void *parts[QD_MAX_PARTS];
        for (size_t i = 0; i < to->codec->n_parts; i++) {
            const qd_part_layout *part = &to->codec->parts[i];
            parts[i] = (char *)to->tile[i] + (part->is_common ? 0 : qd_part_bytes(part, before));
        }
        QD_TRY(qd_compensate(
            to->codec, rows, (const char *)values.bytes + qd_dtype_bytes(values.dtype, qd_area(before)),
            values.dtype, (qd_hessian_source){.read = read_hessian, .context = &reader}, room, parts, sums));
    }
    return QD_OK;
}
