/* Every architecture and level gives the bytes that x86's scalar kernels gave. An encoder that is changed on
 * purpose needs a new figure here, which the failure prints. */
#include "arithmetic.h"
#include "checksum.h"
#include "floats.h"
#include "harness.h"
#include "samples.h"
#include "scheme.h"

#include <inttypes.h>

enum { N_ROWS = 20, N_COLS = 768, N_VALUES = N_ROWS * N_COLS };

static const struct {
    const char *scheme;
    uint64_t digest;
} expected[] = {
    {"f16", 0x756019a7abb12eebU},         {"bf16", 0xf6ecc5471ed9ab4eU},
    {"int8", 0xd01185ab52e8e2dbU},        {"int8:axis=0", 0x36b1bfc1517e82f7U},
    {"int4", 0xd694881a06d56c32U},        {"int4:group=32:asym", 0xcffa3f4cbbf28f60U},
    {"fp8", 0x81b31f96e6b02aadU},         {"fp8:block=128", 0xba7ff228b97b5ca3U},
    {"q8_0", 0xb430c21d3a948209U},        {"q4_0", 0x105db1e02978b0bdU},
    {"q4_1", 0xac16b1c296f67a00U},        {"q5_0", 0x47522ce3f20f26b6U},
    {"q5_1", 0xc09a11487be5ba11U},        {"q4_k", 0x8eaff3b9278b1357U},
    {"q5_k", 0xf28caf798a3c95bdU},        {"q6_k", 0x95e8e3d7790ff6e3U},
    {"q2_k", 0x09d5b0e36dfa41f0U},        {"q3_k", 0x993745fd5e603c94U},
    {"iq4_nl", 0xa8b1fc3ee4b83844U},      {"iq4_xs", 0xca328a03ee96d6d1U},
    {"iq3_s", 0x8b09ae88432b696dU},       {"iq3_xxs", 0x2f42efead293e48dU},
    {"iq2_s", 0x045092360452096cU},       {"iq2_xs", 0x2ee98ec24a596ecdU},
    {"iq2_xxs", 0xf8d0b1842da5dad7U},     {"iq1_m", 0xad6ccd4c33c56605U},
    {"iq1_s", 0x90067fa7a3322ebbU},       {"tq1_0", 0xeb8cae03ad40b923U},
    {"tq2_0", 0xdb9a5422dbefca6eU},       {"mxfp4", 0x5950e819046ad9f4U},
    {"nvfp4", 0x474f7a7edac7552cU},       {"intgemm8:transposed", 0xb70ad3b7905ba81cU},
    {"intgemm16", 0xd1b1d19913dc5599U},   {"packed16", 0x1f102bc7e2c983a9U},
    {"packed8avx2", 0x3d16905dfe2d3268U},
};

/* Roughly Gaussian, without the C library, whose last digits differ between architectures. */
static float random_weight(uint64_t *seed) {
    uint64_t bits = random_bits(seed);
    int sum = (int16_t)bits + (int16_t)(bits >> 16) + (int16_t)(bits >> 32) + (int16_t)(bits >> 48);
    return (float)sum * 0x1.3p-21F;
}

static void add_run(qd_checksum *digest, const char *scheme, qd_dtype dtype, bool has_importance) {
    qd_codec codec;
    qd_region all = {0, 0, N_ROWS, N_COLS};
    if (!CHECK_OK(open_codec(&codec, scheme, (qd_matrix){dtype, {N_ROWS, N_COLS}}))) return;
    uint64_t seed = 1;
    float *values = unit_allocate(N_VALUES * sizeof *values), importance[N_COLS];
    for (size_t i = 0; i < N_VALUES; i++) qd_store_float(values, dtype, i, random_weight(&seed));
    for (size_t i = 0; i < N_COLS; i++) importance[i] = (float)(random_bits(&seed) % 100);
    codec.peak = 0.125F;
    codec.importance.values = has_importance ? importance : NULL;
    codec.importance.set_rows = N_ROWS;
    void *parts[QD_MAX_PARTS];
    for (size_t i = 0; i < codec.n_parts; i++) parts[i] = unit_allocate(qd_part_bytes(&codec.parts[i], all));
    qd_error_sums sums = {0, 0};
    CHECK_OK(codec.scheme->encode(&codec, all, values, dtype, parts, &sums));
    codec.scheme->decode(&codec, all, (const void *const *)parts, values, dtype);
    for (size_t i = 0; i < codec.n_parts; i++)
        qd_checksum_add(digest, parts[i], qd_part_bytes(&codec.parts[i], all));
    qd_checksum_add(digest, &sums, sizeof sums);
    qd_checksum_add(digest, values, N_VALUES * qd_float_size(dtype));
}

static void codes_errors_and_values_are_those_of_x86(void) {
    static const qd_dtype dtypes[] = {QD_F16, QD_BF16, QD_F32};
    for (size_t i = 0; i < QD_COUNT(expected); i++) {
        qd_checksum checksum;
        qd_checksum_start(&checksum);
        for (size_t run = 0; run < 2 * QD_COUNT(dtypes); run++)
            add_run(&checksum, expected[i].scheme, dtypes[run / 2], run % 2);
        uint64_t digest = qd_checksum_value(&checksum);
        unit_context("{\"%s\", 0x%016" PRIx64 "U}", expected[i].scheme, digest);
        CHECK(digest == expected[i].digest);
    }
}

const unit_case unit_cases[] = {
    UNIT_CASE(codes_errors_and_values_are_those_of_x86),
    {0},
};
