#include "imatrix_extras.h"

#include "file.h"
#include "hessian.h"
#include "imatrix_names.h"

#include <math.h>
#include <stdio.h>

static qd_status refuse(const char *name) {
    return qd_fail("tensor '%s': it is missing, or not as qdist calibrate writes it; " QD_DAMAGED, name);
}

/* Leaves *value alone if there is no such tensor. */
static qd_status read_number(qd_imatrix_file imatrix, const char *entry, const char *ending, qd_dtype dtype,
                             void *value, bool *is_there) {
    char name[QD_MAX_NAME_BYTES];
    snprintf(name, sizeof name, "%s%s", entry, ending);
    const qd_tensor *tensor = qd_names_find(imatrix.names, name);
    *is_there = tensor != NULL;
    if (!tensor) return QD_OK;
    if (tensor->parts->dtype != dtype || qd_tensor_elements(tensor) != 1) return refuse(name);
    return qd_range_read(imatrix.reader, imatrix.file, tensor->parts->offset_bytes, qd_dtype_bytes(dtype, 1),
                         value);
}

qd_status qd_find_sensitivity(qd_imatrix_file imatrix, const char *entry, qd_tensor *tensor) {
    QD_TRY(read_number(imatrix, entry, QD_SENSITIVITY_ENDING, QD_F32, &tensor->sensitivity,
                       &tensor->has_sensitivity));
    return isfinite(tensor->sensitivity) && tensor->sensitivity >= 0 ? QD_OK : refuse(entry);
}

static qd_status find_sets(qd_imatrix_file imatrix, const char *name, qd_dtype dtype, qd_extent wanted,
                           uint32_t expert, qd_arena *arena, qd_array *array) {
    const qd_tensor *tensor = qd_names_find(imatrix.names, name);
    if (!tensor || tensor->parts->dtype != dtype || tensor->n_dims != 2 || tensor->shape[1] != wanted.n_cols)
        return refuse(name);
    if (tensor->shape[0] == 1) {
        wanted.n_rows = 1;
        expert = 0;
    }
    if (expert + wanted.n_rows > tensor->shape[0]) return refuse(name);
    *array = (qd_array){
        .dtype = dtype,
        .n_dims = 2,
        .shape = qd_arena_copy(arena, (uint64_t[]){wanted.n_rows, wanted.n_cols}, 2 * sizeof(uint64_t)),
        .store = imatrix.file.store,
        .offset_bytes = tensor->parts->offset_bytes + qd_dtype_bytes(dtype, expert * wanted.n_cols)};
    return array->shape ? QD_OK : qd_fail_memory();
}

qd_status qd_find_hessian(qd_imatrix_file imatrix, const char *entry, uint32_t expert, qd_arena *arena,
                          qd_importance *importance) {
    int32_t number;
    QD_TRY(read_number(imatrix, entry, QD_HESSIAN_ENDING, QD_I32, &number, &importance->has_hessian));
    if (!importance->has_hessian) return QD_OK;
    qd_extent sums = {importance->sums.shape[0], importance->sums.shape[1]};
    char name[32];
    snprintf(name, sizeof name, QD_ORDER_NAME, number);
    QD_TRY(find_sets(imatrix, name, QD_I32, sums, expert, arena, &importance->order));
    snprintf(name, sizeof name, QD_FACTOR_NAME, number);
    return find_sets(imatrix, name, QD_F16, (qd_extent){sums.n_rows, qd_hessian_values(sums.n_cols)}, expert,
                     arena, &importance->factor);
}
