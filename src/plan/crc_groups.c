/* The shares of a storage's bytes XOR to its CRC, whichever tasks read them. So tasks that meet in a storage
 * form a group, whose shares together must give all its CRCs:
 *
 *   1. Each task's source is traced to the runs of bytes that it reads, and their ends are sorted.
 *   2. Tasks with a run in one storage are united.
 *   3. Bytes that no task reads would be missing, and those that two read would cancel out. So where an even
 *      number of runs lie, one more task reads them: the padding of a vocabulary, or what a filter left. */
#include "crc_groups.h"

#include "arithmetic.h"
#include "boxes.h"
#include "leaves.h"

#include <stdlib.h>

enum { CHECK_SLICE_BYTES = 4 << 20, MAX_EDGES = 1 << 22, MAX_GAPS = 1 << 12 };

/* Where a run starts or ends. */
typedef struct {
    qd_crc *crc;
    uint64_t offset_bytes;
    uint32_t task, serial;
} edge;

typedef struct {
    const edge *first, *end;
    uint32_t serial; /* the least of its edges', which orders storages the same in every run */
} storage;

typedef struct {
    qd_plan *plan;
    uint64_t memory_bytes;
    uint32_t task; /* that is being traced */
    QD_LIST(edge) edges;
    QD_LIST(storage) storages;
    qd_box *gaps;
    uint64_t (*places)[2]; /* each gap's origin and extent */
} grouper;

qd_status qd_make_crc_check(qd_plan *plan, const char *name, const qd_box *boxes, size_t n_boxes,
                            uint64_t n_bytes, qd_task *task) {
    struct {
        qd_tensor tensor;
        qd_array array;
        uint64_t n_bytes;
    } * check;
    QD_NEW(&plan->target.arena, check, 1);
    check->n_bytes = n_bytes;
    check->array = (qd_array){.dtype = QD_U8, .n_dims = 1, .shape = &check->n_bytes};
    QD_TRY(qd_array_set_boxes(&plan->target.arena, &check->array, boxes, n_boxes));
    check->tensor = (qd_tensor){.name = name,
                                .dtype = QD_U8,
                                .n_dims = 1,
                                .shape = check->array.shape,
                                .view = {1, n_bytes},
                                .scheme = &qd_spec_none,
                                .n_parts = 1,
                                .parts = &check->array,
                                .slice = {1, qd_min(n_bytes, CHECK_SLICE_BYTES)},
                                .tied_to = QD_UNTIED};
    *task = (qd_task){.action = QD_CHECK, .source = &check->tensor};
    return QD_OK;
}

static qd_status add_run(void *context, qd_crc *crc, qd_run bytes) {
    grouper *p = context;
    edge start = {
        .crc = crc, .offset_bytes = bytes.first, .task = p->task, .serial = (uint32_t)p->edges.count};
    QD_APPEND(p->edges, start);
    start.offset_bytes = bytes.end;
    QD_APPEND(p->edges, start);
    return QD_OK;
}

static qd_status note_unplanned(void *is_needed, qd_crc *crc) {
    *(bool *)is_needed |= !crc->is_planned;
    return QD_OK;
}

static qd_status trace(grouper *p) {
    qd_task *task = &p->plan->tasks.items[p->task];
    const qd_tensor *source = task->source;
    size_t n_edges = p->edges.count;
    bool is_needed = false, is_traced = false;
    task->crc_group = 0;
    QD_TRY(qd_each_crc(source->parts, note_unplanned, &is_needed));
    if (is_needed && n_edges < MAX_EDGES) QD_TRY(qd_each_crc_run(source->parts, add_run, p, &is_traced));
    if (!is_traced) {
        p->edges.count = n_edges;
        return qd_plan_reread_crcs(p->plan, source, p->memory_bytes);
    }
    task->checks_crcs = true;
    task->crc_group = p->task + 1;
    return QD_OK;
}

static int compare_edges(const void *left, const void *right) {
    const edge *a = left, *b = right;
    if (a->crc != b->crc) return (uintptr_t)a->crc < (uintptr_t)b->crc ? -1 : 1;
    if (a->offset_bytes != b->offset_bytes) return a->offset_bytes < b->offset_bytes ? -1 : 1;
    return (a->serial > b->serial) - (a->serial < b->serial);
}

static int compare_storages(const void *left, const void *right) {
    const storage *a = left, *b = right;
    return (a->serial > b->serial) - (a->serial < b->serial);
}

static qd_task *find_leader(qd_task *tasks, qd_task *task) {
    while (&tasks[task->crc_group - 1] != task) {
        task->crc_group = tasks[task->crc_group - 1].crc_group;
        task = &tasks[task->crc_group - 1];
    }
    return task;
}

static void unite(qd_task *tasks, size_t one, size_t other) {
    qd_task *a = find_leader(tasks, &tasks[one]), *b = find_leader(tasks, &tasks[other]);
    a->crc_group = b->crc_group = (uint32_t)qd_min(a->crc_group, b->crc_group);
}

static qd_status list_storages(grouper *p) {
    qsort(p->edges.items, p->edges.count, sizeof *p->edges.items, compare_edges);
    for (const edge *e = p->edges.items; e < p->edges.items + p->edges.count; e++) {
        if (e == p->edges.items || e[-1].crc != e->crc)
            QD_APPEND(p->storages, (storage){.first = e, .serial = e->serial});
        storage *s = &p->storages.items[p->storages.count - 1];
        s->end = e + 1;
        s->serial = (uint32_t)qd_min(s->serial, e->serial);
        unite(p->plan->tasks.items, s->first->task, e->task);
    }
    qsort(p->storages.items, p->storages.count, sizeof *p->storages.items, compare_storages);
    return QD_OK;
}

static qd_status read_gaps(grouper *p, const storage *s, size_t n_gaps, uint64_t n_bytes) {
    qd_task check, member = p->plan->tasks.items[s->first->task];
    QD_TRY(qd_make_crc_check(p->plan, member.source->name, p->gaps, n_gaps, n_bytes, &check));
    check.checks_crcs = true;
    check.crc_group = member.crc_group;
    return qd_plan_add_uncounted(p->plan, check, p->memory_bytes);
}

/* A gap lies before the first edge, between the second and the third, and so on. */
static qd_status complete(grouper *p, const storage *s) {
    qd_crc *crc = s->first->crc;
    p->plan->tasks.items[s->first->task].group_crc ^= crc->value;
    crc->is_planned = true;
    size_t n_gaps = 0, n_edges = (size_t)(s->end - s->first);
    uint64_t n_bytes = 0;
    for (size_t i = 0; i <= n_edges; i += 2) {
        uint64_t start = i ? s->first[i - 1].offset_bytes : crc->bytes.offset_bytes;
        uint64_t end =
            i < n_edges ? s->first[i].offset_bytes : crc->bytes.offset_bytes + crc->bytes.size_bytes;
        if (start < end) {
            uint64_t *place = p->places[n_gaps];
            place[0] = n_bytes;
            place[1] = end - start;
            p->gaps[n_gaps++] = (qd_box){.bytes = {crc->bytes.store, start, end - start},
                                         .origin = place,
                                         .extent = place + 1,
                                         .crc = crc};
            n_bytes += end - start;
        }
        if (n_gaps == 0 || (n_gaps < MAX_GAPS && i < n_edges)) continue;
        QD_TRY(read_gaps(p, s, n_gaps, n_bytes));
        n_gaps = n_bytes = 0;
    }
    return QD_OK;
}

static qd_status group(grouper *p) {
    qd_plan *plan = p->plan;
    for (size_t n_tasks = plan->tasks.count; p->task < n_tasks; p->task++)
        if (plan->tasks.items[p->task].crc_group == QD_AWAITS_GROUP) QD_TRY(trace(p));
    if (p->edges.count == 0) return QD_OK;
    QD_TRY(list_storages(p));
    for (qd_task *task = plan->tasks.items; task < plan->tasks.items + plan->tasks.count; task++)
        if (task->crc_group) task->crc_group = find_leader(plan->tasks.items, task)->crc_group;
    QD_NEED(p->gaps = calloc(MAX_GAPS, sizeof *p->gaps));
    QD_NEED(p->places = calloc(MAX_GAPS, sizeof *p->places));
    for (size_t i = 0; i < p->storages.count; i++) QD_TRY(complete(p, &p->storages.items[i]));
    return QD_OK;
}

qd_status qd_plan_group_crcs(qd_plan *plan, uint64_t memory_bytes) {
    grouper p = {.plan = plan, .memory_bytes = memory_bytes};
    plan->groups_crcs = false;
    qd_status status = group(&p);
    free(p.edges.items);
    free(p.storages.items);
    free(p.gaps);
    free(p.places);
    return status;
}
