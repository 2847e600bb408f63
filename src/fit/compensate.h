/* Encoding with error compensation, as in GPTQ. Local. */
#ifndef QD_COMPENSATE_H
#define QD_COMPENSATE_H

#include "scheme.h"

typedef enum { QD_SUMS, QD_ORDER, QD_FACTOR } qd_hessian_part;

/* Reads elements of a part of the Hessian (hessian.h): F32 sums of squares, the I32 order or the F16 factor.
 */
typedef struct {
    qd_status (*read)(void *context, qd_hessian_part part, uint64_t first, uint64_t count, void *elements);
    void *context;
} qd_hessian_source;

/* Whether its rows are encoded apart, and its encoder weighs their columns. */
bool qd_can_compensate(const qd_codec *codec);

uint64_t qd_compensation_bytes(const qd_codec *codec, uint64_t n_rows);

/* As the scheme's `encode`, for whole rows. `room` has that many bytes, and is aligned. The values must be
 * finite. The result depends on which rows come together, so that must not follow the ranks or the memory. */
qd_status qd_compensate(const qd_codec *codec, qd_region rows, const void *values, qd_dtype dtype,
                        qd_hessian_source hessian, void *room, void *const parts[], qd_error_sums *sums);

#endif
