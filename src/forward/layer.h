/* The parts of a decoder's layer, which decoder.c puts together. A *block* is its attention or its FFN, and
 * writes its output over its input. Unless a function gives new rows, it leaves the stack as it found it. */
#ifndef QD_LAYER_H
#define QD_LAYER_H

#include "arithmetic.h"
#include "batch.h"
#include "vector_math.h"

static inline const qd_formula *qd_formula_of(const qd_batch *batch) {
    return &batch->network->formulas[batch->has_layer ? batch->layer : batch->network->n_layers];
}

static inline uint64_t qd_size_of(const qd_batch *batch, qd_setting_id id) {
    return qd_count_of(batch->settings, id);
}

/* NULL if there is none. */
static inline const qd_operand *qd_weight_of(const qd_batch *batch, unsigned role) {
    return role ? qd_operand_of(batch, role, QD_PARAMETER_WEIGHT, QD_NO_EXPERT) : NULL;
}

/* rows.c */

static inline uint64_t qd_length_of(qd_rows rows, size_t sequence) {
    return rows.starts[sequence + 1] - rows.starts[sequence];
}

uint64_t qd_longest_sequence(qd_rows rows);
void qd_copy_rows(qd_rows from, qd_rows to);
void qd_clear_rows(qd_rows rows);
void qd_scale_rows(qd_rows rows, double factor);
void qd_add_rows(qd_rows sums, qd_rows terms, double factor);
qd_status qd_clone_rows(const qd_batch *batch, qd_rows rows, qd_rows *clone);

/* A small weight, on the stack. *values is NULL if there is none, or if there are no rows to apply it to. */
qd_status qd_load_weight(const qd_batch *batch, unsigned role, qd_rows rows, const float **values);

/* norms.c */

typedef struct {
    unsigned role;  /* of its weight and bias, or 0 */
    uint64_t width; /* each run of so many columns is normed alone */
    double epsilon;
    bool subtracts_mean;
} qd_norm;

qd_status qd_apply_norm(const qd_batch *batch, qd_norm norm, qd_rows rows);

/* The family's usual norm, as wide as its weight. Without that weight it does nothing. */
qd_status qd_normalize_rows(const qd_batch *batch, unsigned role, qd_rows rows);

/* An RMS norm without a weight. */
qd_status qd_normalize_plainly(const qd_batch *batch, uint64_t width, qd_rows rows);

/* rotary.c */

/* Turns each head. Row i of a sequence has the position i * step, which may be negative. */
qd_status qd_turn(const qd_batch *batch, const qd_rotary *rotary, uint64_t head_dim, int step, qd_rows rows);

/* attend.c */

/* Head h has `dim` columns from h * stride. Where there are fewer than of queries, neighbours share one. */
typedef struct {
    qd_rows rows;
    uint64_t count, dim, stride;
} qd_heads;

static inline qd_heads qd_heads_of(qd_rows rows, uint64_t dim) {
    return (qd_heads){.rows = rows, .count = rows.n_cols / dim, .dim = dim, .stride = dim};
}

/* The last five are zeros where they are absent. */
typedef struct {
    qd_heads queries, keys, values;
    qd_heads outputs;     /* may be the queries */
    qd_rows shared_keys;  /* the last columns of every head's key */
    qd_rows compressed;   /* keys that are their own values, each seen from the last token of its run on */
    qd_rows choice;       /* an indexer's: among those if there are any, and otherwise among the tokens */
    qd_heads more_values; /* mixed by the same weights */
    qd_heads more_outputs;
} qd_attention;

/* Causal, with the formula's scales, cap, window, chunks and sinks. */
qd_status qd_attend(const qd_batch *batch, const qd_attention *attention);

/* The kinds of attention, a file each. The caller has shown their input to the observer. `handover` is the
 * formula's columns of the state. */
qd_status qd_run_grouped_attention(const qd_batch *batch, qd_rows rows, qd_rows handover);
qd_status qd_run_latent_attention(const qd_batch *batch, qd_rows rows, qd_rows handover);
qd_status qd_run_compressed_attention(const qd_batch *batch, qd_rows rows);

/* For the last two: new rows of unturned queries, and the indexer's choice if the layer has one. */
qd_status qd_make_latent_queries(const qd_batch *batch, qd_rows input, qd_rows choice, qd_rows *queries);

/* Shows its input to the observer, and writes over `rows`. */
qd_status qd_project_attention_output(const qd_batch *batch, qd_rows mixed, qd_rows rows);

/* indexer.c */

/* Gives each token the indices of the keys that it sees, and then -1 for any that are left. */
qd_status qd_run_indexer(const qd_batch *batch, qd_rows input, qd_rows latent_queries, qd_rows choice);

/* compressor.c */

/* New rows, one for each whole run of tokens, and not yet turned. */
qd_status qd_compress(const qd_batch *batch, const qd_compressor *compressor, qd_rows input, qd_rows *keys);

/* mlp.c */

typedef struct {
    unsigned gate, up, down;
    uint32_t expert;
} qd_mlp;

#define QD_DENSE_MLP                                                                                         \
    ((qd_mlp){.gate = QD_ROLE_GATE, .up = QD_ROLE_UP, .down = QD_ROLE_DOWN, .expert = QD_NO_EXPERT})

/* The caller has shown its input to the observer. */
qd_status qd_run_mlp(const qd_batch *batch, qd_mlp mlp, qd_rows rows);

/* router.c */

#define QD_NOT_CHOSEN (-1.0F)

/* New rows, with each expert's weight or QD_NOT_CHOSEN. */
qd_status qd_route(const qd_batch *batch, qd_rows input, qd_rows *weights);

/* experts.c */

/* The whole FFN of a routed layer. `stream` is the residual one, of which `rows` are the norm. */
qd_status qd_run_mixture(const qd_batch *batch, qd_rows stream, qd_rows rows);

/* hyper_connections.c */

/* Both outputs are new rows: a block's input, and the weights with which it is to write its output. */
qd_status qd_read_streams(const qd_batch *batch, qd_mixer mixer, qd_rows state, qd_rows *input,
                          qd_rows *mixes);
qd_status qd_write_streams(const qd_batch *batch, qd_rows output, qd_rows mixes, qd_rows state);

/* layer_input.c */

qd_status qd_add_layer_input(const qd_batch *batch, qd_rows stream);

#endif
