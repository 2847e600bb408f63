/* The leading singular vectors of a matrix that comes in pieces, from its Gram matrix. Each piece's product
 * is in F32 and their sum in F64, which resolves relative errors down to about 1e-4. */
#ifndef QD_GRAM_H
#define QD_GRAM_H

#include "team.h"

#include <stdbool.h>

typedef struct {
    size_t order;
    double *sums; /* the lower triangle, in rows */
    float *piece;
} qd_gram;

/* The most that it allocates. */
uint64_t qd_gram_bytes(uint64_t order, uint64_t n_vectors);

/* Close it after a failure too. */
qd_status qd_gram_open(qd_gram *gram, size_t order);
void qd_gram_close(qd_gram *gram);

/* Adds the outer products of a dense matrix's `n` rows, or of its `n` columns. It may scale the matrix, and
 * then scales it back. */
void qd_gram_add(qd_gram *gram, float *matrix, size_t n, bool of_columns);

/* Collective, and uses up the sums. `vectors` gets orthonormal rows, the most important first, and `energies`
 * their squared singular values, followed by the sum of all there are. Both start as zeros. `vectors` may be
 * NULL. */
qd_status qd_gram_solve(qd_gram *gram, const qd_team *team, qd_status status, size_t n_vectors,
                        float *vectors, double *energies);

#endif
