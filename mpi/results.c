#include "results.h"

#include "file.h"
#include "leaves.h"

#include <math.h>

double qd_slices_error(const qd_slice_result *results, uint64_t n_slices) {
    return qd_relative_error(qd_slices_sums(results, n_slices));
}

static void record_written_crcs(qd_tensor *target, const qd_slice_result *results, uint64_t n_slices) {
    qd_array *array = target->parts, *pieces = array->pieces ? array->pieces : array;
    uint64_t n_pieces = array->pieces ? array->n_pieces : 1;
    uint64_t piece_elements = qd_shape_elements(pieces->shape, pieces->n_dims);
    for (uint64_t i = 0; i < n_slices; i++) {
        qd_region slice = qd_grid_at(qd_whole(target->view), target->slice, i);
        uint64_t first = (slice.row * target->view.n_cols + slice.col) / piece_elements;
        for (uint64_t j = first; j < first + 2 && j < n_pieces; j++)
            pieces[j].crc ^= results[i].crc_written[j % 2];
    }
}

static qd_status check_crcs(const qd_task *task, const qd_slice_result *results, uint64_t n_slices) {
    const qd_array *read = &task->source->parts[0];
    uint32_t difference = task->checks_crcs ? qd_expected_crc(read) : 0;
    for (uint64_t i = 0; i < n_slices; i++) difference ^= results[i].crc_read;
    if (difference == 0) return QD_OK;
    return qd_fail("%s: tensor '%s': wrong CRC%s; " QD_DAMAGED, read->store->label, task->source->name,
                   read->n_boxes > 1 ? ", in this file or another that holds chunks of it" : "");
}

static qd_status record_task(qd_task *task, const qd_slice_result *results, uint64_t n_slices) {
    for (uint64_t i = 0; task->action == QD_SURVEY && i < n_slices; i++)
        task->peak = fmaxf(task->peak, results[i].peak);
    if (task->is_trial && task->action == QD_RECODE)
        task->finding->rel_error = qd_slices_error(results, n_slices);
    QD_TRY(check_crcs(task, results, n_slices));
    if (task->is_trial || !task->target) return QD_OK;
    if (task->action != QD_COPY) task->target->rel_error = qd_slices_error(results, n_slices);
    if (task->action == QD_FIT) task->target->mean_row_error = task->finding->mean_row_error;
    for (uint64_t i = 0; task->target->checksums && i < n_slices; i++)
        task->target->checksums[i] = results[i].checksums;
    if (task->makes_crc) record_written_crcs(task->target, results, n_slices);
    return QD_OK;
}

qd_status qd_record_results(qd_plan *plan, const qd_slice_result *results) {
    for (size_t i = 0; i < plan->tasks.count; i++) {
        uint64_t n_slices = qd_tensor_slices(qd_task_grid(&plan->tasks.items[i]));
        QD_TRY(record_task(&plan->tasks.items[i], results, n_slices));
        results += n_slices;
    }
    qd_tensor *tensors = plan->target.tensors.items;
    for (size_t i = 0; i < plan->target.tensors.count; i++) {
        if (tensors[i].tied_to == QD_UNTIED) continue;
        tensors[i].rel_error = tensors[tensors[i].tied_to].rel_error;
        tensors[i].mean_row_error = tensors[tensors[i].tied_to].mean_row_error;
    }
    return QD_OK;
}
