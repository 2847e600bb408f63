/* Adding tasks to a plan, with the checks and the memory that each one needs. */
#include "plan.h"

#include "arithmetic.h"
#include "boxes.h"
#include "crc_groups.h"
#include "evaluate.h"
#include "fitter.h"
#include "leaves.h"

#include <inttypes.h>

enum { LONG_RUN_ELEMENTS = 1 << 24, POINTS_IN_A_RUN = 8 };
enum { MAX_OVERLAP_BYTES = 32 << 20, LARGE_JOB_OVERLAPS = 32 };

static uint64_t source_bytes(const qd_tensor *source) {
    uint64_t n_bytes = 0;
    for (size_t i = 0; i < source->n_parts; i++) n_bytes += qd_source_bytes(&source->parts[i]);
    return n_bytes;
}

/* A storage whose bytes the tasks cannot account for is read once more, as a tensor of bytes. */
static qd_status add_crc_check(qd_plan *plan, const char *name, qd_crc *crc, uint64_t memory_bytes) {
    qd_task check;
    qd_box whole = {.bytes = crc->bytes, .crc = crc};
    QD_TRY(qd_make_crc_check(plan, name, &whole, 1, crc->bytes.size_bytes, &check));
    return qd_plan_add_uncounted(plan, check, memory_bytes);
}

typedef struct {
    qd_plan *plan;
    qd_task *task;
    uint64_t memory_bytes;
    bool is_checked_on_the_way;
} crc_planner;

static qd_status plan_crc(void *context, qd_crc *crc) {
    const crc_planner *p = context;
    p->task->checks_crcs |= p->is_checked_on_the_way;
    if (!p->is_checked_on_the_way && !crc->is_planned)
        QD_TRY(add_crc_check(p->plan, p->task->source->name, crc, p->memory_bytes));
    crc->is_planned = true;
    return QD_OK;
}

static qd_status plan_crcs(qd_plan *plan, qd_task *task, bool is_read_once, uint64_t memory_bytes) {
    for (size_t i = 0; task->action != QD_COMPARE && i < task->source->n_parts; i++) {
        const qd_array *part = &task->source->parts[i];
        crc_planner p = {.plan = plan, .task = task, .memory_bytes = memory_bytes};
        /* Later parts hold scales, which neighbouring slices may both read. Reading ahead takes no CRC. */
        bool takes_shares = is_read_once && i == 0 && !qd_is_scattered(part);
        p.is_checked_on_the_way = takes_shares && qd_reads_crcs_once(part);
        if (takes_shares && !p.is_checked_on_the_way && plan->groups_crcs)
            task->crc_group = QD_AWAITS_GROUP;
        else
            QD_TRY(qd_each_crc(part, plan_crc, &p));
        task->shares_crcs |= takes_shares && qd_reads_pieces_once(part);
    }
    return QD_OK;
}

qd_status qd_plan_reread_crcs(qd_plan *plan, const qd_tensor *tensor, uint64_t memory_bytes) {
    return plan_crcs(plan, &(qd_task){.action = QD_CHECK, .source = tensor}, false, memory_bytes);
}

/* Where starting to read is dear, a rank should go on for long. */
static uint64_t least_run_elements(const qd_array *array) {
    uint64_t n_elements =
        qd_is_scattered(array) || qd_banded_bytes(array, UINT64_MAX) ? LONG_RUN_ELEMENTS : 0;
    const qd_store *store = array->store;
    if (store->kind != QD_STORE_DEFLATE) return n_elements;
    uint64_t run_bytes =
        store->n_points ? POINTS_IN_A_RUN * (store->size_bytes / store->n_points) : store->size_bytes;
    return qd_max(n_elements, run_bytes / qd_dtype_bytes(array->dtype, 1));
}

static qd_status check_fit(const qd_task *task, const qd_codec *codec, qd_fit_needs *needs) {
    QD_TRY(qd_fitter_of(codec->scheme)->check(codec, needs));
    const qd_array *read = &task->source->parts[0];
    bool is_compressed = read->store->kind == QD_STORE_DEFLATE || read->chunk.is_compressed;
    if (needs->reads_at_random &&
        (is_compressed || qd_is_scattered(read) || qd_banded_bytes(read, UINT64_MAX)))
        return qd_fail("%s reads rows at random, and here they are %s; convert it to a .qd first",
                       qd_spec_text(&codec->spec).text, is_compressed ? "compressed" : "scattered");
    return QD_OK;
}

/* Half of --memory is for reading ahead or for inflated chunks, and has to hold one chunk. */
static qd_status count_memory(qd_plan *plan, const qd_task *task, const qd_route *route,
                              uint64_t memory_bytes) {
    qd_fit_needs fit = {0};
    if (task->action == QD_FIT) QD_TRY(check_fit(task, &route->from, &fit));
    const qd_array *read = &(task->action == QD_COMPARE ? task->target : task->source)->parts[0];
    bool has_one_codec = !task->target || task->action == QD_COPY;
    uint64_t whole_bytes = fit.memory_bytes + qd_whole_bytes(read) + qd_loaded_bytes(&route->from) +
                           (has_one_codec ? 0 : qd_loaded_bytes(&route->to));
    /* Batches shrink to fit --memory, but not to make room for whole parts. */
    uint64_t batch_bytes = route->buffer_bytes;
    if (whole_bytes) batch_bytes = qd_max(batch_bytes, QD_PREFERRED_BATCH_BYTES);
    uint64_t chunk_bytes = read->chunk.is_compressed ? read->chunk.n_bytes : 0;
    uint64_t cache_bytes =
        chunk_bytes || qd_is_scattered(read) ? qd_min(memory_bytes / 2, qd_array_bytes(read)) : 0;
    uint64_t used_bytes = batch_bytes + whole_bytes + cache_bytes + chunk_bytes +
                          qd_banded_bytes(read, memory_bytes) + qd_factor_bytes(read, memory_bytes);
    /* A fitter keeps what it can of the table. */
    if (task->action == QD_FIT)
        used_bytes = qd_max(
            used_bytes, qd_min(memory_bytes, used_bytes + sizeof(float) * qd_tensor_elements(task->source)));
    if (route->from.is_open) used_bytes = qd_max(used_bytes, memory_bytes);
    plan->buffer_bytes = qd_max(plan->buffer_bytes, used_bytes);
    uint64_t least_bytes = qd_max(batch_bytes + whole_bytes, 2 * chunk_bytes);
    if (least_bytes <= plan->least_memory_bytes) return QD_OK;
    plan->least_memory_bytes = least_bytes;
    plan->neediest = task->source;
    return QD_OK;
}

qd_status qd_plan_count_memory(qd_plan *plan, const qd_task *task, uint64_t memory_bytes) {
    qd_route route;
    QD_TRY(qd_route_open(&route, task, memory_bytes));
    return count_memory(plan, task, &route, memory_bytes);
}

qd_status qd_plan_add_task(qd_plan *plan, qd_task task, uint64_t memory_bytes) {
    if (qd_tensor_elements(task.source) == 0) return QD_OK;
    qd_route route;
    QD_TRY(qd_route_open(&route, &task, memory_bytes));
    if (task.action != QD_CHECK && !task.is_trial && task.source->checksums && !route.checks_source) {
        QD_TRY(qd_plan_add_task(plan, (qd_task){.action = QD_CHECK, .source = task.source}, memory_bytes));
    } else {
        plan->input_bytes += source_bytes(task.source);
    }
    /* A fit's route has the fitted tensor first, so this covers it too. */
    if (!task.is_trial && !task.crc_group)
        QD_TRY(plan_crcs(plan, &task, !qd_is_whole(&route.from), memory_bytes));
    QD_TRY(count_memory(plan, &task, &route, memory_bytes));
    task.needs_peak = task.judges ? route.from.scheme->needs_peak
                                  : task.action == QD_RECODE && route.to.scheme->needs_peak && !route.repack;
    task.least_run_elements =
        least_run_elements(&(task.action == QD_COMPARE ? task.target : task.source)->parts[0]);
    QD_APPEND(plan->tasks, task);
    return QD_OK;
}

qd_status qd_plan_add_uncounted(qd_plan *plan, qd_task task, uint64_t memory_bytes) {
    uint64_t input_bytes = plan->input_bytes;
    QD_TRY(qd_plan_add_task(plan, task, memory_bytes));
    plan->input_bytes = input_bytes;
    return QD_OK;
}

qd_status qd_plan_add_check(qd_plan *plan, const qd_tensor *tensor, uint64_t memory_bytes) {
    return qd_plan_add_uncounted(plan, (qd_task){.action = QD_CHECK, .source = tensor}, memory_bytes);
}

qd_status qd_plan_check_replaced(qd_plan *plan, const qd_model *model, uint64_t memory_bytes) {
    for (size_t i = 0; i < model->replaced.count; i++) {
        qd_tensor *tensor = &model->replaced.items[i];
        QD_TRY(tensor->checksums ? qd_plan_add_check(plan, tensor, memory_bytes)
                                 : qd_plan_reread_crcs(plan, tensor, memory_bytes));
    }
    return QD_OK;
}

static uint64_t most_overlap_bytes(uint64_t memory_bytes) {
    return qd_min(memory_bytes / 2, MAX_OVERLAP_BYTES);
}

uint64_t qd_plan_overlap_bytes(const qd_plan *plan, uint64_t memory_bytes) {
    uint64_t most = most_overlap_bytes(memory_bytes);
    if (plan->input_bytes < 2 * most) return 0;
    return qd_min(most, memory_bytes - qd_min(plan->buffer_bytes, memory_bytes));
}

bool qd_plan_is_large(const qd_plan *plan, uint64_t memory_bytes) {
    uint64_t n_bytes = plan->input_bytes;
    for (size_t i = 0; i < plan->target.tensors.count; i++)
        n_bytes += qd_tensor_bytes(&plan->target.tensors.items[i]);
    return n_bytes >= LARGE_JOB_OVERLAPS * most_overlap_bytes(memory_bytes);
}

qd_status qd_plan_check_memory(const qd_plan *plan, uint64_t memory_bytes) {
    if (plan->least_memory_bytes <= memory_bytes) return QD_OK;
    return qd_fail("tensor '%s' needs more than --memory allows; use --memory %" PRIu64 "MiB or more",
                   plan->neediest->name, qd_ceil_div(plan->least_memory_bytes, QD_MIB));
}
