/* `fp8`: E4M3 codes, and a scale for each row or square block. */
#include "options.h"
#include "scaled.h"

#include <inttypes.h>

enum { MAX_BLOCK = 1024 };
_Static_assert(MAX_BLOCK <= QD_MAX_GROUP / MAX_BLOCK, "a block must fit in a cell");

static qd_status configure(qd_codec *codec, qd_options *options) {
    uint64_t block = 0, axis = UINT64_MAX;
    QD_TRY(qd_option_number(options, "block", 1, MAX_BLOCK, &block));
    qd_extent group = {block, block};
    if (block == 0) {
        QD_TRY(qd_choose_group(codec, options, 0, 0, &group));
    } else {
        QD_TRY(qd_option_number(options, "axis", 0, 1, &axis));
        if (axis != UINT64_MAX)
            return qd_fail_usage("fp8 takes block or axis, not both: a block spans both axes");
        qd_describe_option(codec, ":block=%" PRIu64, block);
    }
    return qd_scaled_layout(codec, QD_CODE_FP8, group, false);
}

const qd_scheme qd_scheme_fp8 = {
    .name = "fp8",
    .options_help = "[:block=N][:axis=0|1]",
    .summary = "8-bit floats (E4M3), with a scale for each row or block",
    .configure = configure,
    .encode = qd_scaled_encode,
    .decode = qd_scaled_decode,
};
