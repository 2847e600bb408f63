#include "repack.h"

#define REPACK(name) extern const qd_repack qd_repack_##name;
#include "repack_table.h"
#undef REPACK

static const qd_repack *const repacks[] = {
#define REPACK(name) &qd_repack_##name,
#include "repack_table.h"
    NULL};

static bool takes(const qd_repack *repack, const qd_codec *from) {
    uint64_t block_cols = qd_scheme_of(repack->to)->block_cols;
    return (!block_cols || from->matrix.view.n_cols % block_cols == 0) && repack->takes(from);
}

const qd_repack *qd_repack_between(const qd_codec *from, const qd_codec *to) {
    for (const qd_repack *const *repack = repacks; *repack; repack++)
        if (qd_same_spec((*repack)->to, &to->spec) && takes(*repack, from)) return *repack;
    return NULL;
}

const qd_spec *qd_exact_scheme(const qd_codec *from, unsigned families) {
    for (const qd_repack *const *repack = repacks; *repack; repack++)
        if (qd_is_among((*repack)->to, families) && takes(*repack, from) &&
            !((*repack)->rounds_scales && (*repack)->rounds_scales(from)))
            return (*repack)->to;
    return NULL;
}
