/* `calibrate`: a forward pass that measures the inputs of every matrix, into an imatrix. */
#ifndef QD_CALIBRATION_H
#define QD_CALIBRATION_H

#include "imatrix_layout.h"
#include "shared_network.h"

typedef struct {
    qd_forward_inputs inputs;
    const char *model, *output, *text_name;
    bool makes_hessians, makes_sensitivities;
    bool force, resumes, is_dry_run;
    /* On rank 0. */
    qd_status (*lay_out)(qd_imatrix_layout *layout, qd_output *output);
    qd_status (*read_fingerprint)(const char *path, uint64_t *fingerprint);
} qd_calibration;

/* Starts as zeros. Only rank 0's is filled in. */
typedef struct {
    qd_forward_figures figures;
    uint64_t output_bytes, fingerprint;
    bool was_complete;
    uint64_t n_experts;
    uint64_t *expert_tokens; /* for each layer and expert; the caller frees them */
} qd_calibration_result;

/* Collective. Only the first four fields of `job` count. */
qd_status qd_job_calibrate(const qd_job *job, const qd_calibration *calibration,
                           qd_calibration_result *result);

#endif
