/* AVX-512 F and BW. The unit tests also compile this file over emulated intrinsics, under another name. */
#ifndef LEVEL_TABLE
#include <immintrin.h>
#define LEVEL_TABLE qd_kernels_avx512
#endif

#include "x86_reduce.h"

enum { LANES = 16, SHORT_LANES = 32 };

typedef __m512 floats;
typedef uint32_t words __attribute__((vector_size(64)));
typedef int32_t signed_words __attribute__((vector_size(64)));
typedef __m512i shorts;

INLINE __m256i lower_256(__m512i vector) {
    return _mm512_castsi512_si256(vector);
}

INLINE __m256i upper_256(__m512i vector) {
    return _mm512_extracti64x4_epi64(vector, 1);
}

INLINE floats splat(float value) {
    return _mm512_set1_ps(value);
}

INLINE words bits_of(floats values) {
    return (words)values;
}

INLINE floats from_bits(words bits) {
    return (floats)bits;
}

INLINE words spread_sign(words bits) {
    return (words)((signed_words)bits >> 31);
}

INLINE floats from_integers(words integers) {
    return _mm512_cvtepi32_ps((__m512i)integers);
}

INLINE words nearest_integers(floats values) {
    return (words)_mm512_cvtps_epi32(values);
}

INLINE floats fuse(floats a, floats b, floats addend) {
    return _mm512_fmadd_ps(a, b, addend);
}

INLINE floats lesser(floats a, floats b) {
    return _mm512_min_ps(a, b);
}

INLINE floats greater(floats a, floats b) {
    return _mm512_max_ps(a, b);
}

INLINE float sum_lanes(floats values) {
    return sum_lanes_256((__m256)lower_256((__m512i)values) + (__m256)upper_256((__m512i)values));
}

INLINE floats load_values(const uint8_t *values, qd_dtype dtype, size_t index) {
    if (dtype == QD_F32) return (floats)_mm512_loadu_si512(values + 4 * index);
    __m256i halves = _mm256_loadu_si256((const void *)(values + 2 * index));
    return dtype == QD_F16 ? _mm512_cvtph_ps(halves) : from_bits((words)_mm512_cvtepu16_epi32(halves) << 16);
}

INLINE words load_int8(const uint8_t *codes, size_t index) {
    return (words)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)(codes + index)));
}

INLINE words load_nibbles(const uint8_t *codes, size_t index) {
    int64_t sixteen;
    memcpy(&sixteen, codes + index / 2, sizeof sixteen);
    __m128i bytes = _mm_cvtsi64_si128(sixteen);
    return (words)_mm512_cvtepi8_epi32(_mm_unpacklo_epi8(bytes, _mm_srli_epi16(bytes, 4))) & 15;
}

INLINE floats load_fp8_as_f16(const uint8_t *codes, size_t index) {
    __m256i shifted =
        _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(codes + index))), 7);
    return _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(~0x4000)));
}

INLINE void store_f16(uint8_t *to, const floats block[]) {
    for (size_t i = 0; i < BLOCK_VECTORS; i++)
        _mm256_storeu_si256((void *)(to + 32 * i), _mm512_cvtps_ph(block[i], _MM_FROUND_TO_NEAREST_INT));
}

/* Packing works within each 128-bit quarter; the permutation restores the order. */
INLINE __m512i order_halves(__m512i packed) {
    return _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed);
}

INLINE __m512i pack_halves(const words block[]) {
    return order_halves(_mm512_packus_epi32((__m512i)block[0], (__m512i)block[1]));
}

INLINE void store_halves(uint8_t *to, const words block[]) {
    _mm512_storeu_si512(to, pack_halves(block));
}

INLINE void store_bytes(uint8_t *to, const words block[]) {
    __m512i halves = _mm512_packs_epi32((__m512i)block[0], (__m512i)block[1]);
    _mm256_storeu_si256((void *)to, _mm512_cvtepi16_epi8(order_halves(halves)));
}

INLINE void store_bytes_with_signs(uint8_t *to, const words block[], const floats signs[]) {
    words joined[BLOCK_VECTORS];
    for (size_t i = 0; i < BLOCK_VECTORS; i++) joined[i] = block[i] | (bits_of(signs[i]) >> 24 & 0x80);
    _mm256_storeu_si256((void *)to, _mm512_cvtepi16_epi8(pack_halves(joined)));
}

INLINE void store_nibbles(uint8_t *to, const words block[]) {
    __m512i pairs = _mm512_madd_epi16(pack_halves(block), _mm512_set1_epi32(0x100001));
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8(pairs));
}

INLINE uint32_t greatest_lane(__m512i lanes, size_t lane_bytes) {
    return greatest_lane_256(greater_unsigned_256(lower_256(lanes), upper_256(lanes), lane_bytes),
                             lane_bytes);
}

INLINE greatest_encodings find_greatest(const uint8_t *values, size_t value_bytes, size_t n_values) {
    __m512i as_signed = _mm512_setzero_si512(), as_unsigned = as_signed;
    for (size_t i = 0; i < n_values * value_bytes; i += 64) {
        __m512i next = _mm512_loadu_si512(values + i);
        as_signed = value_bytes == 2 ? _mm512_max_epi16(as_signed, next) : _mm512_max_epi32(as_signed, next);
        as_unsigned =
            value_bytes == 2 ? _mm512_max_epu16(as_unsigned, next) : _mm512_max_epu32(as_unsigned, next);
    }
    return (greatest_encodings){.as_signed = (int32_t)greatest_lane(as_signed, value_bytes),
                                .as_unsigned = greatest_lane(as_unsigned, value_bytes)};
}

INLINE void round_to_shorts(shorts to[], const floats block[]) {
    to[0] = _mm512_packs_epi32(_mm512_cvtps_epi32(block[0]), _mm512_cvtps_epi32(block[1]));
}

INLINE shorts nearest_levels(shorts x, int16_t multiplier, int16_t lowest, int16_t highest) {
    shorts levels = _mm512_mulhrs_epi16(x, _mm512_set1_epi16(multiplier));
    return _mm512_min_epi16(_mm512_max_epi16(levels, _mm512_set1_epi16(lowest)), _mm512_set1_epi16(highest));
}

INLINE words multiply_shorts(shorts a, shorts b) {
    return (words)_mm512_madd_epi16(a, b);
}

INLINE void trade_lanes(words *a, words *b, size_t width) {
    words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    words sources = lanes + (lanes & (uint32_t)width) * (uint32_t)(LANES / width - 1);
    __m512i first = (__m512i)*a, second = (__m512i)*b;
    *a = (words)_mm512_permutex2var_epi32(first, (__m512i)sources, second);
    *b = (words)_mm512_permutex2var_epi32(first, (__m512i)(sources + (uint32_t)width), second);
}

INLINE words add_pairs(words pairs, int16_t addend) {
    return (words)_mm512_add_epi16((__m512i)pairs, _mm512_set1_epi16(addend));
}

INLINE words nearest_pair_levels(words pairs, int16_t multiplier, int16_t lowest, int16_t highest) {
    return (words)nearest_levels((__m512i)pairs, multiplier, lowest, highest);
}

INLINE words multiply_pairs(words a, words b) {
    return (words)_mm512_mullo_epi16((__m512i)a, (__m512i)b);
}

INLINE words add_pair_products(words a, words b) {
    return multiply_shorts((__m512i)a, (__m512i)b);
}

INLINE words greater_words(words a, words b) {
    return (words)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

INLINE words lesser_words(words a, words b) {
    return (words)_mm512_min_epu32((__m512i)a, (__m512i)b);
}

INLINE words look_up(const int8_t table[16], words index) {
    __m512i tables = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (words)_mm512_shuffle_epi8(tables, (__m512i)index) << 24;
}

/* Within each 128 bits. */
INLINE void transpose_fours(const words rows[], __m512i columns[]) {
    __m512i a = _mm512_unpacklo_epi32((__m512i)rows[0], (__m512i)rows[1]),
            b = _mm512_unpacklo_epi32((__m512i)rows[2], (__m512i)rows[3]);
    __m512i c = _mm512_unpackhi_epi32((__m512i)rows[0], (__m512i)rows[1]),
            d = _mm512_unpackhi_epi32((__m512i)rows[2], (__m512i)rows[3]);
    columns[0] = _mm512_unpacklo_epi64(a, b);
    columns[1] = _mm512_unpackhi_epi64(a, b);
    columns[2] = _mm512_unpacklo_epi64(c, d);
    columns[3] = _mm512_unpackhi_epi64(c, d);
}

INLINE void transpose(words rows[]) {
    __m512i fours[LANES];
    for (size_t i = 0; i < LANES; i += 4) transpose_fours(rows + i, fours + i);
    for (size_t i = 0; i < 4; i++) {
        __m512i a = _mm512_shuffle_i32x4(fours[i], fours[i + 4], 0x88),
                b = _mm512_shuffle_i32x4(fours[i + 8], fours[i + 12], 0x88);
        __m512i c = _mm512_shuffle_i32x4(fours[i], fours[i + 4], 0xdd),
                d = _mm512_shuffle_i32x4(fours[i + 8], fours[i + 12], 0xdd);
        rows[i] = (words)_mm512_shuffle_i32x4(a, b, 0x88);
        rows[i + 4] = (words)_mm512_shuffle_i32x4(c, d, 0x88);
        rows[i + 8] = (words)_mm512_shuffle_i32x4(a, b, 0xdd);
        rows[i + 12] = (words)_mm512_shuffle_i32x4(c, d, 0xdd);
    }
}

#include "template_table.h"
