/* XXH3-64 with seed 0, at the widest kernel level. */
#ifndef QD_CHECKSUM_H
#define QD_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* Room for xxHash's state, which is compiled into each kernel level. */
typedef struct {
    _Alignas(64) unsigned char state[640];
} qd_checksum;

void qd_checksum_start(qd_checksum *checksum);
void qd_checksum_add(qd_checksum *checksum, const void *bytes, size_t n_bytes);
uint64_t qd_checksum_value(const qd_checksum *checksum);
uint64_t qd_checksum_of(const void *bytes, size_t n_bytes);

#endif
