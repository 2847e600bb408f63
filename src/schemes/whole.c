#include "whole.h"

#include "arithmetic.h"
#include "values.h"

void qd_decode_whole(qd_whole_decoder with, qd_row_list rows, uint64_t col, uint64_t n_cols, void *values,
                     qd_dtype dtype) {
    uint64_t n_view_cols = with.codec->matrix.view.n_cols;
    bool is_direct = dtype == QD_F32 && n_cols == n_view_cols;
    for (uint64_t done = 0, n; done < rows.n_rows; done += n) {
        n = is_direct ? rows.n_rows : qd_min(rows.n_rows - done, with.n_room_rows);
        qd_row_list some = {rows.ids ? rows.ids + done : NULL, rows.first + done, n};
        with.codec->scheme->decode_rows(with.state, some, is_direct ? values : with.room, with.scratch);
        for (uint64_t i = 0; !is_direct && i < n; i++)
            qd_convert_values(with.room + i * n_view_cols + col, QD_F32,
                              (char *)values + qd_dtype_bytes(dtype, (done + i) * n_cols), dtype, n_cols);
    }
}
