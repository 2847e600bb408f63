/* What the schemes share whose one part is an ordinary tensor. */
#ifndef QD_PLAIN_H
#define QD_PLAIN_H

#include "scheme.h"

void qd_plain_layout(qd_codec *codec, qd_dtype stored_dtype);

qd_status qd_plain_encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                          void *const parts[], qd_error_sums *sums);

/* Values of under 8 bits come out as the whole bytes that hold them. */
void qd_plain_decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                     qd_dtype dtype);

#endif
