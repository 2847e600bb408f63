#include "marian.h"

static qd_status lay_out_fork(qd_sink *sink) {
    return qd_marian_lay_out(sink, QD_MARIAN_FORK);
}

static qd_status lay_out_upstream(qd_sink *sink) {
    return qd_marian_lay_out(sink, QD_MARIAN_UPSTREAM);
}

const qd_format qd_format_marian = {
    .name = "marian",
    .summary = "Marian's .bin, for the Bergamot fork",
    .bid = qd_marian_bid,
    .open = qd_marian_open,
    .lay_out = lay_out_fork,
    .holds_schemes = QD_MARIAN_SCHEMES,
};

/* The fork's reader tells the two forms apart. */
const qd_format qd_format_marian_upstream = {
    .name = "marian-upstream",
    .summary = "Marian's .bin, for marian-nmt",
    .lay_out = lay_out_upstream,
    .holds_schemes = QD_MARIAN_SCHEMES,
};
