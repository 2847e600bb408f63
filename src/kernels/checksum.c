#include "checksum.h"

#include "kernels.h"

void qd_checksum_start(qd_checksum *checksum) {
    qd_kernels()->checksum_start(checksum);
}

void qd_checksum_add(qd_checksum *checksum, const void *bytes, size_t n_bytes) {
    qd_kernels()->checksum_add(checksum, bytes, n_bytes);
}

uint64_t qd_checksum_value(const qd_checksum *checksum) {
    return qd_kernels()->checksum_value(checksum);
}

uint64_t qd_checksum_of(const void *bytes, size_t n_bytes) {
    return qd_kernels()->checksum_of(bytes, n_bytes);
}
