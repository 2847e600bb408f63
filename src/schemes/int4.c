/* `int4`: two codes a byte, and a searched scale for each group; with `asym`, a zero point too. */
#include "options.h"
#include "scaled.h"

enum { DEFAULT_GROUP = 128 };

static qd_status configure(qd_codec *codec, qd_options *options) {
    uint64_t length = DEFAULT_GROUP;
    bool is_asymmetric = false;
    qd_extent group;
    QD_TRY(qd_read_group_length(options, &length));
    if (length % 2 != 0)
        return qd_fail_usage("the group of int4 must be even, because a byte holds two codes");
    QD_TRY(qd_option_flag(options, "asym", &is_asymmetric));
    QD_TRY(qd_choose_group(codec, options, length, DEFAULT_GROUP, &group));
    if (is_asymmetric) qd_describe_option(codec, ":asym");
    return qd_scaled_layout(codec, QD_CODE_INT4, group, is_asymmetric);
}

const qd_scheme qd_scheme_int4 = {
    .name = "int4",
    .options_help = "[:group=N][:axis=0|1][:asym]",
    .summary = "4-bit integers, with a searched scale for each 128",
    .configure = configure,
    .encode = qd_scaled_encode,
    .decode = qd_scaled_decode,
};
