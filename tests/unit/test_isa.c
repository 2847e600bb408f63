/* The choice of level, and the checksum at that level. CTest runs this under each value of QDIST_ISA. */
#include "harness.h"
#include "isa.h"
#include "kernels.h"

#include <stdlib.h>
#include <string.h>

static bool is_requested(const char *level) {
    const char *requested = getenv("QDIST_ISA");
    return requested && strcmp(requested, level) == 0;
}

static void level_is_the_best_allowed(void) {
    const char *expected = qd_kernels_of_level("neon") && !is_requested("scalar") ? "neon" : "scalar";
    if (!is_requested("scalar") && !is_requested("neon")) {
        if (qd_kernels_of_level("avx2")) expected = "avx2";
        if (qd_kernels_of_level("avx512") && !is_requested("avx2")) expected = "avx512";
    }
    CHECK(strcmp(qd_isa_name(), expected) == 0);
    CHECK(qd_kernels() == qd_kernels_of_level(expected));
}

static void only_an_unknown_level_is_refused(void) {
    if (is_requested("sse9"))
        CHECK_FAILS(qd_isa_check(), QD_USAGE, "'sse9'; the levels are scalar, avx2, avx512 and neon");
    else
        CHECK_OK(qd_isa_check());
}

/* The expected values come from the shared libxxhash. */
static void checksum_is_xxh3(void) {
    uint8_t bytes[5000];
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = (uint8_t)(i % 251);
    CHECK(qd_checksum_of(bytes, 0) == 0x2d06800538d394c2U);
    CHECK(qd_checksum_of(bytes, 100) == 0x004e4f921a64bd1cU);
    CHECK(qd_checksum_of(bytes, sizeof bytes) == 0xb418500fc42320eeU);

    qd_checksum checksum;
    qd_checksum_start(&checksum);
    for (size_t i = 0; i < sizeof bytes; i += 625) qd_checksum_add(&checksum, bytes + i, 625);
    CHECK(qd_checksum_value(&checksum) == qd_checksum_of(bytes, sizeof bytes));
}

const unit_case unit_cases[] = {
    UNIT_CASE(level_is_the_best_allowed),
    UNIT_CASE(only_an_unknown_level_is_refused),
    UNIT_CASE(checksum_is_xxh3),
    {0},
};
