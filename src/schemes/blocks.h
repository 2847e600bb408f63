/* What GGUF's block types share. Each row is a run of blocks that hold their own steps and offsets, in the
 * one part `blocks`. A type says how its levels are searched and where their bits go: see block_types*.c. */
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
    void (*pack)(const qd_block *block, void *stored);
    void (*unpack)(const void *stored, qd_block *block);
    qd_span_search search;
} qd_block_type;

qd_status qd_blocks_configure(qd_codec *codec);
qd_status qd_blocks_encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                           void *const parts[], qd_error_sums *sums);
void qd_blocks_decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                      qd_dtype dtype);
bool qd_blocks_round_again(const qd_codec *codec, qd_region region, const void *const parts[],
                           const float *values, float *nearest);
qd_levels qd_blocks_list_steps(const qd_codec *codec, qd_region region, const void *const parts[],
                               float *steps, float *offsets);
void qd_blocks_put_levels(const qd_codec *codec, qd_region region, const uint8_t *levels,
                          void *const parts[]);

#endif
