/* Arrays that are expressions over other arrays. The leaves are stored arrays, of one input or several.
 *
 * Builders describe and never read. They copy their arguments into the arena, except for the leaves' stores
 * and boxes, and `result` may be one of the inputs. What only moves bytes comes out as a stored array where
 * boxes can say it, so that a copy stays a copy. A failure's message gives the cause alone. */
#ifndef QD_EXPR_H
#define QD_EXPR_H

#include "model.h"

enum { QD_MAX_EXPR_DEPTH = 16, QD_MAX_SCALED_COLUMNS = 1 << 15 };

typedef enum {
    QD_VIEW,
    QD_CONCAT,
    QD_FILL,
    QD_GATHER,
    QD_MAP,
    QD_SUM,
    QD_AGREED,
    QD_PRODUCT,
    QD_RESCALE,
    QD_DECODE,
    QD_BANDED,
    QD_FIELDS,
    QD_GROUPED,
    QD_GUARDED,
    QD_STRIPED,
    QD_CODEBOOK
} qd_op;

/* scale * function(x) + shift */
typedef struct {
    enum { QD_IDENTITY, QD_RECIPROCAL, QD_EXP, QD_LOG } function;
    float scale, shift;
} qd_map;

/* How a matrix of 32-bit words holds fields of at most 8 bits. They follow each other from the lowest bits
 * up, along a row or down a column, and may straddle words. */
typedef struct {
    uint8_t bits;
    bool is_down;
    bool is_interleaved;  /* down, as in AWQ: a word has the nibbles of rows 0, 2, 4, 6, 1, 3, 5 and 7 */
    uint32_t word_addend; /* down, where no field straddles: added to each word, with carries */
    uint8_t wrapped_addend, addend; /* to each field: within its bits, and then within a byte */
    bool is_paired;                 /* the result has two to a byte, the first in the low half */
} qd_fields;

/* Immutable. */
typedef struct qd_expr {
    qd_op op;
    uint32_t depth, n_inputs;
    const qd_array *inputs;
    /* VIEW: its axes' counts, and then their strides. CONCAT: where each input starts on the axis, and the
     * end. GATHER: the indices. STRIPED: see stripes.h. */
    const uint64_t *numbers;
    uint64_t n_numbers;
    uint64_t offset;         /* VIEW, STRIPED */
    uint32_t axis;           /* CONCAT, GATHER; RESCALE: 1 for columns */
    unsigned char filler[8]; /* FILL: one element */
    qd_map map;              /* MAP; PRODUCT: its scale */
    float divisor;           /* SUM: of a mean, or else 0 */
    const float *weights;    /* SUM */
    const qd_tensor *coded;  /* DECODE: its scheme, dtype and view; its parts are the inputs */
    union {
        qd_fields fields; /* FIELDS */
        struct {
            uint64_t serial;
            bool is_minor;
        } band; /* BANDED */
        struct {
            uint64_t serial;
        } held; /* PRODUCT, RESCALE */
        struct {
            const struct qd_vector *vectors;
            struct qd_piece *piece; /* on rank 0 */
        } stripes;                  /* STRIPED */
        struct {
            uint64_t length;
            uint8_t middle;
        } groups; /* GROUPED, GUARDED, CODEBOOK */
    };
} qd_expr;

/* Picks from an array's elements, counted in C order: number offset + sum(i * strides) for each i within
 * `counts`, in C order too. A stride of 0 repeats. */
typedef struct {
    uint64_t offset;
    size_t n_axes;
    uint64_t counts[QD_MAX_DIMS], strides[QD_MAX_DIMS];
} qd_view;

static inline qd_view qd_run_view(uint64_t first, uint64_t count) {
    return (qd_view){.offset = first, .n_axes = 1, .counts = {count}, .strides = {1}};
}

/* The elements that the view picks, with the dtype and shape of `form`. Under another dtype than the input's,
 * the view counts the input's bytes as elements of that one. */
qd_status qd_expr_view(qd_arena *arena, const qd_array *input, const qd_view *view, qd_array form,
                       qd_array *result);

/* The input's bytes with the dtype, shape and arrangement of `form`. An input of one element stands for all.
 */
qd_status qd_expr_spread(qd_arena *arena, const qd_array *input, qd_array form, qd_array *result);

/* `count` entries of an axis, from `first`. */
qd_status qd_expr_slice(qd_arena *arena, const qd_array *input, size_t axis, uint64_t first, uint64_t count,
                        qd_array *result);

qd_status qd_expr_transpose(qd_arena *arena, const qd_array *matrix, qd_array *result);

/* The same matrix, of which the evaluator keeps a band of rows, for one that is dear to read a few rows at a
 * time. A minor one, such as a tensor's scales, gets a smaller band. */
qd_status qd_expr_banded(qd_arena *arena, const qd_array *matrix, bool is_minor, qd_array *result);

/* The inputs have one dtype, and shapes that differ only on the axis. */
qd_status qd_expr_concat(qd_arena *arena, const qd_array *inputs, size_t n_inputs, size_t axis,
                         qd_array *result);

/* `form` gives a float dtype, the shape, and a store for messages to name. */
qd_status qd_expr_fill(qd_arena *arena, qd_array form, float value, qd_array *result);

/* The entries of an axis that `indices` lists, in that order. */
qd_status qd_expr_gather(qd_arena *arena, const qd_array *input, size_t axis, const uint64_t *indices,
                         uint64_t n_indices, qd_array *result);

/* These three take floats of 8 bits or more, and compute in F32 in a fixed order. */
qd_status qd_expr_map(qd_arena *arena, const qd_array *input, qd_map map, qd_dtype dtype, qd_array *result);
qd_status qd_expr_sum(qd_arena *arena, const qd_array *inputs, const float *weights, size_t n_inputs,
                      qd_array *result);
qd_status qd_expr_product(qd_arena *arena, const qd_array *left, const qd_array *right, qd_array *result);

/* base + scale * left right, in F32. The factors are matrices, or stacks of them. The base may have any shape
 * with as many elements as the product, and the result has that shape. */
qd_status qd_expr_add_product(qd_arena *arena, const qd_array *base, const qd_array *left,
                              const qd_array *right, float scale, qd_array *result);

/* Scales each row or column of an F32 matrix to the Euclidean length that `lengths` gives it. Further axes
 * count as columns. */
qd_status qd_expr_rescale(qd_arena *arena, const qd_array *matrix, const qd_array *lengths,
                          bool is_by_columns, qd_array *result);

/* A tensor's values: its one part if it is plain, and otherwise its codes decoded to F32. */
qd_status qd_expr_values(qd_arena *arena, const qd_tensor *tensor, qd_array *result);

#endif
