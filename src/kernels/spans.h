/* The searches behind block types. A span is 256 values, cut into groups that each have a step and perhaps an
 * offset:  value = step * level + offset.  Each vector lane works on a span of its own, so that no sum
 * crosses lanes, and a span's result does not depend on its neighbours or on the vectors' width. */
#ifndef QD_SPANS_H
#define QD_SPANS_H

#include "codebook.h"
#include "dtype.h"

#include <stddef.h>

enum { QD_SPAN = 256, QD_BATCH_SPANS = 16, QD_MAX_SPAN_GROUPS = 16, QD_MAX_SPAN_TRIALS = 16 };

/* The levels that a type has. Each kind has its search, in a template of its name. */
typedef enum {
    QD_LINEAR_LEVELS,    /* the integers from `lowest` to `highest` */
    QD_NONLINEAR_LEVELS, /* the alphabet's entries up to `highest`, which ascend */
    QD_CODEBOOK_LEVELS,  /* runs of the alphabet's entries that a codebook lists */
    QD_FLOAT4_LEVELS     /* E2M1, under a step that is a float of one byte */
} qd_level_kind;

/* With a codebook, a level is a digit, plus this if the value is negated or shifted down. */
enum { QD_LEVEL_FLAG = 8 };

/* How many levels beyond the lowest and the highest a trial puts a group's two ends. Without offsets, the
 * value of the largest magnitude is the lower end, whatever its sign, and `above` is not used. */
typedef struct {
    float below, above;
} qd_overhang;

typedef struct {
    qd_level_kind kind;
    size_t group;        /* 16 or 32; or, with nonlinear levels, the span */
    int lowest, highest; /* levels; with offsets or an alphabet, from 0 */
    bool has_offsets;    /* only with linear levels */
    /* Unless the levels are linear, level i stands for alphabet[i] * alphabet_unit. */
    int8_t alphabet[16];
    float alphabet_unit;
    /* 0 if steps and offsets are F16 values. Otherwise they are whole multiples of a span's two F16 units,
     * and this is the furthest multiple: -128 for signed bytes, or 63 for those from 0. Those of a codebook
     * are odd. */
    int furthest_multiple;
    /* Large weights matter more to a model than their squared error says. So an error counts in proportion to
     * this plus the value's share of its group's largest magnitude, unless there is a measured importance. */
    float base_weight;
    /* A few columns then outweigh the rest, and the best step may lie further off. */
    size_t n_trials, n_trials_with_importance;
    union {
        qd_overhang trials[QD_MAX_SPAN_TRIALS];
        struct {
            float first_cell, cell_width;    /* of 16, none of which has two midpoints of the alphabet */
            float peaks[QD_MAX_SPAN_TRIALS]; /* where each trial puts the value of the largest magnitude */
        } nonlinear;
        struct {
            qd_codebook_id id;
            bool has_even_signs; /* each run of 8 has an even number of negated values */
            size_t shifted_run;  /* of values that share a shift, in a type that has no signs */
            /* Least squares shrinks a matrix by its relative squared error. Unlike the rest of the error,
             * that has one sign in every output and every layer. The steps grow by this share of it. */
            float regrowth;
            /* For each trial, the letter at which it puts a group's typical magnitude. */
            float typical_letters[QD_MAX_SPAN_TRIALS];
        } codebook;
        struct {
            unsigned mantissa_bits; /* of a step */
            float least_step, most_step;
            float clipping_weight; /* without an importance, what the peak loses counts this much again */
            float factor;          /* of all steps */
            int8_t moves[QD_MAX_SPAN_TRIALS]; /* from the step that suits the peak, in encodings */
        } float4;
    };
} qd_span_search;

/* The last index is the span. Whatever stands for an F16 is one exactly, unless it is too large to be. */
typedef struct {
    uint8_t levels[QD_BATCH_SPANS][QD_SPAN]; /* less the lowest */
    float steps[QD_MAX_SPAN_GROUPS][QD_BATCH_SPANS],
        offsets[QD_MAX_SPAN_GROUPS][QD_BATCH_SPANS];          /* or multiples */
    float units[2][QD_BATCH_SPANS];                           /* of the steps, and of the negated offsets */
    float difference[QD_BATCH_SPANS], source[QD_BATCH_SPANS]; /* sums of squares */
} qd_span_codes;

#endif
