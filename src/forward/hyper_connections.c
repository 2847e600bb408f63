/* With hyper-connections a token has n residual streams. A product with the norm of them all gives its
 * *mixes*:
 *
 *   n      weights by which the streams are added up to a block's input
 *   n      weights by which the block's output is added to each
 *   n * n  the share of each old stream, a row, in each new one, a column
 *
 * Sinkhorn's steps bring the sums of that matrix's rows and columns near 1. The head has only the first n. */
#include "layer.h"

#include <math.h>
#include <string.h>

/* With steps of (n, 1) it takes the rows, and with (1, n) the columns. */
static void divide_by_sums(float *matrix, uint64_t n, uint64_t line_step, uint64_t step, float epsilon) {
    for (uint64_t line = 0; line < n; line++) {
        float *values = matrix + line * line_step, sum = 0;
        for (uint64_t i = 0; i < n; i++) sum += values[i * step];
        for (uint64_t i = 0; i < n; i++) values[i * step] /= sum + epsilon;
    }
}

static void balance(const qd_formula *formula, float *matrix) {
    uint64_t n = formula->streams.count;
    float epsilon = (float)formula->streams.epsilon;
    for (uint64_t row = 0; row < n; row++) qd_softmax(matrix + row * n, n, -INFINITY);
    for (uint64_t i = 0; i < n * n; i++) matrix[i] += epsilon;
    for (uint64_t step = 0; step < formula->streams.n_sinkhorn_steps; step++) {
        if (step > 0) divide_by_sums(matrix, n, n, 1, epsilon);
        divide_by_sums(matrix, n, 1, n, epsilon);
    }
}

/* Each of the three kinds has one scale. */
static void finish_mixes(const qd_formula *formula, const float *scales, const float *bases, float *mixes,
                         uint64_t n_mixes) {
    uint64_t n = formula->streams.count;
    for (uint64_t i = 0; i < n_mixes; i++) mixes[i] = mixes[i] * scales[qd_min(i / n, 2)] + bases[i];
    qd_sigmoid(mixes, qd_min(2 * n, n_mixes));
    for (uint64_t i = 0; i < n; i++) mixes[i] += (float)formula->streams.epsilon;
    if (n_mixes == n) return;
    qd_scale_floats(mixes + n, n, 2);
    balance(formula, mixes + 2 * n);
}

static qd_status find_mixes(const qd_batch *batch, qd_mixer mixer, qd_rows streams, qd_rows mixes) {
    size_t mark = qd_mark_stack(batch);
    qd_rows normed;
    const float *scales, *bases;
    QD_TRY(qd_clone_rows(batch, streams, &normed));
    QD_TRY(qd_normalize_plainly(batch, normed.n_cols, normed));
    if (batch->has_layer) QD_OBSERVE(batch, normed, mixer.weight); /* an imatrix has nothing for the head's */
    QD_TRY(qd_project_rows(batch, mixer.weight, QD_NO_EXPERT, 0, normed, mixes));
    QD_TRY(qd_load_weight(batch, mixer.scale, mixes, &scales));
    QD_TRY(qd_load_weight(batch, mixer.base, mixes, &bases));
    for (uint64_t i = 0; i < qd_count_rows(mixes); i++)
        finish_mixes(qd_formula_of(batch), scales, bases, qd_row(mixes, i), mixes.n_cols);
    qd_unwind_stack(batch, mark);
    return QD_OK;
}

qd_status qd_read_streams(const qd_batch *batch, qd_mixer mixer, qd_rows state, qd_rows *input,
                          qd_rows *mixes) {
    uint64_t n = qd_formula_of(batch)->streams.count, width = qd_size_of(batch, QD_HIDDEN);
    QD_TRY(qd_new_rows(batch, state, qd_weight_of(batch, mixer.weight)->view.n_rows, mixes));
    QD_TRY(find_mixes(batch, mixer, qd_columns(state, 0, n * width), *mixes));
    QD_TRY(qd_new_rows(batch, state, width, input));
    qd_clear_rows(*input);
    for (uint64_t i = 0; i < qd_count_rows(state); i++)
        for (uint64_t from = 0; from < n; from++)
            qd_add_floats(qd_row(*input, i), qd_row(state, i) + from * width, width, qd_row(*mixes, i)[from]);
    return QD_OK;
}

qd_status qd_write_streams(const qd_batch *batch, qd_rows output, qd_rows mixes, qd_rows state) {
    uint64_t n = qd_formula_of(batch)->streams.count, width = output.n_cols;
    size_t mark = qd_mark_stack(batch);
    float *old;
    QD_SCRATCH(batch, old, n * width);
    for (uint64_t i = 0; i < qd_count_rows(state); i++) {
        const float *weights = qd_row(mixes, i) + n, *shares = weights + n;
        memcpy(old, qd_row(state, i), n * width * sizeof *old);
        for (uint64_t to = 0; to < n; to++) {
            float *stream = memcpy(qd_row(state, i) + to * width, qd_row(output, i), width * sizeof *old);
            qd_scale_floats(stream, width, weights[to]);
            for (uint64_t from = 0; from < n; from++)
                qd_add_floats(stream, old + from * width, width, shares[from * n + to]);
        }
    }
    qd_unwind_stack(batch, mark);
    return QD_OK;
}
