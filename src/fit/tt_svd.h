/* TT-SVD of a table that no member holds whole. A sweep makes all the cores; a cut is one step of it,
 * which the choice of ranks also takes by itself. */
#ifndef QD_TT_SVD_H
#define QD_TT_SVD_H

#include "fitter.h"
#include "train.h"

/* The ranks are within qd_tt_limit_ranks. Saturates. */
uint64_t qd_tt_sweep_bytes(const qd_tt_shape *shape);

double qd_tt_sweep_passes(const qd_tt_shape *shape);

/* Collective. The cores start as zeros. All but the first get orthonormal rows. */
qd_status qd_tt_sweep(qd_fitting fitting, const qd_tt_shape *shape, bool is_sampled, float *const cores[]);

/* A table as the matrix that its last core is cut from. */
typedef struct {
    const qd_table *table;
    uint64_t p, q, n_blocks, n_outer;
    uint64_t n_staged_rows;
    float *staged; /* room for that many of the table's rows, with their padding */
} qd_unfolding;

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
