/* The matrix that a fitter works on, and views of one. */
#ifndef QD_TABLE_H
#define QD_TABLE_H

#include "grid.h"
#include "status.h"

/* A matrix that any member can read any rows of, as finite floats. */
typedef struct qd_table qd_table;
struct qd_table {
    qd_extent extent;
    qd_status (*read)(const qd_table *table, uint64_t first_row, uint64_t n_rows, float *values);
    void *context;
};

qd_table qd_table_in_memory(qd_extent extent, float *values);

typedef struct {
    const qd_table *source;
    const uint32_t *rows;
} qd_picked_rows;

/* Row i is the source's row rows[i]. The table points to `picked`. */
qd_table qd_table_of_picked(qd_picked_rows *picked, uint64_t n_rows);

qd_status qd_read_picked(qd_picked_rows picked, uint64_t n_rows, float *values);

/* Scales the values so that the largest is about 1, and their products stay within F32's range. */
void qd_normalize(float *values, uint64_t n_values);

#endif
