/* The plan behind `verify`: which of an original's tensors a copy holds, under which names, and a task
 * that compares each pair. */
#include "plan.h"

#include "identify.h"
#include "names.h"
#include "rename.h"
#include "scale_tensors.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    bool is_held;       /* by the copy, in any form */
    bool has_held_data; /* under any of its tied names */
} fate;

typedef struct {
    const qd_model *original;
    const qd_names *names;
    qd_filter filter;
    fate *fates;
    qd_choice *choices; /* of the filter */
    qd_model renamed;   /* the kept tensors */
    qd_names new_names;
} matcher;

static fate *fate_of(const matcher *m, const qd_tensor *tensor) {
    return &m->fates[tensor - m->original->tensors.items];
}

static fate *fate_of_owner(const matcher *m, const qd_tensor *tensor) {
    return tensor->tied_to == QD_UNTIED ? fate_of(m, tensor) : &m->fates[tensor->tied_to];
}

static qd_status apply_filter(matcher *m) {
    const qd_recipe *recipe = m->filter.recipe;
    const qd_tensor *tensors = m->original->tensors.items;
    size_t n_tensors = m->original->tensors.count;
    if (!m->filter.is_recorded) QD_TRY(qd_recipe_check_globs(recipe, m->original));
    for (size_t i = 0; i < n_tensors; i++) m->choices[i].is_kept = qd_recipe_keeps(recipe, &tensors[i]);
    QD_TRY(qd_keep_scales_with_weights(recipe, m->original, m->choices));
    if (recipe->renames.count == 0 || m->original->is_renamed) return QD_OK;
    for (size_t i = 0; i < n_tensors; i++)
        if (m->choices[i].is_kept) QD_APPEND(m->renamed.tensors, tensors[i]);
    unsigned long n_failures = qd_count_system_failures();
    qd_status status = qd_rename_source(recipe, &m->renamed);
    /* An archive may be compared with weights that have its new names already. */
    if (status != QD_OK) return qd_unless_system_failed(n_failures, m->filter.is_recorded ? QD_OK : status);
    return qd_names_index(&m->renamed, &m->new_names);
}

static const qd_tensor *claim(const matcher *m, const qd_tensor *stored) {
    const qd_tensor *renamed = m->new_names.count ? qd_names_find(&m->new_names, stored->name) : NULL;
    const qd_tensor *found = qd_names_find(m->names, renamed ? renamed->former_name : stored->name);
    if (!found) return NULL;
    fate_of(m, found)->is_held = true;
    fate_of_owner(m, found)->has_held_data = true;
    return found;
}

static bool may_be_missing(const matcher *m, const qd_tensor *tensor) {
    qd_identity identity = qd_identity_of(tensor);
    bool is_head = identity.role == QD_ROLE_HEAD && identity.parameter == QD_PARAMETER_WEIGHT;
    return tensor->is_spare || identity.is_recomputed || identity.is_static_scale ||
           (is_head && m->filter.ties_head);
}

static qd_status match(matcher *m, qd_plan *plan, const qd_model *copy, const qd_tensor **counterparts) {
    QD_NEED(m->fates = calloc(m->original->tensors.count + 1, sizeof *m->fates));
    QD_NEED(m->choices = calloc(m->original->tensors.count + 1, sizeof *m->choices));
    QD_TRY(apply_filter(m));
    for (size_t i = 0; i < copy->tensors.count; i++) counterparts[i] = claim(m, &copy->tensors.items[i]);
    for (size_t i = 0; i < m->original->tensors.count; i++) {
        const qd_tensor *tensor = &m->original->tensors.items[i];
        if (m->choices[i].is_kept && !m->fates[i].is_held && !fate_of_owner(m, tensor)->has_held_data &&
            !may_be_missing(m, tensor))
            QD_APPEND(plan->lacking, tensor->name);
    }
    return QD_OK;
}

/* Gives each of the copy's tensors the original's, or NULL. `names` is the original's index. Adds to the
 * plan's `lacking` those that the copy should hold and does not. */
static qd_status find_counterparts(qd_plan *plan, const qd_model *copy, const qd_model *original,
                                   const qd_names *names, qd_filter filter, const qd_tensor **counterparts) {
    matcher m = {.original = original, .names = names, .filter = filter};
    qd_status status = match(&m, plan, copy, counterparts);
    qd_names_free(&m.new_names);
    qd_model_free(&m.renamed);
    free(m.fates);
    free(m.choices);
    return status;
}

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
    if (original) QD_TRY(find_counterparts(plan, copy, original, names, filter, counterparts));
    for (size_t i = 0; i < copy->tensors.count; i++) {
        qd_tensor *stored = &copy->tensors.items[i];
        if (!stored->checksums) QD_TRY(qd_choose_own_slice(stored));
        qd_task task = {.action = QD_CHECK, .source = stored};
        if (original) {
            const qd_tensor *found = counterparts[i];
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
