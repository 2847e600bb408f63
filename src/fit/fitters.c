#include "fitter.h"

#include "kernels.h"

#include <cblas.h>
#include <strings.h>

extern const qd_fitter qd_fitter_tt;

static const qd_fitter *const fitters[] = {&qd_fitter_tt, NULL};

const qd_fitter *qd_fitter_of(const qd_scheme *scheme) {
    /* The ranks are the parallelism. */
    openblas_set_num_threads(1);
    const qd_fitter *const *fitter = fitters;
    while (*fitter && (*fitter)->scheme != scheme) fitter++;
    return *fitter;
}

const char *qd_blas_kernels(void) {
    return openblas_get_corename();
}

/* OpenBLAS falls back on its oldest kernels for a CPU that is newer than itself. */
const char *qd_blas_advice(void) {
    if (strcasecmp(qd_blas_kernels(), "Prescott") != 0 || !qd_kernels_of_level("avx2")) return NULL;
    return qd_kernels_of_level("avx512")
               ? "OpenBLAS does not know this CPU and ran slow kernels; set OPENBLAS_CORETYPE=SkylakeX"
               : "OpenBLAS does not know this CPU and ran slow kernels; set OPENBLAS_CORETYPE=Haswell";
}
