/* Every slot of the level named by TESTED_LEVEL against the scalar level, byte for byte. */
#include "arithmetic.h"
#include "blocks.h"
#include "floats.h"
#include "fp4.h"
#include "harness.h"
#include "kernels.h"
#include "samples.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static const qd_kernel_table *const scalar = &qd_kernels_scalar;
static const qd_dtype dtypes[] = {QD_F16, QD_BF16, QD_F32};
static const size_t lengths[] = {0, 1, 2, 7, 16, 31, 32, 33, 64, 95, 128, 257, QD_MAX_RUN - 1, QD_MAX_RUN};

static const qd_kernel_table *tested(void) {
    const char *name = getenv("TESTED_LEVEL");
    if (!name) unit_skip("set TESTED_LEVEL to neon, avx2, avx512 or avx512_emulated");
#ifdef HAS_EMULATED_AVX512
    extern const qd_kernel_table emulated_avx512;
    if (strcmp(name, "avx512_emulated") == 0 && qd_kernels_of_level("avx2")) return &emulated_avx512;
#endif
    const qd_kernel_table *table = qd_kernels_of_level(name);
    if (!table) unit_skip("this CPU or build lacks the level; emulation needs SIMDe and AVX2");
    return table;
}

/* The kinds before ANY_BITS lie within 7 of zero. */
typedef enum { SMOOTH, TIES, ZEROS, NEGATIVE, TINY, ANY_BITS, EXTREMES, N_KINDS } kind;

typedef struct {
    qd_dtype dtype;
    size_t n;
    uint64_t seed;
    const uint8_t *values;
} sample;

static float random_value(kind of, uint64_t *seed) {
    static const float extremes[] = {0.0F,        -0.0F,     NAN,      -NAN,       INFINITY, -INFINITY,
                                     FLT_MAX,     -FLT_MAX,  65504,    65519.996F, 65520,    0x1.fep127F,
                                     0x1.ffp127F, 0x1p-149F, 0x1p-25F, 0x1.8p-24F};
    uint64_t bits = random_bits(seed);
    float smooth = (float)(int32_t)bits * 0x7p-31F;
    switch (of) {
    case TIES:
        return roundf(smooth * 4) / 4;
    case ZEROS:
        return copysignf(0, smooth);
    case NEGATIVE:
        return -fabsf(smooth);
    case TINY:
        return ldexpf(smooth, -(int)((bits >> 32) % 150));
    case EXTREMES:
        return extremes[bits % QD_COUNT(extremes)];
    default:
        return smooth;
    }
}

static void for_samples(kind n_kinds, void (*check)(sample)) {
    uint64_t seed = 1;
    for (size_t i = 0; i < QD_COUNT(dtypes) * QD_COUNT(lengths) * n_kinds; i++) {
        qd_dtype dtype = dtypes[i % QD_COUNT(dtypes)];
        size_t n = lengths[i / QD_COUNT(dtypes) % QD_COUNT(lengths)];
        kind of = (kind)(i / QD_COUNT(dtypes) / QD_COUNT(lengths));
        unit_context("%zu %s values of kind %d, seed %" PRIu64, n, qd_dtype_name(dtype), of, seed);
        uint8_t *values = unit_allocate_guarded(n * qd_float_size(dtype));
        if (of == ANY_BITS)
            for (size_t k = 0; k < n * qd_float_size(dtype); k++) values[k] = (uint8_t)random_bits(&seed);
        else
            for (size_t k = 0; k < n; k++) qd_store_float(values, dtype, k, random_value(of, &seed));
        check((sample){dtype, n, seed, values});
        unit_release();
    }
}

/* Which NaN comes out of arithmetic depends on the order of operands, and nothing relies on it. */
static bool same_float(float a, float b) {
    return qd_float_bits(a) == qd_float_bits(b) || (isnan(a) && isnan(b));
}

static bool same_squares(qd_squares a, qd_squares b) {
    return same_float(a.difference, b.difference) && same_float(a.source, b.source);
}

static void check_reach(sample in) {
    qd_reach expected = scalar->reach(in.values, in.dtype, in.n),
             actual = tested()->reach(in.values, in.dtype, in.n);
    CHECK(same_float(actual.below, expected.below) && same_float(actual.above, expected.above));
}

/* Each run is the sample, rotated and shrunk a little more than the one before. */
static qd_runs runs_from(sample in) {
    size_t n_runs = 1 + random_bits(&in.seed) % QD_BATCH_RUNS, value_bytes = qd_float_size(in.dtype);
    const uint8_t **bases = (const uint8_t **)unit_allocate(n_runs * sizeof *bases);
    for (size_t r = 0; r < n_runs; r++) {
        uint8_t *base = unit_allocate_guarded((1 + in.n) * value_bytes);
        for (size_t i = 0; i < in.n; i++)
            qd_store_float(base, in.dtype, 1 + i,
                           qd_load_float(in.values, in.dtype, (i + r) % in.n) * (1 - (float)r / 32));
        bases[r] = base;
    }
    return (qd_runs){
        .dtype = in.dtype, .n_runs = n_runs, .n_values = in.n, .bases = bases, .offset_bytes = value_bytes};
}

static void check_reach_runs(sample in) {
    qd_runs runs = runs_from(in);
    qd_reaches actual = {.below = {0, 1}, .above = {0, 0, 1}}, before = actual;
    tested()->reach_runs(&runs, &actual);
    for (size_t r = 0; r < QD_BATCH_RUNS; r++) {
        qd_reach own =
            r < runs.n_runs ? scalar->reach(qd_run_values(&runs, r), in.dtype, in.n) : (qd_reach){0};
        CHECK(same_float(actual.below[r], qd_larger_magnitude(own.below, before.below[r])));
        CHECK(same_float(actual.above[r], qd_larger_magnitude(own.above, before.above[r])));
    }
}

static void check_try_scales(sample in) {
    static const int multipliers[QD_N_TRIALS] = {112, 128, 171, 389};
    qd_runs runs = runs_from(in);
    qd_trials trials;
    for (int r = 0; r < QD_BATCH_RUNS; r++) {
        trials.to_fixed[r] = (float)(256 + r);
        trials.zeros[r] = r * 5 % 16;
        for (size_t t = 0; t < QD_N_TRIALS; t++) trials.multipliers[t][r] = (int16_t)(multipliers[t] + r);
    }
    qd_trial_sums expected = {.qx = {{1, 2}, {3, 4}}, .qq = {{5, 6}, {7, 8}}}, actual = expected;
    scalar->try_scales(&runs, &trials, &expected);
    tested()->try_scales(&runs, &trials, &actual);
    CHECK(memcmp((void *)&actual, (void *)&expected, sizeof actual) == 0);
}

static void check_try_weighted(sample in) {
    float *importance = unit_allocate(in.n * sizeof *importance);
    for (size_t i = 0; i < in.n; i++) importance[i] = fabsf(random_value(TINY, &in.seed));
    for (qd_code code = QD_CODE_INT8; code <= QD_CODE_FP8; code++) {
        qd_weighted_trials trials = {.code = code, .per_mean_importance = 9, .per_peak = 1.0F / 7};
        for (size_t t = 0; t < QD_N_WEIGHTED_TRIALS; t++) {
            trials.inverses[t] = 1 + 0.7F * (float)t;
            trials.zeros[t] = (float)t;
        }
        qd_weighted_sums expected = {.miss_squares = {1, 2}, .miss_products = {3, 4}, .source = 5},
                         actual = expected;
        scalar->try_weighted(in.values, in.dtype, importance, in.n, &trials, &expected);
        tested()->try_weighted(in.values, in.dtype, importance, in.n, &trials, &actual);
        CHECK(actual.source == expected.source);
        for (size_t t = 0; t < qd_count_weighted_trials(code); t++)
            CHECK(actual.miss_squares[t] == expected.miss_squares[t] &&
                  actual.miss_products[t] == expected.miss_products[t]);
    }
}

static void check_encode(sample in) {
    static const qd_step steps[][3] = {
        [QD_CODE_INT8] = {{0.5F, 0}, {7.0F / 127, 0}, {0.0613F, 0}},
        [QD_CODE_INT4] = {{0.5F, 8}, {0.31F, 0}, {0.77F, 15}},
        [QD_CODE_FP8] = {{0x1p-6F, 0}, {0.0171F, 0}, {128, 0}},
    };
    qd_runs runs = runs_from(in);
    for (qd_code code = 0; code < QD_COUNT(steps); code++) {
        size_t n_bytes = qd_code_bytes(code, in.n);
        qd_steps batch = {0};
        uint8_t *expected[QD_BATCH_RUNS], *actual[QD_BATCH_RUNS];
        for (size_t r = 0; r < runs.n_runs; r++) {
            qd_step step = steps[code][r % QD_COUNT(steps[0])];
            batch.scales[r] = qd_float_of_encoding(qd_nearest_encoding(step.scale, in.dtype), in.dtype);
            batch.zeros[r] = step.zero;
            expected[r] = unit_allocate_guarded(n_bytes);
            actual[r] = unit_allocate_guarded(n_bytes);
        }
        qd_run_squares want, got;
        scalar->encode(&runs, code, &batch, expected, &want);
        tested()->encode(&runs, code, &batch, actual, &got);
        for (size_t r = 0; r < runs.n_runs; r++) {
            CHECK(got.difference[r] == want.difference[r] && got.source[r] == want.source[r]);
            CHECK(memcmp(actual[r], expected[r], n_bytes) == 0);
        }
    }
}

/* The sample's bytes serve as codes, and its finite magnitudes as scales. */
static void check_decode(sample in) {
    static const size_t groups[] = {2, 32, 46, 128, QD_MAX_RUN};
    uint8_t *scales = unit_allocate_guarded(in.n * qd_float_size(in.dtype)),
            *zeros = unit_allocate_guarded(in.n);
    for (size_t i = 0; i < in.n; i++) {
        float scale = fabsf(qd_load_float(in.values, in.dtype, i));
        qd_store_float(scales, in.dtype, i, fminf(scale, qd_largest_finite(in.dtype)));
        zeros[i] = random_bits(&in.seed) % 16;
    }
    for (size_t i = 0; i < QD_COUNT(dtypes) * QD_COUNT(groups); i++) {
        qd_dtype dtype = dtypes[i % QD_COUNT(dtypes)];
        size_t n_bytes = in.n * qd_float_size(dtype), group = groups[i / QD_COUNT(dtypes)];
        uint8_t *expected = unit_allocate_guarded(n_bytes), *actual = unit_allocate_guarded(n_bytes);
        for (qd_code code = 0; code <= QD_CODE_FP8; code++) {
            qd_coded_run run = {code, in.values, in.n, group, scales, in.dtype, i % 2 ? zeros : NULL};
            scalar->decode(&run, expected, dtype);
            tested()->decode(&run, actual, dtype);
            CHECK(memcmp(actual, expected, n_bytes) == 0);
        }
    }
}

/* Its rows are the sample's bytes as F32, each a little further on. */
static void check_interleave(sample in) {
    if (in.dtype != QD_F32 || in.n < QD_BUNDLE_ROWS) return;
    size_t n_cols = in.n - QD_BUNDLE_ROWS + 1, n_padded = qd_round_up(n_cols, QD_COLUMN_PADDING);
    float *scales = unit_allocate(n_padded * sizeof *scales),
          *zeros = unit_allocate(n_padded * sizeof *zeros);
    for (size_t c = 0; c < n_padded; c++) scales[c] = (float)(c % 7 + 1) / 16, zeros[c] = (float)(c % 5) - 2;
    const qd_bundle bundles[] = {
        {.n_rows = 4, .bits = 8, .lowest = -127, .highest = 127, .multiplier = 18, .step = 1.0F / 18},
        {.n_rows = 2, .bits = 16, .lowest = -32768, .highest = 32767, .multiplier = 8192, .step = 0x1p-13F},
        {.n_rows = 3, .bits = 8, .lowest = -64, .highest = 63, .scales = scales, .zeros = zeros}};
    for (size_t i = 0; i < QD_COUNT(bundles); i++) {
        qd_bundle bundle = bundles[i];
        bundle.n_cols = n_cols;
        for (size_t r = 0; r < bundle.n_rows; r++) bundle.rows[r] = in.values + r * sizeof(float);
        uint32_t *expected = unit_allocate(n_padded * sizeof *expected),
                 *actual = unit_allocate(n_padded * sizeof *actual);
        CHECK(same_squares(tested()->interleave(&bundle, actual), scalar->interleave(&bundle, expected)));
        CHECK(memcmp(actual, expected, n_cols * sizeof *actual) == 0);
    }
}

static void check_bound_columns(sample in) {
    if (in.dtype != QD_F32) return;
    size_t n_padded = qd_round_up(in.n, QD_COLUMN_PADDING);
    float *want = gaussian_values(in.seed, 2 * n_padded, QD_F32, 1),
          *got = gaussian_values(in.seed, 2 * n_padded, QD_F32, 1);
    scalar->bound_columns(in.values, in.n, want, want + n_padded);
    tested()->bound_columns(in.values, in.n, got, got + n_padded);
    CHECK(memcmp((void *)want, (void *)got, 2 * n_padded * sizeof *got) == 0);
}

static void check_convert(sample in) {
    for (size_t i = 0; i < QD_COUNT(dtypes); i++) {
        size_t n_bytes = in.n * qd_float_size(dtypes[i]);
        uint8_t *expected = unit_allocate_guarded(n_bytes), *actual = unit_allocate_guarded(n_bytes);
        scalar->convert(in.values, in.dtype, expected, dtypes[i], in.n);
        tested()->convert(in.values, in.dtype, actual, dtypes[i], in.n);
        CHECK(memcmp(actual, expected, n_bytes) == 0);
    }
}

static void check_measure(sample in) {
    for (size_t i = 0; i < QD_COUNT(dtypes); i++) {
        const void *other = gaussian_values(in.seed, in.n, dtypes[i], 1);
        CHECK(same_squares(tested()->measure(in.values, in.dtype, other, dtypes[i], in.n),
                           scalar->measure(in.values, in.dtype, other, dtypes[i], in.n)));
    }
}

/* The sample fills both A and B, over and over. */
static void check_product(sample in, qd_product product) {
    enum { MAX_ROWS = 7 };
    size_t n_a = product.n_terms * product.a_stride, n_b = product.n_terms * product.n_cols;
    uint8_t *b = unit_allocate_guarded(qd_dtype_bytes(product.b_dtype, n_b));
    for (size_t i = 0; i < n_b; i++) {
        if (product.b_dtype == QD_I8)
            b[i] = in.values[i % in.n];
        else
            qd_store_float(b, product.b_dtype, i, qd_load_float(in.values, in.dtype, i % in.n));
    }
    void *a[MAX_ROWS], *expected[MAX_ROWS], *actual[MAX_ROWS];
    for (size_t row = 0; row < product.n_rows; row++) {
        a[row] = unit_allocate_guarded(n_a * sizeof(float));
        for (size_t i = 0; i < n_a; i++)
            qd_store_float(a[row], QD_F32, i, qd_load_float(in.values, in.dtype, (row + 3 * i) % in.n));
        expected[row] = unit_allocate_guarded(product.n_cols * sizeof(float));
        actual[row] = unit_allocate_guarded(product.n_cols * sizeof(float));
    }
    product.a_rows = (const void *const *)a;
    product.b = b;
    product.c_rows = expected;
    scalar->multiply(&product);
    product.c_rows = actual;
    tested()->multiply(&product);
    bool is_same = true;
    for (size_t row = 0; row < product.n_rows; row++)
        for (size_t i = 0; i < product.n_cols; i++)
            is_same &=
                same_float(qd_load_float(actual[row], QD_F32, i), qd_load_float(expected[row], QD_F32, i));
    CHECK(is_same);
}

static void check_multiply(sample in) {
    if (in.n == 0) return;
    qd_dtype b_dtype = in.dtype == QD_BF16 ? QD_I8 : in.dtype;
    check_product(in, (qd_product){7, 70, in.n, .a_stride = 1, .b_dtype = b_dtype});
    for (size_t n_cols = 1; n_cols < 20; n_cols++)
        check_product(in, (qd_product){random_bits(&in.seed) % 8, 1 + in.n % 19, n_cols,
                                       .a_stride = 1 + n_cols % 3, .b_dtype = b_dtype});
}

static void check_checksum(sample in) {
    size_t n_bytes = in.n * qd_float_size(in.dtype), split = in.seed % (n_bytes + 1);
    uint64_t expected = scalar->checksum_of(in.values, n_bytes);
    qd_checksum checksum;
    tested()->checksum_start(&checksum);
    tested()->checksum_add(&checksum, in.values, split);
    tested()->checksum_add(&checksum, in.values + split, n_bytes - split);
    CHECK(tested()->checksum_value(&checksum) == expected);
    CHECK(tested()->checksum_of(in.values, n_bytes) == expected);
}

#define SLOT_CASE(slot, n_kinds)                                                                             \
    static void slot##_matches_scalar(void) {                                                                \
        for_samples(n_kinds, check_##slot);                                                                  \
    }

SLOT_CASE(reach, N_KINDS)
SLOT_CASE(reach_runs, N_KINDS)
SLOT_CASE(try_scales, ANY_BITS)
SLOT_CASE(try_weighted, ANY_BITS)
SLOT_CASE(encode, ANY_BITS)
SLOT_CASE(decode, N_KINDS)
SLOT_CASE(interleave, N_KINDS)
SLOT_CASE(bound_columns, N_KINDS)
SLOT_CASE(convert, N_KINDS)
SLOT_CASE(measure, N_KINDS)
SLOT_CASE(multiply, N_KINDS)
SLOT_CASE(checksum, N_KINDS)

_Static_assert(sizeof(qd_kernel_table) == 20 * sizeof(void (*)(void)), "a new slot needs a case here");

static void add_rows_matches_scalar(void) {
    uint64_t seed = 1;
    for (size_t i = 0; i < 2 * QD_COUNT(lengths); i++) {
        size_t n_cols = lengths[i / 2], n_rows = i % 7, n_values = (n_rows + 1) * n_cols + n_rows;
        unit_context("%zu rows of %zu", n_rows, n_cols);
        float *want = unit_allocate(n_values * sizeof *want), *got = unit_allocate(n_values * sizeof *got);
        for (size_t j = 0; j < n_values; j++) want[j] = got[j] = random_value(SMOOTH, &seed);
        const float *weights = i % 2 ? want + n_cols : NULL, *rows = want + n_cols + n_rows;
        scalar->add_rows(rows, weights, n_rows, n_cols, want);
        tested()->add_rows(rows, weights, n_rows, n_cols, got);
        CHECK(memcmp((void *)want, (void *)got, n_values * sizeof *got) == 0);
    }
}

static void sum_terms_matches_scalar(void) {
    static const qd_dtype types[] = {QD_F16, QD_BF16, QD_F32};
    static const float weights[QD_MAX_TERMS] = {0.25F, -1.3F, 0.7F, 3};
    uint64_t seed = 1;
    for (size_t i = 0; i < N_KINDS * QD_COUNT(lengths); i++) {
        size_t n = lengths[i / N_KINDS];
        qd_terms terms = {.weights = weights,
                          .n_terms = 1 + random_bits(&seed) % QD_MAX_TERMS,
                          .dtype = types[random_bits(&seed) % QD_COUNT(types)],
                          .continues = random_bits(&seed) % 2,
                          .divisor = random_bits(&seed) % 2 ? 1 : 0.75F};
        unit_context("%zu terms of %zu", terms.n_terms, n);
        for (size_t term = 0; term < terms.n_terms; term++) {
            uint8_t *values = unit_allocate_guarded(n * qd_float_size(terms.dtype));
            for (size_t j = 0; j < n; j++)
                qd_store_float(values, terms.dtype, j, random_value((kind)(i % N_KINDS), &seed));
            terms.values[term] = values;
        }
        uint8_t *want = unit_allocate_guarded(n * sizeof(float)),
                *got = unit_allocate_guarded(n * sizeof(float));
        for (size_t j = 0; j < n; j++) qd_store_float(want, QD_F32, j, random_value(SMOOTH, &seed));
        memcpy(got, want, n * sizeof(float));
        scalar->sum_terms(&terms, n, want);
        tested()->sum_terms(&terms, n, got);
        CHECK(memcmp(want, got, n * sizeof(float)) == 0);
    }
}

static void add_product_takes_terms_in_order(void) {
    uint64_t seed = 1;
    for (size_t i = 0; i < 2 * QD_COUNT(lengths); i++) {
        qd_update u = {.n_rows = i % 11, .n_terms = i * 7 % 19, .n_cols = lengths[i / 2]};
        unit_context("%zu rows of %zu, with %zu terms", u.n_rows, u.n_cols, u.n_terms);
        u.left_pitch = u.n_terms + i % 2;
        u.right_pitch = u.n_cols + i % 3;
        u.sums_pitch = u.n_cols + i % 5;
        size_t n_sums = u.n_rows * u.sums_pitch, n_left = u.n_rows * u.left_pitch;
        size_t n_values = n_sums + n_left + u.n_terms * u.right_pitch;
        float *want = unit_allocate(n_values * sizeof *want), *got = unit_allocate(n_values * sizeof *got);
        for (size_t j = 0; j < n_values; j++) want[j] = got[j] = random_value(SMOOTH, &seed);
        u.left = got + n_sums;
        u.right = u.left + n_left;
        u.sums = got;
        for (size_t row = 0; row < u.n_rows; row++)
            for (size_t col = 0; col < u.n_cols; col++)
                for (size_t term = 0; term < u.n_terms; term++)
                    want[row * u.sums_pitch + col] +=
                        u.left[row * u.left_pitch + term] * u.right[term * u.right_pitch + col];
        tested()->add_product(&u);
        CHECK(memcmp((void *)want, (void *)got, n_values * sizeof *got) == 0);
    }
}

static void check_search(const qd_span_search *search, qd_dtype dtype, kind of, bool has_importance,
                         uint64_t seed) {
    enum { N_VALUES = QD_BATCH_SPANS * QD_SPAN };
    uint8_t *values = unit_allocate_guarded(N_VALUES * qd_float_size(dtype));
    float *importance = has_importance ? unit_allocate(N_VALUES * sizeof *importance) : NULL;
    for (size_t i = 0; i < N_VALUES; i++) qd_store_float(values, dtype, i, random_value(of, &seed));
    for (size_t i = 0; importance && i < N_VALUES; i++)
        importance[i] = i < QD_SPAN ? 0 : fabsf(random_value(TINY, &seed));
    qd_span_codes *want = unit_allocate(sizeof *want), *got = unit_allocate(sizeof *got);
    *want = *got = (qd_span_codes){0};
    scalar->search_spans(search, values, dtype, importance, QD_BATCH_SPANS, want);
    tested()->search_spans(search, values, dtype, importance, QD_BATCH_SPANS, got);
    CHECK(memcmp((void *)want, (void *)got, sizeof *got) == 0);
}

static void search_spans_matches_scalar(void) {
    uint64_t seed = 1;
    for (const qd_scheme *const *scheme = qd_schemes; *scheme; scheme++) {
        if ((*scheme)->family != QD_BLOCK_SCHEMES) continue;
        qd_span_search search = (*scheme)->encode == qd_blocks_encode
                                    ? ((const qd_block_type *)(*scheme)->details)->search
                                    : qd_fp4_search((*scheme)->details, 0.3F);
        for (size_t i = 0; i < 2 * QD_COUNT(dtypes) * ANY_BITS; i++, seed++) {
            unit_context("%s, case %zu, seed %" PRIu64, (*scheme)->name, i, seed);
            check_search(&search, dtypes[i % QD_COUNT(dtypes)], (kind)(i / 2 / QD_COUNT(dtypes)), i % 2,
                         seed);
            unit_release();
        }
    }
}

static void transposition_moves_every_value(void) {
    enum { N_ROWS = 32, N_COLS = 48 };
    float from[N_ROWS][N_COLS], to[N_COLS][N_ROWS];
    for (size_t i = 0; i < N_ROWS * N_COLS; i++) from[i / N_COLS][i % N_COLS] = (float)i;
    CHECK(!tested()->transpose_matrix(from, N_ROWS - 1, N_COLS, (float *)to));
    if (!CHECK(tested()->transpose_matrix(from, N_ROWS, N_COLS, (float *)to))) return;
    for (size_t i = 0; i < N_ROWS * N_COLS; i++) CHECK(to[i % N_COLS][i / N_COLS] == (float)i);
}

static void every_16_bit_value_converts_alike(void) {
    uint16_t *all = unit_allocate(65536 * sizeof *all);
    for (size_t i = 0; i < 65536; i++) all[i] = (uint16_t)i;
    check_convert((sample){QD_F16, 65536, 0, (const uint8_t *)all});
    check_convert((sample){QD_BF16, 65536, 0, (const uint8_t *)all});
}

const unit_case unit_cases[] = {
    UNIT_CASE(reach_matches_scalar),
    UNIT_CASE(reach_runs_matches_scalar),
    UNIT_CASE(try_scales_matches_scalar),
    UNIT_CASE(try_weighted_matches_scalar),
    UNIT_CASE(encode_matches_scalar),
    UNIT_CASE(decode_matches_scalar),
    UNIT_CASE(interleave_matches_scalar),
    UNIT_CASE(bound_columns_matches_scalar),
    UNIT_CASE(search_spans_matches_scalar),
    UNIT_CASE(convert_matches_scalar),
    UNIT_CASE(add_rows_matches_scalar),
    UNIT_CASE(add_product_takes_terms_in_order),
    UNIT_CASE(sum_terms_matches_scalar),
    UNIT_CASE(measure_matches_scalar),
    UNIT_CASE(multiply_matches_scalar),
    UNIT_CASE(transposition_moves_every_value),
    UNIT_CASE(checksum_matches_scalar),
    UNIT_CASE(every_16_bit_value_converts_alike),
    {0},
};
