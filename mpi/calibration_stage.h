/* What a calibration does in each stage of its forward pass. calibration.c sets it up. */
#ifndef QD_CALIBRATION_STAGE_H
#define QD_CALIBRATION_STAGE_H

#include "calibration.h"
#include "hessians.h"
#include "walk.h"

typedef struct {
    const qd_calibration *calibration;
    qd_calibration_result *result;
    const qd_world *world;
    qd_shared_network model;
    qd_passages passages;
    qd_imatrix_layout layout;
    qd_walk walk;
    qd_sequences sequences, forced;
    qd_probes probes;
    qd_sensitivities sensitivities;
    qd_hessians hessians;
    qd_workspace workspace;
    uint64_t batch_rows, widest_block;
    qd_text ids, file, sent_sensitivities, stage_sites;
    qd_statistics_file imatrix; /* its checksum is of this rank's part in the stage at hand */
    uint64_t finished_checksum; /* of all that the earlier stages wrote */

    /* Of the stage at hand. A site's words and sums start at the same index. */
    const qd_site *sites;
    size_t n_sites, next_site, first_site; /* the last on rank 0, among all stages' */
    uint64_t *starts, *words, *spare_words;
    float *sums;
    bool *is_unseen;
    bool has_agreed; /* on a failure */
} qd_calibrator;

/* A walk's `run_stage`, and the probes' `disturb`. Their context is the calibrator. */
qd_status qd_calibrate_stage(void *context, uint32_t stage);
qd_status qd_round_probed_weights(void *context, qd_sensitivity *sensitivity, const qd_operand *operand,
                                  uint64_t first_row, uint64_t n_rows, float *values);

#endif
