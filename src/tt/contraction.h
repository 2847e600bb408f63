/* The order in which a train's slices are multiplied, chosen from its layout alone.
 *
 * The train is split in two. The left half's slices are multiplied from the left into a matrix of n_cols x
 * rank, and the right half's from the right into one of rank x n_cols. A row is the product of the two. The
 * split decides the rounding, so changing how it is chosen changes the last bits of decoded archives. */
#ifndef QD_TT_CONTRACTION_H
#define QD_TT_CONTRACTION_H

#include "train.h"

typedef enum { QD_TT_LEFT, QD_TT_RIGHT } qd_tt_side;

typedef struct {
    size_t first_core, n_cores;
    uint64_t n_keys, n_cols; /* the products of its p and of its q */
    uint64_t n_kept; /* matrices in scratch: all, the latest few, or none if a slice serves as it is */
} qd_tt_half;

typedef struct {
    qd_tt_half halves[2];
    uint64_t rank;        /* between them */
    qd_tt_side shared;    /* the kernel's B, along whose columns the vectors lie */
    qd_tt_side sorted_by; /* the half that gains more from rows with one key coming together */
    uint64_t n_stacked;   /* the most rows that go through the kernel at once */
    uint64_t step_floats; /* the largest matrix on the way to a half's */
} qd_tt_contraction;

qd_tt_contraction qd_tt_plan_contraction(const qd_tt_layout *layout);

static inline qd_tt_side qd_tt_other(qd_tt_side side) {
    return side == QD_TT_LEFT ? QD_TT_RIGHT : QD_TT_LEFT;
}

#endif
