/* Logits come a panel of the head at a time, and are never held whole. For each token and model, a tally
 * keeps the largest logit m so far and the sum s of exp(z - m), which is rescaled when m grows. With p for
 * the reference's logits and q for another's, it also keeps c, the sum of exp(p - m_p) (p - q). In the end
 *
 *   KL = c / s_p - (m_p + ln s_p) + (m_q + ln s_q). */
#include "divergence.h"

#include "arithmetic.h"
#include "decoder.h"
#include "vector_math.h"

#include <math.h>

typedef struct {
    double sum, cross;
    float largest, of_target;
    float rescaling; /* of the sums, by the last panel */
    uint32_t top;
} tally;

/* Leaves exp(z - m) in `powers`. */
static void add_logits(tally *t, const float *logits, uint64_t first, uint64_t n, uint32_t target,
                       float *powers) {
    float earlier = first ? t->largest : -INFINITY;
    t->largest = qd_find_highest(logits, n, earlier);
    for (uint64_t i = n; t->largest > earlier && i-- > 0;)
        if (logits[i] == t->largest) t->top = (uint32_t)(first + i);
    t->rescaling = expf(earlier - t->largest);
    qd_exponentiate(logits, n, t->largest, powers);
    t->sum = t->sum * t->rescaling + qd_sum_floats(powers, n);
    if (target >= first && target < first + n) t->of_target = logits[target - first];
}

typedef struct {
    const qd_ending *endings;
    size_t n_endings;
    const uint32_t *targets;
    tally *tallies;
    qd_rows reference, powers, other; /* a panel's logits */
    float *spare;
} scorer;

static void add_rows(const scorer *s, size_t index, uint64_t first, qd_rows logits) {
    uint64_t n_rows = qd_count_rows(logits), n = logits.n_cols;
    for (uint64_t row = 0; row < n_rows; row++) {
        tally *t = &s->tallies[index * n_rows + row];
        float *own = qd_row(logits, row), *powers = qd_row(s->powers, row);
        const float *reference = qd_row(s->reference, row);
        qd_scale_logits(s->endings[index].batch.network, own, n);
        add_logits(t, own, first, n, s->targets ? s->targets[row] : 0, index ? s->spare : powers);
        if (index == 0) continue;
        for (uint64_t i = 0; i < n; i++) own[i] = powers[i] * (reference[i] - own[i]);
        t->cross = t->cross * s->tallies[row].rescaling + qd_sum_floats(own, n);
    }
}

static qd_status add_panel(const scorer *s, uint64_t first, uint64_t n) {
    const float *panel = NULL;
    for (size_t i = 0; i < s->n_endings; i++) {
        const qd_batch *batch = &s->endings[i].batch;
        if (i == 0 || batch->weights.context != s->endings[i - 1].batch.weights.context)
            QD_TRY(qd_load_panel(batch, qd_head_of(batch->network), first, n, &panel));
        qd_rows logits = qd_columns(i ? s->other : s->reference, 0, n);
        qd_multiply_panel(s->endings[i].hidden, panel, logits);
        add_rows(s, i, first, logits);
    }
    return QD_OK;
}

static double log_sum(const tally *t) {
    return t->largest + log(t->sum);
}

qd_status qd_score_endings(const qd_ending *endings, size_t n_endings, const uint32_t *targets,
                           qd_score *scores) {
    const qd_batch *batch = &endings->batch;
    const qd_operand *head = qd_head_of(batch->network);
    uint64_t n_rows = qd_count_rows(endings->hidden), n_most = qd_panel_rows(head);
    size_t mark = qd_mark_stack(batch);
    scorer s = {.endings = endings, .n_endings = n_endings, .targets = targets};
    QD_SCRATCH(batch, s.tallies, n_endings * n_rows);
    QD_SCRATCH(batch, s.spare, n_most);
    QD_TRY(qd_new_rows(batch, endings->hidden, n_most, &s.reference));
    QD_TRY(qd_new_rows(batch, endings->hidden, n_most, &s.powers));
    QD_TRY(qd_new_rows(batch, endings->hidden, n_most, &s.other));
    for (uint64_t first = 0; first < head->view.n_rows; first += n_most)
        QD_TRY(add_panel(&s, first, qd_min(n_most, head->view.n_rows - first)));

    for (uint64_t i = 0; i < n_endings * n_rows; i++) {
        const tally *own = &s.tallies[i], *reference = &s.tallies[i % n_rows];
        scores[i] =
            (qd_score){.divergence = (float)(own->cross / reference->sum - log_sum(reference) + log_sum(own)),
                       .surprise = (float)(log_sum(own) - own->of_target),
                       .top = own->top};
    }
    qd_unwind_stack(batch, mark);
    return QD_OK;
}
