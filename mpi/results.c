#include "results.h"

#include "arithmetic.h"
#include "crc.h"
#include "file.h"
#include "leaves.h"
#include "pools.h"
#include "reader.h"

#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

double qd_slices_error(const qd_slice_result *results, uint64_t n_slices) {
    return qd_relative_error(qd_slices_sums(results, n_slices));
}

static void record_written_crcs(qd_tensor *target, const qd_slice_result *results, uint64_t n_slices) {
    qd_array *array = target->parts, *pieces = array->n_pieces ? array->pieces : array;
    uint64_t n_pieces = array->n_pieces ? array->n_pieces : 1;
    uint64_t piece_elements = qd_shape_elements(pieces->shape, pieces->n_dims);
    for (uint64_t i = 0; i < n_slices; i++) {
        qd_region slice = qd_grid_at(qd_whole(target->view), target->slice, i);
        uint64_t first = (slice.row * target->view.n_cols + slice.col) / piece_elements;
        for (uint64_t j = first; j < first + 2 && j < n_pieces; j++)
            pieces[j].crc ^= results[i].crc_written[j % 2];
    }
}

typedef struct {
    qd_reader reader;
    const qd_store *damaged;
} crc_search;

static qd_status recheck_crc(void *context, qd_crc *crc) {
    crc_search *search = context;
    uint32_t value = 0;
    for (uint64_t at = 0, n; !search->damaged && at < crc->bytes.size_bytes; at += n) {
        char bytes[1 << 16];
        n = qd_min(crc->bytes.size_bytes - at, sizeof bytes);
        QD_TRY(qd_range_read(&search->reader, crc->bytes, at, n, bytes));
        value = libdeflate_crc32(value, bytes, n);
    }
    if (!search->damaged && value != crc->value) search->damaged = crc->bytes.store;
    return QD_OK;
}

/* The shares of all the files that a tensor is made from come as one, so this reads each again. */
static const qd_store *find_damaged(const qd_array *array) {
    crc_search search = {0};
    qd_each_crc(array, recheck_crc, &search);
    qd_reader_close(&search.reader);
    return search.damaged;
}

/* Each task's difference goes to the first of its group, or to the pools' shares. */
static void record_read_crcs(qd_pass *pass, size_t index, const qd_slice_result *results, uint64_t n_slices) {
    const qd_task *task = &pass->plan->tasks.items[index];
    size_t first = task->crc_group ? task->crc_group - 1 : index;
    uint32_t *difference = &pass->crc_differences[task->shares_crcs ? pass->plan->tasks.count : first];
    if (task->checks_crcs)
        *difference ^= task->crc_group ? task->group_crc : qd_expected_crc(task->source->parts);
    for (uint64_t i = 0; i < n_slices; i++) *difference ^= results[i].crc_read;
}

static qd_status check_crcs(const qd_plan *plan, const uint32_t *differences) {
    const qd_task *tasks = plan->tasks.items;
    for (size_t i = 0; i < plan->tasks.count; i++) {
        const qd_array *read = tasks[i].source->parts;
        if (differences[i] == 0) continue;
        const qd_store *damaged = read->expr && !tasks[i].crc_group ? find_damaged(read) : NULL;
        if (damaged)
            return qd_fail("%s: tensor '%s': wrong CRC; " QD_DAMAGED, damaged->label, tasks[i].source->name);
        return qd_fail("%s: tensor '%s'%s: wrong CRC%s; " QD_DAMAGED, read->store->label,
                       tasks[i].source->name, tasks[i].crc_group ? ", or one that is stored with it" : "",
                       read->n_boxes > 1 || tasks[i].crc_group
                           ? ", in this file or another that holds chunks of it"
                           : "");
    }
    return qd_check_pools(plan, differences[plan->tasks.count]);
}

static void record_task(qd_task *task, const qd_slice_result *results, uint64_t n_slices) {
    for (uint64_t i = 0; task->action == QD_SURVEY && i < n_slices; i++)
        task->peak = fmaxf(task->peak, results[i].peak);
    if (task->is_trial && task->action == QD_RECODE)
        task->finding->rel_error = qd_slices_error(results, n_slices);
    if (task->is_trial || !task->target) return;
    if (task->action != QD_COPY) task->target->rel_error = qd_slices_error(results, n_slices);
    if (task->action == QD_FIT) task->target->mean_row_error = task->finding->mean_row_error;
    for (uint64_t i = 0; task->target->checksums && i < n_slices; i++)
        task->target->checksums[i] = results[i].checksums;
    if (task->makes_crc) record_written_crcs(task->target, results, n_slices);
}

static void record_tasks(qd_pass *pass, bool is_over) {
    for (; pass->n_entered_tasks < pass->plan->tasks.count; pass->n_entered_tasks++) {
        qd_task *task = &pass->plan->tasks.items[pass->n_entered_tasks];
        uint64_t n_slices = qd_tensor_slices(qd_task_grid(task));
        if (!is_over && memchr(pass->was_done + pass->n_entered, false, n_slices)) return;
        record_read_crcs(pass, pass->n_entered_tasks, pass->results + pass->n_entered, n_slices);
        record_task(task, pass->results + pass->n_entered, n_slices);
        pass->n_entered += n_slices;
    }
}

/* The results of a trillion parameters take as much as a third of the plan. */
void qd_pass_record_marked(qd_pass *pass) {
    record_tasks(pass, false);
    uint64_t page_bytes = (uint64_t)sysconf(_SC_PAGESIZE), base = (uintptr_t)pass->results;
    uint64_t first = qd_round_up(base + pass->n_released, page_bytes);
    uint64_t end = (base + pass->n_entered * sizeof *pass->results) / page_bytes * page_bytes;
    if (first >= end) return;
    madvise((char *)pass->results + (first - base), end - first, MADV_DONTNEED);
    pass->n_released = end - base;
}

qd_status qd_pass_record(qd_pass *pass) {
    const qd_plan *plan = pass->plan;
    record_tasks(pass, true);
    QD_TRY(check_crcs(plan, pass->crc_differences));
    qd_tensor *tensors = plan->target.tensors.items;
    for (size_t i = 0; i < plan->target.tensors.count; i++) {
        if (tensors[i].tied_to == QD_UNTIED) continue;
        tensors[i].rel_error = tensors[tensors[i].tied_to].rel_error;
        tensors[i].mean_row_error = tensors[tensors[i].tied_to].mean_row_error;
    }
    return QD_OK;
}
