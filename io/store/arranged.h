/* Moving bytes between C order and an array's qd_arrangement. */
#ifndef QD_ARRANGED_H
#define QD_ARRANGED_H

#include "model.h"

/* Bands of packed rows are written whole, so they are at most this long. */
enum { QD_ARRANGING_BYTES = 1 << 18 };

/* Reads or writes bytes as they lie in the file. */
typedef qd_status (*qd_mover)(void *context, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                              void *bytes);

/* Offsets count in C order. */
qd_status qd_arranged_read(qd_mover read, void *context, const qd_array *array, uint64_t offset_bytes,
                           uint64_t n_bytes, void *bytes);
qd_status qd_arranged_write(qd_mover write, void *context, const qd_array *array, uint64_t offset_bytes,
                            uint64_t n_bytes, const void *bytes);

#endif
