/* A fitter makes the parts of a whole scheme, which depend on all of a tensor at once. It stands apart from
 * its scheme so that readers need no BLAS. */
#ifndef QD_FITTER_H
#define QD_FITTER_H

#include "scheme.h"
#include "table.h"
#include "team.h"

typedef struct {
    const qd_team *team;
    const qd_table *table;
    uint64_t memory_bytes; /* that the fitter may allocate: at least what it asked for */
} qd_fitting;

typedef struct {
    uint64_t memory_bytes; /* besides the parts; for an open codec, enough for the search */
    double n_passes;       /* over the table, roughly */
    bool reads_at_random;
} qd_fit_needs;

typedef struct {
    const qd_scheme *scheme;
    const char *poor_fit_note; /* for tables of which it kept little but the mean row */

    /* Local. Fails, with values that would do, where the codec cannot be fitted. */
    qd_status (*check)(const qd_codec *codec, qd_fit_needs *needs);

    /* Collective. Settles an open codec, within its size and, unless that is 0, with an error of about
     * `error`. Gives every member the spec, which is `none` if nothing will do. */
    qd_status (*search)(qd_fitting fitting, const qd_codec *codec, double error, qd_spec *spec);

    /* Collective. Gives every member the same parts, which start as zeros. */
    qd_status (*fit)(qd_fitting fitting, const qd_codec *codec, void *const parts[]);
} qd_fitter;

/* Every whole scheme has one. */
const qd_fitter *qd_fitter_of(const qd_scheme *scheme);

#endif
