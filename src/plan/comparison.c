/* The plan behind `verify`: which of an original's tensors a copy holds, under which names, and a task
 * that compares each pair. That behind `diff` has the same tasks, and refuses no pair. */
#include "plan.h"

#include "identify.h"
#include "names.h"
#include "rename.h"
#include "scale_tensors.h"
#include "tensors.h"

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

bool qd_is_shaped_like(const qd_tensor *a, const qd_tensor *b) {
    return a->n_dims == b->n_dims && memcmp(a->shape, b->shape, a->n_dims * sizeof *a->shape) == 0;
}

static qd_status check_comparable(const qd_tensor *stored, const qd_tensor *original) {
    if (!original) return qd_fail("it is missing");
    if (!qd_is_shaped_like(stored, original)) return qd_fail("its shape differs");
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

static qd_outcome expected_outcome(const qd_tensor *first, const qd_tensor *second) {
    if (!first || !second) return first ? QD_ONLY_IN_FIRST : QD_ONLY_IN_SECOND;
    if (!qd_is_shaped_like(first, second)) return QD_SHAPES_DIFFER;
    return qd_are_comparable(first->dtype, second->dtype) ? QD_EQUAL : QD_TYPES_DIFFER;
}

/* A comparison follows the second's slices and checks their checksums. The first is read as values, whatever
 * axes it is quantized along. Its checksums, and the CRCs of both, are left to tasks of their own. */
static qd_status add_pair(qd_plan *plan, qd_model *models[2], const qd_tensor *first, qd_tensor *second,
                          uint64_t memory_bytes) {
    qd_pair pair = {.first = first, .second = second, .outcome = expected_outcome(first, second)};
    QD_APPEND(plan->pairs, pair);
    if (!first || !second || pair.outcome != QD_EQUAL) return QD_OK;
    qd_arena *arena = &plan->target.arena;
    qd_tensor *target;
    qd_array values;
    QD_NEW(arena, target, 1);
    QD_TRY(qd_expr_values(arena, first, &values));
    *target = *first;
    if (values.expr != first->parts->expr) QD_TRY(qd_tensor_of_values(arena, first, &values, target));
    target->checksums = NULL;
    QD_APPEND(models[0]->replaced, *first);
    if (!second->checksums) {
        QD_APPEND(models[1]->replaced, *second);
        QD_TRY(qd_choose_own_slice(second));
    }
    return qd_plan_add_task(
        plan, (qd_task){.action = QD_COMPARE, .source = second, .target = target, .finds_gap = true},
        memory_bytes);
}

/* A glob need only match in one of them. */
static qd_status check_globs_in_both(const qd_recipe *filter, qd_model *models[2], qd_model *both) {
    for (size_t m = 0; m < 2; m++) {
        for (size_t i = 0; i < models[m]->tensors.count; i++)
            QD_APPEND(both->tensors, models[m]->tensors.items[i]);
        for (size_t i = 0; i < models[m]->dropped_names.count; i++)
            QD_APPEND(both->dropped_names, models[m]->dropped_names.items[i]);
    }
    return qd_recipe_check_globs(filter, both);
}

static qd_status add_pairs(qd_plan *plan, qd_model *models[2], qd_names names[2], const qd_recipe *filter,
                           uint64_t memory_bytes) {
    for (size_t m = 0; m < 2; m++) QD_TRY(qd_names_index(models[m], &names[m]));
    for (size_t m = 0; m < 2; m++) {
        for (size_t i = 0; i < models[m]->tensors.count; i++) {
            qd_tensor *tensor = &models[m]->tensors.items[i];
            qd_tensor *peer = (qd_tensor *)qd_names_find(&names[1 - m], tensor->name);
            if ((m == 1 && peer) || !qd_recipe_keeps(filter, tensor)) continue;
            QD_TRY_IN(add_pair(plan, models, m ? NULL : tensor, m ? tensor : peer, memory_bytes),
                      "%s: tensor '%s'", models[m]->path, tensor->name);
        }
    }
    if (plan->pairs.count == 0 && names[0].count + names[1].count > 0)
        return qd_fail_usage("--include and --exclude leave no tensor; widen them");
    for (size_t m = 0; m < 2; m++) QD_TRY(qd_plan_check_replaced(plan, models[m], memory_bytes));
    QD_TRY(qd_plan_pooled_crcs(plan, memory_bytes));
    return qd_plan_check_memory(plan, memory_bytes);
}

qd_status qd_plan_difference(qd_plan *plan, qd_model *first, qd_model *second, const qd_recipe *filter,
                             uint64_t memory_bytes) {
    qd_model *models[] = {first, second}, both = {0};
    qd_names names[2] = {0};
    bool has_globs = filter->includes.count || filter->excludes.count;
    qd_status status = has_globs ? check_globs_in_both(filter, models, &both) : QD_OK;
    if (status == QD_OK) status = add_pairs(plan, models, names, filter, memory_bytes);
    qd_model_free(&both);
    for (size_t m = 0; m < 2; m++) qd_names_free(&names[m]);
    return status;
}
