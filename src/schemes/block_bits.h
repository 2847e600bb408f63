/* What the files of block types share. A block may lie at any address, so every member is made of bytes. */
#ifndef QD_BLOCK_BITS_H
#define QD_BLOCK_BITS_H

#include "blocks.h"

#include <string.h>

enum { RUN = 32, HALF_SPAN = QD_SPAN / 2 };

typedef uint8_t f16[2];

#define LOWEST_BITS 0x0101010101010101U

/* The low four bits of `n` levels, and of the `n` that follow them. */
static inline void pack_nibbles(const uint8_t *restrict levels, size_t n, uint8_t *restrict bytes) {
    for (size_t i = 0; i < n; i++) bytes[i] = (uint8_t)((levels[i] & 15) | levels[n + i] << 4);
}

static inline void unpack_nibbles(const uint8_t *restrict bytes, size_t n, uint8_t *restrict levels) {
    for (size_t i = 0; i < n; i++) levels[i] = bytes[i] & 15;
    for (size_t i = 0; i < n; i++) levels[n + i] = bytes[i] >> 4;
}

/* Fills 32 bytes with a field of `bits` from bit `shift`, for as many runs of 32 levels as fit. */
static inline void pack_fields(const uint8_t *restrict levels, unsigned shift, unsigned bits,
                               uint8_t *restrict bytes) {
    uint64_t packed[RUN / 8] = {0}, mask = LOWEST_BITS * ((1U << bits) - 1);
    for (size_t run = 0; run < 8 / bits; run++) {
        uint64_t eights[RUN / 8];
        memcpy(eights, levels + run * RUN, RUN);
        for (size_t i = 0; i < RUN / 8; i++) packed[i] |= (eights[i] >> shift & mask) << run * bits;
    }
    memcpy(bytes, packed, RUN);
}

/* The lowest field starts the levels, and the others add to them. */
static inline void unpack_fields(const uint8_t *restrict bytes, unsigned shift, unsigned bits,
                                 uint8_t *restrict levels) {
    if (shift == 0) memset(levels, 0, (size_t)8 / bits * RUN);
    for (size_t run = 0; run < 8 / bits; run++)
        for (size_t i = 0; i < RUN; i++)
            levels[run * RUN + i] |= (bytes[i] >> run * bits & ((1 << bits) - 1)) << shift;
}

/* The low two bits of a span's levels: in each half, those of levels i, i + 32, i + 64 and i + 96. */
static inline void pack_crumbs(const uint8_t *levels, uint8_t bytes[2][RUN]) {
    for (size_t h = 0; h < 2; h++) pack_fields(levels + h * HALF_SPAN, 0, 2, bytes[h]);
}

static inline void unpack_crumbs(const uint8_t bytes[2][RUN], uint8_t *levels) {
    for (size_t h = 0; h < 2; h++) unpack_fields(bytes[h], 0, 2, levels + h * HALF_SPAN);
}

/* The arguments after the summary are the fields of a qd_span_search. */
#define ANY_BLOCK_SCHEME(NAME, N_VALUES, FALLBACK, CODES_RUNS, SUMMARY, ...)                                 \
    static const qd_block_type NAME = {.n_bytes = sizeof(block_##NAME),                                      \
                                       .pack = pack_##NAME,                                                  \
                                       .unpack = unpack_##NAME,                                              \
                                       .search = {__VA_ARGS__}};                                             \
    const qd_scheme qd_scheme_##NAME = {                                                                     \
        .name = #NAME,                                                                                       \
        .options_help = "",                                                                                  \
        .summary = (SUMMARY),                                                                                \
        .block_cols = (N_VALUES),                                                                            \
        .family = QD_BLOCK_SCHEMES,                                                                          \
        .fallback = &qd_spec_##FALLBACK,                                                                     \
        .heeds_importance = true,                                                                            \
        .details = &(NAME),                                                                                  \
        .configure = qd_blocks_configure,                                                                    \
        .encode = qd_blocks_encode,                                                                          \
        .codes_runs = (CODES_RUNS),                                                                          \
        .round_again = (CODES_RUNS) ? NULL : qd_blocks_round_again,                                          \
        .list_steps = (CODES_RUNS) ? NULL : qd_blocks_list_steps,                                            \
        .put_levels = (CODES_RUNS) ? NULL : qd_blocks_put_levels,                                            \
        .decode = qd_blocks_decode,                                                                          \
    }

#define BLOCK_SCHEME(NAME, N_VALUES, FALLBACK, ...)                                                          \
    ANY_BLOCK_SCHEME(NAME, N_VALUES, FALLBACK, false, __VA_ARGS__)

#endif
