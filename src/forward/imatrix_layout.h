/* Between a calibration and the code that knows the imatrix's file. */
#ifndef QD_IMATRIX_LAYOUT_H
#define QD_IMATRIX_LAYOUT_H

#include "probes.h"

/* A tensor of the file that says how much one of the model's matters: `share` of that of each of its roles.
 */
typedef struct {
    uint32_t stage;
    unsigned roles[QD_MAX_FUSED_ROLES];
    double share;
    uint64_t offset;
} qd_sensitivity_place;

typedef struct {
    const qd_network *network;
    qd_site *sites; /* which get their offsets */
    size_t n_sites;
    qd_passages passages;
    const char *text_name;
    uint64_t fingerprint;
    bool has_hessians, has_sensitivities;
    bool is_rehearsal; /* nothing need be written */

    /* Results, which the caller frees. */
    qd_model model;
    QD_LIST(qd_sensitivity_place) places;
} qd_imatrix_layout;

#endif
