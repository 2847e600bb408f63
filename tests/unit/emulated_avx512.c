/* The AVX-512 level's own source, over SIMDe's intrinsics, so that a host with only AVX2 can test it. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>

/* SIMDe 0.7.4 gives this alias the wrong parameters. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

/* SIMDe 0.7 lacks these conversions. Each is its AVX2 namesake on both halves. */
#define LOWER(vector) simde_mm512_castsi512_si256((simde__m512i)(vector))
#define UPPER(vector) simde_mm512_extracti64x4_epi64((simde__m512i)(vector), 1)
#define JOIN(lower, upper)                                                                                   \
    simde_mm512_inserti64x4(simde_mm512_castsi256_si512((__m256i)(lower)), (__m256i)(upper), 1)
#define WIDEN(convert, vector)                                                                               \
    JOIN(convert(_mm256_castsi256_si128(vector)), convert(_mm256_extracti128_si256(vector, 1)))

#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtepi32_ps(v) ((simde__m512)JOIN(_mm256_cvtepi32_ps(LOWER(v)), _mm256_cvtepi32_ps(UPPER(v))))
#define _mm512_cvtps_epi32(v) JOIN(_mm256_cvtps_epi32((__m256)LOWER(v)), _mm256_cvtps_epi32((__m256)UPPER(v)))
#define _mm512_cvtph_ps(v) ((simde__m512)WIDEN(_mm256_cvtph_ps, v))
#define _mm512_cvtps_ph(v, mode)                                                                             \
    _mm256_set_m128i(_mm256_cvtps_ph((__m256)UPPER(v), mode), _mm256_cvtps_ph((__m256)LOWER(v), mode))
#define _mm512_cvtepu16_epi32(v) WIDEN(_mm256_cvtepu16_epi32, v)
#define _mm512_cvtepi8_epi32(v) JOIN(_mm256_cvtepi8_epi32(v), _mm256_cvtepi8_epi32(_mm_srli_si128(v, 8)))
#define _mm512_cvtepi32_epi8(v) truncate_to_bytes(v)

/* AVX2 has no namesake for this one. */
static __m128i truncate_to_bytes(simde__m512i vector) {
    uint32_t lanes[16];
    uint8_t bytes[16];
    simde_mm512_storeu_si512(lanes, vector);
    for (size_t i = 0; i < 16; i++) bytes[i] = (uint8_t)lanes[i];
    return _mm_loadu_si128((const void *)bytes);
}

#define LEVEL_TABLE emulated_avx512
#include "level_avx512.c" // NOLINT(bugprone-suspicious-include): the source itself is under test
