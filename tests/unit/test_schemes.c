/* What scheme.h promises, for every scheme in the table and for variants with options. */
#include "arithmetic.h"
#include "harness.h"
#include "samples.h"
#include "values.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static const char *const variants[] = {
    "int8:group=1",
    "int8:group=7",
    "int8:axis=0",
    "int4:group=2",
    "int4:group=46:asym",
    "int4:group=4096",
    "int4:axis=0:group=6:asym",
    "int4:axis=0:group=2048",
    "fp8:axis=0",
    "fp8:block=128",
    "fp8:block=5",
    "intgemm8:transposed",
    "intgemm16:transposed",
};
static const qd_dtype dtypes[] = {QD_BF16, QD_F16, QD_F32, QD_F64, QD_F8_E4M3};
static const qd_extent views[] = {{0, 5},  {5, 0},    {1, 1},     {131, 1},
                                  {9, 33}, {2, 4544}, {130, 131}, {2051, 3}};

typedef void (*matrix_check)(const encoded_matrix *encoded, const void *values);

static void for_matrices_of(const char *scheme, matrix_check check) {
    for (size_t i = 0; i < QD_COUNT(dtypes) * QD_COUNT(views); i++) {
        qd_matrix matrix = {dtypes[i % QD_COUNT(dtypes)], views[i / QD_COUNT(dtypes)], false};
        qd_codec codec;
        qd_spec spec;
        if (!CHECK_OK(qd_spec_parse(scheme, &spec))) return;
        /* Some take only whole blocks of columns. */
        if (open_codec(&codec, scheme, matrix) != QD_OK || codec.is_fallback)
            matrix.view.n_cols = qd_round_up(matrix.view.n_cols, 256) % 4096;
        /* Blocks know nothing of rows, and some are slow to search under the sanitizers. */
        if (qd_is_among(&spec, QD_BLOCK_SCHEMES) && matrix.view.n_rows > 9)
            matrix.view.n_rows = matrix.view.n_rows % 2 ? 3 : 17;
        unit_context("%s on %" PRIu64 " x %" PRIu64 " %s, seed %zu", scheme, matrix.view.n_rows,
                     matrix.view.n_cols, qd_dtype_name(matrix.dtype), i);
        const void *values = gaussian_values(i, qd_area(qd_whole(matrix.view)), matrix.dtype, 1);
        encoded_matrix encoded;
        if (CHECK_OK(encode_matrix(&encoded, scheme, matrix, values))) check(&encoded, values);
        unit_release();
    }
}

static void for_matrices(matrix_check check) {
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++)
        if ((*scheme)->encode) for_matrices_of((*scheme)->name, check);
    for (size_t i = 0; i < QD_COUNT(variants); i++) for_matrices_of(variants[i], check);
}

static void *cut_part(const encoded_matrix *encoded, size_t index, qd_region region) {
    const qd_part_layout *part = &encoded->codec.parts[index];
    return cut_region(encoded->parts[index], part->dtype, part->extent.n_cols, qd_part_region(part, region));
}

static void check_error(const encoded_matrix *encoded, const void *values) {
    qd_matrix matrix = encoded->codec.matrix;
    double error = reference_error(values, matrix.dtype, decode_matrix(encoded, QD_F32), QD_F32,
                                   qd_area(qd_whole(matrix.view)));
    double bits =
        8.0 * (double)qd_codec_bytes(&encoded->codec) / (double)qd_max(qd_area(qd_whole(matrix.view)), 1);
    if (encoded->codec.scheme == &qd_scheme_none)
        CHECK(encoded->sums.difference == 0 && error < 1e-7);
    else
        CHECK(is_close(qd_relative_error(encoded->sums), error) && error < fmax(0.15, 2.2 * exp2(-bits)));
}

static void reported_error_is_that_of_decoding(void) {
    for_matrices(check_error);
}

static void check_tile(const encoded_matrix *whole, qd_region tile, const void *values, qd_dtype dtype) {
    const qd_codec *codec = &whole->codec;
    void *parts[QD_MAX_PARTS];
    qd_error_sums sums = {0, 0};
    for (size_t i = 0; i < codec->n_parts; i++)
        parts[i] = unit_allocate_guarded(qd_part_bytes(&codec->parts[i], tile));
    CHECK_OK(codec->scheme->encode(codec, tile, cut_region(values, dtype, codec->matrix.view.n_cols, tile),
                                   dtype, parts, &sums));
    for (size_t i = 0; i < codec->n_parts; i++)
        CHECK(memcmp(parts[i], cut_part(whole, i, tile), qd_part_bytes(&codec->parts[i], tile)) == 0);
}

static void check_tiles(const encoded_matrix *encoded, const void *values) {
    qd_matrix matrix = encoded->codec.matrix;
    qd_region whole = qd_whole(matrix.view);
    qd_extent step = qd_grid_step(matrix.view, encoded->codec.cell, 700);
    for (uint64_t i = 0; i < qd_grid_count(whole, step); i++)
        check_tile(encoded, qd_grid_at(whole, step, i), values, matrix.dtype);
    if (matrix.dtype == QD_F64) return;
    float *widened = unit_allocate(qd_area(whole) * sizeof *widened);
    qd_convert_values(values, matrix.dtype, widened, QD_F32, qd_area(whole));
    check_tile(encoded, whole, widened, QD_F32);
}

static void tiles_and_widened_values_give_the_same_parts(void) {
    for_matrices(check_tiles);
}

static void check_regions_as(const encoded_matrix *encoded, qd_dtype dtype) {
    const qd_codec *codec = &encoded->codec;
    qd_extent view = codec->matrix.view;
    const void *whole = decode_matrix(encoded, dtype);
    uint64_t seed = dtype;
    for (int trial = 0; trial < 8; trial++) {
        qd_region region = {.row = random_bits(&seed) % qd_max(1, view.n_rows)};
        region.col = random_bits(&seed) % qd_max(1, view.n_cols);
        region.n_rows = random_bits(&seed) % (view.n_rows - region.row + 1);
        region.n_cols = random_bits(&seed) % (view.n_cols - region.col + 1);
        const void *parts[QD_MAX_PARTS];
        for (size_t i = 0; i < codec->n_parts; i++) parts[i] = cut_part(encoded, i, region);
        size_t n_bytes = qd_dtype_bytes(dtype, qd_area(region));
        void *decoded = unit_allocate_guarded(n_bytes);
        codec->scheme->decode(codec, region, parts, decoded, dtype);
        CHECK(memcmp(decoded, cut_region(whole, dtype, view.n_cols, region), n_bytes) == 0);
    }
}

static void check_regions(const encoded_matrix *encoded, const void *values) {
    (void)values;
    check_regions_as(encoded, QD_F32);
    check_regions_as(encoded, encoded->codec.matrix.dtype);
}

static void any_region_decodes_as_in_the_whole(void) {
    for_matrices(check_regions);
}

const unit_case unit_cases[] = {
    UNIT_CASE(reported_error_is_that_of_decoding),
    UNIT_CASE(tiles_and_widened_values_give_the_same_parts),
    UNIT_CASE(any_region_decodes_as_in_the_whole),
    {0},
};
