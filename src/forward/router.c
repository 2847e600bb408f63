/* Choosing each token's experts. The router's logits become scores. Experts are ranked by those, plus a bias,
 * and perhaps only those in the best groups. The chosen ones are weighted by their scores without the bias.
 */
#include "layer.h"

#include <math.h>
#include <string.h>

typedef struct {
    const qd_batch *batch;
    const qd_expert_formula *formula;
    uint64_t n_experts, n_used, n_groups;
    const float *bias;
    float *scores, *ranks, *group_ranks;
    uint32_t *chosen;
} router;

static float root_of_softplus(float x) {
    return sqrtf(x > 20 ? x : log1pf(expf(x)));
}

static void find_scores(const router *r, const float *logits) {
    qd_gating gating = (qd_gating)qd_size_of(r->batch, QD_GATING);
    memcpy(r->scores, logits, r->n_experts * sizeof *logits);
    if (gating == QD_SIGMOID)
        qd_sigmoid(r->scores, r->n_experts);
    else if (gating == QD_ROOT_OF_SOFTPLUS)
        for (uint64_t e = 0; e < r->n_experts; e++) r->scores[e] = root_of_softplus(logits[e]);
    else
        qd_softmax(r->scores, r->n_experts, -INFINITY);
}

static float rank_group(const router *r, const float *ranks, uint64_t count) {
    float best = -INFINITY, second = -INFINITY;
    for (uint64_t e = 0; e < count; e++) {
        if (ranks[e] > second) second = ranks[e] > best ? best : ranks[e];
        if (ranks[e] > best) best = ranks[e];
    }
    return r->formula->ranks_groups_by_best ? best : best + second;
}

static void keep_best_groups(const router *r) {
    uint64_t size = r->n_experts / r->n_groups, n_kept = qd_size_of(r->batch, QD_N_USED_GROUPS);
    for (uint64_t g = 0; g < r->n_groups; g++) r->group_ranks[g] = rank_group(r, r->ranks + g * size, size);
    qd_choose_highest(r->group_ranks, r->n_groups, n_kept, r->chosen);
    for (uint64_t g = 0, next = 0; g < r->n_groups; g++) {
        bool is_kept = next < n_kept && r->chosen[next] == g;
        next += is_kept;
        for (uint64_t e = 0; !is_kept && e < size; e++) r->ranks[g * size + e] = -INFINITY;
    }
}

/* Logits that differ may round to one score, so they decide where nothing is added to the scores. */
static void choose_by_rank(const router *r, const float *logits) {
    memcpy(r->ranks, r->bias || r->n_groups > 1 ? r->scores : logits, r->n_experts * sizeof *logits);
    if (r->bias) qd_add_floats(r->ranks, r->bias, r->n_experts, 1);
    if (r->n_groups > 1) keep_best_groups(r);
    qd_choose_highest(r->ranks, r->n_experts, r->n_used, r->chosen);
}

static qd_status choose_by_table(const router *r, const qd_operand *table, const uint32_t *id) {
    qd_rows listed = {.values = r->ranks, .starts = (const uint64_t[]){0, 1}, .n_sequences = 1};
    QD_TRY(qd_look_up(r->batch, table, id, listed));
    for (uint64_t i = 0; i < r->n_used; i++) {
        if (!(listed.values[i] >= 0 && listed.values[i] < (float)r->n_experts))
            return qd_fail("tensor '%s': its row %u names an expert that the model lacks; use the config "
                           "that was saved with these weights",
                           table->name, *id);
        r->chosen[i] = (uint32_t)listed.values[i];
    }
    return QD_OK;
}

/* A table may list an expert twice. */
static void weigh_chosen(const router *r, float *weights) {
    double scale = r->batch->settings->values[QD_EXPERT_SCALE];
    float sum = 0;
    for (uint64_t i = 0; i < r->n_used; i++) sum += r->scores[r->chosen[i]];
    float factor = (scale != 0 ? (float)scale : 1) / (r->formula->normalizes ? sum + 1e-20F : 1);
    for (uint64_t e = 0; e < r->n_experts; e++) weights[e] = QD_NOT_CHOSEN;
    for (uint64_t i = 0; i < r->n_used; i++) weights[r->chosen[i]] = 0;
    for (uint64_t i = 0; i < r->n_used; i++) weights[r->chosen[i]] += r->scores[r->chosen[i]] * factor;
}

/* From logits to weights. */
static qd_status route_token(const router *r, const uint32_t *id, float *row) {
    const qd_operand *table = qd_weight_of(r->batch, r->formula->table);
    find_scores(r, row);
    if (r->batch->forced_experts) {
        memcpy(row, r->scores, r->n_experts * sizeof *row);
        return QD_OK;
    }
    if (table)
        QD_TRY(choose_by_table(r, table, id));
    else
        choose_by_rank(r, row);
    weigh_chosen(r, row);
    return QD_OK;
}

qd_status qd_route(const qd_batch *batch, qd_rows input, qd_rows *weights) {
    router r = {.batch = batch,
                .formula = &qd_formula_of(batch)->experts,
                .n_experts = qd_size_of(batch, QD_N_EXPERTS),
                .n_used = qd_size_of(batch, QD_N_USED_EXPERTS),
                .n_groups = qd_size_of(batch, QD_N_EXPERT_GROUPS)};
    QD_TRY(qd_project(batch, QD_ROLE_ROUTER, QD_NO_EXPERT, input, weights));
    size_t mark = qd_mark_stack(batch);
    QD_TRY(qd_load_weight(batch, QD_ROLE_CHOICE_BIAS, input, &r.bias));
    QD_SCRATCH(batch, r.scores, r.n_experts);
    QD_SCRATCH(batch, r.ranks, r.n_experts);
    QD_SCRATCH(batch, r.group_ranks, r.n_groups);
    QD_SCRATCH(batch, r.chosen, r.n_experts);
    for (uint64_t i = 0; i < qd_count_rows(input); i++)
        QD_TRY(route_token(&r, batch->ids + i, qd_row(*weights, i)));
    qd_unwind_stack(batch, mark);
    return QD_OK;
}
