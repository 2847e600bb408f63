#include "tt_search.h"

#include "arena.h"
#include "arithmetic.h"
#include "tt_candidates.h"
#include "tt_cluster.h"
#include "tt_ranks.h"
#include "tt_sample.h"
#include "tt_sweep.h"

#include <stdlib.h>

enum {
    CLUSTER_ROUNDS = 2, /* enough to rank the candidates */
    PASSES_A_CANDIDATE = 6,
};

/* A candidate whose sweep needs more is tried only if the memory is there anyway. */
#define USUAL_SWEEP_BYTES (32 * QD_MIB)

typedef struct {
    qd_fitting fitting;
    const qd_tt_goal *goal;
    bool is_presorted;
    qd_tt_candidates candidates;
    qd_tt_estimate estimates[QD_TT_MAX_CANDIDATES];
} search;

static bool needs_presorting(const qd_tt_candidates *candidates) {
    for (const qd_tt_layout *layout = candidates->items; layout < candidates->items + candidates->count;
         layout++)
        if (layout->is_reordered && qd_tt_sample_of(layout, true).extent.n_rows < layout->view.n_rows)
            return true;
    return false;
}

/* The same rank everywhere, as high as `max_bytes` allows. */
static qd_tt_layout grown(qd_tt_layout layout, uint64_t max_bytes) {
    for (uint64_t rank = 0, step = QD_TT_MAX_RANK; step > 0; step /= 2) {
        qd_tt_layout larger = layout;
        for (size_t k = 1; k < layout.shape.n_cores; k++)
            larger.shape.r[k] = qd_min(rank + step, QD_TT_MAX_RANK);
        qd_tt_limit_ranks(&larger.shape);
        if (qd_tt_stored_bytes(&larger) <= qd_min(max_bytes, QD_TT_MAX_SEARCHED_BYTES))
            layout = larger, rank += step;
    }
    return layout;
}

/* To judge a candidate at rank 1. */
static uint64_t judging_bytes(const qd_tt_layout *layout, bool is_presorted) {
    qd_tt_sample sample = qd_tt_sample_of(layout, is_presorted);
    uint64_t n_bytes = qd_tt_sweep_bytes(&sample.shape);
    if (n_bytes == UINT64_MAX || !layout->is_reordered) return n_bytes;
    return sample.extent.n_rows * sizeof(uint32_t) + qd_max(n_bytes, qd_tt_cluster_bytes(sample.extent));
}

qd_fit_needs qd_tt_search_needs(const qd_tt_request *request, uint64_t max_bytes) {
    qd_tt_candidates candidates;
    qd_tt_list_candidates(request, max_bytes, &candidates);
    qd_extent view = request->layout.view;
    bool is_presorted = needs_presorting(&candidates);
    uint64_t order_bytes = is_presorted ? view.n_rows * sizeof(uint32_t) : 0;
    uint64_t least_bytes = UINT64_MAX,
             wanted_bytes = is_presorted ? order_bytes + qd_tt_cluster_bytes(view) : 0;
    qd_fit_needs needs = {.n_passes = is_presorted ? qd_tt_presort_passes(view) : 0};
    for (const qd_tt_layout *layout = candidates.items; layout < candidates.items + candidates.count;
         layout++) {
        uint64_t n_bytes = qd_max(judging_bytes(layout, is_presorted), qd_tt_memory_bytes(layout));
        if (n_bytes == UINT64_MAX || (request->ratio > 0 && qd_tt_stored_bytes(layout) > max_bytes)) continue;
        n_bytes = qd_max(n_bytes, order_bytes + judging_bytes(layout, is_presorted));
        /* A ratio promises its bytes to the cores, so too little memory must not quietly shrink them. */
        qd_tt_layout largest = request->ratio > 0 ? grown(*layout, max_bytes) : *layout;
        least_bytes =
            qd_min(least_bytes, n_bytes + qd_tt_loaded_bytes(&largest) - qd_tt_loaded_bytes(layout));
        if (qd_tt_sweep_bytes(&largest.shape) <= USUAL_SWEEP_BYTES)
            wanted_bytes = qd_max(wanted_bytes, qd_max(n_bytes, qd_tt_memory_bytes(&largest)));
        needs.reads_at_random |= layout->is_reordered;
        needs.n_passes += PASSES_A_CANDIDATE * (double)qd_tt_sample_of(layout, is_presorted).extent.n_rows /
                          (double)view.n_rows;
    }
    needs.memory_bytes = qd_max(least_bytes, wanted_bytes);
    return needs;
}

static qd_status judge_reordered(const search *s, qd_fitting alone, const qd_tt_shape *sample, size_t i,
                                 qd_tt_estimate *estimate) {
    uint64_t n_rows = alone.table->extent.n_rows;
    uint32_t *rows = calloc(n_rows, sizeof *rows);
    QD_NEED(rows);
    qd_picked_rows picked = {alone.table, rows};
    qd_table ordered = qd_table_of_picked(&picked, n_rows);
    qd_fitting fitting = {alone.team, &ordered, alone.memory_bytes - n_rows * sizeof *rows};
    qd_status status = qd_tt_cluster(alone, sample, CLUSTER_ROUNDS, rows);
    if (status == QD_OK)
        status = qd_tt_choose_ranks(fitting, sample, &s->candidates.items[i], s->goal, estimate);
    free(rows);
    return status;
}

static qd_status judge_share(search *s) {
    const qd_team *team = s->fitting.team;
    for (size_t i = team->index; i < s->candidates.count; i += team->size) {
        const qd_tt_layout *layout = &s->candidates.items[i];
        if (!qd_tt_is_affordable(s->goal, layout) ||
            judging_bytes(layout, s->is_presorted) > s->fitting.memory_bytes)
            continue;
        qd_tt_sample sample = qd_tt_sample_of(layout, s->is_presorted);
        qd_table table = qd_tt_sample_table(&sample, s->fitting.table);
        qd_fitting alone = {&(qd_team){.size = 1}, &table, s->fitting.memory_bytes};
        QD_TRY(layout->is_reordered
                   ? judge_reordered(s, alone, &sample.shape, i, &s->estimates[i])
                   : qd_tt_choose_ranks(alone, &sample.shape, layout, s->goal, &s->estimates[i]));
    }
    return QD_OK;
}

static qd_status judge_all(search *s) {
    return qd_team_merge(s->fitting.team, judge_share(s), s->estimates, sizeof s->estimates);
}

/* A row's nearest neighbours would be missing from a random sample, and clustering would seem of less use. */
static qd_status judge_presorted(search *s) {
    qd_fitting whole = s->fitting;
    uint64_t n_rows = whole.table->extent.n_rows;
    uint32_t *rows = calloc(n_rows, sizeof *rows);
    qd_picked_rows picked = {whole.table, rows};
    qd_table sorted = qd_table_of_picked(&picked, n_rows);
    s->fitting = (qd_fitting){whole.team, &sorted, whole.memory_bytes - n_rows * sizeof *rows};
    qd_status status = qd_team_agree(whole.team, rows ? QD_OK : qd_fail_memory());
    if (status == QD_OK) status = qd_tt_presort(whole, rows);
    if (status == QD_OK) status = judge_all(s);
    s->fitting = whole;
    free(rows);
    return status;
}

qd_status qd_tt_search(qd_fitting fitting, const qd_tt_request *request, const qd_tt_goal *goal,
                       qd_tt_estimate *best) {
    search s = {fitting, goal};
    qd_tt_list_candidates(request, goal->max_bytes, &s.candidates);
    s.is_presorted = needs_presorting(&s.candidates);
    QD_TRY(s.is_presorted ? judge_presorted(&s) : judge_all(&s));
    *best = (qd_tt_estimate){0};
    for (size_t i = 0; i < s.candidates.count; i++)
        if (qd_tt_is_better(goal, &s.estimates[i], best)) *best = s.estimates[i];
    return QD_OK;
}
