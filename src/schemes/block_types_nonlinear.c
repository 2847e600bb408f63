/* GGUF's block types whose levels index an alphabet: the two of IQ4, and the two ternary ones. */
#include "block_bits.h"

enum { TRITS_IN_BYTE = 5, TRIT_PATTERNS = 243 };

/* The nibbles of each 32 levels lie as in q4_0. */

typedef struct {
    f16 step;
    uint8_t nibbles[RUN / 2];
} block_iq4_nl;

/* Eight groups of 32. A step's multiple is stored plus 32. */
typedef struct {
    f16 unit;
    uint8_t top_steps[2], low_steps[4]; /* two and four bits of each */
    uint8_t nibbles[HALF_SPAN];
} block_iq4_xs;

/* A byte is a fraction of 256, rounded up, whose ternary digits are five levels. */
typedef struct {
    uint8_t first[32]; /* levels i, i + 32, and so on */
    uint8_t next[16];  /* from level 160, 16 apart */
    uint8_t last[4];   /* from level 240, 4 apart, and only four */
    f16 step;
} block_tq1_0;

typedef struct {
    uint8_t crumbs[2][RUN];
    f16 step;
} block_tq2_0;

_Static_assert(sizeof(block_iq4_nl) == 18, "ggml's size");
_Static_assert(sizeof(block_iq4_xs) == 136, "ggml's size");
_Static_assert(sizeof(block_tq1_0) == 54, "ggml's size");
_Static_assert(sizeof(block_tq2_0) == 66, "ggml's size");

static void pack_iq4_nl(const qd_block *block, void *stored) {
    block_iq4_nl *to = stored;
    memcpy(to->step, block->halves, sizeof to->step);
    pack_nibbles(block->levels, RUN / 2, to->nibbles);
}

static void unpack_iq4_nl(const void *stored, qd_block *block) {
    const block_iq4_nl *from = stored;
    memcpy(block->halves, from->step, sizeof from->step);
    unpack_nibbles(from->nibbles, RUN / 2, block->levels);
}

static void pack_iq4_xs(const qd_block *block, void *stored) {
    block_iq4_xs *to = stored;
    memset(to, 0, offsetof(block_iq4_xs, nibbles));
    memcpy(to->unit, block->halves, sizeof to->unit);
    for (size_t j = 0; j < QD_SPAN / RUN; j++) {
        unsigned step = (unsigned)(block->steps[j] + 32);
        to->top_steps[j / 4] |= (uint8_t)(step >> 4 << j % 4 * 2);
        to->low_steps[j / 2] |= (uint8_t)((step & 15) << j % 2 * 4);
        pack_nibbles(block->levels + j * RUN, RUN / 2, to->nibbles + j * RUN / 2);
    }
}

static void unpack_iq4_xs(const void *stored, qd_block *block) {
    const block_iq4_xs *from = stored;
    memcpy(block->halves, from->unit, sizeof from->unit);
    for (size_t j = 0; j < QD_SPAN / RUN; j++) {
        int top = from->top_steps[j / 4] >> j % 4 * 2 & 3, low = from->low_steps[j / 2] >> j % 2 * 4 & 15;
        block->steps[j] = (int8_t)((top << 4 | low) - 32);
        unpack_nibbles(from->nibbles + j * RUN / 2, RUN / 2, block->levels + j * RUN);
    }
}

static inline void pack_trits(const uint8_t *restrict levels, size_t n_trits, size_t n_bytes,
                              uint8_t *restrict bytes) {
    for (size_t i = 0; i < n_bytes; i++) {
        uint16_t number = 0;
        for (size_t t = 0; t < TRITS_IN_BYTE; t++)
            number = (uint16_t)(3 * number + (t < n_trits ? levels[t * n_bytes + i] : 0));
        bytes[i] = (uint8_t)((uint16_t)(number * 256 + TRIT_PATTERNS - 1) / TRIT_PATTERNS);
    }
}

static inline void unpack_trits(const uint8_t *restrict bytes, size_t n_trits, size_t n_bytes,
                                uint8_t *restrict levels) {
    for (size_t t = 0, power = 1; t < n_trits; t++, power *= 3)
        for (size_t i = 0; i < n_bytes; i++)
            levels[t * n_bytes + i] = (uint8_t)((uint8_t)(bytes[i] * power) * 3 >> 8);
}

static void pack_tq1_0(const qd_block *block, void *stored) {
    block_tq1_0 *to = stored;
    pack_trits(block->levels, TRITS_IN_BYTE, sizeof to->first, to->first);
    pack_trits(block->levels + 160, TRITS_IN_BYTE, sizeof to->next, to->next);
    pack_trits(block->levels + 240, 4, sizeof to->last, to->last);
    memcpy(to->step, block->halves, sizeof to->step);
}

static void unpack_tq1_0(const void *stored, qd_block *block) {
    const block_tq1_0 *from = stored;
    unpack_trits(from->first, TRITS_IN_BYTE, sizeof from->first, block->levels);
    unpack_trits(from->next, TRITS_IN_BYTE, sizeof from->next, block->levels + 160);
    unpack_trits(from->last, 4, sizeof from->last, block->levels + 240);
    memcpy(block->halves, from->step, sizeof from->step);
}

static void pack_tq2_0(const qd_block *block, void *stored) {
    block_tq2_0 *to = stored;
    pack_crumbs(block->levels, to->crumbs);
    memcpy(to->step, block->halves, sizeof to->step);
}

static void unpack_tq2_0(const void *stored, qd_block *block) {
    const block_tq2_0 *from = stored;
    unpack_crumbs(from->crumbs, block->levels);
    memcpy(block->halves, from->step, sizeof from->step);
}

/* clang-format off */
#define IQ4_LEVELS .kind = QD_NONLINEAR_LEVELS, .group = RUN, .highest = 15, .base_weight = 1, .alphabet_unit = 1, \
    .alphabet = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, \
    .n_trials = 6, .n_trials_with_importance = 10, \
    .nonlinear = {.first_cell = -120.3F, .cell_width = 13.5F, \
                  .peaks = {-128, 116, -136, -120, -108, 108, 148, -152, 92, 124}}

/* The first trial is exact for a ternary model. No encoder writes tq2_0's fourth level, but ggml reads it. */
#define TERNARY_LEVELS .kind = QD_NONLINEAR_LEVELS, .group = QD_SPAN, .highest = 2, .base_weight = 3, \
    .alphabet_unit = 1, .alphabet = {-1, 0, 1, 2}, .n_trials = 6, .n_trials_with_importance = 6, \
    .nonlinear = {.first_cell = -2.1F, .cell_width = 0.25F, .peaks = {1, 1.6F, 2.25F, 2.9F, 3.75F, 5.75F}}

BLOCK_SCHEME(iq4_nl, RUN, f16, "GGUF's 4.5 bits with uneven levels: a scale for each 32", IQ4_LEVELS);
BLOCK_SCHEME(iq4_xs, QD_SPAN, iq4_nl, "GGUF's 4.25 bits with uneven levels", IQ4_LEVELS, .furthest_multiple = -32);
BLOCK_SCHEME(tq1_0, QD_SPAN, q4_0, "GGUF's 1.69 bits, for models that were trained ternary", TERNARY_LEVELS);
BLOCK_SCHEME(tq2_0, QD_SPAN, q4_0, "the same in 2.06 bits, which is faster to run", TERNARY_LEVELS);
/* clang-format on */
