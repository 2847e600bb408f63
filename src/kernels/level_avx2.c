/* AVX2 with F16C and FMA. */
#include <immintrin.h>

#include "x86_reduce.h"

#define LEVEL_TABLE qd_kernels_avx2
enum { LANES = 8, SHORT_LANES = 16 };

typedef __m256 floats;
typedef uint32_t words __attribute__((vector_size(32)));
typedef __m256i shorts;

INLINE floats splat(float value) {
    return _mm256_set1_ps(value);
}

INLINE words bits_of(floats values) {
    return (words)values;
}

INLINE floats from_bits(words bits) {
    return (floats)bits;
}

INLINE words spread_sign(words bits) {
    return (words)_mm256_srai_epi32((__m256i)bits, 31);
}

INLINE floats from_integers(words integers) {
    return _mm256_cvtepi32_ps((__m256i)integers);
}

INLINE words nearest_integers(floats values) {
    return (words)_mm256_cvtps_epi32(values);
}

INLINE floats fuse(floats a, floats b, floats addend) {
    return _mm256_fmadd_ps(a, b, addend);
}

INLINE floats lesser(floats a, floats b) {
    return _mm256_min_ps(a, b);
}

INLINE floats greater(floats a, floats b) {
    return _mm256_max_ps(a, b);
}

INLINE float sum_lanes(floats values) {
    return sum_lanes_256(values);
}

INLINE floats load_values(const uint8_t *values, qd_dtype dtype, size_t index) {
    if (dtype == QD_F32) return (floats)_mm256_loadu_si256((const void *)(values + 4 * index));
    __m128i halves = _mm_loadu_si128((const void *)(values + 2 * index));
    if (dtype == QD_F16) return _mm256_cvtph_ps(halves);
    /* The broadcast is part of the load, which leaves one shuffle instead of an extension and a shift. */
    __m256i to_upper_halves = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, /**/
                                                -1, 0x908, -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
    return (floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), to_upper_halves);
}

INLINE __m128i load_eight_bytes(const uint8_t *bytes) {
    int64_t eight;
    memcpy(&eight, bytes, sizeof eight);
    return _mm_cvtsi64_si128(eight);
}

INLINE words load_int8(const uint8_t *codes, size_t index) {
    return (words)_mm256_cvtepi8_epi32(load_eight_bytes(codes + index));
}

INLINE words load_nibbles(const uint8_t *codes, size_t index) {
    int32_t eight;
    memcpy(&eight, codes + index / 2, sizeof eight);
    return (words)_mm256_set1_epi32(eight) >> (words){0, 4, 8, 12, 16, 20, 24, 28} & 15;
}

INLINE floats load_fp8_as_f16(const uint8_t *codes, size_t index) {
    __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_eight_bytes(codes + index)), 7);
    return _mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(~0x4000)));
}

INLINE void store_f16(uint8_t *to, const floats block[]) {
    for (size_t i = 0; i < BLOCK_VECTORS; i++)
        _mm_storeu_si128((void *)(to + 16 * i), _mm256_cvtps_ph(block[i], _MM_FROUND_TO_NEAREST_INT));
}

/* Packing works within each 128-bit half; the permutations restore the order. */
INLINE __m256i pack_pair(const words pair[]) {
    return _mm256_packus_epi32((__m256i)pair[0], (__m256i)pair[1]);
}

INLINE __m256i pack_bytes(__m256i a, __m256i b, __m256i c, __m256i d) {
    return _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
}

INLINE __m256i pack_block(const words block[]) {
    return pack_bytes((__m256i)block[0], (__m256i)block[1], (__m256i)block[2], (__m256i)block[3]);
}

INLINE __m256i order_bytes(__m256i packed) {
    return _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE void store_halves(uint8_t *to, const words block[]) {
    _mm256_storeu_si256((void *)to, _mm256_permute4x64_epi64(pack_pair(block), 0xd8));
    _mm256_storeu_si256((void *)(to + 32), _mm256_permute4x64_epi64(pack_pair(block + 2), 0xd8));
}

INLINE void store_bytes(uint8_t *to, const words block[]) {
    _mm256_storeu_si256((void *)to, order_bytes(pack_block(block)));
}

/* Saturating keeps a sign. */
INLINE void store_bytes_with_signs(uint8_t *to, const words block[], const floats signs[]) {
    __m256i packed = pack_bytes((__m256i)signs[0], (__m256i)signs[1], (__m256i)signs[2], (__m256i)signs[3]);
    __m256i top_bits = _mm256_and_si256(packed, _mm256_set1_epi8(INT8_MIN));
    _mm256_storeu_si256((void *)to, order_bytes(_mm256_or_si256(pack_block(block), top_bits)));
}

INLINE void store_nibbles(uint8_t *to, const words block[]) {
    __m256i pairs = _mm256_maddubs_epi16(pack_block(block), _mm256_set1_epi16(0x1001));
    __m128i bytes = _mm_packus_epi16(lower_128(pairs), upper_128(pairs));
    __m128i order = _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
    _mm_storeu_si128((void *)to, _mm_shuffle_epi8(bytes, order));
}

INLINE greatest_encodings find_greatest(const uint8_t *values, size_t value_bytes, size_t n_values) {
    __m256i as_signed = _mm256_setzero_si256(), as_unsigned = as_signed;
    for (size_t i = 0; i < n_values * value_bytes; i += 64) {
        __m256i a = _mm256_loadu_si256((const void *)(values + i));
        __m256i b = _mm256_loadu_si256((const void *)(values + i + 32));
        as_signed = value_bytes == 2 ? _mm256_max_epi16(as_signed, _mm256_max_epi16(a, b))
                                     : _mm256_max_epi32(as_signed, _mm256_max_epi32(a, b));
        as_unsigned = greater_unsigned_256(as_unsigned, greater_unsigned_256(a, b, value_bytes), value_bytes);
    }
    return (greatest_encodings){.as_signed = (int32_t)greatest_lane_256(as_signed, value_bytes),
                                .as_unsigned = greatest_lane_256(as_unsigned, value_bytes)};
}

INLINE void round_to_shorts(shorts to[], const floats block[]) {
    to[0] = _mm256_packs_epi32(_mm256_cvtps_epi32(block[0]), _mm256_cvtps_epi32(block[1]));
    to[1] = _mm256_packs_epi32(_mm256_cvtps_epi32(block[2]), _mm256_cvtps_epi32(block[3]));
}

INLINE shorts nearest_levels(shorts x, int16_t multiplier, int16_t lowest, int16_t highest) {
    shorts levels = _mm256_mulhrs_epi16(x, _mm256_set1_epi16(multiplier));
    return _mm256_min_epi16(_mm256_max_epi16(levels, _mm256_set1_epi16(lowest)), _mm256_set1_epi16(highest));
}

INLINE words multiply_shorts(shorts a, shorts b) {
    return (words)_mm256_madd_epi16(a, b);
}

INLINE void trade_lanes(words *a, words *b, size_t width) {
    __m256i first = (__m256i)*a, second = (__m256i)*b;
    if (width == 4) {
        *a = (words)_mm256_permute2x128_si256(first, second, 0x20);
        *b = (words)_mm256_permute2x128_si256(first, second, 0x31);
    } else if (width == 2) {
        *a = (words)_mm256_unpacklo_epi64(first, second);
        *b = (words)_mm256_unpackhi_epi64(first, second);
    } else {
        *a = (words)_mm256_blend_epi32(first, _mm256_slli_epi64(second, 32), 0xaa);
        *b = (words)_mm256_blend_epi32(_mm256_srli_epi64(first, 32), second, 0xaa);
    }
}

INLINE words add_pairs(words pairs, int16_t addend) {
    return (words)_mm256_add_epi16((__m256i)pairs, _mm256_set1_epi16(addend));
}

INLINE words nearest_pair_levels(words pairs, int16_t multiplier, int16_t lowest, int16_t highest) {
    return (words)nearest_levels((__m256i)pairs, multiplier, lowest, highest);
}

INLINE words multiply_pairs(words a, words b) {
    return (words)_mm256_mullo_epi16((__m256i)a, (__m256i)b);
}

INLINE words add_pair_products(words a, words b) {
    return multiply_shorts((__m256i)a, (__m256i)b);
}

INLINE words greater_words(words a, words b) {
    return (words)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

INLINE words lesser_words(words a, words b) {
    return (words)_mm256_min_epu32((__m256i)a, (__m256i)b);
}

INLINE words look_up(const int8_t table[16], words index) {
    __m256i tables = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (words)_mm256_shuffle_epi8(tables, (__m256i)index) << 24;
}

/* Within each 128 bits. */
INLINE void transpose_fours(const words rows[], __m256i columns[]) {
    __m256i a = _mm256_unpacklo_epi32((__m256i)rows[0], (__m256i)rows[1]),
            b = _mm256_unpacklo_epi32((__m256i)rows[2], (__m256i)rows[3]);
    __m256i c = _mm256_unpackhi_epi32((__m256i)rows[0], (__m256i)rows[1]),
            d = _mm256_unpackhi_epi32((__m256i)rows[2], (__m256i)rows[3]);
    columns[0] = _mm256_unpacklo_epi64(a, b);
    columns[1] = _mm256_unpackhi_epi64(a, b);
    columns[2] = _mm256_unpacklo_epi64(c, d);
    columns[3] = _mm256_unpackhi_epi64(c, d);
}

INLINE void transpose(words rows[]) {
    __m256i fours[LANES];
    for (size_t i = 0; i < LANES; i += 4) transpose_fours(rows + i, fours + i);
    for (size_t i = 0; i < 4; i++) {
        rows[i] = (words)_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x20);
        rows[i + 4] = (words)_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x31);
    }
}

#include "template_table.h"
