#include "counterparts.h"

#include "rename.h"
#include "scale_tensors.h"

#include <stdlib.h>

typedef struct {
    bool is_kept;       /* by the filter */
    bool is_held;       /* by the copy, in any form */
    bool has_held_data; /* under any of its tied names */
} fate;

typedef struct {
    const qd_model *original;
    const qd_names *names;
    qd_filter filter;
    fate *fates;
    qd_model renamed; /* the kept tensors */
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
    for (size_t i = 0; i < n_tensors; i++) m->fates[i].is_kept = qd_recipe_keeps(recipe, &tensors[i]);
    for (size_t i = 0; i < n_tensors; i++) {
        const qd_tensor *scales = qd_find_scales(m->names, &tensors[i]);
        if (scales && (recipe->includes.count || !m->fates[i].is_kept))
            fate_of(m, scales)->is_kept = m->fates[i].is_kept;
    }
    if (recipe->renames.count == 0 || m->original->is_renamed) return QD_OK;
    for (size_t i = 0; i < n_tensors; i++)
        if (m->fates[i].is_kept) QD_APPEND(m->renamed.tensors, tensors[i]);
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
    const qd_tensor *scales = qd_dtype_is_wide_float(stored->dtype) ? qd_find_scales(m->names, found) : NULL;
    if (scales) fate_of(m, scales)->is_held = true;
    return found;
}

static qd_status match(matcher *m, qd_plan *plan, const qd_model *copy, const qd_tensor **counterparts) {
    QD_NEED(m->fates = calloc(m->original->tensors.count + 1, sizeof *m->fates));
    QD_TRY(apply_filter(m));
    for (size_t i = 0; i < copy->tensors.count; i++) counterparts[i] = claim(m, &copy->tensors.items[i]);
    for (size_t i = 0; i < m->original->tensors.count; i++) {
        const qd_tensor *tensor = &m->original->tensors.items[i];
        if (m->fates[i].is_kept && !m->fates[i].is_held && !tensor->is_spare &&
            !fate_of_owner(m, tensor)->has_held_data)
            QD_APPEND(plan->lacking, tensor->name);
    }
    return QD_OK;
}

qd_status qd_find_counterparts(qd_plan *plan, const qd_model *copy, const qd_model *original,
                               const qd_names *names, qd_filter filter, const qd_tensor **counterparts) {
    matcher m = {.original = original, .names = names, .filter = filter};
    qd_status status = match(&m, plan, copy, counterparts);
    qd_names_free(&m.new_names);
    qd_model_free(&m.renamed);
    free(m.fates);
    return status;
}
