/* Moves rows to the slots whose fitted values suit them better. */
#ifndef QD_TT_REASSIGN_H
#define QD_TT_REASSIGN_H

#include "fitter.h"
#include "train.h"

/* The most that qd_tt_reassign allocates. */
uint64_t qd_tt_reassign_bytes(const qd_tt_layout *layout);

/* Collective. `cores` are in F32, and `rows` has the row of each slot. Rows move within runs of slots, whose
 * boundaries depend on `round`. The error with these cores does not rise. */
qd_status qd_tt_reassign(qd_fitting fitting, const qd_tt_shape *shape, float *const cores[], int round,
                         uint32_t *rows);

#endif
