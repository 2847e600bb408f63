/* The encoder and decoder of all GGUF's block types. In each group of a block, value = step * level + offset.
 *
 * The kernel search_spans chooses steps, offsets and levels for a batch of spans, and sums the error. The
 * steps and offsets, or a super-block's units, then become F16, where one that overflows refuses the tensor.
 * Last, the type packs each block's bits.
 *
 * The decoder unpacks one block at a time. So does round_again, which rounds other values with the stored
 * scales. */
#include "blocks.h"

#include "arithmetic.h"
#include "floats.h"
#include "runs.h"
#include "span_batches.h"
#include "values.h"

#include <inttypes.h>
#include <math.h>

qd_status qd_blocks_configure(qd_codec *codec) {
    const qd_block_type *type = codec->scheme->details;
    qd_extent view = codec->matrix.view;
    codec->cell = (qd_extent){1, codec->scheme->block_cols};
    codec->parts[codec->n_parts++] =
        (qd_part_layout){.name = "blocks",
                         .dtype = QD_U8,
                         .extent = {view.n_rows, view.n_cols / codec->cell.n_cols * type->n_bytes},
                         .per = codec->cell,
                         .width = type->n_bytes};
    return qd_require_floats(codec);
}

/* The values of a group's levels. */
typedef struct {
    float step, offset;
} group_scale;

static inline group_scale scale_of(const qd_span_search *search, const qd_block *block, float first,
                                   float second, size_t group) {
    group_scale scale = {.step = search->furthest_multiple ? first * (float)block->steps[group] : first,
                         .offset =
                             search->furthest_multiple ? -second * (float)block->offsets[group] : second};
    if (search->kind != QD_LINEAR_LEVELS) scale.step *= search->alphabet_unit;
    if (!search->has_offsets) scale.offset = -0.0F; /* keeps the sign of a zero */
    return scale;
}

static void decode_block(const qd_block_type *type, const float *restrict letters, const uint8_t *bytes,
                         size_t n_values, float *restrict values) {
    const qd_span_search *search = &type->search;
    uint8_t levels[QD_SPAN];
    qd_block block = {.levels = levels, .lowest = search->lowest};
    type->unpack(bytes, &block);
    float first = qd_f16_to_float(block.halves[0]), second = qd_f16_to_float(block.halves[1]);
    for (size_t at = 0; at < n_values; at += QD_MAX_SPAN_GROUPS) {
        group_scale scale = scale_of(search, &block, first, second, at / search->group);
        if (search->kind == QD_LINEAR_LEVELS) {
            for (size_t i = at; i < at + QD_MAX_SPAN_GROUPS; i++)
                values[i] = scale.step * (float)(levels[i] + block.lowest) + scale.offset;
        } else {
            for (size_t i = at; i < at + QD_MAX_SPAN_GROUPS; i++) values[i] = scale.step * letters[levels[i]];
        }
    }
}

static void decode_run(const qd_held *held, uint64_t row, uint64_t col, size_t n_values, float *values) {
    const qd_block_type *type = held->codec->scheme->details;
    const uint8_t *bytes = qd_held_at(held, 0, row, col);
    size_t n_cols = held->codec->scheme->block_cols;
    float letters[QD_COUNT(type->search.alphabet)];
    for (size_t i = 0; i < QD_COUNT(letters); i++) letters[i] = type->search.alphabet[i];
    for (size_t done = 0, skipped = col % n_cols, n; done < n_values;
         done += n, skipped = 0, bytes += type->n_bytes) {
        float whole[QD_SPAN];
        n = qd_min(n_cols - skipped, n_values - done);
        decode_block(type, letters, bytes, n_cols, n == n_cols ? values + done : whole);
        if (n < n_cols) memcpy(values + done, whole + skipped, n * sizeof *values);
    }
}

void qd_blocks_decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                      qd_dtype dtype) {
    qd_decode_by_runs(&(qd_held){.codec = codec, .region = region, .parts = parts}, decode_run, values,
                      dtype);
}

static float nearest_level(const qd_span_search *search, float scaled) {
    float lowest = (float)search->lowest, n_steps = (float)(search->highest - search->lowest);
    if (search->kind == QD_NONLINEAR_LEVELS) {
        int level = 0;
        for (int i = 0; i < search->highest; i++)
            level += 2 * scaled > (float)(search->alphabet[i] + search->alphabet[i + 1]);
        return search->alphabet[level];
    }
    float level = scaled - lowest;
    level = level > 0 ? level : 0;
    level = level < n_steps ? level : n_steps;
    return (float)(int)(level + 0.5F) + lowest;
}

/* Returns how many groups the block has. */
static size_t unpack_scales(const qd_codec *codec, const uint8_t *bytes, group_scale *scales) {
    const qd_block_type *type = codec->scheme->details;
    uint8_t levels[QD_SPAN];
    qd_block block = {.levels = levels, .lowest = type->search.lowest};
    type->unpack(bytes, &block);
    float first = qd_f16_to_float(block.halves[0]), second = qd_f16_to_float(block.halves[1]);
    size_t n_groups = codec->cell.n_cols / type->search.group;
    for (size_t g = 0; g < n_groups; g++) scales[g] = scale_of(&type->search, &block, first, second, g);
    return n_groups;
}

bool qd_blocks_round_again(const qd_codec *codec, qd_region region, const void *const parts[],
                           const float *values, float *nearest) {
    const qd_block_type *type = codec->scheme->details;
    const qd_span_search *search = &type->search;
    const uint8_t *bytes = parts[0];
    for (uint64_t done = 0; done < qd_area(region); bytes += type->n_bytes) {
        group_scale scales[QD_MAX_SPAN_GROUPS];
        size_t n_groups = unpack_scales(codec, bytes, scales);
        for (size_t g = 0; g < n_groups; g++) {
            group_scale scale = scales[g];
            float inverse = scale.step != 0 ? 1 / scale.step : 0;
            for (uint64_t end = done + search->group; done < end; done++)
                nearest[done] = scale.step * nearest_level(search, (values[done] - scale.offset) * inverse) +
                                scale.offset;
        }
    }
    /* llama.cpp does so in the types of 4 and 5 bits that have no super-blocks. */
    return search->furthest_multiple || search->highest == INT8_MAX;
}

qd_levels qd_blocks_list_steps(const qd_codec *codec, qd_region region, const void *const parts[],
                               float *steps, float *offsets) {
    const qd_block_type *type = codec->scheme->details;
    const qd_span_search *search = &type->search;
    const uint8_t *bytes = parts[0];
    for (uint64_t done = 0; done < qd_area(region); bytes += type->n_bytes) {
        group_scale scales[QD_MAX_SPAN_GROUPS];
        size_t n_groups = unpack_scales(codec, bytes, scales);
        for (size_t g = 0; g < n_groups; g++) {
            group_scale scale = scales[g];
            for (uint64_t end = done + search->group; done < end; done++) {
                steps[done] = scale.step;
                offsets[done] = scale.offset;
            }
        }
    }
    return (qd_levels){.lowest = search->lowest,
                       .highest = search->highest,
                       .alphabet = search->kind == QD_LINEAR_LEVELS ? NULL : search->alphabet};
}

void qd_blocks_put_levels(const qd_codec *codec, qd_region region, const uint8_t *levels,
                          void *const parts[]) {
    const qd_block_type *type = codec->scheme->details;
    uint8_t *bytes = parts[0];
    for (uint64_t done = 0; done < qd_area(region); done += codec->cell.n_cols, bytes += type->n_bytes) {
        uint8_t own[QD_SPAN];
        qd_block block = {.levels = own, .lowest = type->search.lowest};
        type->unpack(bytes, &block);
        memcpy(own, levels + done, codec->cell.n_cols);
        type->pack(&block, bytes);
    }
}

/* Returns false if one is not a finite F16. */
static bool narrow(const float *values, size_t n_values, uint16_t *halves) {
    qd_reach reach = qd_kernels()->reach(values, QD_F32, n_values);
    qd_kernels()->convert(values, QD_F32, halves, QD_F16, n_values);
    return reach.below <= qd_largest_finite(QD_F16) && reach.above <= qd_largest_finite(QD_F16);
}

static bool pack_batch(const qd_scheme *scheme, qd_span_codes *codes, size_t n_values, uint8_t *bytes) {
    const qd_block_type *type = scheme->details;
    size_t n_across = QD_SPAN / scheme->block_cols;
    bool has_units = type->search.furthest_multiple != 0;
    uint16_t halves[2][QD_MAX_SPAN_GROUPS * QD_BATCH_SPANS];
    if (!narrow(has_units ? (float *)codes->units[0] : (float *)codes->steps, n_across * QD_BATCH_SPANS,
                halves[0]) ||
        !narrow(has_units ? (float *)codes->units[1] : (float *)codes->offsets, n_across * QD_BATCH_SPANS,
                halves[1]))
        return false;
    for (size_t span = 0, done = 0; done < n_values; span++) {
        for (size_t i = 0; i < n_across && done < n_values;
             i++, done += scheme->block_cols, bytes += type->n_bytes) {
            size_t at = i * QD_BATCH_SPANS + span;
            qd_block block = {.levels = codes->levels[span] + i * scheme->block_cols,
                              .lowest = type->search.lowest,
                              .halves = {halves[0][at], halves[1][at]}};
            for (size_t g = 0; has_units && g * type->search.group < QD_SPAN; g++) {
                block.steps[g] = (int8_t)codes->steps[g][span];
                block.offsets[g] = (int8_t)codes->offsets[g][span];
            }
            type->pack(&block, bytes);
        }
    }
    return true;
}

static qd_status refuse(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype) {
    size_t worst = qd_find_worst(values, dtype, qd_area(region));
    double value = qd_value_at(values, dtype, worst);
    if (!isfinite(value)) return qd_refuse_value(values, dtype, region, worst, QD_F16);
    return qd_fail("%.9g is too large for the F16 scales of %s, at row %" PRIu64 ", column %" PRIu64, value,
                   codec->scheme->name, region.row + worst / region.n_cols,
                   region.col + worst % region.n_cols);
}

qd_status qd_blocks_encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                           void *const parts[], qd_error_sums *sums) {
    const qd_block_type *type = codec->scheme->details;
    qd_span_batches b = {
        .codec = codec, .search = &type->search, .region = region, .values = values, .dtype = dtype};
    while (qd_next_batch(&b)) {
        uint8_t *bytes = (uint8_t *)parts[0] + b.first / codec->cell.n_cols * type->n_bytes;
        if (!isfinite(b.sums.source) || !pack_batch(codec->scheme, &b.codes, b.n_values, bytes))
            return refuse(codec, region, values, dtype);
    }
    return qd_measure_by_runs(
        &(qd_held){.codec = codec, .region = region, .parts = (const void *const *)parts}, decode_run, values,
        dtype, &b.sums, sums);
}
