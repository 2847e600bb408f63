/* Cuts the last core off a table, with the Gram matrix of its unfolding's shorter side.
 *
 * What remains is again a table, whose last column factor includes the new rank: read through the core if the
 * Gram matrix was of the columns, and small enough to keep if it was of the rows. */
#ifndef QD_TT_CUT_H
#define QD_TT_CUT_H

#include "tt_unfolding.h"

typedef struct {
    qd_tt_shape shape;
    uint64_t order;   /* of the Gram matrix, and so the highest rank that is of use */
    uint64_t rank;    /* may be lowered once solved, and raised again as far as it was */
    double *energies; /* once solved: each rank's squared singular value, and then the table's squared norm */

    /* A piece of the unfolding is some whole blocks, or some digits of every block. */
    qd_fitting fitting;
    qd_unfolding unfolding;
    bool is_sampled, splits_blocks;
    uint64_t n_in_piece, piece_floats;
    float *piece, *vectors, *folded;
} qd_tt_cut;

/* `table` may be NULL if only the sizes are wanted. */
qd_tt_cut qd_tt_cut_of(const qd_table *table, const qd_tt_shape *shape);

/* What solving needs, or UINT64_MAX if the Gram matrix is too large; and what stays allocated afterwards. */
uint64_t qd_tt_cut_bytes(const qd_tt_cut *cut);
uint64_t qd_tt_cut_held_bytes(const qd_tt_cut *cut);

/* Collective. `core` starts as zeros and gets orthonormal rows, or is NULL. Close it after a failure too. */
qd_status qd_tt_cut_solve(qd_tt_cut *cut, qd_fitting fitting, bool is_sampled, float *core);
void qd_tt_cut_close(qd_tt_cut *cut);

/* What remains at the present rank. The table points to `cut`; with two cores, it needs `core` solved for. */
qd_tt_shape qd_tt_cut_rest_shape(const qd_tt_cut *cut);
qd_table qd_tt_cut_rest(qd_tt_cut *cut);

#endif
