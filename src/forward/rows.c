/* Simple operations on all rows of a batch. */
#include "layer.h"

#include <string.h>

uint64_t qd_longest_sequence(qd_rows rows) {
    uint64_t longest = 0;
    for (size_t s = 0; s < rows.n_sequences; s++) longest = qd_max(longest, qd_length_of(rows, s));
    return longest;
}

void qd_copy_rows(qd_rows from, qd_rows to) {
    for (uint64_t i = 0; i < qd_count_rows(from); i++)
        memcpy(qd_row(to, i), qd_row(from, i), from.n_cols * sizeof(float));
}

void qd_clear_rows(qd_rows rows) {
    for (uint64_t i = 0; i < qd_count_rows(rows); i++)
        memset(qd_row(rows, i), 0, rows.n_cols * sizeof(float));
}

void qd_scale_rows(qd_rows rows, double factor) {
    for (uint64_t i = 0; factor != 1 && i < qd_count_rows(rows); i++)
        qd_scale_floats(qd_row(rows, i), rows.n_cols, (float)factor);
}

void qd_add_rows(qd_rows sums, qd_rows terms, double factor) {
    for (uint64_t i = 0; i < qd_count_rows(sums); i++)
        qd_add_floats(qd_row(sums, i), qd_row(terms, i), sums.n_cols, (float)factor);
}

qd_status qd_clone_rows(const qd_batch *batch, qd_rows rows, qd_rows *clone) {
    QD_TRY(qd_new_rows(batch, rows, rows.n_cols, clone));
    qd_copy_rows(rows, *clone);
    return QD_OK;
}

qd_status qd_load_weight(const qd_batch *batch, unsigned role, qd_rows rows, const float **values) {
    return qd_load_operand(batch, qd_count_rows(rows) ? qd_weight_of(batch, role) : NULL, values);
}
