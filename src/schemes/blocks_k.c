/* GGUF's K-quants, of 256 values. A block of q4_k or q5_k has eight groups:
 *
 *   2 F16      the units of the steps and of the negated offsets
 *   12 bytes   their 6-bit multiples. Bytes 0 to 7 hold those of groups 0 to 3, steps first. The other groups
 *              have their low four bits in bytes 8 to 11, and their top two above those of groups 0 to 3.
 *   32 bytes   in q5_k, the fifth bits: group j's in bit j
 *   128 bytes  the low four bits: an even group's, and above them the next group's
 *
 * One of q6_k has sixteen, in two halves of 128 values:
 *
 *   2 x 64 bytes  the low four bits of level i, and above them those of level i + 64
 *   2 x 32 bytes  the top two bits of levels i, i + 32, i + 64 and i + 96
 *   16 bytes, F16 the signed multiples of the steps, and their unit */
#include "blocks.h"

#include <string.h>

enum { RUN = 32, HEAD_BYTES = 16, HALF = QD_SPAN / 2 };
enum { TOP_BITS_6 = 128, STEPS_6 = 192, UNIT_6 = 208 };

static void pack_head(const qd_block *block, uint8_t *bytes) {
    const int8_t *steps = block->steps, *offsets = block->offsets;
    bytes = mempcpy(bytes, block->halves, sizeof block->halves);
    for (size_t j = 0; j < 4; j++) {
        bytes[j] = (uint8_t)(steps[j] | steps[j + 4] >> 4 << 6);
        bytes[j + 4] = (uint8_t)(offsets[j] | offsets[j + 4] >> 4 << 6);
        bytes[j + 8] = (uint8_t)((steps[j + 4] & 15) | offsets[j + 4] << 4);
    }
}

static void unpack_head(const uint8_t *bytes, qd_block *block) {
    memcpy(block->halves, bytes, sizeof block->halves);
    bytes += sizeof block->halves;
    for (size_t j = 0; j < 4; j++) {
        block->steps[j] = (int8_t)(bytes[j] & 63);
        block->offsets[j] = (int8_t)(bytes[j + 4] & 63);
        block->steps[j + 4] = (int8_t)((bytes[j + 8] & 15) | bytes[j] >> 6 << 4);
        block->offsets[j + 4] = (int8_t)(bytes[j + 8] >> 4 | bytes[j + 4] >> 6 << 4);
    }
}

static inline void pack_low_bits(const qd_block *block, size_t n, uint8_t *bytes) {
    for (size_t at = 0; at < QD_SPAN; at += 2 * n) qd_pack_nibbles(block->levels + at, n, bytes + at / 2);
}

static inline void unpack_low_bits(const uint8_t *bytes, size_t n, qd_block *block) {
    for (size_t at = 0; at < QD_SPAN; at += 2 * n) qd_unpack_nibbles(bytes + at / 2, n, block->levels + at);
}

/* Fills 32 bytes with the top bits of as many runs of 32 levels as fit. */
static inline void pack_top_bits(const uint8_t *restrict levels, unsigned bits, uint8_t *restrict bytes) {
    uint64_t packed[RUN / 8] = {0}, mask = 0x0101010101010101U * ((1U << bits) - 1);
    for (size_t run = 0; run < 8 / bits; run++) {
        uint64_t eights[RUN / 8];
        memcpy(eights, levels + run * RUN, RUN);
        for (size_t i = 0; i < RUN / 8; i++) packed[i] |= (eights[i] >> 4 & mask) << run * bits;
    }
    memcpy(bytes, packed, RUN);
}

static inline void unpack_top_bits(const uint8_t *restrict bytes, unsigned bits, uint8_t *restrict levels) {
    for (size_t run = 0; run < 8 / bits; run++)
        for (size_t i = 0; i < RUN; i++)
            levels[run * RUN + i] |= (bytes[i] >> run * bits & ((1 << bits) - 1)) << 4;
}

static void pack_4(const qd_block *block, uint8_t *bytes) {
    pack_head(block, bytes);
    pack_low_bits(block, RUN, bytes + HEAD_BYTES);
}

static void unpack_4(const uint8_t *bytes, qd_block *block) {
    unpack_head(bytes, block);
    unpack_low_bits(bytes + HEAD_BYTES, RUN, block);
}

static void pack_5(const qd_block *block, uint8_t *bytes) {
    pack_head(block, bytes);
    pack_top_bits(block->levels, 1, bytes + HEAD_BYTES);
    pack_low_bits(block, RUN, bytes + HEAD_BYTES + RUN);
}

static void unpack_5(const uint8_t *bytes, qd_block *block) {
    unpack_head(bytes, block);
    unpack_low_bits(bytes + HEAD_BYTES + RUN, RUN, block);
    unpack_top_bits(bytes + HEAD_BYTES, 1, block->levels);
}

static void pack_6(const qd_block *block, uint8_t *bytes) {
    pack_low_bits(block, HALF / 2, bytes);
    for (size_t h = 0; h < 2; h++) pack_top_bits(block->levels + h * HALF, 2, bytes + TOP_BITS_6 + h * RUN);
    memcpy(bytes + STEPS_6, block->steps, sizeof block->steps);
    memcpy(bytes + UNIT_6, block->halves, sizeof *block->halves);
}

static void unpack_6(const uint8_t *bytes, qd_block *block) {
    unpack_low_bits(bytes, HALF / 2, block);
    for (size_t h = 0; h < 2; h++) unpack_top_bits(bytes + TOP_BITS_6 + h * RUN, 2, block->levels + h * HALF);
    memcpy(block->steps, bytes + STEPS_6, sizeof block->steps);
    memcpy(block->halves, bytes + UNIT_6, sizeof *block->halves);
}

static const qd_block_type q4_k = {144, pack_4, unpack_4, {RUN, 0, 15, true, 63, 0.5F, QD_TRIALS_OF_4_BITS}};
static const qd_block_type q5_k = {176, pack_5, unpack_5, {RUN, 0, 31, true, 63, 0.3F, QD_TRIALS_OF_5_BITS}};
static const qd_block_type q6_k = {
    210,
    pack_6,
    unpack_6,
    {RUN / 2, -32, 31, false, -128, 0.1F, 8, {{0}, {-1}, {-2}, {-3}, {-4}, {-4.9F}, {0.3F}, {-6}}}};

QD_BLOCK_SCHEME(q4_k, QD_SPAN, q5_0, "GGUF's K-quant of 4.5 bits");
QD_BLOCK_SCHEME(q5_k, QD_SPAN, q5_1, "GGUF's K-quant of 5.5 bits");
QD_BLOCK_SCHEME(q6_k, QD_SPAN, q8_0, "GGUF's K-quant of 6.56 bits");
