/* GGUF's block types whose runs of 8 or 4 values are points of a codebook. Each has 256 values, and stores a
 * group's multiple 2s + 1 as s. A level is a point's digit, and a flag for its sign or shift (spans.h). Bit i
 * of a byte of signs is set if value i of the run is negative. Where only seven are stored, the eighth makes
 * their number even. */
#include "block_bits.h"

enum { N_RUNS = QD_SPAN / 8, N_GROUPS = QD_SPAN / RUN };

/* Seven signs for each of a group's four runs, and then four bits of its multiple. */
typedef uint8_t sign_word[4];

typedef struct {
    f16 unit;
    struct {
        uint8_t indices[4];
        sign_word signs;
    } groups[N_GROUPS];
} block_iq2_xxs;

typedef struct {
    f16 unit;
    uint8_t runs[N_RUNS][2]; /* nine bits of an index, and seven signs */
    uint8_t multiples[8];
} block_iq2_xs;

typedef struct {
    f16 unit;
    uint8_t indices[N_RUNS], signs[N_RUNS];
    uint8_t top_indices[N_RUNS / 4]; /* two bits of each */
    uint8_t multiples[8];
} block_iq2_s;

typedef struct {
    f16 unit;
    uint8_t indices[2 * N_RUNS];
    sign_word signs[N_GROUPS];
} block_iq3_xxs;

typedef struct {
    f16 unit;
    uint8_t indices[2 * N_RUNS];
    uint8_t top_indices[N_RUNS / 4]; /* one bit of each */
    uint8_t signs[N_RUNS], multiples[4];
} block_iq3_s;

typedef struct {
    f16 unit;
    uint8_t indices[N_RUNS];
    uint8_t groups[N_GROUPS]
                  [2]; /* the top three bits of four indices, three of the multiple, and the shift */
} block_iq1_s;

typedef struct {
    uint8_t indices[N_RUNS];
    uint8_t runs[N_RUNS / 2]; /* a nibble each: the index's top three bits, and the shift */
    uint8_t quarters[4][2];   /* three bits for each of four multiples, and a nibble of the F16 unit */
} block_iq1_m;

_Static_assert(sizeof(block_iq2_xxs) == 66, "ggml's size");
_Static_assert(sizeof(block_iq2_xs) == 74, "ggml's size");
_Static_assert(sizeof(block_iq2_s) == 82, "ggml's size");
_Static_assert(sizeof(block_iq3_xxs) == 98, "ggml's size");
_Static_assert(sizeof(block_iq3_s) == 110, "ggml's size");
_Static_assert(sizeof(block_iq1_s) == 50, "ggml's size");
_Static_assert(sizeof(block_iq1_m) == 56, "ggml's size");

/* A block's levels as the fields that all these types store. */
typedef struct {
    uint16_t indices[2 * N_RUNS];
    uint8_t flags[N_RUNS];
} point_fields;

static inline void find_fields(const qd_block *block, qd_codebook_id id, size_t n_digits,
                               point_fields *fields) {
    const uint16_t *index_of_key = qd_codebook_of(id)->index_of_key;
    for (size_t run = 0; run < N_RUNS; run++) {
        uint64_t eight;
        memcpy(&eight, block->levels + 8 * run, sizeof eight);
        fields->flags[run] = (uint8_t)((eight / QD_LEVEL_FLAG & LOWEST_BITS) * 0x0102040810204080U >> 56);
        /* Neighbouring digits join, and then neighbouring pairs. */
        uint64_t radix = n_digits == 8 ? 3 : 8, keys = eight & 7 * LOWEST_BITS;
        keys = (keys + (keys >> 8) * radix) & 0x00ff00ff00ff00ffU;
        keys = (keys + (keys >> 16) * radix * radix) & 0x0000ffff0000ffffU;
        if (n_digits == 8) {
            fields->indices[run] = index_of_key[(uint32_t)keys + (keys >> 32) * 81];
        } else {
            fields->indices[2 * run] = index_of_key[(uint32_t)keys];
            fields->indices[2 * run + 1] = index_of_key[keys >> 32];
        }
    }
}

static inline void spell_fields(const point_fields *fields, qd_codebook_id id, size_t n_digits,
                                qd_block *block) {
    const qd_codebook *book = qd_codebook_of(id);
    for (size_t run = 0, n_points = 8 / n_digits; run < N_RUNS; run++) {
        uint64_t eight;
        for (size_t p = 0; p < n_points; p++)
            memcpy((uint8_t *)&eight + p * n_digits, book->digits[fields->indices[run * n_points + p]],
                   n_digits);
        /* Each byte keeps its own bit of the flags, which the sum carries to its top. */
        uint64_t own = fields->flags[run] * LOWEST_BITS & 0x8040201008040201U;
        eight |= ((own + 0x7f * LOWEST_BITS) >> 7 & LOWEST_BITS) * QD_LEVEL_FLAG;
        memcpy(block->levels + 8 * run, &eight, sizeof eight);
    }
}

static inline uint32_t load_bits(const uint8_t *bytes, size_t n_bytes) {
    uint32_t bits = 0;
    memcpy(&bits, bytes, n_bytes);
    return bits;
}

static inline void store_bits(uint8_t *bytes, size_t n_bytes, uint32_t bits) {
    memcpy(bytes, &bits, n_bytes);
}

static inline uint32_t halved(const qd_block *block, size_t group) {
    return (uint32_t)block->steps[group] / 2;
}

static inline int8_t odd_multiple(uint32_t half) {
    return (int8_t)(2 * half + 1);
}

static inline uint8_t with_eighth_sign(uint32_t seven) {
    return (uint8_t)((seven & 127) | (uint32_t)__builtin_parity(seven & 127) << 7);
}

static inline void pack_sign_word(const qd_block *block, const point_fields *fields, size_t g,
                                  sign_word word) {
    uint32_t bits = halved(block, g) << 28;
    for (size_t run = 0; run < 4; run++) bits |= (fields->flags[4 * g + run] & 127U) << 7 * run;
    store_bits(word, 4, bits);
}

static inline void unpack_sign_word(const sign_word word, size_t g, point_fields *fields, qd_block *block) {
    uint32_t bits = load_bits(word, 4);
    block->steps[g] = odd_multiple(bits >> 28);
    for (size_t run = 0; run < 4; run++) fields->flags[4 * g + run] = with_eighth_sign(bits >> 7 * run);
}

static inline void pack_multiples(const qd_block *block, size_t n_bytes, uint8_t *bytes) {
    for (size_t i = 0; i < n_bytes; i++)
        bytes[i] = (uint8_t)(halved(block, 2 * i) | halved(block, 2 * i + 1) << 4);
}

static inline void unpack_multiples(const uint8_t *bytes, size_t n_bytes, qd_block *block) {
    for (size_t g = 0; g < 2 * n_bytes; g++) block->steps[g] = odd_multiple(bytes[g / 2] >> g % 2 * 4 & 15);
}

/* The low bytes of the indices, and their top bits side by side. */
static inline void pack_indices(const point_fields *fields, size_t n_indices, unsigned n_top_bits,
                                uint8_t *low, uint8_t *top) {
    memset(top, 0, n_indices * n_top_bits / 8);
    for (size_t i = 0; i < n_indices; i++) {
        low[i] = (uint8_t)fields->indices[i];
        top[i * n_top_bits / 8] |= (uint8_t)(fields->indices[i] >> 8 << i * n_top_bits % 8);
    }
}

static inline void unpack_indices(const uint8_t *low, const uint8_t *top, size_t n_indices,
                                  unsigned n_top_bits, point_fields *fields) {
    for (size_t i = 0; i < n_indices; i++) {
        unsigned above = top[i * n_top_bits / 8] >> i * n_top_bits % 8 & ((1U << n_top_bits) - 1);
        fields->indices[i] = (uint16_t)(low[i] | above << 8);
    }
}

static void pack_iq2_xxs(const qd_block *block, void *stored) {
    block_iq2_xxs *to = stored;
    point_fields fields;
    find_fields(block, QD_IQ2_XXS_POINTS, 8, &fields);
    memcpy(to->unit, block->halves, sizeof to->unit);
    for (size_t run = 0; run < N_RUNS; run++)
        to->groups[run / 4].indices[run % 4] = (uint8_t)fields.indices[run];
    for (size_t g = 0; g < N_GROUPS; g++) pack_sign_word(block, &fields, g, to->groups[g].signs);
}

static void unpack_iq2_xxs(const void *stored, qd_block *block) {
    const block_iq2_xxs *from = stored;
    point_fields fields;
    memcpy(block->halves, from->unit, sizeof from->unit);
    for (size_t run = 0; run < N_RUNS; run++) fields.indices[run] = from->groups[run / 4].indices[run % 4];
    for (size_t g = 0; g < N_GROUPS; g++) unpack_sign_word(from->groups[g].signs, g, &fields, block);
    spell_fields(&fields, QD_IQ2_XXS_POINTS, 8, block);
}

static void pack_iq2_xs(const qd_block *block, void *stored) {
    block_iq2_xs *to = stored;
    point_fields fields;
    find_fields(block, QD_IQ2_XS_POINTS, 8, &fields);
    memcpy(to->unit, block->halves, sizeof to->unit);
    for (size_t run = 0; run < N_RUNS; run++)
        store_bits(to->runs[run], 2, fields.indices[run] | (uint32_t)fields.flags[run] << 9);
    pack_multiples(block, sizeof to->multiples, to->multiples);
}

static void unpack_iq2_xs(const void *stored, qd_block *block) {
    const block_iq2_xs *from = stored;
    point_fields fields;
    memcpy(block->halves, from->unit, sizeof from->unit);
    for (size_t run = 0; run < N_RUNS; run++) {
        uint32_t bits = load_bits(from->runs[run], 2);
        fields.indices[run] = bits & 511;
        fields.flags[run] = with_eighth_sign(bits >> 9);
    }
    unpack_multiples(from->multiples, sizeof from->multiples, block);
    spell_fields(&fields, QD_IQ2_XS_POINTS, 8, block);
}

static void pack_iq2_s(const qd_block *block, void *stored) {
    block_iq2_s *to = stored;
    point_fields fields;
    find_fields(block, QD_IQ2_S_POINTS, 8, &fields);
    memcpy(to->unit, block->halves, sizeof to->unit);
    pack_indices(&fields, N_RUNS, 2, to->indices, to->top_indices);
    memcpy(to->signs, fields.flags, N_RUNS);
    pack_multiples(block, sizeof to->multiples, to->multiples);
}

static void unpack_iq2_s(const void *stored, qd_block *block) {
    const block_iq2_s *from = stored;
    point_fields fields;
    memcpy(block->halves, from->unit, sizeof from->unit);
    unpack_indices(from->indices, from->top_indices, N_RUNS, 2, &fields);
    memcpy(fields.flags, from->signs, N_RUNS);
    unpack_multiples(from->multiples, sizeof from->multiples, block);
    spell_fields(&fields, QD_IQ2_S_POINTS, 8, block);
}

static void pack_iq3_xxs(const qd_block *block, void *stored) {
    block_iq3_xxs *to = stored;
    point_fields fields;
    find_fields(block, QD_IQ3_XXS_POINTS, 4, &fields);
    memcpy(to->unit, block->halves, sizeof to->unit);
    for (size_t i = 0; i < sizeof to->indices; i++) to->indices[i] = (uint8_t)fields.indices[i];
    for (size_t g = 0; g < N_GROUPS; g++) pack_sign_word(block, &fields, g, to->signs[g]);
}

static void unpack_iq3_xxs(const void *stored, qd_block *block) {
    const block_iq3_xxs *from = stored;
    point_fields fields;
    memcpy(block->halves, from->unit, sizeof from->unit);
    for (size_t i = 0; i < sizeof from->indices; i++) fields.indices[i] = from->indices[i];
    for (size_t g = 0; g < N_GROUPS; g++) unpack_sign_word(from->signs[g], g, &fields, block);
    spell_fields(&fields, QD_IQ3_XXS_POINTS, 4, block);
}

static void pack_iq3_s(const qd_block *block, void *stored) {
    block_iq3_s *to = stored;
    point_fields fields;
    find_fields(block, QD_IQ3_S_POINTS, 4, &fields);
    memcpy(to->unit, block->halves, sizeof to->unit);
    pack_indices(&fields, sizeof to->indices, 1, to->indices, to->top_indices);
    memcpy(to->signs, fields.flags, N_RUNS);
    pack_multiples(block, sizeof to->multiples, to->multiples);
}

static void unpack_iq3_s(const void *stored, qd_block *block) {
    const block_iq3_s *from = stored;
    point_fields fields;
    memcpy(block->halves, from->unit, sizeof from->unit);
    unpack_indices(from->indices, from->top_indices, sizeof from->indices, 1, &fields);
    memcpy(fields.flags, from->signs, N_RUNS);
    unpack_multiples(from->multiples, sizeof from->multiples, block);
    spell_fields(&fields, QD_IQ3_S_POINTS, 4, block);
}

static void pack_iq1_s(const qd_block *block, void *stored) {
    block_iq1_s *to = stored;
    point_fields fields;
    find_fields(block, QD_IQ1_POINTS, 8, &fields);
    memcpy(to->unit, block->halves, sizeof to->unit);
    for (size_t g = 0; g < N_GROUPS; g++) {
        uint32_t bits = halved(block, g) << 12 | (fields.flags[4 * g] & 1U) << 15;
        for (size_t run = 4 * g; run < 4 * g + 4; run++) {
            to->indices[run] = (uint8_t)fields.indices[run];
            bits |= (uint32_t)fields.indices[run] >> 8 << run % 4 * 3;
        }
        store_bits(to->groups[g], 2, bits);
    }
}

static void unpack_iq1_s(const void *stored, qd_block *block) {
    const block_iq1_s *from = stored;
    point_fields fields;
    memcpy(block->halves, from->unit, sizeof from->unit);
    for (size_t run = 0; run < N_RUNS; run++) {
        uint32_t bits = load_bits(from->groups[run / 4], 2);
        block->steps[run / 4] = odd_multiple(bits >> 12 & 7);
        fields.indices[run] = (uint16_t)(from->indices[run] | (bits >> run % 4 * 3 & 7) << 8);
        fields.flags[run] = bits >> 15 ? UINT8_MAX : 0;
    }
    spell_fields(&fields, QD_IQ1_POINTS, 8, block);
}

static void pack_iq1_m(const qd_block *block, void *stored) {
    block_iq1_m *to = stored;
    point_fields fields;
    find_fields(block, QD_IQ1_POINTS, 8, &fields);
    for (size_t run = 0; run < N_RUNS; run++) fields.indices[run] |= (fields.flags[run] & 1) * QD_MAX_POINTS;
    pack_indices(&fields, N_RUNS, 4, to->indices, to->runs);
    for (size_t q = 0; q < 4; q++) {
        uint32_t bits = (uint32_t)block->halves[0] >> 4 * q << 12;
        for (size_t i = 0; i < 4; i++) bits |= halved(block, 4 * q + i) << 3 * i;
        store_bits(to->quarters[q], 2, bits);
    }
}

static void unpack_iq1_m(const void *stored, qd_block *block) {
    const block_iq1_m *from = stored;
    point_fields fields;
    unpack_indices(from->indices, from->runs, N_RUNS, 4, &fields);
    for (size_t run = 0; run < N_RUNS; run++) {
        fields.flags[run] = fields.indices[run] >= QD_MAX_POINTS ? UINT8_MAX : 0;
        fields.indices[run] %= QD_MAX_POINTS;
    }
    block->halves[0] = 0;
    for (size_t q = 0; q < 4; q++) {
        uint32_t bits = load_bits(from->quarters[q], 2);
        block->halves[0] |= (uint16_t)(bits >> 12 << 4 * q);
        for (size_t i = 0; i < 4; i++) block->steps[4 * q + i] = odd_multiple(bits >> 3 * i & 7);
    }
    spell_fields(&fields, QD_IQ1_POINTS, 8, block);
}

/* The trials were tuned for the error of
 * GPT-2 and SmolLM2-135M under their imatrices, and the regrowth for those models' KL divergence. */
/* clang-format off */
#define CODEBOOK_SCHEME(NAME, SUMMARY, N_TRIALS, ...) \
    ANY_BLOCK_SCHEME(NAME, QD_SPAN, iq4_nl, true, SUMMARY, .kind = QD_CODEBOOK_LEVELS, .base_weight = 2, \
                     .n_trials = (N_TRIALS), .n_trials_with_importance = (N_TRIALS), __VA_ARGS__)
#define IQ2_LEVELS .furthest_multiple = 31, .alphabet_unit = 0.125F, \
    .alphabet = {8, 25, 43, [QD_LEVEL_FLAG] = -8, -25, -43}
#define IQ2_TRIALS .regrowth = 0.3F, .typical_letters = {17.8F, 25.2F, 35.8F}
#define IQ1_LEVELS .furthest_multiple = 15, .alphabet_unit = 0.125F, \
    .alphabet = {-7, 1, 9, [QD_LEVEL_FLAG] = -9, -1, 7}
#define IQ1_TRIALS .id = QD_IQ1_POINTS, .regrowth = 0.7F, .typical_letters = {7, 7.4F}

CODEBOOK_SCHEME(iq3_s, "GGUF's 3.44 bits with a codebook", 4,
                .group = RUN, .furthest_multiple = 31, .alphabet_unit = 1,
                .alphabet = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15},
                .codebook = {.id = QD_IQ3_S_POINTS, .regrowth = 0.5F, .typical_letters = {4.6F, 5.8F, 7.3F, 9.2F}});
CODEBOOK_SCHEME(iq3_xxs, "GGUF's 3.06 bits with a codebook", 4,
                .group = RUN, .furthest_multiple = 31, .alphabet_unit = 0.25F,
                .alphabet = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62},
                .codebook = {.id = QD_IQ3_XXS_POINTS, .has_even_signs = true, .regrowth = 0.5F,
                             .typical_letters = {19.5F, 24.5F, 30.9F, 38.8F}});
CODEBOOK_SCHEME(iq2_s, "GGUF's 2.56 bits with a codebook", 3, .group = RUN / 2, IQ2_LEVELS,
                .codebook = {.id = QD_IQ2_S_POINTS, IQ2_TRIALS});
CODEBOOK_SCHEME(iq2_xs, "GGUF's 2.31 bits with a codebook", 3, .group = RUN / 2, IQ2_LEVELS,
                .codebook = {.id = QD_IQ2_XS_POINTS, .has_even_signs = true, IQ2_TRIALS});
CODEBOOK_SCHEME(iq2_xxs, "GGUF's 2.06 bits with a codebook", 3, .group = RUN, IQ2_LEVELS,
                .codebook = {.id = QD_IQ2_XXS_POINTS, .has_even_signs = true, IQ2_TRIALS});
CODEBOOK_SCHEME(iq1_m, "GGUF's 1.75 bits with a codebook", 2, .group = RUN / 2, IQ1_LEVELS,
                .codebook = {.shifted_run = 8, IQ1_TRIALS});
CODEBOOK_SCHEME(iq1_s, "GGUF's 1.56 bits with a codebook", 2, .group = RUN, IQ1_LEVELS,
                .codebook = {.shifted_run = RUN, IQ1_TRIALS});
/* clang-format on */
