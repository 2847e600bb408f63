/* The options of the scheme `tt`. */
#ifndef QD_SCHEME_TT_H
#define QD_SCHEME_TT_H

#include "scheme.h"
#include "train.h"

typedef struct {
    /* Complete, unless there is a ratio or an error. Then what the user left open is 0: the number of cores,
     * p[0], q[0], and always the inner ranks. */
    qd_tt_layout layout;
    double ratio, error; /* 0 if not given */
    bool is_sampled;
} qd_tt_request;

qd_tt_request qd_tt_request_of(const qd_codec *codec);

/* The spec that opens as this request. Fails if a size passes its limit. */
qd_status qd_tt_spec(const qd_tt_request *request, qd_spec *spec);

#endif
