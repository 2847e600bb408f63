/* Sequences of tokens on their way through one layer, and what a layer's code may do with them. Local.
 *
 * A sequence's results must not depend on what else is in its batch, or the output would depend on the ranks
 * and on --memory. BLAS rounds by the shapes that it is given, so every call takes the rows of one sequence,
 * and a panel of weights whose size follows from the matrix alone. */
#ifndef QD_BATCH_H
#define QD_BATCH_H

#include "network.h"

/* Activations: a row of F32 for each token. Those of sequence s run from starts[s] up to starts[s + 1]. */
typedef struct {
    float *values;
    uint64_t n_cols, pitch;
    const uint64_t *starts;
    size_t n_sequences;
    size_t n_joined; /* 0, or how many short sequences are always together, and so can share a product */
} qd_rows;

static inline uint64_t qd_count_rows(qd_rows rows) {
    return rows.starts[rows.n_sequences];
}

static inline float *qd_row(qd_rows rows, uint64_t index) {
    return rows.values + index * rows.pitch;
}

/* Some columns of the same rows. */
static inline qd_rows qd_columns(qd_rows rows, uint64_t first, uint64_t n_cols) {
    rows.values += first;
    rows.n_cols = n_cols;
    return rows;
}

/* Where weights come from. `read` gives whole rows of an operand as F32. */
typedef struct {
    qd_status (*read)(void *context, const qd_operand *operand, uint64_t first_row, uint64_t n_rows,
                      float *values);
    void *context;
} qd_weight_source;

enum { QD_MAX_READERS = 12 };
#define QD_NO_EXPERT UINT32_MAX

/* Rows that some of a layer's matrices multiply. */
typedef struct {
    qd_rows rows;
    unsigned roles[QD_MAX_READERS]; /* of those matrices, up to a 0 */
    /* With QD_NO_EXPERT, the roles of experts say that each of them takes some of these rows. */
    uint32_t expert;
    uint32_t part; /* 0, or the number from 1 of a tensor that GGUF cuts from the weight, as in k_b and v_b */
    uint64_t n_sets; /* 0, or into how many the columns fall, each for a matrix of its own in that tensor */
} qd_input;

/* It may be collective. So whatever its tokens are, and even without any, a layer shows the same inputs in
 * the same order. */
typedef struct {
    qd_status (*observe)(void *context, const qd_input *input);
    void *context;
} qd_observer;

/* A rank's memory for activations, which is a stack, and for a panel of weights. Starts as zeros. */
typedef struct {
    QD_LIST(struct qd_allocation {
        void *bytes;
        uint64_t n_cols;
    })
    stack;
    float *panel;
    uint64_t panel_values;
    /* A batch without sequences reads and computes nothing, but tells what one token would take. */
    uint64_t n_cols, most_cols;
    double n_products; /* of two numbers, with every routed expert counted at its share */
} qd_workspace;

void qd_workspace_free(qd_workspace *workspace);

typedef struct {
    const qd_network *network;
    const qd_settings *settings; /* the layer's, or else the model's */
    bool has_layer;
    uint32_t layer;
    const uint32_t *ids; /* one for each row */
    qd_weight_source weights;
    qd_observer observer; /* or zeros */
    /* NULL, or a flag for each routed expert. Then those that have it, and no others, take every token, and
     * the layer's output means nothing. */
    const bool *forced_experts;
    qd_workspace *workspace;
} qd_batch;

/* Both last until the stack is unwound past them. The first is not cleared, and the second is. */
qd_status qd_new_rows(const qd_batch *batch, qd_rows like, uint64_t n_cols, qd_rows *rows);
qd_status qd_new_scratch(const qd_batch *batch, uint64_t count, size_t size, void *pointer_address);
#define QD_SCRATCH(batch, pointer, count) QD_TRY(qd_new_scratch(batch, count, sizeof *(pointer), &(pointer)))

static inline size_t qd_mark_stack(const qd_batch *batch) {
    return batch->workspace->stack.count;
}

/* After a failure this is left to the caller of the layer. */
void qd_unwind_stack(const qd_batch *batch, size_t mark);

/* Of the layer, or else from outside the layers. NULL if there is none. */
const qd_operand *qd_operand_of(const qd_batch *batch, unsigned role, qd_parameter parameter,
                                uint32_t expert);

/* A whole small operand, on the stack. *values is NULL if `operand` is. */
qd_status qd_load_operand(const qd_batch *batch, const qd_operand *operand, const float **values);

/* The operand's row for each id. */
qd_status qd_look_up(const qd_batch *batch, const qd_operand *table, const uint32_t *ids, qd_rows rows);

/* Shows an input to the observer, without the roles that the layer lacks. */
qd_status qd_observe(const qd_batch *batch, qd_input input);
#define QD_OBSERVE(batch, input, ...)                                                                        \
    QD_TRY(qd_observe(batch, (qd_input){.rows = (input), .roles = {__VA_ARGS__}, .expert = QD_NO_EXPERT}))

/* How many of a matrix's rows are read and multiplied at once. */
uint64_t qd_panel_rows(const qd_operand *weight);

/* Reads those from `first_row` into the workspace. */
qd_status qd_load_panel(const qd_batch *batch, const qd_operand *weight, uint64_t first_row, uint64_t n_rows,
                        const float **panel);

/* output = input panel^T, for each sequence. The panel is dense, with a row for each column of the output. */
void qd_multiply_panel(qd_rows input, const float *panel, qd_rows output);

/* The same for as many of a weight's rows, from `first_row`, as the output has columns. */
qd_status qd_multiply_rows(const qd_batch *batch, const qd_operand *weight, uint64_t first_row, qd_rows input,
                           qd_rows output);

/* The same for a linear module, with its bias if it has one. */
qd_status qd_project_rows(const qd_batch *batch, unsigned role, uint32_t expert, uint64_t first_row,
                          qd_rows input, qd_rows output);

/* All of it, into new rows. */
qd_status qd_project(const qd_batch *batch, unsigned role, uint32_t expert, qd_rows input, qd_rows *output);

#endif
