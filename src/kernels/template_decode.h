/* Codes to values. */
#include "template_convert.h"

INLINE floats decode_vector(qd_code code, bool is_extreme, qd_step step, const uint8_t *codes, size_t index) {
    if (code == QD_CODE_INT8) return from_integers(load_int8(codes, index)) * step.scale;
    if (code == QD_CODE_INT4)
        return from_integers(load_nibbles(codes, index) - (uint32_t)step.zero) * step.scale;
    /* Both orders round once, to the same value. The second saves a multiplication but could overflow. */
    floats levels = load_fp8_as_f16(codes, index);
    return is_extreme ? levels * 256.0F * step.scale : levels * (256.0F * step.scale);
}

INLINE void decode_block(qd_dtype dtype, qd_code code, bool is_extreme, qd_step step, const uint8_t *codes,
                         uint8_t *values) {
    floats block[BLOCK_VECTORS];
    for (size_t i = 0; i < BLOCK_VECTORS; i++) {
        block[i] = decode_vector(code, is_extreme, step, codes, i * LANES);
        if (is_extreme) block[i] = clamp(block[i], -qd_largest_finite(dtype), qd_largest_finite(dtype));
    }
    store_values(values, dtype, block);
}

INLINE void decode_group(qd_dtype dtype, qd_code code, qd_step step, const uint8_t *codes, size_t n_values,
                         uint8_t *values) {
    size_t block_bytes = BLOCK * qd_float_size(dtype), code_bytes = qd_code_bytes(code, BLOCK);
    /* No level reaches 512, so all but the most extreme groups can do without saturation. */
    if (step.scale >= 0 && step.scale < qd_largest_finite(dtype) / 512)
        for (; n_values >= BLOCK; n_values -= BLOCK, codes += code_bytes, values += block_bytes)
            decode_block(dtype, code, false, step, codes, values);
    for (; n_values >= BLOCK; n_values -= BLOCK, codes += code_bytes, values += block_bytes)
        decode_block(dtype, code, true, step, codes, values);
    if (n_values == 0) return;
    spare_block tail, decoded;
    pad_with_zeros(&tail, codes, qd_code_bytes(code, n_values));
    decode_block(dtype, code, true, step, tail.bytes, decoded.bytes);
    memcpy(values, decoded.bytes, n_values * qd_float_size(dtype));
}

INLINE void decode_as(qd_dtype dtype, qd_code code, qd_coded_run run, uint8_t *values) {
    for (size_t i = 0, first = 0; first < run.n_values; i++, first += run.group) {
        qd_step step = {.scale = qd_load_float(run.scales, run.scale_dtype, i),
                        .zero = run.zeros ? run.zeros[i] : QD_MIDDLE_ZERO};
        size_t n_left = run.n_values - first;
        decode_group(dtype, code, step, run.codes + qd_code_bytes(code, first),
                     n_left < run.group ? n_left : run.group, values + first * qd_float_size(dtype));
    }
}

static void decode(const qd_coded_run *run, void *values, qd_dtype dtype) {
    FOR_DTYPE_AND_CODE(dtype, run->code, decode_as, *run, values);
}
