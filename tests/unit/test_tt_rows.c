/* Rows of tensor trains against the definition, in double precision. */
#include "arithmetic.h"
#include "floats.h"
#include "halves.h"
#include "harness.h"
#include "samples.h"
#include "tt.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

typedef struct {
    qd_codec codec;
    qd_tt_layout layout;
    void *parts[QD_MAX_PARTS], *state, *scratch;
} train;

static void *part_of(const train *t, qd_tt_role role) {
    qd_tt_part part = qd_tt_part_of(&t->layout, role);
    return part.name ? t->parts[part.index] : NULL;
}

static void *allocate_aligned(size_t n_bytes) {
    char *bytes = unit_allocate(n_bytes + 64);
    return bytes + -(uintptr_t)bytes % 64;
}

/* Floats lie within 1 of zero. Integers, the order's too, are any bits. */
static bool make_train(train *t, const char *scheme, qd_extent view, uint64_t seed) {
    unit_context("%s for %" PRIu64 " x %" PRIu64, scheme, view.n_rows, view.n_cols);
    if (!CHECK_OK(open_codec(&t->codec, scheme, (qd_matrix){QD_F32, view}))) return false;
    t->layout = qd_tt_request_of(&t->codec).layout;
    for (size_t i = 0; i < t->codec.n_parts; i++) {
        qd_dtype dtype = t->codec.parts[i].dtype;
        size_t n_values = qd_area(qd_whole(t->codec.parts[i].extent)),
               n_bytes = qd_dtype_bytes(dtype, n_values);
        uint8_t *bytes = t->parts[i] = unit_allocate_guarded(n_bytes);
        if (qd_dtype_is_integer(dtype))
            for (size_t k = 0; k < n_bytes; k++) bytes[k] = (uint8_t)random_bits(&seed);
        else
            for (size_t k = 0; k < n_values; k++)
                qd_store_float(bytes, dtype, k, (float)(int32_t)random_bits(&seed) * 0x1p-31F);
    }
    t->state = allocate_aligned(t->codec.state_bytes);
    t->scratch = allocate_aligned(t->codec.scratch_bytes);
    return true;
}

static qd_status prepare(train *t) {
    return qd_scheme_tt.prepare(&t->codec, (const void *const *)t->parts, t->state);
}

static float *decode(const train *t, qd_row_list rows) {
    size_t n_values = rows.n_rows * t->layout.view.n_cols;
    float *values = unit_allocate((n_values + 1) * sizeof *values);
    qd_scheme_tt.decode_rows(t->state, rows, values, t->scratch);
    CHECK(values[n_values] == 0);
    return values;
}

static uint64_t digit_of(uint64_t number, const uint64_t *factors, size_t n_factors, size_t k) {
    return number / qd_tt_product(factors + k + 1, n_factors - k - 1) % factors[k];
}

static uint64_t place_of(const train *t, uint64_t row) {
    const uint8_t *order = part_of(t, QD_TT_ORDER);
    uint64_t n_bits = qd_tt_order_bits(&t->layout.shape), place = 0;
    for (uint64_t i = 0, at = row * n_bits; order && i < n_bits; i++, at++)
        place |= (uint64_t)(order[at / 8] >> at % 8 & 1) << i;
    return order ? place : row;
}

/* With `of_magnitudes`, the sum of the terms' magnitudes, to which rounding errors are proportional. */
static double reference(const train *t, uint64_t row, uint64_t col, bool of_magnitudes) {
    enum { MAX_RANK = 160 };
    const qd_tt_shape *shape = &t->layout.shape;
    const uint8_t *scales = part_of(t, QD_TT_SCALES);
    double left[MAX_RANK] = {1};
    for (size_t k = 0; k < shape->n_cores; k++) {
        uint64_t i = digit_of(place_of(t, row), shape->p, shape->n_cores, k);
        uint64_t j = digit_of(col, shape->q, shape->n_cores, k);
        double next[MAX_RANK] = {0};
        for (size_t a = 0; a < shape->r[k]; a++) {
            double scale = scales && k ? qd_load_float(scales, QD_F32, a) : 1;
            for (size_t b = 0; b < shape->r[k + 1]; b++) {
                size_t at = ((i * shape->r[k] + a) * shape->q[k] + j) * shape->r[k + 1] + b;
                double value = scales ? (double)((int8_t *)t->parts[k])[at]
                                      : qd_load_float(t->parts[k], t->layout.core_dtype, at);
                next[b] += left[a] * (of_magnitudes ? fabs(scale * value) : scale * value);
            }
        }
        if (scales && k) scales += shape->r[k] * sizeof(float);
        memcpy(left, next, sizeof left);
    }
    return left[0];
}

static bool same_row(const train *t, const void *a, size_t a_row, const void *b, size_t b_row) {
    size_t n_bytes = t->layout.view.n_cols * sizeof(float);
    return memcmp((const char *)a + a_row * n_bytes, (const char *)b + b_row * n_bytes, n_bytes) == 0;
}

static void check_train(const char *scheme, qd_extent view, uint64_t seed) {
    train t;
    if (!make_train(&t, scheme, view, seed) || !CHECK_OK(prepare(&t))) return;
    const float *table = decode(&t, (qd_row_list){NULL, 0, view.n_rows});
    bool is_right = true, is_same = true;
    for (size_t i = 0; i < 100; i++) {
        uint64_t row = i ? random_bits(&seed) % view.n_rows : view.n_rows - 1;
        uint64_t col = i % 8 ? random_bits(&seed) % view.n_cols : view.n_cols - 1;
        is_right &= fabs(table[row * view.n_cols + col] - reference(&t, row, col, false)) <=
                    1e-6 * reference(&t, row, col, true);
    }
    CHECK(is_right);
    const size_t list_lengths[] = {0, 1, 2, 7, 33, view.n_rows};
    uint64_t *ids = unit_allocate(qd_max(view.n_rows, 33) * sizeof *ids);
    for (size_t k = 0; k < QD_COUNT(list_lengths); k++) {
        for (size_t i = 0; i < list_lengths[k]; i++) ids[i] = random_bits(&seed) % view.n_rows;
        uint64_t n_in_range = qd_min(list_lengths[k], view.n_rows - ids[0]);
        const float *listed = decode(&t, (qd_row_list){ids, 0, list_lengths[k]});
        const float *range = decode(&t, (qd_row_list){NULL, ids[0], n_in_range});
        for (size_t i = 0; i < list_lengths[k]; i++) is_same &= same_row(&t, listed, i, table, ids[i]);
        for (size_t i = 0; i < n_in_range; i++) is_same &= same_row(&t, range, i, table, ids[0] + i);
    }
    CHECK(is_same);
}

static const char *const variants[] = {"", ":cores=f16", ":cores=int8", ":reorder", ":cores=int8:reorder"};

static void usual_shapes_match_the_definition(void) {
    static const struct {
        const char *shape;
        qd_extent view;
    } cases[] = {
        {"p=20x20x25:q=4x4x4:rank=32", {9999, 64}},     {"p=500x1:q=1x300:rank=129", {500, 300}},
        {"p=1x25x32:q=300x1x1:rank=129x2", {800, 300}}, {"p=1x400:q=77x1:rank=20", {400, 77}},
        {"p=3x4x5:q=16x16x16:rank=16", {60, 4096}},     {"p=37x1:q=1x4100:rank=40", {37, 4099}},
        {"p=5x6x7:q=1x96x1:rank=9x11", {200, 96}},      {"p=1x1:q=1x1:rank=1", {1, 1}},
    };
    for (size_t i = 0; i < QD_COUNT(cases) * QD_COUNT(variants); i++) {
        char scheme[QD_SCHEME_TEXT_BYTES];
        snprintf(scheme, sizeof scheme, "tt:%s%s", cases[i / QD_COUNT(variants)].shape,
                 variants[i % QD_COUNT(variants)]);
        check_train(scheme, cases[i / QD_COUNT(variants)].view, i);
        unit_release();
    }
}

static void random_shapes_match_the_definition(void) {
    bool was_planned[QD_TT_MAX_CORES + 1][QD_TT_MAX_CORES][2] = {0};
    uint64_t seed = 1;
    for (size_t i = 0; i < 600; i++) {
        size_t n_cores = 2 + i % 3;
        uint64_t p[QD_TT_MAX_CORES], q[QD_TT_MAX_CORES], r[QD_TT_MAX_CORES];
        for (size_t k = 0; k < n_cores; k++) {
            p[k] = 1 + random_bits(&seed) % 6;
            q[k] = random_bits(&seed) % 3 ? 1 + random_bits(&seed) % (44 / n_cores / (n_cores - 1) + 5) : 1;
            r[k] = 1 + random_bits(&seed) % 18;
        }
        qd_extent view = {qd_tt_product(p, n_cores), qd_tt_product(q, n_cores)};
        if (i % 2) view = (qd_extent){view.n_rows - view.n_rows / 5, view.n_cols - view.n_cols / 5};
        char scheme[4 * sizeof(qd_tt_list_text)];
        snprintf(scheme, sizeof scheme, "tt:p=%s:q=%s:rank=%s%s", qd_tt_list(p, n_cores).text,
                 qd_tt_list(q, n_cores).text, qd_tt_list(r, n_cores - 1).text,
                 variants[i % QD_COUNT(variants)]);
        check_train(scheme, view, i);
        train t;
        if (!make_train(&t, scheme, view, i)) return;
        qd_tt_contraction plan = qd_tt_plan_contraction(&t.layout);
        was_planned[n_cores][plan.halves[QD_TT_LEFT].n_cores][plan.shared] = true;
        unit_release();
    }
    for (size_t n_cores = QD_TT_MIN_CORES; n_cores <= QD_TT_MAX_CORES; n_cores++)
        for (size_t split = 1; split < n_cores; split++)
            CHECK(was_planned[n_cores][split][QD_TT_LEFT] && was_planned[n_cores][split][QD_TT_RIGHT]);
}

static void patches_override_their_rows(void) {
    int64_t rows[] = {7, -1, 3, 59, 1000, 0, 7, -5};
    int32_t lines[] = {0, 9, -1, 2, 0, 0, 1, 1};
    train plain, patched;
    qd_extent view = {60, 11};
    if (!make_train(&plain, "tt:p=7x9:q=3x4:rank=5", view, 1) ||
        !make_train(&patched, "tt:p=7x9:q=3x4:rank=5:patches=8x3", view, 1))
        return;
    memcpy(part_of(&patched, QD_TT_PATCH_ROWS), rows, sizeof rows);
    memcpy(part_of(&patched, QD_TT_PATCH_LINES), lines, sizeof lines);
    if (!CHECK_OK(prepare(&plain)) || !CHECK_OK(prepare(&patched))) return;
    const void *values = part_of(&patched, QD_TT_PATCH_VALUES);
    const float *expected = decode(&plain, (qd_row_list){NULL, 0, 60});
    const float *actual = decode(&patched, (qd_row_list){NULL, 0, 60});
    for (size_t row = 1; row < 59; row++) CHECK(row == 7 || same_row(&plain, actual, row, expected, row));
    CHECK(same_row(&plain, actual, 0, values, 0) && same_row(&plain, actual, 7, values, 1) &&
          same_row(&plain, actual, 59, values, 2));
    const float *listed = decode(&patched, (qd_row_list){(uint64_t[]){59, 3, 7}, 0, 3});
    CHECK(same_row(&plain, listed, 0, values, 2) && same_row(&plain, listed, 1, expected, 3) &&
          same_row(&plain, listed, 2, values, 1));

    memset(part_of(&patched, QD_TT_PATCH_LINES), 0xff, sizeof lines);
    if (CHECK_OK(prepare(&patched)))
        CHECK(same_row(&plain, decode(&patched, (qd_row_list){NULL, 7, 1}), 0, expected, 7));

    lines[3] = 3;
    memcpy(part_of(&patched, QD_TT_PATCH_LINES), lines, sizeof lines);
    CHECK_FAILS(prepare(&patched), QD_FAILED, "slot 3 names line 3");
}

static void overflow_saturates_and_nan_shows(void) {
    train t;
    if (!make_train(&t, "tt:p=1x1:q=1x3:rank=2", (qd_extent){1, 3}, 1)) return;
    memcpy(t.parts[0], (float[]){0x1p64F, 0x1p64F}, 2 * sizeof(float));
    memcpy(t.parts[1], (float[]){0x1p63F, -0x1p63F, NAN, 0x1p63F, -0x1p63F, 1}, 6 * sizeof(float));
    if (!CHECK_OK(prepare(&t))) return;
    const float *row = decode(&t, (qd_row_list){NULL, 0, 1});
    CHECK(row[0] == FLT_MAX && row[1] == -FLT_MAX && isnan(row[2]));
}

static void memory_does_not_follow_a_large_core(void) {
    qd_codec codec;
    qd_matrix matrix = {QD_F32, {QD_TT_MAX_ROWS >> 8, 300}};
    if (CHECK_OK(open_codec(&codec, "tt:p=4294967296x1:q=1x300:rank=64:cores=int8", matrix)))
        CHECK(codec.state_bytes + codec.scratch_bytes < QD_MIB);
}

const unit_case unit_cases[] = {
    UNIT_CASE(usual_shapes_match_the_definition),   UNIT_CASE(random_shapes_match_the_definition),
    UNIT_CASE(patches_override_their_rows),         UNIT_CASE(overflow_saturates_and_nan_shows),
    UNIT_CASE(memory_does_not_follow_a_large_core), {0},
};
