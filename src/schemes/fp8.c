/* `fp8`: E4M3 codes, and a scale for each row or square block. */
#include "options.h"
#include "scaled.h"

#include <inttypes.h>
#include <stdio.h>

enum { MAX_BLOCK = 1024 };
_Static_assert(MAX_BLOCK <= QD_MAX_GROUP / MAX_BLOCK, "a block must fit in a cell");

static qd_status configure(qd_codec *codec, qd_options *options) {
    uint64_t block = 0, length = 0;
    QD_TRY(qd_option_number(options, "block", 1, MAX_BLOCK, &block));
    qd_extent group = {block, block};
    if (block && (qd_option_is_given(options, "group") || qd_option_is_given(options, "axis")))
        return qd_fail_usage("fp8 takes either block, or group and axis, not both");
    /* A block would give the touchy columns the scale of their neighbours. */
    if (block == 0 || (codec->matrix.has_touchy_columns && !codec->matrix.is_singled_out)) {
        QD_TRY(qd_read_group_length(options, &length));
        QD_TRY(qd_choose_group(codec, options, length, 0, &group));
    } else {
        qd_describe_option(codec, ":block=%" PRIu64, block);
    }
    return qd_scaled_layout(codec, QD_CODE_FP8, group, false);
}

static bool name_codes(qd_dtype codes, qd_extent group, char text[QD_SCHEME_TEXT_BYTES]) {
    bool is_square = group.n_rows == group.n_cols;
    if (codes != QD_F8_E4M3 || (!is_square && group.n_rows > 1)) return false;
    if (group.n_cols == 0) return snprintf(text, QD_SCHEME_TEXT_BYTES, "fp8");
    return snprintf(text, QD_SCHEME_TEXT_BYTES, "fp8:%s=%" PRIu64, is_square ? "block" : "group",
                    group.n_cols);
}

const qd_scheme qd_scheme_fp8 = {
    .name = "fp8",
    .options_help = "[:group=N][:axis=0|1][:block=N]",
    .summary = "8-bit floats (E4M3), with a scale for each row or block",
    .configure = configure,
    .encode = qd_scaled_encode,
    .decode = qd_scaled_decode,
    .name_codes = name_codes,
};
