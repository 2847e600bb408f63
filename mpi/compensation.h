/* Encoding a tile with the Hessian that its tensor has in an imatrix. Local. */
#ifndef QD_COMPENSATION_H
#define QD_COMPENSATION_H

#include "access.h"
#include "side.h"

/* As the scheme's `encode`, into the side's located tile, which is whole rows. */
qd_status qd_encode_compensated(qd_access *access, const qd_importance *importance, const qd_side *to,
                                qd_region tile, qd_tile_values values, void *room, qd_error_sums *sums);

#endif
