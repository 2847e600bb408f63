/* Making the Hessians of a calibration (hessian.h) from inputs that are spread over the ranks. */
#ifndef QD_HESSIANS_H
#define QD_HESSIANS_H

#include "statistics.h"
#include "world.h"

/* The caller sets the first two fields, and the rest start as zeros. */
typedef struct {
    const qd_world *world;
    qd_statistics_file *file;

    float *square, *scales;
    int32_t *passing, *held; /* triangles */
    int next_owner;
    struct {
        qd_block_place place; /* has no columns if none is held */
        uint64_t n_tokens;
        float scales[QD_MAX_BLOCK_COLS];
    } waiting;
} qd_hessians;

/* Local. `widest` is the most columns of a block. Free it after a failure too. */
uint64_t qd_hessians_bytes(uint64_t widest);
qd_status qd_hessians_open(qd_hessians *hessians, uint64_t widest, uint64_t most_cols);
void qd_hessians_free(qd_hessians *hessians);

/* Collective, but the status is this rank's own. `sums` and `n_tokens` are those of all ranks. */
qd_status qd_make_hessian(qd_hessians *hessians, const qd_site *site, qd_rows rows, const float *sums,
                          uint64_t n_tokens);

/* All ranks call it. Factorizes and writes the blocks that are waiting. */
qd_status qd_finish_hessians(qd_hessians *hessians);

#endif
