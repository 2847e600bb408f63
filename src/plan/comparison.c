/* The plan behind `verify`. */
#include "plan.h"

#include "counterparts.h"
#include "scale_tensors.h"

#include <string.h>

static bool has_shape_of(const qd_tensor *stored, const qd_tensor *original) {
    return stored->n_dims == original->n_dims &&
           memcmp(stored->shape, original->shape, stored->n_dims * sizeof *stored->shape) == 0;
}

static qd_status check_comparable(const qd_tensor *stored, const qd_tensor *original) {
    if (!original) return qd_fail("it is missing");
    if (!has_shape_of(stored, original)) return qd_fail("its shape differs");
    if (stored->dtype != original->dtype &&
        !(qd_dtype_is_wide_float(stored->dtype) && qd_dtype_is_wide_float(original->dtype)))
        return qd_fail("it is %s, not %s", qd_dtype_name(original->dtype), qd_dtype_name(stored->dtype));
    qd_codec codec;
    QD_TRY(qd_tensor_codec(original, &codec));
    if (!codec.scheme->is_plain && stored->view.n_cols != original->view.n_cols)
        return qd_fail("it is quantized along other axes");
    return QD_OK;
}

static qd_status add_tasks(qd_plan *plan, qd_model *copy, const qd_model *original, const qd_names *names,
                           qd_filter filter, uint64_t memory_bytes) {
    const qd_tensor **counterparts;
    QD_NEW(&plan->target.arena, counterparts, copy->tensors.count);
    if (original) QD_TRY(qd_find_counterparts(plan, copy, original, names, filter, counterparts));
    for (size_t i = 0; i < copy->tensors.count; i++) {
        qd_tensor *stored = &copy->tensors.items[i];
        if (!stored->checksums) QD_TRY(qd_choose_own_slice(stored));
        qd_task task = {.action = QD_CHECK, .source = stored};
        if (original) {
            const qd_tensor *found = counterparts[i];
            const qd_tensor *scales =
                found && qd_dtype_is_wide_float(stored->dtype) ? qd_find_scales(names, found) : NULL;
            if (scales)
                QD_TRY(qd_join_scales(&plan->target, found, scales, qd_scale_block_of(original), &found));
            if (check_comparable(stored, found) != QD_OK)
                return qd_fail("%s: tensor '%s': %s; give --against the checkpoint that %s was made from%s",
                               original->path, stored->name, qd_message(), copy->path,
                               found ? "" : ", and any --rename that made it");
            task = (qd_task){.action = QD_COMPARE,
                             .source = stored,
                             .target = (qd_tensor *)found,
                             .judges = !stored->checksums};
        }
        if (original || stored->tied_to == QD_UNTIED) QD_TRY(qd_plan_add_task(plan, task, memory_bytes));
    }
    QD_TRY_IN(qd_plan_check_memory(plan, memory_bytes), "%s", copy->path);
    return QD_OK;
}

qd_status qd_plan_comparison(qd_plan *plan, qd_model *copy, const qd_model *original, qd_filter filter,
                             uint64_t memory_bytes) {
    qd_names names = {0};
    qd_status status = original ? qd_names_index(original, &names) : QD_OK;
    if (status == QD_OK) status = add_tasks(plan, copy, original, &names, filter, memory_bytes);
    qd_names_free(&names);
    return status;
}
