/* Attention, for one block of a sequence's queries and one head at a time. A block's scores are a product
 * with just those keys that any of its queries sees: a run of tokens, and then the compressed keys so far. So
 * the masked half is skipped, and the memory is linear in the length. The block's mask serves all heads. */
#include "layer.h"

#include "blas.h"
#include "stop.h"

#include <math.h>

enum { BLOCK_QUERIES = 96 };

typedef struct {
    const qd_attention *attention;
    const qd_attention_formula *formula;
    float cap;
    const float *sinks;
    float *scores, *mask; /* a row of `width` for each query; the mask has 0 or -INFINITY */
    float temperatures[BLOCK_QUERIES];

    size_t sequence;
    uint64_t first_query, n_queries; /* these two start at positions in the sequence */
    uint64_t first_key, n_keys;
    uint64_t n_compressed, width;
} block;

typedef struct {
    float *values;
    int pitch, n_cols;
} matrix;

static matrix matrix_at(const block *b, qd_rows rows, uint64_t position) {
    return (matrix){.values = qd_row(rows, rows.starts[b->sequence] + position),
                    .pitch = (int)rows.pitch,
                    .n_cols = (int)rows.n_cols};
}

/* The one that serves this head of queries. */
static matrix head_at(const block *b, qd_heads heads, uint64_t head, uint64_t position) {
    uint64_t own = head / (b->attention->queries.count / heads.count);
    return matrix_at(b, qd_columns(heads.rows, own * heads.stride, heads.dim), position);
}

static uint64_t first_seen(const qd_attention_formula *formula, uint64_t position) {
    if (formula->chunk) return position - position % formula->chunk;
    return formula->window && position >= formula->window ? position + 1 - formula->window : 0;
}

static uint64_t count_compressed(const block *b, uint64_t n_tokens) {
    return b->attention->compressed.values ? n_tokens / b->formula->compressor.ratio : 0;
}

static void fill(float *values, uint64_t first, uint64_t end, float value) {
    for (uint64_t i = first; i < end; i++) values[i] = value;
}

static void mask_query(const block *b, uint64_t position, float *mask) {
    const qd_attention *a = b->attention;
    uint64_t n_compressed = count_compressed(b, position + 1);
    fill(mask, 0, b->width, -INFINITY);
    if (!a->choice.values || a->compressed.values)
        fill(mask, first_seen(b->formula, position) - b->first_key, position + 1 - b->first_key, 0);
    if (!a->choice.values) {
        fill(mask, b->n_keys, b->n_keys + n_compressed, 0);
        return;
    }
    /* An indexer that chooses tokens comes without a window. */
    float *candidates = a->compressed.values ? mask + b->n_keys : mask;
    uint64_t n_candidates = a->compressed.values ? n_compressed : position + 1;
    const float *chosen = matrix_at(b, a->choice, position).values;
    for (uint64_t i = 0; i < qd_min(a->choice.n_cols, n_candidates); i++)
        if (chosen[i] >= 0 && chosen[i] < (float)n_candidates) candidates[(uint64_t)chosen[i]] = 0;
}

static float temperature_at(const qd_attention_formula *formula, uint64_t position) {
    if (formula->temperature.scale == 0) return 1;
    double n_steps = floor(((double)position + formula->temperature.offset) / formula->temperature.length);
    return (float)(1 + formula->temperature.scale * log1p(n_steps));
}

static void start_block(block *b, uint64_t first_query, uint64_t length) {
    b->first_query = first_query;
    b->n_queries = qd_min(BLOCK_QUERIES, length - first_query);
    b->first_key = first_seen(b->formula, first_query);
    b->n_keys = first_query + b->n_queries - b->first_key;
    b->n_compressed = count_compressed(b, first_query + b->n_queries);
    b->width = b->n_keys + b->n_compressed;
    for (uint64_t i = 0; i < b->n_queries; i++) {
        mask_query(b, first_query + i, b->mask + i * b->width);
        b->temperatures[i] = temperature_at(b->formula, first_query + i);
    }
}

/* `kept` is 1 to add to what is there, and otherwise 0. */
static void score(const block *b, matrix queries, matrix keys, uint64_t first, uint64_t n_keys, float kept) {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)b->n_queries, (int)n_keys, keys.n_cols,
                (float)b->formula->score_scale, queries.values, queries.pitch, keys.values, keys.pitch, kept,
                b->scores + first, (int)b->width);
}

static void mix(const block *b, matrix outputs, matrix values, uint64_t first, uint64_t n_keys, float kept) {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, (int)b->n_queries, values.n_cols, (int)n_keys, 1,
                b->scores + first, (int)b->width, values.values, values.pitch, kept, outputs.values,
                outputs.pitch);
}

static void score_head(const block *b, uint64_t head) {
    const qd_attention *a = b->attention;
    matrix queries = head_at(b, a->queries, head, b->first_query);
    score(b, queries, head_at(b, a->keys, head, b->first_key), 0, b->n_keys, 0);
    if (b->n_compressed) score(b, queries, matrix_at(b, a->compressed, 0), b->n_keys, b->n_compressed, 0);
    queries.values += a->keys.dim;
    if (a->shared_keys.values) score(b, queries, matrix_at(b, a->shared_keys, b->first_key), 0, b->n_keys, 1);
}

static void weigh_head(const block *b, uint64_t head) {
    for (uint64_t i = 0; i < b->n_queries; i++) {
        float *scores = b->scores + i * b->width;
        if (b->temperatures[i] != 1) qd_scale_floats(scores, b->width, b->temperatures[i]);
        if (b->cap != 0) qd_cap_floats(scores, b->width, b->cap);
        qd_add_floats(scores, b->mask + i * b->width, b->width, 1);
        qd_softmax(scores, b->width, b->sinks ? b->sinks[head] : -INFINITY);
    }
}

static void mix_head(const block *b, uint64_t head) {
    const qd_attention *a = b->attention;
    matrix outputs = head_at(b, a->outputs, head, b->first_query);
    mix(b, outputs, head_at(b, a->values, head, b->first_key), 0, b->n_keys, 0);
    if (b->n_compressed) mix(b, outputs, matrix_at(b, a->compressed, 0), b->n_keys, b->n_compressed, 1);
    if (a->more_values.count)
        mix(b, head_at(b, a->more_outputs, head, b->first_query),
            head_at(b, a->more_values, head, b->first_key), 0, b->n_keys, 0);
}

static qd_status attend_in_sequence(block *b) {
    qd_heads queries = b->attention->queries;
    uint64_t length = qd_length_of(queries.rows, b->sequence);
    for (uint64_t first = 0; first < length; first += BLOCK_QUERIES) {
        QD_TRY(qd_check_stop());
        start_block(b, first, length);
        for (uint64_t head = 0; head < queries.count; head++) {
            score_head(b, head);
            weigh_head(b, head);
            mix_head(b, head);
        }
    }
    return QD_OK;
}

qd_status qd_attend(const qd_batch *batch, const qd_attention *attention) {
    qd_rows queries = attention->queries.rows;
    block b = {.attention = attention,
               .formula = &qd_formula_of(batch)->attention,
               .cap = (float)batch->settings->values[QD_SCORE_CAP]};
    size_t mark = qd_mark_stack(batch);
    uint64_t longest = qd_longest_sequence(queries);
    QD_TRY(qd_load_weight(batch, b.formula->sinks, queries, &b.sinks));
    QD_SCRATCH(batch, b.scores, BLOCK_QUERIES * (longest + count_compressed(&b, longest)));
    QD_SCRATCH(batch, b.mask, BLOCK_QUERIES * (longest + count_compressed(&b, longest)));
    for (; b.sequence < queries.n_sequences; b.sequence++) QD_TRY(attend_in_sequence(&b));
    qd_unwind_stack(batch, mark);
    return QD_OK;
}

qd_status qd_project_attention_output(const qd_batch *batch, qd_rows mixed, qd_rows rows) {
    QD_OBSERVE(batch, mixed, QD_ROLE_ATTENTION_OUTPUT);
    return qd_project_rows(batch, QD_ROLE_ATTENTION_OUTPUT, QD_NO_EXPERT, 0, mixed, rows);
}
