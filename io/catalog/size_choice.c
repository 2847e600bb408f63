/* The conversion is first planned and laid out without a scheme. That tells the bytes which no choice changes:
 * the header, the floats, and the tensors that rules have fixed. The rest of the budget is for the items. */
#include "size_choice.h"

#include "arithmetic.h"
#include "catalog.h"
#include "file.h"
#include "gguf.h"
#include "llama_cpp.h"
#include "offers.h"

#include <inttypes.h>
#include <math.h>
#include <unistd.h>

#define TYPES_HEADING "# Each tensor's type, for qdist convert --types-from\n"

/* Room for the entries that only a quantized file has. */
enum { HEADER_SLACK_BYTES = 128 };

typedef struct {
    qd_conversion conversion;
    uint64_t memory_bytes;
    qd_model source;
    qd_destination destination;
    qd_plan plan;
    qd_output *output;
    qd_offers offers;
    uint64_t budget_bytes, slack_bytes; /* the first is for the items */
} chooser;

static qd_status measure_files(chooser *c, uint64_t *n_bytes) {
    const qd_conversion *conversion = &c->conversion;
    const qd_format *format = c->destination.format;
    QD_TRY(qd_output_open(&c->output, (qd_output_request){.path = conversion->output,
                                                          .classify_entry = conversion->shard_bytes ? format->classify_sibling : NULL,
                                                          .force = conversion->force,
                                                          .resumes = conversion->resumes,
                                                          .is_dry_run = true,
                                                          .input = &c->source,
                                                          .has_siblings = conversion->shard_bytes != 0}));
    QD_TRY(qd_output_begin(c->output, QD_REHEARSE));
    QD_TRY(qd_lay_out(&c->destination, &(qd_sink){.model = &c->plan.target, .output = c->output, .shard_bytes = conversion->shard_bytes}));
    *n_bytes = qd_output_bytes(c->output) + HEADER_SLACK_BYTES;
    return QD_OK;
}

static qd_status find_budget(chooser *c, qd_budget budget) {
    const qd_model *target = &c->plan.target;
    uint64_t n_bytes = 0;
    for (size_t i = 0; i < target->tensors.count; i++) n_bytes += qd_tensor_bytes(&target->tensors.items[i]);
    /* Bits do not count the padding, which the items' bytes do. */
    n_bytes = qd_max(n_bytes + c->offers.items.count * QD_GGUF_ALIGNMENT, c->offers.n_bytes);
    if (budget.n_bytes) QD_TRY(measure_files(c, &n_bytes));
    uint64_t all_bytes = budget.n_bytes ? budget.n_bytes : (uint64_t)(budget.bits * (double)target->n_elements / 8);
    uint64_t fixed_bytes = n_bytes - c->offers.n_bytes;

    qd_choose_smallest(c->offers.items.items, c->offers.items.count);
    uint64_t least_bytes = fixed_bytes + qd_total_offer(c->offers.items.items, c->offers.items.count).n_bytes;
    if (least_bytes > all_bytes && budget.n_bytes)
        return qd_fail("%s: its smallest types take %s; give --size %" PRIu64 " or more", c->source.path,
                       qd_size_figure(least_bytes).text, least_bytes);
    if (least_bytes > all_bytes)
        return qd_fail("%s: its smallest types take more; give --bits %.2f or more", c->source.path,
                       ceil(800 * (double)least_bytes / (double)target->n_elements) / 100);
    c->budget_bytes = all_bytes - fixed_bytes;
    c->slack_bytes = all_bytes / 100 - qd_min(all_bytes / 100, HEADER_SLACK_BYTES + c->offers.items.count * QD_GGUF_ALIGNMENT);
    return QD_OK;
}

static qd_status add_candidate(chooser *c, qd_size_choice *choice) {
    qd_item *items = c->offers.items.items;
    size_t n_items = c->offers.items.count;
    qd_fill_budget(items, n_items, c->budget_bytes, c->slack_bytes);
    qd_offer total = qd_total_offer(items, n_items);
    qd_size_candidate *candidate = &choice->candidates[choice->n_candidates];
    candidate->cost = total.cost;
    qd_text_add(&candidate->types, TYPES_HEADING);
    for (const qd_item *item = items; item < items + n_items; item++)
        qd_text_format(&candidate->types, "%s=%s\n", item->name, qd_spec_text(item->offers[item->chosen].spec).text);
    QD_TRY(qd_text_status(&candidate->types));

    bool is_underfilled = c->budget_bytes - total.n_bytes > c->slack_bytes;
    if (choice->n_candidates == 0) choice->is_underfilled = is_underfilled;
    choice->n_candidates += choice->n_candidates == 0 || (is_underfilled <= choice->is_underfilled &&
                                                          strcmp(candidate->types.data, choice->candidates->types.data) != 0);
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
        bool is_other = qd_tensor_bytes(task->target) < qd_tensor_bytes(task->source) && !qd_is_none(task->target->scheme);
        /* A tensor with one type on offer is in that. */
        if (item->chosen == 0 && is_other && item->n_offers <= 2) item->chosen = item->n_offers - 1;
        else if (item->chosen == 0 && is_other) return false;
    }
    return true;
}

/* Gives the items the mix's types. *n_bytes stays as it is if the model cannot have them. */
static qd_status try_mix(const chooser *c, const qd_preset *preset, uint64_t *n_bytes) {
    qd_recipe recipe = *c->conversion.recipe;
    qd_conversion conversion = c->conversion;
    recipe.preset = preset;
    recipe.scheme = preset->scheme;
    conversion.recipe = &recipe;
    qd_plan plan = {0};
    unsigned long n_failures = qd_count_system_failures();
    if (qd_choose_schemes(&conversion, c->memory_bytes, &c->source, &c->destination, NULL, &plan) == QD_OK && take_types(c, &plan))
        *n_bytes = qd_total_offer(c->offers.items.items, c->offers.items.count).n_bytes;
    qd_plan_free(&plan);
    return qd_unless_system_failed(n_failures, QD_OK);
}

static qd_status add_nearest_mix(chooser *c, qd_size_choice *choice) {
    const qd_preset *nearest = NULL;
    uint64_t most_bytes = 0;
    for (const qd_preset *preset = c->destination.runtime->presets; preset->name; preset++) {
        uint64_t n_bytes = 0;
        QD_TRY(try_mix(c, preset, &n_bytes));
        if (n_bytes <= most_bytes || n_bytes > c->budget_bytes) continue;
        nearest = preset;
        most_bytes = n_bytes;
    }
    if (!nearest) return QD_OK;
    choice->nearest_mix = nearest->name;
    QD_TRY(try_mix(c, nearest, &most_bytes));
    return add_candidate(c, choice);
}

static qd_status choose(chooser *c, qd_budget budget, qd_size_choice *choice) {
    QD_TRY(qd_pair_with_sink(&c->conversion, c->memory_bytes, &c->source, &c->destination, &c->plan));
    QD_TRY_IN(qd_list_offers(&c->plan, c->conversion.recipe, c->memory_bytes, &c->offers), "%s", c->source.path);
    QD_TRY(find_budget(c, budget));
    QD_TRY(add_candidate(c, choice));
    choice->importance_checksum = c->source.importance_checksum;
    return add_nearest_mix(c, choice);
}

qd_status qd_choose_for_size(const qd_conversion *conversion, uint64_t memory_bytes, qd_budget budget,
                             qd_size_choice *choice) {
    qd_recipe recipe = *conversion->recipe;
    recipe.chooses_types = true;
    chooser c = {.conversion = *conversion, .memory_bytes = memory_bytes};
    c.conversion.recipe = &recipe;
    qd_status status = choose(&c, budget, choice);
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

qd_status qd_is_types_file(const char *path, bool *is_types) {
    char head[sizeof TYPES_HEADING] = "";
    uint64_t size_bytes;
    mode_t mode;
    int fd;
    QD_TRY(qd_examine(path, &mode));
    if (mode == 0) return QD_OK;
    QD_TRY(qd_open_input(path, &fd, &size_bytes));
    qd_status status = qd_read_at(fd, head, qd_min(size_bytes, sizeof head - 1), 0, path);
    close(fd);
    *is_types = strcmp(head, TYPES_HEADING) == 0;
    return status;
}
