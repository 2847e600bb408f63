/* A compressor pools a run of tokens into one key. Each token gives values and gates, and each column of the
 * key is the mean of its values under a softmax of its gates. Where the projections are twice as wide as the
 * key, runs overlap: a key takes the second half from its own run, and the first from the run before. */
#include "layer.h"

#include <math.h>

typedef struct {
    qd_rows values, gates;
    const float *position_biases; /* a row for each place in a run */
    uint64_t ratio, width;
    float *terms, *weights;
} pool;

static void take_run(const pool *p, uint64_t first_token, uint64_t column, uint64_t at) {
    for (uint64_t i = 0; i < p->ratio; i++) {
        p->terms[at + i] = qd_row(p->values, first_token + i)[column];
        p->weights[at + i] =
            qd_row(p->gates, first_token + i)[column] + p->position_biases[i * p->gates.n_cols + column];
    }
}

static void pool_run(const pool *p, uint64_t first_token, bool is_first_run, float *key) {
    uint64_t own_half = p->values.n_cols - p->width;
    uint64_t count = own_half && !is_first_run ? 2 * p->ratio : p->ratio;
    for (uint64_t j = 0; j < p->width; j++) {
        take_run(p, first_token, own_half + j, 0);
        if (count > p->ratio) take_run(p, first_token - p->ratio, j, p->ratio);
        qd_softmax(p->weights, count, -INFINITY);
        qd_multiply_floats(p->terms, p->weights, count);
        key[j] = qd_sum_floats(p->terms, count);
    }
}

qd_status qd_compress(const qd_batch *batch, const qd_compressor *compressor, qd_rows input, qd_rows *keys) {
    pool p = {.ratio = compressor->ratio, .width = qd_weight_of(batch, compressor->norm)->view.n_cols};
    uint64_t *starts;
    QD_SCRATCH(batch, starts, input.n_sequences + 1);
    for (size_t s = 0; s < input.n_sequences; s++)
        starts[s + 1] = starts[s] + qd_length_of(input, s) / p.ratio;
    QD_TRY(qd_new_rows(batch, (qd_rows){.starts = starts, .n_sequences = input.n_sequences}, p.width, keys));

    size_t mark = qd_mark_stack(batch);
    QD_TRY(qd_project(batch, compressor->values, QD_NO_EXPERT, input, &p.values));
    QD_TRY(qd_project(batch, compressor->gate, QD_NO_EXPERT, input, &p.gates));
    QD_TRY(qd_load_weight(batch, compressor->positions, input, &p.position_biases));
    QD_SCRATCH(batch, p.terms, 2 * p.ratio);
    QD_SCRATCH(batch, p.weights, 2 * p.ratio);
    for (size_t s = 0; s < input.n_sequences; s++)
        for (uint64_t run = 0; run < qd_length_of(*keys, s); run++)
            pool_run(&p, input.starts[s] + run * p.ratio, run == 0, qd_row(*keys, starts[s] + run));
    qd_unwind_stack(batch, mark);
    return qd_normalize_rows(batch, compressor->norm, *keys);
}
