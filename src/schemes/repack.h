/* Exact repacks. Where one scheme can hold another's values, the codes move and nothing is rounded. Each such
 * pair of schemes is a row in repack_table.h. */
#ifndef QD_REPACK_H
#define QD_REPACK_H

#include "runs.h"

typedef struct {
    const qd_spec *to;

    /* Whether that scheme holds the values of this codec. Its blocks are known to fit the rows. */
    bool (*takes)(const qd_codec *from);

    /* Optional. Whether most of its scales would be rounded, so that the repack is used only if the scheme is
     * asked for. */
    bool (*rounds_scales)(const qd_codec *from);

    /* As a scheme's `encode`, from the parts of a region that is whole cells of the target. Returns false if
     * some scale has no equal in the target; the region is then decoded, encoded and measured like any other.
     * A repack that sound weights can fail adds the squared norm of what it moved to sums->source, and one
     * that rounds a scale and keeps its codes adds what that cost. */
    bool (*move)(const qd_held *from, void *const parts[], qd_error_sums *sums);
} qd_repack;

/* NULL if the way from one to the other leads through values. */
const qd_repack *qd_repack_between(const qd_codec *from, const qd_codec *to);

/* A scheme of these families (a set of qd_scheme_family) into which the codec is repacked, or NULL. */
const qd_spec *qd_exact_scheme(const qd_codec *from, unsigned families);

#endif
