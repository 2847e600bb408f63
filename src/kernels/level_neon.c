/* NEON, which every 64-bit ARM CPU has. */
#include <arm_neon.h>

#include "level.h"

#define LEVEL_TABLE qd_kernels_neon
enum { LANES = 4, SHORT_LANES = 8 };

typedef float32x4_t floats;
typedef uint32x4_t words;
typedef int16x8_t shorts;

INLINE floats splat(float value) {
    return vdupq_n_f32(value);
}

INLINE words bits_of(floats values) {
    return (words)values;
}

INLINE floats from_bits(words bits) {
    return (floats)bits;
}

INLINE words spread_sign(words bits) {
    return (words)vshrq_n_s32((int32x4_t)bits, 31);
}

INLINE floats from_integers(words integers) {
    return vcvtq_f32_s32((int32x4_t)integers);
}

INLINE words nearest_integers(floats values) {
    return (words)vcvtnq_s32_f32(values);
}

INLINE floats fuse(floats a, floats b, floats addend) {
    return vfmaq_f32(addend, a, b);
}

/* NEON's own minimum and maximum choose otherwise among zeros and NaNs. */
INLINE floats lesser(floats a, floats b) {
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

INLINE floats greater(floats a, floats b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

INLINE float sum_lanes(floats values) {
    return vpadds_f32(vadd_f32(vget_low_f32(values), vget_high_f32(values)));
}

INLINE floats load_values(const uint8_t *values, qd_dtype dtype, size_t index) {
    if (dtype == QD_F32) return (floats)vld1q_u8(values + 4 * index);
    uint16x4_t halves = (uint16x4_t)vld1_u8(values + 2 * index);
    if (dtype == QD_F16) return vcvt_f32_f16((float16x4_t)halves);
    return (floats)vshll_n_u16(halves, 16);
}

INLINE int16x4_t load_four_bytes(const uint8_t *bytes) {
    int32_t four;
    memcpy(&four, bytes, sizeof four);
    return vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(four)));
}

INLINE words load_int8(const uint8_t *codes, size_t index) {
    return (words)vmovl_s16(load_four_bytes(codes + index));
}

INLINE words load_nibbles(const uint8_t *codes, size_t index) {
    uint16_t four;
    memcpy(&four, codes + index / 2, sizeof four);
    return vshlq_u32(vdupq_n_u32(four), (int32x4_t){0, -4, -8, -12}) & 15;
}

INLINE floats load_fp8_as_f16(const uint8_t *codes, size_t index) {
    int16x4_t shifted = vshl_n_s16(load_four_bytes(codes + index), 7);
    return vcvt_f32_f16((float16x4_t)vbic_s16(shifted, vdup_n_s16(0x4000)));
}

INLINE void store_f16(uint8_t *to, const floats block[]) {
    for (size_t i = 0; i < BLOCK_VECTORS; i += 2)
        vst1q_u8(to + 8 * i, (uint8x16_t)vcvt_high_f16_f32(vcvt_f16_f32(block[i]), block[i + 1]));
}

INLINE uint8x16_t pack_pair(const words pair[]) {
    return (uint8x16_t)vuzp1q_u16((uint16x8_t)pair[0], (uint16x8_t)pair[1]);
}

INLINE uint8x16_t pack_bytes(const words four[]) {
    return vuzp1q_u8(pack_pair(four), pack_pair(four + 2));
}

INLINE void store_halves(uint8_t *to, const words block[]) {
    for (size_t i = 0; i < BLOCK_VECTORS; i += 2) vst1q_u8(to + 8 * i, pack_pair(block + i));
}

INLINE void store_bytes(uint8_t *to, const words block[]) {
    for (size_t i = 0; i < BLOCK_VECTORS; i += 4) vst1q_u8(to + 4 * i, pack_bytes(block + i));
}

INLINE void store_bytes_with_signs(uint8_t *to, const words block[], const floats signs[]) {
    words joined[BLOCK_VECTORS];
    for (size_t i = 0; i < BLOCK_VECTORS; i++) joined[i] = vsliq_n_u32(block[i], bits_of(signs[i]) >> 31, 7);
    store_bytes(to, joined);
}

INLINE void store_nibbles(uint8_t *to, const words block[]) {
    uint8x16_t first = pack_bytes(block), second = pack_bytes(block + 4);
    vst1q_u8(to, vsliq_n_u8(vuzp1q_u8(first, second), vuzp2q_u8(first, second), 4));
}

INLINE greatest_encodings find_greatest(const uint8_t *values, size_t value_bytes, size_t n_values) {
    if (value_bytes == 2) {
        int16x8_t as_signed = vdupq_n_s16(0);
        uint16x8_t as_unsigned = vdupq_n_u16(0);
        for (size_t i = 0; i < 2 * n_values; i += 32) {
            uint8x16_t a = vld1q_u8(values + i), b = vld1q_u8(values + i + 16);
            as_signed = vmaxq_s16(as_signed, vmaxq_s16((int16x8_t)a, (int16x8_t)b));
            as_unsigned = vmaxq_u16(as_unsigned, vmaxq_u16((uint16x8_t)a, (uint16x8_t)b));
        }
        return (greatest_encodings){vmaxvq_s16(as_signed) << 16, (uint32_t)vmaxvq_u16(as_unsigned) << 16};
    }
    int32x4_t as_signed = vdupq_n_s32(0);
    words as_unsigned = vdupq_n_u32(0);
    for (size_t i = 0; i < 4 * n_values; i += 32) {
        uint8x16_t a = vld1q_u8(values + i), b = vld1q_u8(values + i + 16);
        as_signed = vmaxq_s32(as_signed, vmaxq_s32((int32x4_t)a, (int32x4_t)b));
        as_unsigned = vmaxq_u32(as_unsigned, vmaxq_u32((words)a, (words)b));
    }
    return (greatest_encodings){vmaxvq_s32(as_signed), vmaxvq_u32(as_unsigned)};
}

INLINE void round_to_shorts(shorts to[], const floats block[]) {
    for (size_t i = 0; i < BLOCK_VECTORS; i += 2)
        to[i / 2] = vuzp1q_s16((shorts)vcvtnq_s32_f32(block[i]), (shorts)vcvtnq_s32_f32(block[i + 1]));
}

INLINE shorts nearest_levels(shorts x, int16_t multiplier, int16_t lowest, int16_t highest) {
    return vminq_s16(vmaxq_s16(vqrdmulhq_n_s16(x, multiplier), vdupq_n_s16(lowest)), vdupq_n_s16(highest));
}

INLINE words multiply_shorts(shorts a, shorts b) {
    return (words)vmlal_high_s16(vmull_s16(vget_low_s16(a), vget_low_s16(b)), a, b);
}

INLINE void trade_lanes(words *a, words *b, size_t width) {
    words first = *a, second = *b;
    *a = width == 2 ? (words)vtrn1q_u64((uint64x2_t)first, (uint64x2_t)second) : vtrn1q_u32(first, second);
    *b = width == 2 ? (words)vtrn2q_u64((uint64x2_t)first, (uint64x2_t)second) : vtrn2q_u32(first, second);
}

INLINE words add_pairs(words pairs, int16_t addend) {
    return (words)vaddq_u16((uint16x8_t)pairs, vdupq_n_u16((uint16_t)addend));
}

INLINE words nearest_pair_levels(words pairs, int16_t multiplier, int16_t lowest, int16_t highest) {
    return (words)nearest_levels((shorts)pairs, multiplier, lowest, highest);
}

INLINE words multiply_pairs(words a, words b) {
    return (words)vmulq_u16((uint16x8_t)a, (uint16x8_t)b);
}

INLINE words add_pair_products(words a, words b) {
    int32x4_t lower = vmull_s16(vget_low_s16((shorts)a), vget_low_s16((shorts)b));
    return (words)vpaddq_s32(lower, vmull_high_s16((shorts)a, (shorts)b));
}

INLINE words greater_words(words a, words b) {
    return vmaxq_u32(a, b);
}

INLINE words lesser_words(words a, words b) {
    return vminq_u32(a, b);
}

INLINE words look_up(const int8_t table[16], words index) {
    return (words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)index) << 24;
}

INLINE void transpose(words rows[]) {
    uint32x4x2_t even = vzipq_u32(rows[0], rows[2]), odd = vzipq_u32(rows[1], rows[3]);
    for (size_t half = 0; half < 2; half++) {
        rows[2 * half] = vzip1q_u32(even.val[half], odd.val[half]);
        rows[2 * half + 1] = vzip2q_u32(even.val[half], odd.val[half]);
    }
}

#include "template_table.h"
