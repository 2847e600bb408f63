#include "plan.h"

#include "arithmetic.h"
#include "names.h"
#include "roles.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    qd_plan *plan;
    const qd_model *source;
    const qd_recipe *recipe;
    qd_holds holds;
    uint64_t memory_bytes;
    bool uses_conv1d;
    qd_mention rounded_twice;
} planner;

static uint64_t source_bytes(const qd_tensor *source) {
    qd_tensor untied = *source;
    untied.tied_to = QD_UNTIED;
    return qd_tensor_bytes(&untied);
}

qd_status qd_plan_add_task(qd_plan *plan, qd_task task, uint64_t memory_bytes) {
    if (qd_tensor_elements(task.source) == 0) return QD_OK;
    qd_route route;
    QD_TRY(qd_route_open(&route, &task, memory_bytes));
    if (task.action != QD_CHECK && task.source->checksums && !route.checks_source) {
        QD_TRY(qd_plan_add_task(plan, (qd_task){QD_CHECK, task.source, NULL}, memory_bytes));
    } else {
        plan->input_bytes += source_bytes(task.source);
    }
    /* Half of --memory caches inflated chunks, and has to hold one. */
    uint64_t chunk_bytes =
        qd_max(task.source->parts[0].chunk_bytes, task.target ? task.target->parts[0].chunk_bytes : 0);
    uint64_t cache_bytes =
        chunk_bytes ? qd_min(memory_bytes / 2, source_bytes(task.source)) + chunk_bytes : 0;
    plan->buffer_bytes = qd_max(plan->buffer_bytes, route.buffer_bytes + cache_bytes);
    if (qd_max(route.buffer_bytes, 2 * chunk_bytes) > plan->least_memory_bytes) {
        plan->least_memory_bytes = qd_max(route.buffer_bytes, 2 * chunk_bytes);
        plan->neediest = task.source;
    }
    QD_APPEND(plan->tasks, task);
    return QD_OK;
}

qd_status qd_plan_check_memory(const qd_plan *plan, uint64_t memory_bytes) {
    if (plan->least_memory_bytes <= memory_bytes) return QD_OK;
    return qd_fail("tensor '%s' needs more than --memory allows; use --memory %" PRIu64 "MiB or more",
                   plan->neediest->name, qd_ceil_div(plan->least_memory_bytes, QD_MIB));
}

/* `none` keeps a tensor as it is stored, provided that the output can hold it so. */
static qd_status choose_codec(const planner *p, const qd_tensor *source, const qd_codec *from,
                              const char *scheme, qd_codec *to) {
    QD_TRY(qd_codec_open(to, scheme, qd_matrix_of(source, p->uses_conv1d)));
    if (strcmp(scheme, qd_scheme_none.name) == 0 && p->holds.any_scheme && !p->recipe->decodes) *to = *from;
    return QD_OK;
}

static qd_status plan_tensor(planner *p, const qd_tensor *source, qd_choice choice, qd_tensor *target) {
    qd_model *model = &p->plan->target;
    qd_codec from, to;
    QD_TRY(qd_tensor_codec(source, &from));
    qd_status status = choose_codec(p, source, &from, choice.scheme, &to);
    if (status != QD_OK) return qd_recipe_suggest_sparing(p->recipe, source->name), status;
    if (!to.scheme->is_plain && !p->holds.any_scheme)
        return qd_fail_usage("the %s format cannot hold the scheme %s; write a .qd archive, and restore that "
                             "if you want the rounded values as floats",
                             p->holds.format, to.scheme->name);

    bool is_copy = strcmp(from.text, to.text) == 0;
    *target = *source;
    target->tied_to = QD_UNTIED;
    target->checksums = NULL;
    if (choice.reason || !is_copy || p->recipe->decodes) target->reason = choice.reason;
    if (!is_copy) {
        target->rel_error = to.scheme != &qd_scheme_none && qd_tensor_elements(source) > 0 ? NAN : 0;
        if (!from.scheme->is_plain && !to.scheme->is_plain) qd_mention_add(&p->rounded_twice, source->name);
    }
    target->slice = qd_choose_slice(source, &from, &to);
    QD_TRY(qd_tensor_set_codec(target, &to, &model->arena));
    if (p->holds.checksums) QD_NEW(&model->arena, target->checksums, qd_tensor_slices(target));
    model->n_elements += qd_tensor_elements(target);
    return qd_plan_add_task(p->plan, (qd_task){is_copy ? QD_COPY : QD_RECODE, source, target},
                            p->memory_bytes);
}

/* `planned` maps each owner in the source to the target tensor that holds its data, plus one. */
static qd_status plan_tensors(planner *p, qd_choice *choices, size_t *planned) {
    const qd_model *source = p->source;
    qd_model *model = &p->plan->target;
    QD_TRY(qd_recipe_choose(p->recipe, source, choices));
    /* Tasks point at the tensors, which therefore must not move. */
    QD_TRY(qd_reserve(&model->tensors.items, &model->tensors.capacity, source->tensors.count,
                      sizeof(qd_tensor)));
    for (size_t i = 0; i < source->tensors.count; i++) {
        const qd_tensor *tensor = &source->tensors.items[i];
        if (!choices[i].is_kept) continue;
        size_t owner = tensor->tied_to == QD_UNTIED ? i : tensor->tied_to;
        if (planned[owner] && p->holds.tied_names) {
            QD_TRY(qd_model_add_tied_name(model, tensor->name, planned[owner] - 1));
            continue;
        }
        QD_TRY_IN(plan_tensor(p, tensor, choices[i], &model->tensors.items[model->tensors.count]),
                  "tensor '%s'", tensor->name);
        planned[owner] = ++model->tensors.count;
    }
    return qd_mention_note(&p->rounded_twice, model,
                           "quantized a second time, so the errors shown are on top of the first");
}

qd_status qd_plan_conversion(qd_plan *plan, const qd_model *source, const qd_recipe *recipe, qd_holds holds,
                             uint64_t memory_bytes) {
    qd_model *model = &plan->target;
    model->format = holds.format;
    model->source_format = source->source_format;
    for (size_t i = 0; i < source->files.count; i++) QD_APPEND(model->files, source->files.items[i]);
    for (size_t i = 0; i < source->notes.count; i++) QD_APPEND(model->notes, source->notes.items[i]);

    planner p = {plan, source, recipe, holds, memory_bytes, .uses_conv1d = qd_uses_conv1d(source)};
    qd_choice *choices = calloc(source->tensors.count + 1, sizeof *choices);
    size_t *planned = calloc(source->tensors.count + 1, sizeof *planned);
    qd_status status = choices && planned ? plan_tensors(&p, choices, planned) : qd_fail_memory();
    free(choices);
    free(planned);
    return status == QD_OK ? qd_plan_check_memory(plan, memory_bytes) : status;
}

void qd_plan_free(qd_plan *plan) {
    qd_model_free(&plan->target);
    free(plan->tasks.items);
    *plan = (qd_plan){0};
}
