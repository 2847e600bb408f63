/* An indexer is a small attention that only ranks keys, which are tokens or compressed runs of them. A key's
 * score is a weighted sum, over the heads, of the positive part of its product with the query. Constant
 * factors change no rank, and are left out. As attention does, it goes by blocks of queries. */
#include "layer.h"

#include "blas.h"
#include "stop.h"

#include <string.h>

enum { BLOCK_QUERIES = 96 };
static const double KEY_EPSILON = 1e-6;

typedef struct {
    qd_rows queries, weights, keys, choice;
    uint64_t ratio; /* of tokens to keys */
    float *products, *scores;
    uint32_t *chosen;
} ranker;

static void score_block(const ranker *r, uint64_t first_token, uint64_t n_queries, uint64_t first_key,
                        uint64_t n_keys) {
    uint64_t head_dim = r->keys.n_cols;
    memset(r->scores, 0, n_queries * n_keys * sizeof *r->scores);
    for (uint64_t head = 0; head < r->weights.n_cols; head++) {
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)n_queries, (int)n_keys, (int)head_dim, 1,
                    qd_row(r->queries, first_token) + head * head_dim, (int)r->queries.pitch,
                    qd_row(r->keys, first_key), (int)r->keys.pitch, 0, r->products, (int)n_keys);
        qd_activate(r->products, n_queries * n_keys, QD_RELU);
        for (uint64_t i = 0; i < n_queries; i++)
            qd_add_floats(r->scores + i * n_keys, r->products + i * n_keys, n_keys,
                          qd_row(r->weights, first_token + i)[head]);
    }
}

/* The scores count only if there are more candidates than are chosen. */
static void choose(const ranker *r, const float *scores, uint64_t n_candidates, float *choice) {
    uint64_t n_chosen = r->choice.n_cols;
    if (n_candidates <= n_chosen) {
        for (uint64_t i = 0; i < n_chosen; i++) choice[i] = i < n_candidates ? (float)i : -1;
        return;
    }
    qd_choose_highest(scores, n_candidates, n_chosen, r->chosen);
    for (uint64_t i = 0; i < n_chosen; i++) choice[i] = (float)r->chosen[i];
}

static qd_status choose_in_sequence(const ranker *r, size_t sequence) {
    uint64_t start = r->queries.starts[sequence], length = qd_length_of(r->queries, sequence);
    for (uint64_t first = 0; first < length; first += BLOCK_QUERIES) {
        uint64_t n_queries = qd_min(BLOCK_QUERIES, length - first), n_keys = (first + n_queries) / r->ratio;
        QD_TRY(qd_check_stop());
        if (n_keys > r->choice.n_cols)
            score_block(r, start + first, n_queries, r->keys.starts[sequence], n_keys);
        for (uint64_t i = 0; i < n_queries; i++)
            choose(r, r->scores + i * n_keys, (first + i + 1) / r->ratio,
                   qd_row(r->choice, start + first + i));
    }
    return QD_OK;
}

static qd_status make_keys(const qd_batch *batch, const qd_indexer *indexer, qd_rows input, qd_rows *keys) {
    if (!indexer->keys) return qd_compress(batch, &indexer->compressor, input, keys);
    qd_norm norm = {.role = indexer->key_norm,
                    .width = indexer->head_dim,
                    .epsilon = KEY_EPSILON,
                    .subtracts_mean = true};
    QD_TRY(qd_project(batch, indexer->keys, QD_NO_EXPERT, input, keys));
    return qd_apply_norm(batch, norm, *keys);
}

qd_status qd_run_indexer(const qd_batch *batch, qd_rows input, qd_rows latent_queries, qd_rows choice) {
    const qd_indexer *indexer = &qd_formula_of(batch)->attention.indexer;
    qd_rotary rotary = qd_formula_of(batch)->attention.rotary;
    rotary.turns_last = indexer->turns_last;
    rotary.pairs_neighbours = indexer->pairs_neighbours;
    ranker r = {.choice = choice, .ratio = indexer->keys ? 1 : indexer->compressor.ratio};
    size_t mark = qd_mark_stack(batch);
    QD_TRY(make_keys(batch, indexer, input, &r.keys));
    QD_TRY(qd_turn(batch, &rotary, indexer->head_dim, (int)r.ratio, r.keys));
    QD_TRY(qd_project(batch, indexer->queries, QD_NO_EXPERT, latent_queries, &r.queries));
    QD_TRY(qd_turn(batch, &rotary, indexer->head_dim, 1, r.queries));
    QD_TRY(qd_project(batch, indexer->weights, QD_NO_EXPERT, input, &r.weights));
    QD_SCRATCH(batch, r.products, BLOCK_QUERIES * qd_longest_sequence(r.keys));
    QD_SCRATCH(batch, r.scores, BLOCK_QUERIES * qd_longest_sequence(r.keys));
    QD_SCRATCH(batch, r.chosen, choice.n_cols);
    for (size_t s = 0; s < input.n_sequences; s++) QD_TRY(choose_in_sequence(&r, s));
    qd_unwind_stack(batch, mark);
    return QD_OK;
}
