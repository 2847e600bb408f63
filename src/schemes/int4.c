/* `int4`: two codes a byte, and a searched scale for each group; with `asym`, a zero point too. */
#include "options.h"
#include "scaled.h"

enum { DEFAULT_GROUP = 128 };

static qd_status require_even_group(const qd_spec *spec) {
    if (spec->group % 2 == 0) return QD_OK;
    return qd_fail_usage("the group of int4 must be even, because a byte holds two codes");
}

static qd_status parse(qd_options *options, qd_spec *spec) {
    QD_TRY(qd_parse_group(options, spec));
    QD_TRY(require_even_group(spec));
    return qd_option_flag(options, "asym", &spec->is_asymmetric);
}

static qd_status configure(qd_codec *codec) {
    QD_TRY(require_even_group(&codec->spec));
    return qd_scaled_layout(codec, QD_CODE_INT4, qd_choose_group(codec, DEFAULT_GROUP),
                            codec->spec.is_asymmetric);
}

const qd_scheme qd_scheme_int4 = {
    .name = "int4",
    .options_help = "[:group=N][:axis=0|1][:asym]",
    .summary = "4-bit integers, with a searched scale for each 128",
    .family = QD_SCALED_SCHEMES,
    .parse = parse,
    .print = qd_scaled_print,
    .configure = configure,
    .encode = qd_scaled_encode,
    .decode = qd_scaled_decode,
};
