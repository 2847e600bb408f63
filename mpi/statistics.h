/* Writing a calibration's statistics into the imatrix, and finding them there again on resuming. Local. */
#ifndef QD_STATISTICS_H
#define QD_STATISTICS_H

#include "access.h"
#include "hessian.h"
#include "rehearsal.h"

typedef struct {
    qd_access *const *access;
    const qd_store *store;
    uint64_t checksum; /* of what went through it. Those of several ranks add up. */
} qd_statistics_file;

/* Where a block of one of a site's Hessians lies. */
typedef struct {
    qd_hessian_block block;
    uint64_t order_offset, factor_offset;
} qd_block_place;

qd_block_place qd_place_block(const qd_site *site, uint64_t set, qd_hessian_block block);

qd_status qd_write_sums(qd_statistics_file *file, const qd_site *site, const float *sums, float count);
qd_status qd_write_block(qd_statistics_file *file, qd_block_place place, const int32_t *order,
                         const uint16_t *factor);
qd_status qd_write_sensitivity(qd_statistics_file *file, uint64_t offset_bytes, float value);

/* Reads all of a site's statistics, and adds to the checksum what writing them did. */
qd_status qd_reread_site(qd_statistics_file *file, const qd_site *site);

#endif
