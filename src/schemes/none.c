/* `none`: the source's own bytes. */
#include "plain.h"

static qd_status configure(qd_codec *codec) {
    qd_plain_layout(codec, codec->matrix.dtype);
    return QD_OK;
}

const qd_scheme qd_scheme_none = {
    .name = "none",
    .options_help = "",
    .summary = "lossless: the source's own bytes",
    .is_plain = true,
    .configure = configure,
    .encode = qd_plain_encode,
    .decode = qd_plain_decode,
};
