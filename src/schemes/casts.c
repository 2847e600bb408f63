/* `f32`, `f16` and `bf16`: the values, rounded to another float type. */
#include "plain.h"
#include "values.h"

#define CAST_SCHEME(NAME, DTYPE, SUMMARY)                                                                    \
    static qd_status configure_##NAME(qd_codec *codec) {                                                     \
        qd_plain_layout(codec, DTYPE);                                                                       \
        return qd_require_floats(codec);                                                                     \
    }                                                                                                        \
    const qd_scheme qd_scheme_##NAME = {                                                                     \
        .name = #NAME,                                                                                       \
        .options_help = "",                                                                                  \
        .summary = (SUMMARY),                                                                                \
        .is_plain = true,                                                                                    \
        .configure = configure_##NAME,                                                                       \
        .encode = qd_plain_encode,                                                                           \
        .decode = qd_plain_decode,                                                                           \
    }

CAST_SCHEME(f32, QD_F32, "32-bit floats");
CAST_SCHEME(f16, QD_F16, "16-bit floats, up to 65504");
CAST_SCHEME(bf16, QD_BF16, "16-bit floats with the range of f32");
