/* Zip's CRC-32, put together from pieces in any order. */
#ifndef QD_CRC_H
#define QD_CRC_H

#include <libdeflate.h>
#include <stdint.h>
#include <zlib.h>

static inline uint32_t qd_crc_of(const void *bytes, size_t n_bytes) {
    return libdeflate_crc32(0, bytes, n_bytes);
}

/* What a piece adds to the CRC of a whole in which `n_bytes_after` follow it. The shares of all pieces XOR to
 * that CRC. */
static inline uint32_t qd_crc_share(uint32_t piece_crc, uint64_t n_bytes_after) {
    return (uint32_t)crc32_combine(piece_crc, 0, (z_off_t)n_bytes_after);
}

#endif
