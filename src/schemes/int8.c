/* `int8`: codes from -127 to 127, and a scale for each row or group. */
#include "scaled.h"

static qd_status configure(qd_codec *codec) {
    return qd_scaled_layout(codec, QD_CODE_INT8, qd_choose_group(codec, 0), false);
}

const qd_scheme qd_scheme_int8 = {
    .name = "int8",
    .options_help = "[:group=N][:axis=0|1]",
    .summary = "8-bit integers, with a scale for each row or group",
    .family = QD_SCALED_SCHEMES,
    .parse = qd_parse_group,
    .print = qd_scaled_print,
    .configure = configure,
    .encode = qd_scaled_encode,
    .decode = qd_scaled_decode,
};
