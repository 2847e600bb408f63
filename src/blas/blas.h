/* BLAS and LAPACK, on one thread and with the best kernels for this CPU. */
#ifndef QD_BLAS_H
#define QD_BLAS_H

#include <cblas.h>

/* Before the first call of either. */
void qd_prepare_blas(void);

/* The kernels that BLAS chose for this CPU, and advice if they are far slower than it could run; or NULL. */
const char *qd_blas_kernels(void);
const char *qd_blas_advice(void);

#endif
