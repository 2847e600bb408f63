/* Turns a model and a recipe into tasks. Whatever can be refused is refused here. */
#ifndef QD_PLAN_H
#define QD_PLAN_H

#include "gaps.h"
#include "recipe.h"
#include "route.h"
#include "stripes.h"

/* What the output's format can hold. */
typedef struct {
    const char *format;
    bool any_scheme, tied_names, checksums, crcs, refuses_nan;
    unsigned schemes;          /* the families besides the plain schemes */
    qd_amender amend, approve; /* or NULL */
} qd_capacity;

/* A tensor whose scheme trials must decide: see trials.h. */
typedef struct {
    const qd_spec **decision;
    qd_task *trials;
    size_t n_trials, n_failed;
} qd_undecided;

typedef enum {
    QD_EQUAL,
    QD_VALUES_DIFFER,
    QD_SHAPES_DIFFER,
    QD_TYPES_DIFFER, /* so that they cannot be compared */
    QD_ONLY_IN_FIRST,
    QD_ONLY_IN_SECOND,
    QD_N_OUTCOMES
} qd_outcome;

/* What two checkpoints have under one name. Those that a task compares are equal until it is done. */
typedef struct {
    const qd_tensor *first, *second; /* one may be NULL */
    qd_outcome outcome;
    qd_gap gap;
    double rel_error;
} qd_pair;

/* Starts as zeros. It points into the models that it was made from. */
typedef struct {
    qd_model target; /* its parts have no place until a sink lays them out */
    QD_LIST(qd_task) tasks;
    QD_LIST(qd_undecided) undecided;
    QD_LIST(qd_pool *) pools;      /* whose CRCs its pass checks */
    const qd_spec **decisions;     /* one for each tensor of the source */
    QD_LIST(const char *) lacking; /* of a comparison: the original's tensors that should be there */
    QD_LIST(qd_pair) pairs;        /* of a difference, in the order of their tasks */
    uint64_t n_shared_elements;
    size_t n_scales_applied; /* weights that have joined scales */
    uint64_t input_bytes;
    uint64_t buffer_bytes;       /* the most that a rank uses */
    uint64_t least_memory_bytes; /* for --memory */
    const qd_tensor *neediest;
    bool groups_crcs; /* qd_plan_group_crcs is yet to come */
} qd_plan;

/* `first` is NULL, or an earlier plan for the same arguments whose trials are over. */
qd_status qd_plan_conversion(qd_plan *plan, const qd_model *source, const qd_recipe *recipe,
                             qd_capacity holds, uint64_t memory_bytes, const qd_plan *first);

/* The globs and renames with which a copy was made. */
typedef struct {
    const qd_recipe *recipe;
    bool is_recorded; /* in the copy, and not typed for this original, so one may match nothing */
    bool ties_head;   /* in the original, so that the copy can do without it */
} qd_filter;

/* Checks every slice of an archive and, if `original` is not NULL, compares it with that. Any other
 * checkpoint is only compared. */
qd_status qd_plan_comparison(qd_plan *plan, qd_model *copy, const qd_model *original, qd_filter filter,
                             uint64_t memory_bytes);

/* Pairs the tensors that the filter keeps by their names, compares what can be, and checks all that it reads.
 */
qd_status qd_plan_difference(qd_plan *plan, qd_model *first, qd_model *second, const qd_recipe *filter,
                             uint64_t memory_bytes);

bool qd_is_shaped_like(const qd_tensor *a, const qd_tensor *b);

/* Adds a task, unless its tensor is empty. */
qd_status qd_plan_add_task(qd_plan *plan, qd_task task, uint64_t memory_bytes);

/* These add a task, or one that checks a tensor, whose bytes another task counts as its input. */
qd_status qd_plan_add_uncounted(qd_plan *plan, qd_task task, uint64_t memory_bytes);
qd_status qd_plan_add_check(qd_plan *plan, const qd_tensor *tensor, uint64_t memory_bytes);

/* Does so for the model's replaced tensors that have checksums or CRCs. */
qd_status qd_plan_check_replaced(qd_plan *plan, const qd_model *model, uint64_t memory_bytes);

/* Once all other tasks are added, has the pass check the CRCs of every pool that they read from. */
qd_status qd_plan_pooled_crcs(qd_plan *plan, uint64_t memory_bytes);

/* Has each storage of the tensor read for its CRC, unless some task checks that already. */
qd_status qd_plan_reread_crcs(qd_plan *plan, const qd_tensor *tensor, uint64_t memory_bytes);

/* Raises the plan's figures of memory to what the task needs. Fails if it is a fit that cannot be done. */
qd_status qd_plan_count_memory(qd_plan *plan, const qd_task *task, uint64_t memory_bytes);

/* Marks the fits that all ranks do together. The others go to one rank each. */
void qd_plan_share_fits(qd_plan *plan, uint64_t n_ranks);

/* Once the fits are measured, notes those that are not worth having. */
qd_status qd_plan_note_fits(qd_plan *plan);

/* The buffers in which a rank may read ahead and write behind: what the tasks leave of --memory, up to a
 * limit. A small job has none. */
uint64_t qd_plan_overlap_bytes(const qd_plan *plan, uint64_t memory_bytes);

/* Whether the job would push much else out of the page cache. */
bool qd_plan_is_large(const qd_plan *plan, uint64_t memory_bytes);

/* Fails, with a value that would do, if a task needs more than --memory. */
qd_status qd_plan_check_memory(const qd_plan *plan, uint64_t memory_bytes);

void qd_plan_free(qd_plan *plan);

#endif
