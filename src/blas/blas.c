#include "blas.h"

#include "kernels.h"

#include <stdlib.h>
#include <strings.h>

/* Only in builds of OpenBLAS that choose their kernels at run time. */
extern void gotoblas_dynamic_quit(void) __attribute__((weak)),
    gotoblas_dynamic_init(void) __attribute__((weak));

/* OpenBLAS falls back on its oldest kernels for a CPU that is newer than itself. NULL unless it has. */
static const char *better_kernels(void) {
    if (strcasecmp(openblas_get_corename(), "Prescott") != 0 || !qd_kernels_of_level("avx2")) return NULL;
    return qd_kernels_of_level("avx512") ? "SkylakeX" : "Haswell";
}

void qd_prepare_blas(void) {
    /* The ranks are the parallelism. */
    openblas_set_num_threads(1);
    const char *better = better_kernels();
    if (!better || getenv("OPENBLAS_CORETYPE") || !gotoblas_dynamic_quit || !gotoblas_dynamic_init) return;
    if (setenv("OPENBLAS_CORETYPE", better, 0) != 0) return;
    gotoblas_dynamic_quit();
    gotoblas_dynamic_init();
}

const char *qd_blas_kernels(void) {
    qd_prepare_blas();
    return openblas_get_corename();
}

const char *qd_blas_advice(void) {
    if (!better_kernels()) return NULL;
    return qd_kernels_of_level("avx512")
               ? "OpenBLAS does not know this CPU and ran slow kernels; set OPENBLAS_CORETYPE=SkylakeX"
               : "OpenBLAS does not know this CPU and ran slow kernels; set OPENBLAS_CORETYPE=Haswell";
}
