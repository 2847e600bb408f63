/* A position in a deflate store, which moves forward by inflating and backward by starting from an access
 * point. */
#ifndef QD_INFLATER_H
#define QD_INFLATER_H

#include "inflating.h"

typedef struct qd_inflater qd_inflater;

/* It is released with free(). */
qd_status qd_inflater_new(qd_inflater **inflater);

/* Goes to `point`, or to the start if that is NULL. It serves this store until the next such call, and cannot
 * be used without one after a failure. */
void qd_inflater_place(qd_inflater *inflater, const qd_store *store, const qd_access_point *point);

/* Makes the present position an access point. The point's state is allocated if it has none yet. */
qd_status qd_access_point_reserve(qd_arena *arena, qd_access_point *point);
void qd_inflater_save(const qd_inflater *inflater, qd_access_point *point);

/* Inflates up to `capacity` bytes from one read of the compressed data, which may give none. */
qd_status qd_inflater_advance(qd_inflater *inflater, qd_reader *reader, qd_range compressed, void *bytes,
                              uint64_t capacity, uint64_t *n_bytes);

bool qd_inflater_has_ended(const qd_inflater *inflater);

/* How many bytes would be inflated only to get to `offset_bytes`, or UINT64_MAX if it is too far back. */
uint64_t qd_inflater_distance(const qd_inflater *inflater, uint64_t offset_bytes);

/* The range must not start too far back. */
qd_status qd_inflater_read(qd_inflater *inflater, qd_reader *reader, qd_range range, char *bytes);

#endif
