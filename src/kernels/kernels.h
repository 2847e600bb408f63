/* The inner loops, as one table for each instruction set. Every table gives the same bytes and sums.
 * Pointers need no alignment. Values are F16, BF16 or F32. */
#ifndef QD_KERNELS_H
#define QD_KERNELS_H

#include "checksum.h"
#include "dtype.h"
#include "spans.h"

/* Sums are kept in floats and 32-bit integers, so the kernels that sum take at most QD_MAX_RUN values. */
enum { QD_MAX_RUN = 2048, QD_N_TRIALS = 4, QD_MIDDLE_ZERO = 8 };

typedef enum {
    QD_CODE_INT8, /* two's complement */
    QD_CODE_INT4, /* 0 to 15, less a zero point; the even value of a pair is in the low nibble */
    QD_CODE_FP8   /* E4M3 */
} qd_code;

/* How far values reach on each side of zero. Neither is negative. A NaN or infinity shows as one. */
typedef struct {
    float below, above;
} qd_reach;

typedef struct {
    float difference, source;
} qd_squares;

/* value = (code - zero) * scale. Only QD_CODE_INT4 has a zero other than 0. */
typedef struct {
    float scale;
    int zero;
} qd_step;

/* Runs of one length. A call takes many, since it would cost a short run as much as its values do. */
enum { QD_BATCH_RUNS = 16 };
typedef struct {
    qd_dtype dtype;
    size_t n_runs, n_values;
    const uint8_t *const *bases;
    size_t offset_bytes; /* from its base to each run */
} qd_runs;

static inline const uint8_t *qd_run_values(const qd_runs *runs, size_t index) {
    return runs->bases[index] + runs->offset_bytes;
}

/* A qd_reach for each run. */
typedef struct {
    float below[QD_BATCH_RUNS], above[QD_BATCH_RUNS];
} qd_reaches;

/* A qd_squares for each run. */
typedef struct {
    float difference[QD_BATCH_RUNS], source[QD_BATCH_RUNS];
} qd_run_squares;

/* A qd_step for each run. */
typedef struct {
    float scales[QD_BATCH_RUNS];
    int zeros[QD_BATCH_RUNS];
} qd_steps;

/* Scales to try for 4-bit codes, in fixed point. A value v of run r becomes x = round(v * to_fixed[r]), which
 * must lie within QD_FIXED_MAX of 0. Trial t gives it the level q = round(x * multipliers[t][r] / 2^15),
 * clamped so that q + zeros[r] is a code. */
enum { QD_FIXED_MAX = 2048 };
typedef struct {
    float to_fixed[QD_BATCH_RUNS];
    int zeros[QD_BATCH_RUNS];
    int16_t multipliers[QD_N_TRIALS][QD_BATCH_RUNS];
} qd_trials;

/* The sums of q * x and q * q, from which follow each trial's least-squares scale and its error. */
typedef struct {
    float qx[QD_N_TRIALS][QD_BATCH_RUNS], qq[QD_N_TRIALS][QD_BATCH_RUNS];
} qd_trial_sums;

/* Scales to try under an importance. Trial t rounds y = v * inverses[t] to the nearest level q. */
enum { QD_N_WEIGHTED_TRIALS = 16 };
typedef struct {
    qd_code code;
    float per_mean_importance, per_peak; /* of the group */
    float inverses[QD_N_WEIGHTED_TRIALS], zeros[QD_N_WEIGHTED_TRIALS];
} qd_weighted_trials;

/* Only so many of them count. */
static inline size_t qd_count_weighted_trials(qd_code code) {
    return code == QD_CODE_INT4 ? QD_N_WEIGHTED_TRIALS : QD_N_WEIGHTED_TRIALS / 2;
}

/* The weighted sums of (y - q)^2 and (y - q) * y for each trial, and that of v^2. */
typedef struct {
    float miss_squares[QD_N_WEIGHTED_TRIALS], miss_products[QD_N_WEIGHTED_TRIALS], source;
} qd_weighted_sums;

/* Codes in a row, and the scales of the groups that they belong to. */
typedef struct {
    qd_code code;
    const uint8_t *codes; /* starts on a byte */
    size_t n_values;
    size_t group; /* values that share a scale; for 4-bit codes even, unless there is one group */
    const void *scales;
    qd_dtype scale_dtype;
    const uint8_t *zeros; /* of 4-bit codes: one for each scale, or NULL if all are QD_MIDDLE_ZERO */
} qd_coded_run;

/* Rows of F32 whose integer codes share a 32-bit word in each column, with the first row's lowest. */
enum { QD_BUNDLE_ROWS = 4, QD_COLUMN_PADDING = 32 };
typedef struct {
    const void *rows[QD_BUNDLE_ROWS];
    size_t n_rows, n_cols;
    unsigned bits; /* of a code: 8 or 16 */
    float lowest, highest;
    float multiplier, step;      /* code = value * multiplier, and decoded = code * step; */
    const float *scales, *zeros; /* or, if these are set, code = zero + value / scale in each column */
} qd_bundle;

/* C = A B. The rows of A and of C are F32 and may lie anywhere, so that products with one B can be stacked.
 */
typedef struct {
    size_t n_rows, n_terms, n_cols; /* the last two are at least 1 */
    const void *const *a_rows;
    size_t a_stride;  /* values from one term to the next */
    const void *b;    /* dense */
    qd_dtype b_dtype; /* F32, F16 or I8 */
    void *const *c_rows;
} qd_product;

/* Arrays of one type, and what each is multiplied by. */
enum { QD_MAX_TERMS = 4 };
typedef struct {
    const void *values[QD_MAX_TERMS];
    const float *weights;
    size_t n_terms;
    qd_dtype dtype;
    bool continues; /* the sums that are there */
    float divisor;  /* of the sums, at the end */
} qd_terms;

/* sums += left right, all in F32. A pitch counts the values from one row to the next. */
enum { QD_UPDATE_ROWS = 4 }; /* that are fastest together */
typedef struct {
    size_t n_rows, n_terms, n_cols;
    const float *left, *right;
    void *sums;
    size_t left_pitch, right_pitch, sums_pitch;
} qd_update;

typedef struct {
    qd_reach (*reach)(const void *values, qd_dtype dtype, size_t n_values);

    /* Extends *reaches. */
    void (*reach_runs)(const qd_runs *runs, qd_reaches *reaches);

    /* Adds to *sums. */
    void (*try_scales)(const qd_runs *runs, const qd_trials *trials, qd_trial_sums *sums);

    /* Likewise. As in `encode`, only 4-bit codes are clamped. */
    void (*try_weighted)(const void *values, qd_dtype dtype, const float *importance, size_t n_values,
                         const qd_weighted_trials *trials, qd_weighted_sums *sums);

    /* Rounds finite values to the nearest codes. A scale is a value of the runs' dtype, and a normal float,
     * or 0 if all its values are. Only 4-bit codes are clamped, so for the others it must cover the values. A
     * spare last nibble is 0. */
    void (*encode)(const qd_runs *runs, qd_code code, const qd_steps *steps, uint8_t *const codes[],
                   qd_run_squares *squares);

    /* Saturates at the largest finite value of `dtype`. */
    void (*decode)(const qd_coded_run *run, void *values, qd_dtype dtype);

    /* In these two, what has an entry for each column is padded to a multiple of QD_COLUMN_PADDING. The first
     * rounds to nearest even. The second extends each column's bounds to a row of F32. */
    qd_squares (*interleave)(const qd_bundle *bundle, uint32_t *columns);
    void (*bound_columns)(const void *row, size_t n_cols, float *lows, float *highs);

    /* `values`, and `importance` unless it is NULL, hold a whole batch, of which only the first spans count.
     */
    void (*search_spans)(const qd_span_search *search, const void *values, qd_dtype dtype,
                         const float *importance, size_t n_spans, qd_span_codes *codes);

    /* Rounds to nearest even. Finite values saturate; NaN and infinity pass through. */
    void (*convert)(const void *from, qd_dtype from_dtype, void *to, qd_dtype to_dtype, size_t n_values);

    /* Adds dense rows, each times its weight, to `sums` in order. `weights` may be NULL. */
    void (*add_rows)(const float *rows, const float *weights, size_t n_rows, size_t n_cols, float *sums);

    /* Adds the terms in their order, into F32. Every NaN comes out as the same one. */
    void (*sum_terms)(const qd_terms *terms, size_t n_values, void *sums);

    /* Plain float arithmetic: the caller looks for overflow, underflow and NaN in the result. */
    qd_squares (*measure)(const void *source, qd_dtype source_dtype, const void *decoded,
                          qd_dtype decoded_dtype, size_t n_values);

    /* Each value is the sum of its terms in their order, whatever the sizes. An infinite sum saturates. */
    void (*multiply)(const qd_product *product);

    /* Each sum takes its terms one by one and in order, so they may be dealt to several calls. */
    void (*add_product)(const qd_update *update);

    /* Of a dense F32 matrix. Returns false, and does nothing, unless wide vectors tile it. */
    bool (*transpose_matrix)(const void *from, size_t n_rows, size_t n_cols, float *to);

    void (*checksum_start)(qd_checksum *checksum);
    void (*checksum_add)(qd_checksum *checksum, const void *bytes, size_t n_bytes);
    uint64_t (*checksum_value)(const qd_checksum *checksum);
    uint64_t (*checksum_of)(const void *bytes, size_t n_bytes);
} qd_kernel_table;

extern const qd_kernel_table qd_kernels_scalar, qd_kernels_avx2, qd_kernels_avx512, qd_kernels_neon;

/* The table of qd_isa_name(). */
const qd_kernel_table *qd_kernels(void);

/* NULL if this build or this CPU lacks the level. */
const qd_kernel_table *qd_kernels_of_level(const char *name);

static inline bool qd_kernels_take(qd_dtype dtype) {
    return dtype == QD_F16 || dtype == QD_BF16 || dtype == QD_F32;
}

static inline size_t qd_code_bytes(qd_code code, size_t n_values) {
    return code == QD_CODE_INT4 ? (n_values + 1) / 2 : n_values;
}

#endif
