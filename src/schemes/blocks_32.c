/* GGUF's types of 32 values. In this order, a block has:
 *
 *   F16       the step
 *   F16       in q4_1 and q5_1, the offset
 *   u32       in q5_0 and q5_1, the fifth bit of level i in bit i
 *   16 bytes  the low four bits of level i, and above them those of level i + 16; in q8_0, 32 signed bytes */
#include "blocks.h"

#include <string.h>

enum { N_VALUES = 32, HALF_BYTES = 2, HIGHEST_8 = 127 };

#define LOWEST_BITS 0x0101010101010101U

static void pack_8(const qd_block *block, uint8_t *bytes) {
    uint8_t levels[N_VALUES];
    for (size_t i = 0; i < N_VALUES; i++) levels[i] = (uint8_t)(block->levels[i] - HIGHEST_8);
    memcpy(bytes, block->halves, HALF_BYTES);
    memcpy(bytes + HALF_BYTES, levels, N_VALUES);
}

/* Others may write -128. */
static void unpack_8(const uint8_t *bytes, qd_block *block) {
    uint8_t levels[N_VALUES];
    memcpy(block->halves, bytes, HALF_BYTES);
    block->lowest = INT8_MIN;
    for (size_t i = 0; i < N_VALUES; i++) levels[i] = (uint8_t)(bytes[HALF_BYTES + i] - INT8_MIN);
    memcpy(block->levels, levels, N_VALUES);
}

static inline void pack_narrow(const qd_block *block, uint8_t *bytes, size_t n_halves, bool has_fifth_bits) {
    memcpy(bytes, block->halves, n_halves * HALF_BYTES);
    bytes += n_halves * HALF_BYTES;
    for (size_t i = 0; has_fifth_bits && i < N_VALUES; i += 8) {
        uint64_t eight;
        memcpy(&eight, block->levels + i, sizeof eight);
        /* The product gathers a bit from each byte in its top byte. */
        *bytes++ = (uint8_t)((eight >> 4 & LOWEST_BITS) * 0x0102040810204080U >> 56);
    }
    qd_pack_nibbles(block->levels, N_VALUES / 2, bytes);
}

static inline void unpack_narrow(const uint8_t *bytes, qd_block *block, size_t n_halves,
                                 bool has_fifth_bits) {
    memcpy(block->halves, bytes, n_halves * HALF_BYTES);
    bytes += n_halves * HALF_BYTES;
    qd_unpack_nibbles(bytes + (has_fifth_bits ? sizeof(uint32_t) : 0), N_VALUES / 2, block->levels);
    for (size_t i = 0; has_fifth_bits && i < N_VALUES; i++)
        block->levels[i] |= (bytes[i / 8] >> i % 8 & 1) << 4;
}

#define NARROW_LAYOUT(NAME, N_HALVES, HAS_FIFTH_BITS)                                                        \
    static void pack_##NAME(const qd_block *block, uint8_t *bytes) {                                         \
        pack_narrow(block, bytes, N_HALVES, HAS_FIFTH_BITS);                                                 \
    }                                                                                                        \
    static void unpack_##NAME(const uint8_t *bytes, qd_block *block) {                                       \
        unpack_narrow(bytes, block, N_HALVES, HAS_FIFTH_BITS);                                               \
    }

NARROW_LAYOUT(4_0, 1, false)
NARROW_LAYOUT(4_1, 2, false)
NARROW_LAYOUT(5_0, 1, true)
NARROW_LAYOUT(5_1, 2, true)

static const qd_block_type q8_0 = {
    34,
    pack_8,
    unpack_8,
    {N_VALUES, -HIGHEST_8, HIGHEST_8, false, 0, 1, 6, {{0}, {-1}, {-2}, {-3}, {-5}, {-4}}}};
static const qd_block_type q4_0 = {18,
                                   pack_4_0,
                                   unpack_4_0,
                                   {N_VALUES,
                                    -8,
                                    7,
                                    false,
                                    0,
                                    0.3F,
                                    8,
                                    {{0.1F}, {-0.8F}, {0.5F}, {-0.2F}, {-1.1F}, {0.9F}, {-0.5F}, {0.3F}}}};
static const qd_block_type q5_0 = {22,
                                   pack_5_0,
                                   unpack_5_0,
                                   {N_VALUES,
                                    -16,
                                    15,
                                    false,
                                    0,
                                    0.3F,
                                    8,
                                    {{0}, {-0.9F}, {0.4F}, {-1.9F}, {-0.3F}, {-1.2F}, {0.8F}, {-0.6F}}}};
static const qd_block_type q4_1 = {
    20, pack_4_1, unpack_4_1, {N_VALUES, 0, 15, true, 0, 0.5F, QD_TRIALS_OF_4_BITS}};
static const qd_block_type q5_1 = {
    24, pack_5_1, unpack_5_1, {N_VALUES, 0, 31, true, 0, 0.3F, QD_TRIALS_OF_5_BITS}};

QD_BLOCK_SCHEME(q8_0, N_VALUES, f16, "GGUF's 8.5 bits: a scale for each 32");
QD_BLOCK_SCHEME(q4_0, N_VALUES, f16, "GGUF's 4.5 bits: a scale for each 32");
QD_BLOCK_SCHEME(q4_1, N_VALUES, f16, "GGUF's 5 bits: a scale and an offset for each 32");
QD_BLOCK_SCHEME(q5_0, N_VALUES, f16, "GGUF's 5.5 bits: a scale for each 32");
QD_BLOCK_SCHEME(q5_1, N_VALUES, f16, "GGUF's 6 bits: a scale and an offset for each 32");
