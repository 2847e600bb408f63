/* GGUF's block types with evenly spaced levels: each one's bytes, as ggml lays them out, and the settings of
 * its search. */
#include "block_bits.h"

enum { HIGHEST_8 = 127 };

/* A block of 32 values is one group. Byte i of `low_bits` has the low four bits of level i, and above them
 * those of level i + 16. Bit i of `fifth_bits` is level i's. */

typedef struct {
    f16 step;
    uint8_t levels[RUN]; /* signed */
} block_q8_0;

typedef struct {
    f16 step;
    uint8_t low_bits[RUN / 2];
} block_q4_0;

typedef struct {
    f16 step, offset;
    uint8_t low_bits[RUN / 2];
} block_q4_1;

typedef struct {
    f16 step;
    uint8_t fifth_bits[RUN / 8], low_bits[RUN / 2];
} block_q5_0;

typedef struct {
    f16 step, offset;
    uint8_t fifth_bits[RUN / 8], low_bits[RUN / 2];
} block_q5_1;

/* A K-quant's super-block has 256 values. Its groups' steps and offsets are whole multiples of its units. */

/* For eight groups of 32, with multiples of 6 bits. Those of groups 0 to 3 are the low bits of `steps` and
 * `offsets`, and the top two bits of groups 4 to 7 lie above them. */
typedef struct {
    f16 units[2]; /* of the steps, and of the negated offsets */
    uint8_t steps[4], offsets[4];
    uint8_t later_bits[4]; /* the low four of groups 4 to 7: the step's, and above them the offset's */
} k_scales;

typedef struct {
    k_scales scales;
    uint8_t low_bits[HALF_SPAN]; /* an even group's, and above them the next group's */
} block_q4_k;

typedef struct {
    k_scales scales;
    uint8_t fifth_bits[RUN];     /* group j's in bit j */
    uint8_t low_bits[HALF_SPAN]; /* as in q4_k */
} block_q5_k;

/* Sixteen groups of 16, in two halves. Levels count within their half. */
typedef struct {
    uint8_t low_bits[HALF_SPAN]; /* for each half, those of level i, and above them those of level i + 64 */
    uint8_t top_bits[2][RUN];    /* two each of levels i, i + 32, i + 64 and i + 96 */
    int8_t steps[16];
    f16 unit;
} block_q6_k;

/* These two have sixteen groups of 16 as well. */

typedef struct {
    uint8_t multiples[16]; /* the step's, and above it the offset's */
    uint8_t low_bits[2][RUN];
    f16 units[2];
} block_q2_k;

/* A step's multiple is stored plus 32. */
typedef struct {
    uint8_t third_bits[RUN]; /* those of levels i, i + 32, and so on */
    uint8_t low_bits[2][RUN];
    uint8_t low_steps[8]; /* four bits of group j's, and above them those of group j + 8's */
    uint8_t top_steps[4]; /* two each of groups j, j + 4, j + 8 and j + 12 */
    f16 unit;
} block_q3_k;

_Static_assert(sizeof(block_q2_k) == 84, "ggml's size");
_Static_assert(sizeof(block_q3_k) == 110, "ggml's size");
_Static_assert(sizeof(block_q8_0) == 34, "ggml's size");
_Static_assert(sizeof(block_q4_0) == 18, "ggml's size");
_Static_assert(sizeof(block_q4_1) == 20, "ggml's size");
_Static_assert(sizeof(block_q5_0) == 22, "ggml's size");
_Static_assert(sizeof(block_q5_1) == 24, "ggml's size");
_Static_assert(sizeof(block_q4_k) == 144, "ggml's size");
_Static_assert(sizeof(block_q5_k) == 176, "ggml's size");
_Static_assert(sizeof(block_q6_k) == 210, "ggml's size");

static inline void pack_fifth_bits(const uint8_t *levels, uint8_t bytes[RUN / 8]) {
    for (size_t i = 0; i < RUN / 8; i++) {
        uint64_t eight;
        memcpy(&eight, levels + 8 * i, sizeof eight);
        /* The product gathers a bit from each byte in its top byte. */
        bytes[i] = (uint8_t)((eight >> 4 & LOWEST_BITS) * 0x0102040810204080U >> 56);
    }
}

static inline void unpack_fifth_bits(const uint8_t *restrict bytes, uint8_t *restrict levels) {
    for (size_t i = 0; i < RUN; i++) levels[i] |= (bytes[i / 8] >> i % 8 & 1) << 4;
}

static void pack_q8_0(const qd_block *block, void *stored) {
    block_q8_0 *to = stored;
    uint8_t levels[RUN];
    for (size_t i = 0; i < RUN; i++) levels[i] = (uint8_t)(block->levels[i] - HIGHEST_8);
    memcpy(to->step, block->halves, sizeof to->step);
    memcpy(to->levels, levels, RUN);
}

/* Others may write -128. */
static void unpack_q8_0(const void *stored, qd_block *block) {
    const block_q8_0 *from = stored;
    uint8_t levels[RUN];
    memcpy(block->halves, from->step, sizeof from->step);
    block->lowest = INT8_MIN;
    for (size_t i = 0; i < RUN; i++) levels[i] = (uint8_t)(from->levels[i] - INT8_MIN);
    memcpy(block->levels, levels, RUN);
}

static void pack_q4_0(const qd_block *block, void *stored) {
    block_q4_0 *to = stored;
    memcpy(to->step, &block->halves[0], sizeof to->step);
    pack_nibbles(block->levels, RUN / 2, to->low_bits);
}

static void unpack_q4_0(const void *stored, qd_block *block) {
    const block_q4_0 *from = stored;
    memcpy(&block->halves[0], from->step, sizeof from->step);
    unpack_nibbles(from->low_bits, RUN / 2, block->levels);
}

static void pack_q4_1(const qd_block *block, void *stored) {
    block_q4_1 *to = stored;
    memcpy(to->step, &block->halves[0], sizeof to->step);
    memcpy(to->offset, &block->halves[1], sizeof to->offset);
    pack_nibbles(block->levels, RUN / 2, to->low_bits);
}

static void unpack_q4_1(const void *stored, qd_block *block) {
    const block_q4_1 *from = stored;
    memcpy(&block->halves[0], from->step, sizeof from->step);
    memcpy(&block->halves[1], from->offset, sizeof from->offset);
    unpack_nibbles(from->low_bits, RUN / 2, block->levels);
}

static void pack_q5_0(const qd_block *block, void *stored) {
    block_q5_0 *to = stored;
    memcpy(to->step, &block->halves[0], sizeof to->step);
    pack_fifth_bits(block->levels, to->fifth_bits);
    pack_nibbles(block->levels, RUN / 2, to->low_bits);
}

static void unpack_q5_0(const void *stored, qd_block *block) {
    const block_q5_0 *from = stored;
    memcpy(&block->halves[0], from->step, sizeof from->step);
    unpack_nibbles(from->low_bits, RUN / 2, block->levels);
    unpack_fifth_bits(from->fifth_bits, block->levels);
}

static void pack_q5_1(const qd_block *block, void *stored) {
    block_q5_1 *to = stored;
    memcpy(to->step, &block->halves[0], sizeof to->step);
    memcpy(to->offset, &block->halves[1], sizeof to->offset);
    pack_fifth_bits(block->levels, to->fifth_bits);
    pack_nibbles(block->levels, RUN / 2, to->low_bits);
}

static void unpack_q5_1(const void *stored, qd_block *block) {
    const block_q5_1 *from = stored;
    memcpy(&block->halves[0], from->step, sizeof from->step);
    memcpy(&block->halves[1], from->offset, sizeof from->offset);
    unpack_nibbles(from->low_bits, RUN / 2, block->levels);
    unpack_fifth_bits(from->fifth_bits, block->levels);
}

static void pack_scales(const qd_block *block, k_scales *to) {
    const int8_t *steps = block->steps, *offsets = block->offsets;
    memcpy(to->units, block->halves, sizeof to->units);
    for (size_t j = 0; j < 4; j++) {
        to->steps[j] = (uint8_t)(steps[j] | steps[j + 4] >> 4 << 6);
        to->offsets[j] = (uint8_t)(offsets[j] | offsets[j + 4] >> 4 << 6);
        to->later_bits[j] = (uint8_t)((steps[j + 4] & 15) | offsets[j + 4] << 4);
    }
}

static void unpack_scales(const k_scales *from, qd_block *block) {
    memcpy(block->halves, from->units, sizeof from->units);
    for (size_t j = 0; j < 4; j++) {
        block->steps[j] = (int8_t)(from->steps[j] & 63);
        block->offsets[j] = (int8_t)(from->offsets[j] & 63);
        block->steps[j + 4] = (int8_t)((from->later_bits[j] & 15) | from->steps[j] >> 6 << 4);
        block->offsets[j + 4] = (int8_t)(from->later_bits[j] >> 4 | from->offsets[j] >> 6 << 4);
    }
}

static inline void pack_low_bits(const qd_block *block, size_t n, uint8_t *bytes) {
    for (size_t at = 0; at < QD_SPAN; at += 2 * n) pack_nibbles(block->levels + at, n, bytes + at / 2);
}

static inline void unpack_low_bits(const uint8_t *bytes, size_t n, qd_block *block) {
    for (size_t at = 0; at < QD_SPAN; at += 2 * n) unpack_nibbles(bytes + at / 2, n, block->levels + at);
}

static void pack_q4_k(const qd_block *block, void *stored) {
    block_q4_k *to = stored;
    pack_scales(block, &to->scales);
    pack_low_bits(block, RUN, to->low_bits);
}

static void unpack_q4_k(const void *stored, qd_block *block) {
    const block_q4_k *from = stored;
    unpack_scales(&from->scales, block);
    unpack_low_bits(from->low_bits, RUN, block);
}

static void pack_q5_k(const qd_block *block, void *stored) {
    block_q5_k *to = stored;
    pack_scales(block, &to->scales);
    pack_fields(block->levels, 4, 1, to->fifth_bits);
    pack_low_bits(block, RUN, to->low_bits);
}

static void unpack_q5_k(const void *stored, qd_block *block) {
    const block_q5_k *from = stored;
    unpack_scales(&from->scales, block);
    unpack_low_bits(from->low_bits, RUN, block);
    unpack_fields(from->fifth_bits, 4, 1, block->levels);
}

static void pack_q6_k(const qd_block *block, void *stored) {
    block_q6_k *to = stored;
    pack_low_bits(block, HALF_SPAN / 2, to->low_bits);
    for (size_t h = 0; h < 2; h++) pack_fields(block->levels + h * HALF_SPAN, 4, 2, to->top_bits[h]);
    memcpy(to->steps, block->steps, sizeof to->steps);
    memcpy(to->unit, block->halves, sizeof to->unit);
}

static void unpack_q6_k(const void *stored, qd_block *block) {
    const block_q6_k *from = stored;
    unpack_low_bits(from->low_bits, HALF_SPAN / 2, block);
    for (size_t h = 0; h < 2; h++) unpack_fields(from->top_bits[h], 4, 2, block->levels + h * HALF_SPAN);
    memcpy(block->steps, from->steps, sizeof from->steps);
    memcpy(block->halves, from->unit, sizeof from->unit);
}

static void pack_q2_k(const qd_block *block, void *stored) {
    block_q2_k *to = stored;
    for (size_t j = 0; j < 16; j++) to->multiples[j] = (uint8_t)(block->steps[j] | block->offsets[j] << 4);
    pack_crumbs(block->levels, to->low_bits);
    memcpy(to->units, block->halves, sizeof to->units);
}

static void unpack_q2_k(const void *stored, qd_block *block) {
    const block_q2_k *from = stored;
    for (size_t j = 0; j < 16; j++) {
        block->steps[j] = (int8_t)(from->multiples[j] & 15);
        block->offsets[j] = (int8_t)(from->multiples[j] >> 4);
    }
    unpack_crumbs(from->low_bits, block->levels);
    memcpy(block->halves, from->units, sizeof from->units);
}

static void pack_q3_k(const qd_block *block, void *stored) {
    block_q3_k *to = stored;
    uint8_t steps[16];
    for (size_t j = 0; j < 16; j++) steps[j] = (uint8_t)(block->steps[j] + 32);
    pack_nibbles(steps, 8, to->low_steps);
    memset(to->top_steps, 0, sizeof to->top_steps);
    for (size_t j = 0; j < 16; j++) to->top_steps[j % 4] |= (uint8_t)(steps[j] >> 4 << j / 4 * 2);
    pack_crumbs(block->levels, to->low_bits);
    pack_fields(block->levels, 2, 1, to->third_bits);
    memcpy(to->unit, block->halves, sizeof to->unit);
}

static void unpack_q3_k(const void *stored, qd_block *block) {
    const block_q3_k *from = stored;
    uint8_t steps[16];
    unpack_nibbles(from->low_steps, 8, steps);
    for (size_t j = 0; j < 16; j++)
        block->steps[j] = (int8_t)((steps[j] | (from->top_steps[j % 4] >> j / 4 * 2 & 3) << 4) - 32);
    unpack_crumbs(from->low_bits, block->levels);
    unpack_fields(from->third_bits, 2, 1, block->levels);
    memcpy(block->halves, from->unit, sizeof from->unit);
}

/* Each list of trials was grown greedily, by what lowered the error most: that of Gaussian or trained groups,
 * and for its later trials that of GPT-2 and SmolLM2-135M under their imatrices. */
/* clang-format off */
#define TRIALS_OF_4_BITS .n_trials = 10, .n_trials_with_importance = 15, .trials = { \
    {0.1F, 0.1F}, {-0.2F, 0.4F}, {0.3F, -0.1F}, {-0.9F, 0.1F}, {0, 0.3F}, \
    {0.5F, -0.2F}, {-0.2F, -0.2F}, {-0.1F, -0.8F}, {0.2F, -1.1F}, {-0.9F, -0.9F}, \
    {0.2F, 1}, {0.6F, 0.6F}, {1, 0.2F}, {1.4F, 1.4F}, {-1, -1.8F}}
#define TRIALS_OF_5_BITS .n_trials = 10, .n_trials_with_importance = 13, .trials = { \
    {0.1F, 0.1F}, {-0.9F, 0.1F}, {0.3F, -0.2F}, {-0.1F, 0.3F}, {-0.9F, -0.9F}, \
    {-0.2F, -0.8F}, {0.2F, -1.2F}, {-0.1F, -0.2F}, {-1.1F, -0.8F}, {-0.8F, -1.1F}, \
    {-1, -2.2F}, {-0.2F, 0.6F}, {-1.8F, -2.2F}}

BLOCK_SCHEME(q8_0, RUN, f16, "GGUF's 8.5 bits: a scale for each 32",
             .group = RUN, .lowest = -HIGHEST_8, .highest = HIGHEST_8, .base_weight = 1,
             .n_trials = 6, .n_trials_with_importance = 6, .trials = {{0}, {-1}, {-2}, {-3}, {-5}, {-4}});
BLOCK_SCHEME(q4_0, RUN, f16, "GGUF's 4.5 bits: a scale for each 32",
             .group = RUN, .lowest = -8, .highest = 7, .base_weight = 0.3F,
             .n_trials = 8, .n_trials_with_importance = 11,
             .trials = {{0.1F}, {-0.8F}, {0.5F}, {-0.2F}, {-1.1F}, {0.9F}, {-0.5F}, {0.3F}, {2.8F}, {-2}, {1.6F}});
BLOCK_SCHEME(q4_1, RUN, f16, "GGUF's 5 bits: a scale and an offset for each 32",
             .group = RUN, .highest = 15, .has_offsets = true, .base_weight = 0.5F, TRIALS_OF_4_BITS);
BLOCK_SCHEME(q5_0, RUN, f16, "GGUF's 5.5 bits: a scale for each 32",
             .group = RUN, .lowest = -16, .highest = 15, .base_weight = 0.3F,
             .n_trials = 8, .n_trials_with_importance = 8,
             .trials = {{0}, {-0.9F}, {0.4F}, {-1.9F}, {-0.3F}, {-1.2F}, {0.8F}, {-0.6F}});
BLOCK_SCHEME(q5_1, RUN, f16, "GGUF's 6 bits: a scale and an offset for each 32",
             .group = RUN, .highest = 31, .has_offsets = true, .base_weight = 0.3F, TRIALS_OF_5_BITS);
BLOCK_SCHEME(q2_k, QD_SPAN, q4_0, "GGUF's K-quant of 2.63 bits",
             .group = RUN / 2, .highest = 3, .has_offsets = true, .furthest_multiple = 15, .base_weight = 1,
             .n_trials = 7, .n_trials_with_importance = 10,
             .trials = {{0.5F, 0.5F}, {0.8F, 0.2F}, {-0.1F, 0.5F}, {0.2F, -0.1F}, {0.2F, 0.5F}, {0.5F, 0.2F},
                        {0.5F, -0.1F}, {0.2F, 1.1F}, {1.1F, -0.1F}, {0.2F, -0.7F}});
/* A trial of -7 puts the peak on the highest level. */
BLOCK_SCHEME(q3_k, QD_SPAN, q4_0, "GGUF's K-quant of 3.44 bits",
             .group = RUN / 2, .lowest = -4, .highest = 3, .furthest_multiple = -32, .base_weight = 1,
             .n_trials = 5, .n_trials_with_importance = 9,
             .trials = {{0.2F}, {-0.7F}, {0.6F}, {-0.2F}, {-7}, {2.4F}, {-8.4F}, {1.2F}, {-1.7F}});
BLOCK_SCHEME(q4_k, QD_SPAN, q5_0, "GGUF's K-quant of 4.5 bits",
             .group = RUN, .highest = 15, .has_offsets = true, .furthest_multiple = 63, .base_weight = 0.5F,
             TRIALS_OF_4_BITS);
BLOCK_SCHEME(q5_k, QD_SPAN, q5_1, "GGUF's K-quant of 5.5 bits",
             .group = RUN, .highest = 31, .has_offsets = true, .furthest_multiple = 63, .base_weight = 0.3F,
             TRIALS_OF_5_BITS);
BLOCK_SCHEME(q6_k, QD_SPAN, q8_0, "GGUF's K-quant of 6.56 bits",
             .group = RUN / 2, .lowest = -32, .highest = 31, .furthest_multiple = -128, .base_weight = 0.1F,
             .n_trials = 8, .n_trials_with_importance = 8,
             .trials = {{0}, {-1}, {-2}, {-3}, {-4}, {-4.9F}, {0.3F}, {-6}});
/* clang-format on */
