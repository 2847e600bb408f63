/* Reductions of a 256-bit vector, which end those of both x86 levels. Include the intrinsics first. */
#ifndef QD_X86_REDUCE_H
#define QD_X86_REDUCE_H

#include "level.h"

INLINE __m128i lower_128(__m256i vector) {
    return _mm256_castsi256_si128(vector);
}

INLINE __m128i upper_128(__m256i vector) {
    return _mm256_extracti128_si256(vector, 1);
}

INLINE float sum_lanes_256(__m256 values) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

/* The greatest unsigned lane, moved to the top of a word. */
INLINE uint32_t greatest_lane_256(__m256i lanes, size_t lane_bytes) {
    if (lane_bytes == 2) {
        __m128i eight = _mm_max_epu16(lower_128(lanes), upper_128(lanes));
        __m128i least_complement = _mm_minpos_epu16(_mm_xor_si128(eight, _mm_set1_epi16(-1)));
        return ~(uint32_t)_mm_cvtsi128_si32(least_complement) << 16;
    }
    __m128i four = _mm_max_epu32(lower_128(lanes), upper_128(lanes));
    __m128i two = _mm_max_epu32(four, _mm_shuffle_epi32(four, 0x4e));
    return (uint32_t)_mm_cvtsi128_si32(_mm_max_epu32(two, _mm_shuffle_epi32(two, 0xb1)));
}

INLINE __m256i greater_unsigned_256(__m256i a, __m256i b, size_t lane_bytes) {
    return lane_bytes == 2 ? _mm256_max_epu16(a, b) : _mm256_max_epu32(a, b);
}

#endif
