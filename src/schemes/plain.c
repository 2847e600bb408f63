/* The schemes whose one part is an ordinary tensor: `none`, which keeps the source's own bytes, and the casts
 * `f32`, `f16` and `bf16`, which round the values to another float type. */
#include "arithmetic.h"
#include "floats.h"
#include "kernels.h"
#include "values.h"

#include <math.h>

static void lay_out(qd_codec *codec, qd_dtype stored_dtype) {
    qd_part_layout part = {
        .name = "values", .dtype = stored_dtype, .extent = codec->matrix.view, .per = {1, 1}, .width = 1};
    unsigned bits = qd_dtype_bits(stored_dtype);
    if (bits < 8) {
        part.dtype = QD_U8;
        part.extent.n_cols = qd_dtype_bytes(stored_dtype, part.extent.n_cols);
        while (part.per.n_cols * bits % 8 != 0) part.per.n_cols++;
        part.width = part.per.n_cols * bits / 8;
    }
    codec->cell = part.per;
    codec->n_parts = 1;
    codec->parts[0] = part;
}

static bool is_stored_as(const qd_codec *codec, qd_dtype dtype) {
    return codec->parts[0].dtype == dtype || qd_dtype_bits(dtype) < 8;
}

static void copy_part(const qd_codec *codec, qd_region region, const void *from, void *to) {
    if (qd_area(region) > 0) memcpy(to, from, qd_part_bytes(&codec->parts[0], region));
}

/* The index of the first finite value that rounds to infinity, or else n_values. Conversion saturates, so
 * only a stored value at the limit can be one. */
static size_t find_overflow(const void *values, qd_dtype dtype, const void *stored, qd_dtype stored_dtype,
                            size_t n_values) {
    qd_reach reach = qd_kernels()->reach(stored, stored_dtype, n_values);
    if (reach.below < qd_largest_finite(stored_dtype) && reach.above < qd_largest_finite(stored_dtype))
        return n_values;
    for (size_t i = 0; i < n_values; i++) {
        double value = qd_value_at(values, dtype, i);
        uint32_t rounded = qd_nearest_encoding(qd_float_bound_for(stored_dtype, value), stored_dtype);
        if (isfinite(value) && isinf(qd_float_of_encoding(rounded, stored_dtype))) return i;
    }
    return n_values;
}

static qd_status encode(const qd_codec *codec, qd_region region, const void *values, qd_dtype dtype,
                        void *const parts[], qd_error_sums *sums) {
    qd_dtype stored_dtype = codec->parts[0].dtype;
    size_t n_values = qd_area(region);
    if (is_stored_as(codec, dtype)) {
        copy_part(codec, region, values, parts[0]);
        if (qd_dtype_is_wide_float(dtype)) qd_measure_error(values, dtype, values, dtype, n_values, sums);
        return QD_OK;
    }
    for (size_t first = 0; first < n_values; first += QD_MAX_RUN) {
        const uint8_t *from = (const uint8_t *)values + first * qd_value_bytes(dtype);
        uint8_t *to = (uint8_t *)parts[0] + first * qd_value_bytes(stored_dtype);
        size_t n = qd_min(QD_MAX_RUN, n_values - first);
        qd_convert_values(from, dtype, to, stored_dtype, n);
        size_t overflow = qd_kernels_take(stored_dtype) ? find_overflow(from, dtype, to, stored_dtype, n) : n;
        if (overflow < n) return qd_refuse_value(values, dtype, region, first + overflow, stored_dtype);
        qd_measure_error(from, dtype, to, stored_dtype, n, sums);
    }
    return QD_OK;
}

/* Values of under 8 bits come out as the whole bytes that hold them. */
static void decode(const qd_codec *codec, qd_region region, const void *const parts[], void *values,
                   qd_dtype dtype) {
    if (is_stored_as(codec, dtype))
        copy_part(codec, region, parts[0], values);
    else
        qd_convert_values(parts[0], codec->parts[0].dtype, values, dtype, qd_area(region));
}

static qd_status configure_none(qd_codec *codec) {
    lay_out(codec, codec->matrix.dtype);
    return QD_OK;
}

static qd_status configure_cast(qd_codec *codec) {
    lay_out(codec, *(const qd_dtype *)codec->scheme->details);
    return qd_require_floats(codec);
}

const qd_scheme qd_scheme_none = {
    .name = "none",
    .options_help = "",
    .summary = "lossless: the source's own bytes",
    .is_plain = true,
    .configure = configure_none,
    .encode = encode,
    .decode = decode,
};

#define CAST_SCHEME(NAME, DTYPE, SUMMARY)                                                                    \
    const qd_scheme qd_scheme_##NAME = {                                                                     \
        .name = #NAME,                                                                                       \
        .options_help = "",                                                                                  \
        .summary = (SUMMARY),                                                                                \
        .is_plain = true,                                                                                    \
        .details = &(const qd_dtype){DTYPE},                                                                 \
        .configure = configure_cast,                                                                         \
        .encode = encode,                                                                                    \
        .decode = decode,                                                                                    \
    }

CAST_SCHEME(f32, QD_F32, "32-bit floats");
CAST_SCHEME(f16, QD_F16, "16-bit floats, up to 65504");
CAST_SCHEME(bf16, QD_BF16, "16-bit floats with the range of f32");
