/* The portable level, one value at a time. It defines what the other levels' operations must give. */
#include "level.h"

#define LEVEL_TABLE qd_kernels_scalar
enum { LANES = 1, SHORT_LANES = 1 };

typedef float floats;
typedef uint32_t words;
typedef int16_t shorts;

INLINE floats splat(float value) {
    return value;
}

INLINE words bits_of(floats values) {
    return qd_float_bits(values);
}

INLINE floats from_bits(words bits) {
    return qd_float_from_bits(bits);
}

/* All ones where the top bit is set. */
INLINE words spread_sign(words bits) {
    return 0U - (bits >> 31);
}

INLINE floats from_integers(words integers) {
    return (float)(int32_t)integers;
}

/* Ties go to even. The values lie within 2^22 of zero. */
INLINE words nearest_integers(floats values) {
    return bits_of(values + 0x1.8p23F) - bits_of(0x1.8p23F);
}

/* Wider levels do not round the product, so callers see to it that this would change nothing. */
INLINE floats fuse(floats a, floats b, floats addend) {
    return a * b + addend;
}

INLINE floats lesser(floats a, floats b) {
    return a < b ? a : b;
}

INLINE floats greater(floats a, floats b) {
    return a > b ? a : b;
}

/* Wider levels add the upper half of the lanes to the lower half until one is left. */
INLINE float sum_lanes(floats values) {
    return values;
}

INLINE floats load_values(const uint8_t *values, qd_dtype dtype, size_t index) {
    return qd_load_float(values, dtype, index);
}

INLINE words load_int8(const uint8_t *codes, size_t index) {
    return (words)(int32_t)(int8_t)codes[index];
}

INLINE words load_nibbles(const uint8_t *codes, size_t index) {
    return codes[index / 2] >> (index % 2 * 4) & 15;
}

/* An E4M3 code over 256: its bits, moved into an F16. */
INLINE floats load_fp8_as_f16(const uint8_t *codes, size_t index) {
    return qd_f16_to_float((uint16_t)(load_int8(codes, index) << 7 & 0xbfff));
}

INLINE void store_f16(uint8_t *to, const floats block[]) {
    for (size_t i = 0; i < BLOCK; i++) qd_store_float(to, QD_F16, i, block[i]);
}

/* The integer stores take words that fit: bytes as signed integers, and the others as unsigned ones. */
INLINE void store_halves(uint8_t *to, const words block[]) {
    for (size_t i = 0; i < BLOCK; i++) memcpy(to + 2 * i, &(uint16_t){(uint16_t)block[i]}, 2);
}

INLINE void store_bytes(uint8_t *to, const words block[]) {
    for (size_t i = 0; i < BLOCK; i++) to[i] = (uint8_t)block[i];
}

/* Seven bits each, under a float's sign. */
INLINE void store_bytes_with_signs(uint8_t *to, const words block[], const floats signs[]) {
    for (size_t i = 0; i < BLOCK; i++) to[i] = (uint8_t)(block[i] | bits_of(signs[i]) >> 31 << 7);
}

INLINE void store_nibbles(uint8_t *to, const words block[]) {
    for (size_t i = 0; i < BLOCK / 2; i++) to[i] = (uint8_t)(block[2 * i] | block[2 * i + 1] << 4);
}

/* Of whole blocks, and never below 0. */
INLINE greatest_encodings find_greatest(const uint8_t *values, size_t value_bytes, size_t n_values) {
    greatest_encodings greatest = {.as_signed = 0, .as_unsigned = 0};
    for (size_t i = 0; i < n_values; i++) {
        uint32_t encoding = value_bytes == 4 ? bits_of(load_values(values, QD_F32, i))
                                             : bits_of(load_values(values, QD_BF16, i));
        if ((int32_t)encoding > greatest.as_signed) greatest.as_signed = (int32_t)encoding;
        if (encoding > greatest.as_unsigned) greatest.as_unsigned = encoding;
    }
    return greatest;
}

/* Rounds a block to nearest even. Wider levels may shuffle it. */
INLINE void round_to_shorts(shorts to[], const floats block[]) {
    for (size_t i = 0; i < BLOCK; i++) to[i] = (shorts)bits_of(block[i] + 0x1.8p23F);
}

/* x * multiplier / 2^15, rounded half up, and clamped. */
INLINE shorts nearest_levels(shorts x, int16_t multiplier, int16_t lowest, int16_t highest) {
    shorts level = (shorts)((((x * multiplier) >> 14) + 1) >> 1);
    level = level < lowest ? lowest : level;
    return level > highest ? highest : level;
}

/* Wider levels add neighbouring products. */
INLINE words multiply_shorts(shorts a, shorts b) {
    return (words)(a * b);
}

/* Cuts both into pieces of `width` lanes, a power of two, and swaps the odd ones of *a with the even ones of
 * *b. */
INLINE void trade_lanes(const words *a, const words *b, size_t width) {
    (void)a;
    (void)b;
    (void)width;
}

/* A word is a pair of shorts in these four. Sums and products of shorts wrap. */
INLINE words join_shorts(int low, int high) {
    return (uint16_t)low | (words)high << 16;
}

INLINE words add_pairs(words pairs, int16_t addend) {
    return join_shorts((int16_t)pairs + addend, (int16_t)(pairs >> 16) + addend);
}

INLINE words nearest_pair_levels(words pairs, int16_t multiplier, int16_t lowest, int16_t highest) {
    return join_shorts(nearest_levels((int16_t)pairs, multiplier, lowest, highest),
                       nearest_levels((int16_t)(pairs >> 16), multiplier, lowest, highest));
}

INLINE words multiply_pairs(words a, words b) {
    return join_shorts((int16_t)a * (int16_t)b, (int16_t)(a >> 16) * (int16_t)(b >> 16));
}

INLINE words add_pair_products(words a, words b) {
    return multiply_shorts((int16_t)a, (int16_t)b) + multiply_shorts((int16_t)(a >> 16), (int16_t)(b >> 16));
}

INLINE words greater_words(words a, words b) {
    return a > b ? a : b;
}

INLINE words lesser_words(words a, words b) {
    return a < b ? a : b;
}

/* The entry, in the top byte. Only the lowest byte of `index` counts, and it is below 16. */
INLINE words look_up(const int8_t table[16], words index) {
    return (words)table[index & 15] << 24;
}

/* Of LANES vectors, as a square. */
INLINE void transpose(const words rows[]) {
    (void)rows;
}

#include "template_table.h"
