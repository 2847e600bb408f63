#include "gram.h"

#include "arena.h"

#include <cblas.h>
#include <lapacke.h>
#include <math.h>
#include <stdlib.h>

enum { EIGEN_WORDS_A_ROW = 96 };

/* LAPACK has a much faster method for all eigenvectors than for many of them. */
static uint64_t vectors_to_find(uint64_t order, uint64_t n_vectors) {
    return 4 * n_vectors > order ? order : n_vectors;
}

uint64_t qd_gram_bytes(uint64_t order, uint64_t n_vectors) {
    /* The piece is freed before the eigenvectors are allocated. */
    uint64_t piece = order * sizeof(float);
    uint64_t solving = (vectors_to_find(order, n_vectors) + EIGEN_WORDS_A_ROW) * sizeof(double);
    return order * (order * sizeof(double) + (piece > solving ? piece : solving));
}

qd_status qd_gram_open(qd_gram *gram, size_t order) {
    *gram = (qd_gram){.order = order,
                      .sums = calloc(order * order, sizeof(double)),
                      .piece = calloc(order * order, sizeof(float))};
    QD_NEED(gram->sums && gram->piece);
    return QD_OK;
}

void qd_gram_close(qd_gram *gram) {
    free(gram->sums);
    free(gram->piece);
    *gram = (qd_gram){0};
}

/* Returns whether the squares stayed well within F32's range. */
static bool multiply_piece(qd_gram *gram, const float *matrix, size_t n, bool of_columns) {
    int order = (int)gram->order;
    cblas_ssyrk(CblasRowMajor, CblasLower, of_columns ? CblasNoTrans : CblasTrans, order, (int)n, 1, matrix,
                of_columns ? (int)n : order, 0, gram->piece, order);
    double trace = 0;
    for (size_t i = 0; i < gram->order; i++) trace += gram->piece[i * gram->order + i];
    return trace > 0x1p-70 && trace < 0x1p120;
}

static void scale_by_power_of_two(float *values, size_t n_values, int exponent) {
    for (size_t i = 0; i < n_values; i++) values[i] = ldexpf(values[i], exponent);
}

void qd_gram_add(qd_gram *gram, float *matrix, size_t n, bool of_columns) {
    size_t order = gram->order, n_values = n * order;
    int exponent = 0;
    if (!multiply_piece(gram, matrix, n, of_columns)) {
        float largest = matrix[cblas_isamax((int)n_values, matrix, 1)];
        if (largest != 0 && isfinite(largest)) {
            frexpf(largest, &exponent);
            scale_by_power_of_two(matrix, n_values, -exponent);
            multiply_piece(gram, matrix, n, of_columns);
            scale_by_power_of_two(matrix, n_values, exponent);
        }
    }
    double weight = ldexp(1, 2 * exponent);
    for (size_t i = 0; i < order; i++)
        for (size_t j = i * order; j <= i * order + i; j++) gram->sums[j] += weight * gram->piece[j];
}

/* LAPACK's signs are arbitrary; these make runs on different ranks equal to rounding. */
static void keep_vector(const double *found, size_t order, float *vector) {
    double sign = found[cblas_idamax((int)order, found, 1)] < 0 ? -1 : 1;
    for (size_t i = 0; i < order; i++) vector[i] = (float)(sign * found[i]);
}

static qd_status find_eigenvectors(qd_gram *gram, size_t n_vectors, float *vectors, double *energies) {
    size_t order = gram->order;
    if (order == 0) return QD_OK;
    for (size_t i = 0; i < order; i++) energies[n_vectors] += gram->sums[i * order + i];
    if (!isfinite(energies[n_vectors])) return qd_fail("its values are too large to decompose in F32");
    lapack_int n = (lapack_int)order, n_found = 0, *support = calloc(2 * order, sizeof *support);
    size_t n_wanted = vectors ? vectors_to_find(order, n_vectors) : order;
    double *values = calloc(order, sizeof *values);
    double *found = calloc(vectors ? order * n_wanted + 1 : 1, sizeof *found);
    lapack_int info = LAPACK_WORK_MEMORY_ERROR;
    if (support && values && found)
        info = LAPACKE_dsyevr(LAPACK_COL_MAJOR, vectors ? 'V' : 'N', 'I', 'U', n, gram->sums, n, 0, 0,
                              n - (lapack_int)n_wanted + 1, n, 0, &n_found, values, found, n, support);
    for (size_t i = 0; info == 0 && i < n_vectors && i < (size_t)n_found; i++) {
        size_t rising = (size_t)n_found - 1 - i;
        energies[i] = fmax(values[rising], 0);
        if (vectors) keep_vector(found + rising * order, order, vectors + i * order);
    }
    free(support);
    free(values);
    free(found);
    if (info == LAPACK_WORK_MEMORY_ERROR) return qd_fail_memory();
    return info == 0 ? QD_OK : qd_fail("LAPACK's dsyevr failed with %d; try other factors", (int)info);
}

qd_status qd_gram_solve(qd_gram *gram, const qd_team *team, qd_status status, size_t n_vectors,
                        float *vectors, double *energies) {
    free(gram->piece);
    gram->piece = NULL;
    QD_TRY(qd_team_sum(team, status, gram->sums, gram->order * gram->order));
    /* One member solves, since CPUs that round differently could choose different vectors. */
    status = team->index == 0 ? find_eigenvectors(gram, n_vectors, vectors, energies) : QD_OK;
    QD_TRY(qd_team_merge(team, status, energies, (n_vectors + 1) * sizeof *energies));
    return vectors ? qd_team_merge(team, QD_OK, vectors, n_vectors * gram->order * sizeof *vectors) : QD_OK;
}
