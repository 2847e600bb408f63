/* `fp8`: E4M3 codes, and a scale for each row or square block. */
#include "arithmetic.h"
#include "options.h"
#include "scaled.h"

enum { MAX_BLOCK = 1024 };
_Static_assert(MAX_BLOCK <= QD_MAX_GROUP / MAX_BLOCK, "a block must fit in a cell");

static qd_status parse(qd_options *options, qd_spec *spec) {
    uint64_t block = 0;
    QD_TRY(qd_option_number(options, "block", 1, MAX_BLOCK, &block));
    spec->block = (uint32_t)block;
    if (block && (qd_option_is_given(options, "group") || qd_option_is_given(options, "axis")))
        return qd_fail_usage("fp8 takes either block, or group and axis, not both");
    return qd_parse_group(options, spec);
}

static qd_status configure(qd_codec *codec) {
    qd_spec *spec = &codec->spec;
    if (spec->block > MAX_BLOCK) return qd_fail("fp8 takes blocks of at most %d rows", MAX_BLOCK);
    /* A block would give the touchy columns the scale of their neighbours. */
    if (codec->matrix.has_touchy_columns && !codec->matrix.is_singled_out) spec->block = 0;
    qd_extent group = spec->block ? (qd_extent){spec->block, spec->block} : qd_choose_group(codec, 0);
    return qd_scaled_layout(codec, QD_CODE_FP8, group, false);
}

static bool name_codes(qd_dtype codes, qd_extent group, qd_spec *spec) {
    bool is_square = group.n_rows == group.n_cols;
    *spec = qd_spec_fp8;
    if (is_square)
        spec->block = (uint32_t)qd_min(group.n_cols, UINT32_MAX);
    else
        spec->group = group.n_cols;
    return codes == QD_F8_E4M3 && (is_square || group.n_rows <= 1);
}

const qd_scheme qd_scheme_fp8 = {
    .name = "fp8",
    .options_help = "[:group=N][:axis=0|1][:block=N]",
    .summary = "8-bit floats (E4M3), with a scale for each row or block",
    .family = QD_SCALED_SCHEMES,
    .parse = parse,
    .print = qd_scaled_print,
    .configure = configure,
    .encode = qd_scaled_encode,
    .decode = qd_scaled_decode,
    .name_codes = name_codes,
};
