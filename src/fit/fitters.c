#include "blas.h"
#include "fitter.h"

extern const qd_fitter qd_fitter_tt;

static const qd_fitter *const fitters[] = {&qd_fitter_tt, NULL};

const qd_fitter *qd_fitter_of(const qd_scheme *scheme) {
    qd_prepare_blas();
    const qd_fitter *const *fitter = fitters;
    while (*fitter && (*fitter)->scheme != scheme) fitter++;
    return *fitter;
}
