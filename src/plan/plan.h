/* Turns a model and a recipe into tasks. Whatever can be refused is refused here. */
#ifndef QD_PLAN_H
#define QD_PLAN_H

#include "recipe.h"
#include "route.h"

/* What the output's format can hold. */
typedef struct {
    const char *format;
    bool any_scheme, tied_names, checksums, crcs;
} qd_holds;

/* Starts as zeros. It points into the models that it was made from. */
typedef struct {
    qd_model target; /* its parts have no place until a sink lays them out */
    QD_LIST(qd_task) tasks;
    size_t n_scales_applied, n_scales_kept; /* of FP8 weights with scale tensors */
    uint64_t input_bytes;
    uint64_t buffer_bytes;       /* the most that a rank uses */
    uint64_t least_memory_bytes; /* for --memory */
    const qd_tensor *neediest;
} qd_plan;

qd_status qd_plan_conversion(qd_plan *plan, const qd_model *source, const qd_recipe *recipe, qd_holds holds,
                             uint64_t memory_bytes);

/* Checks every slice of an archive and, if `original` is not NULL, compares it with that. */
qd_status qd_plan_comparison(qd_plan *plan, const qd_model *archive, const qd_model *original,
                             uint64_t memory_bytes);

/* Adds a task, unless its tensor is empty. */
qd_status qd_plan_add_task(qd_plan *plan, qd_task task, uint64_t memory_bytes);

/* Fails, with a value that would do, if a task needs more than --memory. */
qd_status qd_plan_check_memory(const qd_plan *plan, uint64_t memory_bytes);

void qd_plan_free(qd_plan *plan);

#endif
