/* A position in a deflate store, which moves forward by inflating and backward by starting from an access
 * point. */
#ifndef QD_INFLATER_H
#define QD_INFLATER_H

#include "reader.h"

typedef struct qd_inflater qd_inflater;

qd_status qd_inflater_new(qd_inflater **inflater);
void qd_inflater_free(qd_inflater *inflater);

/* An inflater serves one store for its whole life. */
qd_status qd_inflater_read(qd_inflater *inflater, qd_reader *reader, const qd_store *store,
                           uint64_t offset_bytes, uint64_t n_bytes, void *bytes);

/* How many bytes would be inflated only to get to `offset_bytes`. */
uint64_t qd_inflater_distance(const qd_inflater *inflater, uint64_t offset_bytes);

#endif
