/* A store of Gaussian BF16 weights that exists only as a seed. Each 8 bytes come from a hash of their offset,
 * whose four 16-bit quarters pick quantiles, so any rank can make any range. */
#ifndef QD_GAUSSIAN_H
#define QD_GAUSSIAN_H

#include "model.h"

void qd_gaussian_read(const qd_store *store, uint64_t offset_bytes, uint64_t n_bytes, void *bytes);

#endif
