#include "plan.h"

#include "names.h"
#include "rename.h"
#include "roles.h"
#include "scale_tensors.h"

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

/* `none` keeps a tensor as it is stored, provided that the output can hold it so. */
static qd_status choose_codec(const planner *p, const qd_tensor *source, const qd_codec *from,
                              qd_choice choice, qd_codec *to) {
    qd_matrix matrix = qd_matrix_of(source, p->uses_conv1d);
    /* FP8 models compute in 16 bits, whatever type their scales have. */
    if (choice.applies_scales && matrix.dtype == QD_F32) matrix.dtype = QD_BF16;
    QD_TRY(qd_codec_open(to, choice.scheme, matrix));
    bool asks_none = strcmp(choice.scheme, qd_scheme_none.name) == 0 && !choice.applies_scales;
    if (strcmp(from->text, to->text) == 0 || (asks_none && p->holds.any_scheme && !p->recipe->decodes))
        *to = *from;
    return QD_OK;
}

static qd_status apply_scales(planner *p, const qd_tensor **source, const qd_tensor *scales) {
    const qd_tensor *inputs[] = {*source, scales};
    uint64_t input_bytes = p->plan->input_bytes;
    for (size_t i = 0; i < 2; i++)
        if (inputs[i]->checksums)
            QD_TRY(qd_plan_add_task(p->plan, (qd_task){QD_CHECK, inputs[i]}, p->memory_bytes));
    p->plan->input_bytes = input_bytes;
    return qd_join_scales(&p->plan->target, inputs[0], scales, p->source->scale_block, source);
}

static qd_status plan_tensor(planner *p, const qd_tensor *source, qd_choice choice, qd_tensor *target) {
    qd_model *model = &p->plan->target;
    qd_codec from, to;
    p->plan->n_scales_applied += choice.applies_scales;
    p->plan->n_scales_kept += choice.scales && !choice.applies_scales;
    qd_status status = choice.applies_scales ? apply_scales(p, &source, choice.scales) : QD_OK;
    if (status == QD_OK) status = qd_tensor_codec(source, &from);
    if (status == QD_OK) status = choose_codec(p, source, &from, choice, &to);
    if (status != QD_OK) return qd_recipe_suggest_sparing(p->recipe, source->name), status;
    if (!to.scheme->is_plain && !p->holds.any_scheme)
        return qd_fail_usage("the %s format cannot hold the scheme %s; write a .qd archive, and restore that "
                             "if you want the rounded values as floats",
                             p->holds.format, to.scheme->name);

    bool is_copy = strcmp(from.text, to.text) == 0;
    *target = *source;
    target->dtype = to.matrix.dtype;
    target->tied_to = QD_UNTIED;
    target->checksums = NULL;
    if (choice.reason || !is_copy || p->recipe->decodes) target->reason = choice.reason;
    if (!is_copy) {
        bool may_round = to.scheme != &qd_scheme_none || target->dtype != source->dtype;
        target->rel_error = may_round && qd_tensor_elements(source) > 0 ? NAN : 0;
        if (!from.scheme->is_plain && !to.scheme->is_plain && !choice.applies_scales)
            qd_mention_add(&p->rounded_twice, source->name);
    }
    target->slice = qd_choose_slice(source, &from, &to);
    QD_TRY(qd_tensor_set_codec(target, &to, &model->arena));
    if (p->holds.checksums) QD_NEW(&model->arena, target->checksums, qd_tensor_slices(target));
    model->n_elements += qd_tensor_elements(target);
    return qd_plan_add_task(
        p->plan, (qd_task){is_copy ? QD_COPY : QD_RECODE, source, target, .makes_crc = p->holds.crcs},
        p->memory_bytes);
}

/* `planned` maps each owner in the source to the target tensor that holds its data, plus one. */
static qd_status plan_tensors(planner *p, qd_choice *choices, size_t *planned) {
    const qd_model *source = p->source;
    qd_model *model = &p->plan->target;
    QD_TRY(qd_pair_scale_tensors(source, choices));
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
    QD_TRY(qd_rename_tensors(p->recipe, model));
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
