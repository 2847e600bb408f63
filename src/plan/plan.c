/* The recipe chooses a scheme for each tensor, and the runtime and then the mix amend those choices. Each
 * kept tensor then gets a codec, a target and a task: a copy if the codec is the one that it has, and
 * otherwise a recoding or a fit. Where an error decides among several schemes, the plan holds a trial for
 * each, and is made again once they are over. */
#include "plan.h"

#include "arithmetic.h"
#include "crc_groups.h"
#include "identify.h"
#include "leaves.h"
#include "method.h"
#include "names.h"
#include "rename.h"
#include "roles.h"
#include "scale_tensors.h"
#include "scaled.h"
#include "stop.h"
#include "tensors.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { FALLEN_BACK, UNWEIGHTED, GROUPED_ACROSS, UNGUIDED, ROUNDED_TWICE, N_REMARKS };

static const char *const remark_texts[N_REMARKS] = {
    [FALLEN_BACK] = "given a fallback scheme, as their rows are no multiple of the block size",
    [UNWEIGHTED] = "not in the imatrix, or stored with their inputs first, so quantized without it",
    [GROUPED_ACROSS] = "not guided by the imatrix, as their groups do not run along rows",
    [UNGUIDED] = "given a codebook without --imatrix, which costs a model much",
    [ROUNDED_TWICE] = "quantized a second time, so the errors shown are on top of the first",
};

typedef struct {
    qd_plan *plan;
    const qd_model *source;
    const qd_recipe *recipe;
    qd_capacity holds;
    uint64_t memory_bytes;
    bool (*remarks)[N_REMARKS]; /* for each target, since notes wait for its final name */
    bool uses_importance;
    bool reads_codes, writes_codes;
    qd_method inherited, method; /* of the source's codes, and of the target's so far */
    const qd_spec *last_spec;    /* that a target got, for the next to share */
    size_t index;                /* of the source's tensor at hand */
} planner;

static bool is_guided(const planner *p) {
    return p->recipe->imatrix || p->recipe->awaits_imatrix;
}

static bool can_hold(const planner *p, const qd_scheme *scheme) {
    return scheme->is_plain || (p->holds.any_scheme && scheme->family) ||
           (p->holds.schemes & scheme->family) != 0;
}

static bool is_same(const qd_codec *a, const qd_codec *b) {
    qd_extent x = a->matrix.view, y = b->matrix.view;
    if (a->scheme == &qd_scheme_none && a->matrix.dtype != b->matrix.dtype) return false;
    return qd_same_spec(&a->spec, &b->spec) && x.n_rows == y.n_rows && x.n_cols == y.n_cols;
}

/* `none` keeps a tensor as it is stored, provided that the output can hold it so. */
static qd_status choose_codec(const planner *p, const qd_tensor *source, const qd_codec *from,
                              qd_choice choice, qd_codec *to) {
    qd_matrix matrix = qd_matrix_of(source);
    matrix.is_singled_out = choice.has_rule;
    /* FP8 models compute in 16 bits, whatever type their scales have. */
    if (source->has_joined_scales && matrix.dtype == QD_F32) matrix.dtype = QD_BF16;
    if (!p->holds.amend) choice.scheme = qd_keeping_groups(source, choice.scheme);
    QD_TRY(qd_codec_open(to, choice.scheme, matrix));
    bool asks_none = qd_scheme_of(choice.scheme) == &qd_scheme_none && !source->has_joined_scales &&
                     !qd_is_computed(source);
    bool stays =
        can_hold(p, from->scheme) && (!p->recipe->decodes || (p->holds.schemes && !from->scheme->is_plain));
    if (is_same(from, to) || (asks_none && stays)) *to = *from;
    to->cell.n_rows = qd_max(to->cell.n_rows, choice.least_rows);
    if (can_hold(p, to->scheme)) return QD_OK;
    return qd_fail_usage("the %s format cannot hold the scheme %s; write a .qd archive, and restore that "
                         "if you want the rounded values as floats",
                         p->holds.format, to->scheme->name);
}

/* Describes the target, which lies nowhere yet, and the task that makes it. */
static qd_status make_task(planner *p, const qd_tensor *source, const qd_codec *from, const qd_codec *to,
                           qd_tensor *target, qd_task *task) {
    qd_arena *arena = &p->plan->target.arena;
    bool is_copy = is_same(from, to);
    *task = (qd_task){.action = is_copy           ? QD_COPY
                                : qd_is_whole(to) ? QD_FIT
                                                  : QD_RECODE,
                      .source = source,
                      .target = target};
    *target = *source;
    target->dtype = to->matrix.dtype;
    target->tied_to = QD_UNTIED;
    target->view = to->matrix.view;
    target->checksums = NULL;
    target->packing = NULL;
    target->is_compensated = !is_copy && qd_compensates(source, from, to);
    if (!is_copy) {
        bool may_round = to->scheme != &qd_scheme_none || target->dtype != source->dtype;
        target->rel_error = may_round && qd_tensor_elements(source) > 0 ? NAN : 0;
        target->mean_row_error = NAN;
    }
    target->slice = qd_choose_slice(source, from, to);
    if (task->action == QD_FIT) QD_NEW(arena, task->finding, 1);
    if (!is_copy && p->last_spec) target->scheme = p->last_spec;
    QD_TRY(qd_tensor_set_codec(target, to, arena));
    if (target->scheme != qd_bare_spec(target->scheme)) p->last_spec = target->scheme;
    return QD_OK;
}

static qd_status make_trial(planner *p, const qd_tensor *source, const qd_codec *from, const qd_codec *to,
                            qd_task *trial) {
    qd_arena *arena = &p->plan->target.arena;
    qd_tensor *target;
    QD_NEW(arena, target, 1);
    QD_TRY(make_task(p, source, from, to, target, trial));
    if (!trial->finding) QD_NEW(arena, trial->finding, 1);
    trial->is_trial = true;
    trial->max_error = fmin(p->recipe->has_max_error ? p->recipe->max_error : INFINITY,
                            to->max_error > 0 ? to->max_error : INFINITY);
    return qd_plan_count_memory(p->plan, trial, p->memory_bytes);
}

/* Leaves the largest candidate in *to. Of a list, those that cannot take the tensor are passed over. */
static qd_status plan_trials(planner *p, const qd_tensor *source, const qd_codec *from, qd_choice choice,
                             qd_codec *to) {
    const qd_spec *list = choice.scheme;
    size_t n_schemes = 0;
    qd_undecided undecided = {.decision = &p->plan->decisions[p->index]};
    for (const qd_spec *spec = list; spec; spec = spec->next) n_schemes++;
    QD_NEW(&p->plan->target.arena, undecided.trials, n_schemes);
    choice.scheme = &qd_spec_none;
    QD_TRY(choose_codec(p, source, from, choice, to));
    uint64_t most_bytes = qd_codec_bytes(to);
    for (const qd_spec *spec = list; spec; spec = spec->next) {
        qd_codec candidate;
        qd_task *trial = &undecided.trials[undecided.n_trials];
        choice.scheme = spec;
        qd_status status = choose_codec(p, source, from, choice, &candidate);
        if (status == QD_OK) status = make_trial(p, source, from, &candidate, trial);
        if (status == QD_FAILED && n_schemes > 1) continue;
        QD_TRY(status);
        undecided.n_trials++;
        if (isfinite(trial->max_error) && qd_codec_bytes(&candidate) <= most_bytes) continue;
        *to = candidate;
        most_bytes = qd_codec_bytes(to);
    }
    QD_APPEND(p->plan->undecided, undecided);
    return QD_OK;
}

static qd_status choose_or_try(planner *p, const qd_tensor *source, const qd_codec *from, qd_choice choice,
                               qd_codec *to) {
    bool may_try = !choice.decision && qd_tensor_elements(source) > 0 && !qd_is_none(choice.scheme);
    if (may_try && p->recipe->has_max_error) return plan_trials(p, source, from, choice, to);
    if (choice.scheme->next) choice.scheme = &qd_spec_none;
    QD_TRY(choose_codec(p, source, from, choice, to));
    return to->is_open ? plan_trials(p, source, from, choice, to) : QD_OK;
}

static void mention_recoding(planner *p, const qd_tensor *source, const qd_codec *from, const qd_codec *to) {
    if (qd_repack_between(from, to)) return;
    bool *remarks = p->remarks[p->plan->target.tensors.count];
    bool was_coded = !from->scheme->is_plain || qd_decodes(source->parts);
    remarks[ROUNDED_TWICE] =
        was_coded && !to->scheme->is_plain &&
        (!source->has_joined_scales || source->packing || !(from->scheme->family || from->scheme->is_plain));
    remarks[FALLEN_BACK] = to->is_fallback;
    remarks[UNGUIDED] = to->scheme->codes_runs && !is_guided(p);
    if (!to->scheme->heeds_importance || !is_guided(p)) return;
    p->uses_importance |= source->importance && qd_can_be_guided(to);
    remarks[UNWEIGHTED] = !source->importance;
    remarks[GROUPED_ACROSS] = source->importance && !qd_can_be_guided(to);
}

static qd_method find_method(const planner *p, const qd_task *task, const qd_codec *from,
                             const qd_codec *to) {
    if (task->target->is_compensated) return QD_COMPENSATED;
    if (task->action != QD_COPY && !qd_repack_between(from, to))
        return task->source->importance && qd_can_be_guided(to) ? QD_GUIDED : QD_ROUNDED;
    /* An archive that names no method shows by an error which codes qdist chose. */
    return p->inherited == QD_FOREIGN && task->source->rel_error > 0 ? QD_ROUNDED : p->inherited;
}

static void note_method(planner *p, const qd_task *task, const qd_codec *from, const qd_codec *to) {
    p->reads_codes |= !from->scheme->is_plain || task->source->has_joined_scales;
    if (to->scheme->is_plain) return;
    p->writes_codes = true;
    p->method |= find_method(p, task, from, to);
}

/* A plain copy, and any weight that is left packed, moves codes as tensors like any other. */
static qd_method settle_method(const planner *p) {
    if (p->source->n_left_packed || !(p->reads_codes || p->writes_codes)) return p->method | p->inherited;
    return p->writes_codes ? p->method : QD_FOREIGN;
}

static qd_status refuse_idle_importance(const planner *p) {
    qd_set_message(
        "%s would change nothing; drop it, or encode in a type that it guides, with groups along rows:",
        p->recipe->awaits_imatrix ? "--calibrate" : "--imatrix");
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++)
        if ((*scheme)->heeds_importance) qd_set_message("%s %s", qd_message(), (*scheme)->name);
    return QD_USAGE;
}

static qd_status add_notes(const planner *p) {
    qd_model *model = &p->plan->target;
    if (is_guided(p) && !p->uses_importance && !p->recipe->has_max_error && !p->recipe->chooses_types &&
        !p->recipe->format_options.types)
        return refuse_idle_importance(p);
    for (size_t remark = 0; remark < N_REMARKS; remark++) {
        qd_mention names = {0};
        for (size_t i = 0; i < model->tensors.count; i++)
            if (p->remarks[i][remark]) qd_mention_add(&names, model->tensors.items[i].name);
        QD_TRY(qd_mention_note(&names, model, remark_texts[remark]));
    }
    return QD_OK;
}

static qd_status plan_task(planner *p, const qd_tensor *source, qd_choice choice, qd_tensor *target) {
    qd_model *model = &p->plan->target;
    qd_codec from, to;
    qd_task task;
    if (choice.edited && source->checksums) QD_TRY(qd_plan_add_check(p->plan, source, p->memory_bytes));
    if (choice.edited) source = choice.edited;
    QD_TRY(qd_tensor_codec(source, &from));
    size_t n_undecided = p->plan->undecided.count;
    QD_TRY(choose_or_try(p, source, &from, choice, &to));
    QD_TRY(make_task(p, source, &from, &to, target, &task));
    if (p->plan->undecided.count > n_undecided) target->rel_error = NAN;
    if (choice.reason || task.action != QD_COPY || p->recipe->decodes) target->reason = choice.reason;
    if (task.action != QD_COPY) mention_recoding(p, source, &from, &to);
    note_method(p, &task, &from, &to);
    target->least_rows = choice.least_rows;
    target->importance = NULL;
    if (p->holds.checksums) QD_NEW(&model->arena, target->checksums, qd_tensor_slices(target));
    model->n_elements += qd_tensor_elements(target);
    if (choice.name) target->name = choice.name;
    task.peak_set = choice.peak_set;
    task.refuses_nan = p->holds.refuses_nan;
    task.makes_crc = p->holds.crcs && !qd_is_whole(&to);
    return qd_plan_add_task(p->plan, task, p->memory_bytes);
}

static qd_status plan_tensor(planner *p, const qd_tensor *source, qd_choice choice, qd_tensor *target) {
    p->plan->n_scales_applied += source->has_joined_scales;
    qd_status status = plan_task(p, source, choice, target);
    if (status == QD_FAILED) qd_recipe_suggest_sparing(p->recipe, source->name);
    return status;
}

static qd_status forget_crc(void *context, qd_crc *crc) {
    (void)context;
    crc->is_planned = false;
    return QD_OK;
}

/* An earlier plan may have marked them. */
static void forget_planned_crcs(const qd_tensor *tensor) {
    for (size_t i = 0; i < tensor->n_parts; i++) qd_each_crc(&tensor->parts[i], forget_crc, NULL);
}

static qd_proposal propose(const planner *p, const qd_model *source, qd_choice *choices) {
    const qd_recipe *recipe = p->recipe;
    return (qd_proposal){.source = source,
                         .choices = choices,
                         .target = &p->plan->target,
                         .scheme = recipe->scheme,
                         .preset = recipe->preset,
                         .restores = recipe->decodes,
                         .options = &recipe->format_options,
                         .has_max_error = recipe->has_max_error};
}

static bool renames(const planner *p) {
    return p->recipe->renames.count > 0 && !p->source->is_renamed;
}

/* A runtime that goes by names sees those that --rename gives. */
static qd_status let_runtime_amend(planner *p, qd_choice *choices) {
    qd_model *target = &p->plan->target;
    size_t n_tensors = p->source->tensors.count;
    if (n_tensors) memcpy(target->tensors.items, p->source->tensors.items, n_tensors * sizeof(qd_tensor));
    target->tensors.count = n_tensors;
    if (renames(p)) {
        QD_TRY(qd_rename_tensors(p->recipe, target));
        qd_identify_renamed(target);
    }
    qd_model renamed = *p->source;
    renamed.tensors = target->tensors;
    target->tensors.count = 0;
    for (size_t i = 0; i < n_tensors; i++) choices[i].name = renamed.tensors.items[i].name;
    qd_proposal proposal = propose(p, &renamed, choices);
    return p->holds.amend(&proposal);
}

/* `planned` maps each owner in the source to the target tensor that holds its data, plus one. */
static qd_status plan_tensors(planner *p, qd_choice *choices, size_t *planned) {
    const qd_model *source = p->source;
    qd_model *model = &p->plan->target;
    for (size_t i = 0; i < source->tensors.count; i++) {
        choices[i].decision = p->plan->decisions[i];
        forget_planned_crcs(&source->tensors.items[i]);
    }
    for (size_t i = 0; i < source->replaced.count; i++) forget_planned_crcs(&source->replaced.items[i]);
    QD_TRY(qd_recipe_choose(p->recipe, source, choices));
    /* Tasks point at the tensors, which therefore must not move. */
    QD_TRY(qd_reserve(&model->tensors.items, &model->tensors.capacity, source->tensors.count,
                      sizeof(qd_tensor)));
    if (p->holds.amend) QD_TRY(let_runtime_amend(p, choices));
    qd_proposal proposal = propose(p, source, choices);
    if (p->recipe->preset) QD_TRY(p->recipe->preset->amend(&proposal));
    if (p->holds.approve) QD_TRY(p->holds.approve(&proposal));
    QD_TRY(qd_keep_scales_with_weights(p->recipe, source, choices));
    for (size_t i = 0; i < source->tensors.count; i++) {
        const qd_tensor *tensor = &source->tensors.items[i];
        if (!choices[i].is_kept) continue;
        size_t owner = tensor->tied_to == QD_UNTIED ? i : tensor->tied_to;
        if (planned[owner] && p->holds.tied_names) {
            QD_TRY(qd_model_add_tied_name(model, tensor->name, planned[owner] - 1));
            continue;
        }
        p->index = i;
        QD_TRY(qd_check_stop());
        QD_TRY_IN(plan_tensor(p, tensor, choices[i], &model->tensors.items[model->tensors.count]),
                  "tensor '%s'", tensor->name);
        planned[owner] = ++model->tensors.count;
    }
    if (!p->holds.amend && renames(p)) QD_TRY(qd_rename_tensors(p->recipe, model));
    if (p->holds.amend && renames(p)) qd_identify_renamed(model);
    QD_TRY(qd_plan_group_crcs(p->plan, p->memory_bytes));
    QD_TRY(qd_plan_check_replaced(p->plan, source, p->memory_bytes));
    QD_TRY(qd_plan_pooled_crcs(p->plan, p->memory_bytes));
    qd_set_method(model, settle_method(p));
    return add_notes(p);
}

qd_status qd_plan_conversion(qd_plan *plan, const qd_model *source, const qd_recipe *recipe,
                             qd_capacity holds, uint64_t memory_bytes, const qd_plan *first) {
    qd_model *model = &plan->target;
    QD_NEW(&model->arena, plan->decisions, source->tensors.count);
    for (size_t i = 0; first && i < source->tensors.count; i++) {
        const qd_spec *decision = plan->decisions[i] = first->decisions[i];
        if (decision && decision != &qd_nothing_will_do)
            QD_NEED(plan->decisions[i] = qd_arena_copy(&model->arena, decision, sizeof *decision));
    }
    plan->groups_crcs = true;
    model->path = source->path;
    model->format = holds.format;
    model->source_format = source->source_format;
    model->n_left_packed = source->n_left_packed;
    for (size_t i = 0; i < source->files.count; i++) QD_APPEND(model->files, source->files.items[i]);
    for (size_t i = 0; i < source->notes.count; i++) QD_APPEND(model->notes, source->notes.items[i]);

    planner p = {plan, source, recipe, holds, memory_bytes, .inherited = qd_method_of(source)};
    qd_choice *choices = calloc(source->tensors.count + 1, sizeof *choices);
    size_t *planned = calloc(source->tensors.count + 1, sizeof *planned);
    p.remarks = calloc(source->tensors.count + 1, sizeof *p.remarks);
    qd_status status =
        choices && planned && p.remarks ? plan_tensors(&p, choices, planned) : qd_fail_memory();
    free(choices);
    free(planned);
    free(p.remarks);
    return status == QD_OK ? qd_plan_check_memory(plan, memory_bytes) : status;
}

void qd_plan_free(qd_plan *plan) {
    qd_model_free(&plan->target);
    free(plan->tasks.items);
    free(plan->undecided.items);
    free(plan->pools.items);
    free(plan->lacking.items);
    free(plan->pairs.items);
    *plan = (qd_plan){0};
}
