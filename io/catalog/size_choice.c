/* The conversion is first planned without a scheme, which tells the items: the tensors that are neither kept
 * in floats nor fixed by a rule. It is then laid out with their smallest types, and what that leaves of the
 * budget is spent on them. Headers, padding and the number of shards depend on the types, so each choice is
 * laid out too, and made again for less if it is over. */
#include "size_choice.h"

#include "arithmetic.h"
#include "catalog.h"
#include "file.h"
#include "gguf.h"
#include "offers.h"
#include "types_file.h"

#include <inttypes.h>
#include <math.h>

typedef struct {
    qd_conversion conversion;
    qd_budget budget;
    uint64_t memory_bytes;
    qd_model source;
    qd_destination destination;
    qd_plan plan;
    qd_output *output;
    qd_offers offers;
    qd_text types;                  /* that were last measured */
    uint64_t all_bytes, item_bytes; /* the budget, and the items' part of it */
} chooser;

static qd_offer total_of(const chooser *c) {
    return qd_total_offer(c->offers.items.items, c->offers.items.count);
}

static qd_status plan_with(const chooser *c, const qd_recipe *recipe, qd_plan *plan) {
    qd_conversion conversion = c->conversion;
    conversion.recipe = recipe;
    return qd_choose_schemes(&conversion, c->memory_bytes, &c->source, &c->destination, NULL, plan);
}

static qd_status open_output(chooser *c) {
    const qd_conversion *conversion = &c->conversion;
    bool has_siblings = conversion->shard_bytes != 0;
    qd_output_request request = {.path = conversion->output,
                                 .classify_entry =
                                     has_siblings ? c->destination.format->classify_sibling : NULL,
                                 .force = conversion->force,
                                 .resumes = conversion->resumes,
                                 .is_dry_run = true,
                                 .input = &c->source,
                                 .has_siblings = has_siblings};
    return qd_output_open(&c->output, request);
}

static qd_status measure_plan(const chooser *c, qd_model *target, uint64_t *n_bytes) {
    *n_bytes = 0;
    if (!c->budget.n_bytes) {
        for (size_t i = 0; i < target->tensors.count; i++)
            *n_bytes += qd_tensor_bytes(&target->tensors.items[i]);
        return QD_OK;
    }
    qd_sink sink = {.model = target, .output = c->output, .shard_bytes = c->conversion.shard_bytes};
    QD_TRY(qd_output_begin(c->output, QD_REHEARSE));
    QD_TRY(qd_lay_out(&c->destination, &sink));
    *n_bytes = qd_output_bytes(c->output);
    return QD_OK;
}

/* What the budget counts, with the items' present types. */
static qd_status measure(chooser *c, uint64_t *n_bytes) {
    qd_recipe recipe = *c->conversion.recipe;
    qd_plan plan = {0};
    recipe.format_options.types = &c->types;
    QD_TRY(qd_list_types(c->offers.items.items, c->offers.items.count, &c->types));
    qd_status status = plan_with(c, &recipe, &plan);
    if (status == QD_OK) status = measure_plan(c, &plan.target, n_bytes);
    qd_plan_free(&plan);
    return status;
}

static qd_status find_budget(chooser *c) {
    double n_weights = (double)c->plan.target.n_elements;
    uint64_t least_bytes;
    c->all_bytes = c->budget.n_bytes ? c->budget.n_bytes : (uint64_t)(c->budget.bits * n_weights / 8);
    qd_choose_smallest(c->offers.items.items, c->offers.items.count);
    QD_TRY(measure(c, &least_bytes));
    if (least_bytes > c->all_bytes && c->budget.n_bytes)
        return qd_fail("%s: its smallest types take %s; give --size %" PRIu64 " or more", c->source.path,
                       qd_size_figure(least_bytes).text, least_bytes);
    if (least_bytes > c->all_bytes)
        return qd_fail("%s: its smallest types take more; give --bits %.2f or more", c->source.path,
                       ceil(800 * ((double)least_bytes + 0.5) / n_weights) / 100);
    c->item_bytes = c->all_bytes - least_bytes + total_of(c).n_bytes;
    return QD_OK;
}

/* Returns false if the plan has a type that is not on offer. */
static bool take_types(const chooser *c, const qd_plan *plan) {
    for (const qd_task *task = plan->tasks.items; task < plan->tasks.items + plan->tasks.count; task++) {
        qd_item *item = task->target ? qd_item_of(&c->offers, task->target) : NULL;
        if (!item) continue;
        item->chosen = 0;
        for (size_t i = 1; i < item->n_offers; i++)
            if (item->offers[i].spec->row == task->target->scheme->row) item->chosen = i;
        bool is_other = qd_tensor_bytes(task->target) < qd_tensor_bytes(task->source) &&
                        !qd_is_none(task->target->scheme);
        /* A tensor with one type on offer is in that. */
        if (item->chosen == 0 && is_other && item->n_offers <= 2)
            item->chosen = item->n_offers - 1;
        else if (item->chosen == 0 && is_other)
            return false;
    }
    return true;
}

/* Gives the items the mix's types, or without one their smallest. *n_bytes is theirs, or 0 if the model
 * cannot have them. */
static qd_status start_from(const chooser *c, const qd_preset *mix, uint64_t *n_bytes) {
    qd_choose_smallest(c->offers.items.items, c->offers.items.count);
    *n_bytes = total_of(c).n_bytes;
    if (!mix) return QD_OK;
    qd_recipe recipe = *c->conversion.recipe;
    recipe.preset = mix;
    recipe.scheme = mix->scheme;
    qd_plan plan = {0};
    unsigned long n_failures = qd_count_system_failures();
    *n_bytes = plan_with(c, &recipe, &plan) == QD_OK && take_types(c, &plan) ? total_of(c).n_bytes : 0;
    qd_plan_free(&plan);
    return qd_unless_stopped(qd_unless_system_failed(n_failures, QD_OK));
}

/* *n_bytes is over the budget only if the start is. */
static qd_status fill_from(chooser *c, const qd_preset *mix, uint64_t *n_bytes) {
    /* Bits do not count the padding, which the items' bytes do. */
    uint64_t padding_bytes = c->budget.n_bytes ? 0 : c->offers.items.count * QD_GGUF_ALIGNMENT;
    uint64_t slack_bytes = c->all_bytes / 100 - qd_min(c->all_bytes / 100, padding_bytes);
    for (uint64_t item_bytes = c->item_bytes, start_bytes;;) {
        QD_TRY(start_from(c, mix, &start_bytes));
        bool has_room = item_bytes > start_bytes;
        if (has_room) qd_fill_budget(c->offers.items.items, c->offers.items.count, item_bytes, slack_bytes);
        QD_TRY(measure(c, n_bytes));
        if (*n_bytes <= c->all_bytes || !has_room) return QD_OK;
        item_bytes = total_of(c).n_bytes - qd_min(total_of(c).n_bytes, *n_bytes - c->all_bytes);
    }
}

/* The second is of use only if it is another, and no emptier. */
static void add_candidate(chooser *c, uint64_t n_bytes, qd_size_choice *choice) {
    const qd_size_candidate *own = choice->n_candidates ? choice->candidates : NULL;
    bool is_underfilled = c->all_bytes - n_bytes > c->all_bytes / 100;
    if (own && (is_underfilled > own->is_underfilled || strcmp(c->types.data, own->types.data) == 0)) return;
    choice->candidates[choice->n_candidates++] =
        (qd_size_candidate){.types = c->types, .cost = total_of(c).cost, .is_underfilled = is_underfilled};
    c->types = (qd_text){0};
}

/* The largest whose items take less than *n_bytes, which becomes what they take. */
static qd_status find_mix_below(const chooser *c, uint64_t *n_bytes, const qd_preset **nearest) {
    uint64_t most_bytes = 0;
    *nearest = NULL;
    for (const qd_preset *mix = c->destination.runtime->presets; mix->name; mix++) {
        uint64_t mix_bytes;
        QD_TRY(start_from(c, mix, &mix_bytes));
        if (mix_bytes <= most_bytes || mix_bytes >= *n_bytes) continue;
        *nearest = mix;
        most_bytes = mix_bytes;
    }
    *n_bytes = most_bytes;
    return QD_OK;
}

static qd_status add_nearest_mix(chooser *c, qd_size_choice *choice) {
    const qd_preset *mix;
    uint64_t mix_bytes = c->item_bytes + 1, n_bytes;
    do {
        QD_TRY(find_mix_below(c, &mix_bytes, &mix));
        if (!mix) return QD_OK;
        QD_TRY(fill_from(c, mix, &n_bytes));
    } while (n_bytes > c->all_bytes);
    choice->nearest_mix = mix->name;
    add_candidate(c, n_bytes, choice);
    return QD_OK;
}

static qd_status choose(chooser *c, qd_size_choice *choice) {
    uint64_t n_bytes;
    QD_TRY(qd_pair_with_sink(&c->conversion, c->memory_bytes, &c->source, &c->destination, &c->plan));
    QD_TRY(open_output(c));
    QD_TRY(qd_privacy_add_model(&choice->privacy, &c->source));
    choice->importance_checksum = c->source.importance_checksum;
    QD_TRY_IN(qd_list_offers(&c->plan, c->conversion.recipe, c->memory_bytes, &c->offers), "%s",
              c->source.path);
    QD_TRY(find_budget(c));
    QD_TRY(fill_from(c, NULL, &n_bytes));
    add_candidate(c, n_bytes, choice);
    return add_nearest_mix(c, choice);
}

qd_status qd_choose_for_size(const qd_conversion *conversion, uint64_t memory_bytes, qd_budget budget,
                             qd_size_choice *choice) {
    qd_recipe recipe = *conversion->recipe;
    recipe.chooses_types = true;
    chooser c = {.conversion = *conversion, .budget = budget, .memory_bytes = memory_bytes};
    c.conversion.recipe = &recipe;
    qd_status status = qd_unless_stopped(choose(&c, choice));
    qd_text_free(&c.types);
    qd_offers_free(&c.offers);
    qd_output_close(c.output);
    qd_plan_free(&c.plan);
    qd_model_free(&c.source);
    return status;
}

void qd_size_choice_free(qd_size_choice *choice) {
    for (size_t i = 0; i < QD_N_SIZE_CANDIDATES; i++) qd_text_free(&choice->candidates[i].types);
    *choice = (qd_size_choice){0};
}
