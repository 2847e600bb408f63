/* Rotary position embedding. An angle is a product in F32, as in transformers. A dynamic rope is an unscaled
 * one within the model's context, and longrope takes its long factors for a whole sequence or not at all. */
#include "layer.h"

#include <math.h>

/* The still pairs of a proportional rope lie below this, and their sines would give subnormal products. */
static const float LEAST_SPEED = 1e-25F;

typedef struct {
    const qd_rotary *rotary;
    uint64_t n_pairs, head_dim;
    int step;
    float *speeds, *cosines, *sines; /* the last two have a row for each position */
} turner;

static void find_speeds(const turner *t, bool is_long) {
    const qd_rope *rope = &t->rotary->rope;
    bool is_even =
        rope->type == QD_ROPE_DEFAULT || rope->type == QD_ROPE_DYNAMIC || rope->type == QD_ROPE_LINEAR;
    if (!is_even) qd_rope_divisors(rope, t->n_pairs, is_long, t->speeds);
    for (uint64_t i = 0; i < t->n_pairs; i++) {
        float divisor = !is_even ? t->speeds[i] : rope->type == QD_ROPE_LINEAR ? (float)rope->factor : 1;
        float speed = 1 / (float)pow(rope->theta, (float)i / (float)t->n_pairs) / divisor;
        t->speeds[i] = speed < LEAST_SPEED ? 0 : speed;
    }
}

static void fill_table(const turner *t, uint64_t n_positions) {
    float factor = (float)t->rotary->rope.attention_factor;
    for (uint64_t p = 0; p < n_positions; p++) {
        for (uint64_t i = 0; i < t->n_pairs; i++) {
            float angle = (float)p * (float)t->step * t->speeds[i];
            t->cosines[p * t->n_pairs + i] = cosf(angle) * factor;
            t->sines[p * t->n_pairs + i] = sinf(angle) * factor;
        }
    }
}

static inline void turn_pairs(float *restrict x, float *restrict y, size_t stride, const turner *t,
                              uint64_t position) {
    const float *cosines = t->cosines + position * t->n_pairs, *sines = t->sines + position * t->n_pairs;
    for (uint64_t i = 0; i < t->n_pairs; i++) {
        float a = x[i * stride], b = y[i * stride];
        x[i * stride] = a * cosines[i] - b * sines[i];
        y[i * stride] = b * cosines[i] + a * sines[i];
    }
}

static void turn_row(const turner *t, uint64_t position, float *row, uint64_t n_cols) {
    uint64_t first = t->rotary->turns_last ? t->head_dim - t->rotary->n_turned : 0;
    for (; first < n_cols; first += t->head_dim) {
        if (t->rotary->pairs_neighbours)
            turn_pairs(row + first, row + first + 1, 2, t, position);
        else
            turn_pairs(row + first, row + first + t->n_pairs, 1, t, position);
    }
}

static void turn_sequences(const turner *t, qd_rows rows, bool are_long) {
    const qd_rope *rope = &t->rotary->rope;
    uint64_t n_filled = 0;
    find_speeds(t, are_long);
    for (size_t s = 0; s < rows.n_sequences; s++) {
        uint64_t length = qd_length_of(rows, s);
        bool is_long = rope->type == QD_ROPE_LONGROPE && (double)length > rope->original_context;
        if (is_long != are_long) continue;
        if (n_filled == 0) fill_table(t, n_filled = qd_longest_sequence(rows));
        for (uint64_t p = 0; p < length; p++) turn_row(t, p, qd_row(rows, rows.starts[s] + p), rows.n_cols);
    }
}

qd_status qd_turn(const qd_batch *batch, const qd_rotary *rotary, uint64_t head_dim, int step, qd_rows rows) {
    turner t = {.rotary = rotary, .n_pairs = rotary->n_turned / 2, .head_dim = head_dim, .step = step};
    if (t.n_pairs == 0) return QD_OK;
    size_t mark = qd_mark_stack(batch);
    QD_SCRATCH(batch, t.speeds, t.n_pairs);
    QD_SCRATCH(batch, t.cosines, t.n_pairs * qd_longest_sequence(rows));
    QD_SCRATCH(batch, t.sines, t.n_pairs * qd_longest_sequence(rows));
    turn_sequences(&t, rows, false);
    if (rotary->rope.type == QD_ROPE_LONGROPE) turn_sequences(&t, rows, true);
    qd_unwind_stack(batch, mark);
    return QD_OK;
}
