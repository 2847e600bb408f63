/* `int8`: codes from -127 to 127, and a scale for each row or group. */
#include "scaled.h"

static qd_status configure(qd_codec *codec, qd_options *options) {
    uint64_t length = 0;
    qd_extent group;
    QD_TRY(qd_read_group_length(options, &length));
    QD_TRY(qd_choose_group(codec, options, length, 0, &group));
    return qd_scaled_layout(codec, QD_CODE_INT8, group, false);
}

const qd_scheme qd_scheme_int8 = {
    .name = "int8",
    .options_help = "[:group=N][:axis=0|1]",
    .summary = "8-bit integers, with a scale for each row or group",
    .configure = configure,
    .encode = qd_scaled_encode,
    .decode = qd_scaled_decode,
};
