/* What GGUF's block types share. Each row is a run of blocks that hold their own steps and offsets, in the
 * one part `blocks`. A type says how its levels are searched and where their bits go. */
#ifndef QD_BLOCKS_H
#define QD_BLOCKS_H

#include "kernels.h"
#include "scheme.h"

/* A block apart from its bits. */
typedef struct {
    uint8_t *levels; /* less the lowest */
    int lowest;
    uint16_t halves[2]; /* F16: the step and offset of a block that is one group, or else their units */
    int8_t steps[QD_MAX_SPAN_GROUPS], offsets[QD_MAX_SPAN_GROUPS]; /* multiples of those */
} qd_block;

typedef struct {
    size_t n_bytes;
    void (*pack)(const qd_block *block, uint8_t *bytes);
    void (*unpack)(const uint8_t *bytes, qd_block *block);
    qd_span_search search;
} qd_block_type;

/* Each list of trials was grown greedily, by what lowered the error of Gaussian groups most. */
/* clang-format off */
#define QD_TRIALS_OF_4_BITS 10, {{0.1F, 0.1F}, {-0.2F, 0.4F}, {0.3F, -0.1F}, {-0.9F, 0.1F}, {0, 0.3F}, \
                                 {0.5F, -0.2F}, {-0.2F, -0.2F}, {-0.1F, -0.8F}, {0.2F, -1.1F}, {-0.9F, -0.9F}}
#define QD_TRIALS_OF_5_BITS 10, {{0.1F, 0.1F}, {-0.9F, 0.1F}, {0.3F, -0.2F}, {-0.1F, 0.3F}, {-0.9F, -0.9F}, \
                                 {-0.2F, -0.8F}, {0.2F, -1.2F}, {-0.1F, -0.2F}, {-1.1F, -0.8F}, {-0.8F, -1.1F}}
/* clang-format on */

qd_status qd_blocks_configure(qd_codec *codec);
qd_status qd_blocks_encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                           void *const parts[], qd_error_sums *sums);
void qd_blocks_decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                      qd_dtype dtype);
bool qd_blocks_round_again(const qd_codec *codec, qd_region region, const void *const parts[],
                           const float *values, float *nearest);

/* Defines the scheme of the qd_block_type NAME. */
#define QD_BLOCK_SCHEME(NAME, N_VALUES, FALLBACK, SUMMARY)                                                   \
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
        .round_again = qd_blocks_round_again,                                                                \
        .decode = qd_blocks_decode,                                                                          \
    }

/* The low four bits of `n` levels, and of the `n` that follow them. */
static inline void qd_pack_nibbles(const uint8_t *restrict levels, size_t n, uint8_t *restrict bytes) {
    for (size_t i = 0; i < n; i++) bytes[i] = (uint8_t)((levels[i] & 15) | levels[n + i] << 4);
}

static inline void qd_unpack_nibbles(const uint8_t *restrict bytes, size_t n, uint8_t *restrict levels) {
    for (size_t i = 0; i < n; i++) levels[i] = bytes[i] & 15;
    for (size_t i = 0; i < n; i++) levels[n + i] = bytes[i] >> 4;
}

#endif
