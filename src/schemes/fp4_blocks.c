/* GGUF's `mxfp4` and `nvfp4`. A block is the scales of its groups, and then their codes. Byte i of a group
 * has code i, and above it the code that lies half a group further. GGUF keeps NVFP4's factor in a tensor of
 * its own; `nvfp4_scaled` is the two together. */
#include "fp4.h"

#include "arithmetic.h"
#include "block_bits.h"
#include "floats.h"
#include "repack.h"
#include "values.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum {
    BLOCKS,
    NVFP4_BLOCK = 64,
    E4M3_NAN = 0x7F,
    LARGEST_EXPONENT = 252, /* under which every level is a finite F32 */
};

#define LARGEST_LEVEL 6.0F

static size_t groups_in_block(const qd_fp4_type *type) {
    return type->group == QD_NVFP4_GROUP ? NVFP4_BLOCK / QD_NVFP4_GROUP : 1;
}

static qd_status configure(qd_codec *codec) {
    const qd_fp4_type *type = codec->scheme->details;
    qd_extent view = codec->matrix.view;
    uint64_t n_bytes = groups_in_block(type) * (1 + type->group / 2);
    codec->cell = (qd_extent){1, groups_in_block(type) * type->group};
    codec->parts[codec->n_parts++] =
        (qd_part_layout){.name = "blocks",
                         .dtype = QD_U8,
                         .extent = {view.n_rows, view.n_cols / codec->cell.n_cols * n_bytes},
                         .per = codec->cell,
                         .width = n_bytes};
    qd_fp4_add_factors(codec);
    return qd_require_floats(codec);
}

/* ggml takes no sign from an E4M3 scale, and reads its NaN as 0. */
static float scale_in_block(const qd_fp4_type *type, const float *scales, uint8_t byte) {
    if (type->scale_dtype != QD_F8_E4M3) return scales[byte];
    return (byte & E4M3_NAN) == E4M3_NAN ? 0 : scales[byte & E4M3_NAN];
}

static void decode_groups(const qd_held *held, uint64_t row, uint64_t col, size_t n_groups, float *values) {
    const qd_fp4_type *type = held->codec->scheme->details;
    const float *scales = qd_f8_values(type->scale_dtype);
    const uint8_t *block = qd_held_at(held, BLOCKS, row, col);
    size_t n_in_block = groups_in_block(type), half = type->group / 2, at = col / type->group % n_in_block;
    for (size_t g = 0; g < n_groups; g++, at++, values += type->group) {
        if (at == n_in_block) {
            block += n_in_block * (1 + half);
            at = 0;
        }
        const uint8_t *codes = block + n_in_block + at * half;
        float scale = scale_in_block(type, scales, block[at]);
        for (size_t i = 0; i < half; i++) {
            values[i] = qd_fp4_levels[codes[i] & 15] * scale;
            values[i + half] = qd_fp4_levels[codes[i] >> 4] * scale;
        }
    }
}

static void pack_batch(const qd_fp4_type *type, const qd_span_batches *b, uint8_t *block) {
    size_t n_in_block = groups_in_block(type), half = type->group / 2;
    const uint8_t *levels = (const uint8_t *)b->codes.levels;
    for (size_t g = 0; g < b->n_values / type->group; g += n_in_block) {
        for (size_t i = 0; i < n_in_block; i++) *block++ = qd_fp4_scale_byte(b, g + i);
        for (size_t i = 0; i < n_in_block; i++, levels += type->group, block += half) {
            if (type->group == QD_MXFP4_GROUP)
                pack_nibbles(levels, QD_MXFP4_GROUP / 2, block);
            else
                pack_nibbles(levels, QD_NVFP4_GROUP / 2, block);
        }
    }
}

/* Without a factor, the largest E4M3 scale sets a limit. */
static qd_status check_reach(const qd_span_batches *b) {
    float limit = LARGEST_LEVEL * b->search->float4.most_step;
    if (b->sums.source <= (double)limit * limit) return QD_OK;
    const void *values = (const uint8_t *)b->values + b->first * qd_value_bytes(b->dtype);
    size_t worst = qd_find_worst(values, b->dtype, b->n_values);
    double peak = fabs(qd_value_at(values, b->dtype, worst));
    if (!isfinite(peak) || peak <= limit) return QD_OK;
    return qd_fail("%.9g is too large for the scales of %s, in row %" PRIu64, peak, b->codec->scheme->name,
                   b->region.row + (b->first + worst) / b->region.n_cols);
}

static qd_status encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                        void *const parts[], qd_error_sums *sums) {
    const qd_fp4_type *type = codec->scheme->details;
    qd_span_search search = qd_fp4_search(type, 1);
    qd_span_batches b = {
        .codec = codec, .search = &search, .region = region, .values = values, .dtype = dtype};
    while (qd_next_batch(&b)) {
        if (type->scale_dtype == QD_F8_E4M3) QD_TRY(check_reach(&b));
        pack_batch(type, &b,
                   (uint8_t *)parts[BLOCKS] + b.first / codec->cell.n_cols * codec->parts[BLOCKS].width);
    }
    qd_held held = {.codec = codec, .region = region, .parts = (const void *const *)parts};
    return qd_measure_by_runs(&held, qd_fp4_decode_run, values, dtype, &b.sums, sums);
}

const qd_scheme qd_scheme_mxfp4 = {
    .name = "mxfp4",
    .options_help = "",
    .summary = "4.25 bits: 4-bit floats, a power of two for each 32",
    .family = QD_BLOCK_SCHEMES,
    .heeds_importance = true,
    .block_cols = QD_MXFP4_GROUP,
    .fallback = &qd_spec_f16,
    .details = &(const qd_fp4_type){.group = QD_MXFP4_GROUP,
                                    .scale_dtype = QD_F8_E8M0,
                                    .decode_groups = decode_groups},
    .configure = configure,
    .encode = encode,
    .decode = qd_fp4_decode,
};

const qd_scheme qd_scheme_nvfp4 = {
    .name = "nvfp4",
    .options_help = "",
    .summary = "4.5 bits: 4-bit floats, an FP8 scale for each 16",
    .family = QD_BLOCK_SCHEMES,
    .heeds_importance = true,
    .block_cols = NVFP4_BLOCK,
    .fallback = &qd_spec_q4_0,
    .details = &(const qd_fp4_type){.group = QD_NVFP4_GROUP,
                                    .scale_dtype = QD_F8_E4M3,
                                    .decode_groups = decode_groups},
    .configure = configure,
    .encode = encode,
    .decode = qd_fp4_decode,
};

const qd_scheme qd_scheme_nvfp4_scaled = {
    .name = "nvfp4_scaled",
    .details = &(const qd_fp4_type){.group = QD_NVFP4_GROUP,
                                    .scale_dtype = QD_F8_E4M3,
                                    .decode_groups = decode_groups,
                                    .without_factors = &qd_spec_nvfp4},
    .configure = configure,
    .decode = qd_fp4_decode,
};

/* The repacks from codes in pairs. */

/* Byte i of each half of the group gives two bytes of the result. Compilers make a few vector instructions of
 * this. */
static inline void split_pairs(const uint8_t *restrict pairs, size_t group, uint8_t *restrict codes) {
    uint16_t words[QD_MXFP4_GROUP / 4];
#pragma GCC unroll 1
    for (size_t i = 0; i < group / 4; i++) {
        uint16_t low = pairs[i], high = pairs[i + group / 4];
        words[i] = (uint16_t)(((low | low << 4) & 0x0F0F) | ((high << 4 | high << 8) & 0xF0F0));
    }
    memcpy(codes, words, group / 2);
}

static inline bool move_groups(const qd_held *from, size_t group, size_t n_in_block, uint8_t largest_scale,
                               uint8_t *block) {
    const uint8_t *pairs = from->parts[0], *scales = from->parts[1];
    uint64_t n_groups = qd_area(from->region) / group;
    uint8_t is_too_large = 0;
    for (uint64_t g = 0; g < n_groups; g++) is_too_large |= scales[g] > largest_scale;
    if (is_too_large) return false;
    for (uint64_t g = 0; g < n_groups; g += n_in_block) {
        memcpy(block, scales + g, n_in_block);
        block += n_in_block;
        for (size_t i = 0; i < n_in_block; i++, pairs += group / 2, block += group / 2)
            split_pairs(pairs, group, block);
    }
    return true;
}

static bool is_mxfp4(const qd_codec *from) {
    return from->scheme == &qd_scheme_mxfp4_pairs || from->scheme == &qd_scheme_mxfp4;
}

static bool move_mxfp4(const qd_held *from, void *const parts[], qd_error_sums *sums) {
    (void)sums;
    return from->codec->n_parts > 1 && move_groups(from, QD_MXFP4_GROUP, 1, LARGEST_EXPONENT, parts[BLOCKS]);
}

const qd_repack qd_repack_mxfp4 = {.to = &qd_spec_mxfp4, .takes = is_mxfp4, .move = move_mxfp4};

static bool is_nvfp4(const qd_codec *from) {
    return from->scheme == &qd_scheme_nvfp4_pairs || from->scheme == &qd_scheme_nvfp4;
}

/* A scale that is negative or NaN would change its meaning. */
static bool move_nvfp4(const qd_held *from, void *const parts[], qd_error_sums *sums) {
    (void)sums;
    return from->codec->n_parts > 1 &&
           move_groups(from, QD_NVFP4_GROUP, NVFP4_BLOCK / QD_NVFP4_GROUP, E4M3_NAN - 1, parts[BLOCKS]);
}

const qd_repack qd_repack_nvfp4 = {.to = &qd_spec_nvfp4, .takes = is_nvfp4, .move = move_nvfp4};

/* The repacks into pairs. */

static void move_to_pairs(const qd_held *from, uint8_t *pairs, uint8_t *scales) {
    const qd_fp4_type *type = from->codec->scheme->details;
    const uint8_t *block = from->parts[BLOCKS];
    size_t n_in_block = groups_in_block(type), quarter = type->group / 4;
    for (uint64_t g = 0; g < qd_area(from->region) / type->group; g += n_in_block) {
        memcpy(scales + g, block, n_in_block);
        block += n_in_block;
        for (size_t i = 0; i < n_in_block; i++, block += 2 * quarter, pairs += 2 * quarter) {
            for (size_t j = 0; j < quarter; j++) {
                pairs[j] = (uint8_t)((block[2 * j] & 15) | block[2 * j + 1] << 4);
                pairs[j + quarter] = (uint8_t)(block[2 * j] >> 4 | (block[2 * j + 1] & 0xF0));
            }
        }
    }
}

static bool is_mxfp4_blocks(const qd_codec *from) {
    return from->scheme == &qd_scheme_mxfp4;
}

static bool move_mxfp4_to_pairs(const qd_held *from, void *const parts[], qd_error_sums *sums) {
    (void)sums;
    const uint8_t *scales = parts[1];
    move_to_pairs(from, parts[0], parts[1]);
    for (uint64_t g = 0; g < qd_area(from->region) / QD_MXFP4_GROUP; g++)
        if (scales[g] > LARGEST_EXPONENT) return false;
    return true;
}

const qd_repack qd_repack_mxfp4_packed = {
    .to = &qd_spec_mxfp4_packed, .takes = is_mxfp4_blocks, .move = move_mxfp4_to_pairs};

/* Blocks without a factor have mostly subnormal scales, which not all of vLLM's kernels read. They go through
 * the search, which finds the same values under a factor. */
static bool is_nvfp4_blocks(const qd_codec *from) {
    return from->scheme == &qd_scheme_nvfp4_scaled;
}

/* Each scale becomes what ggml reads it as. This never fails, since a tile that was encoded anew would have a
 * divisor of its own. */
static bool move_nvfp4_to_pairs(const qd_held *from, void *const parts[], qd_error_sums *sums) {
    (void)sums;
    uint8_t *scales = parts[1];
    move_to_pairs(from, parts[0], scales);
    for (uint64_t g = 0; g < qd_area(from->region) / QD_NVFP4_GROUP; g++)
        scales[g] = (scales[g] & E4M3_NAN) == E4M3_NAN ? 0 : scales[g] & E4M3_NAN;
    float factor;
    memcpy(&factor, from->parts[1], sizeof factor);
    float divisor = 1 / factor;
    memcpy(parts[2], &divisor, sizeof divisor);
    return true;
}

const qd_repack qd_repack_nvfp4_packed = {
    .to = &qd_spec_nvfp4_packed, .takes = is_nvfp4_blocks, .move = move_nvfp4_to_pairs};
