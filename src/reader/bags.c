/* Pooling. Rows are read in batches that pay no heed to where bags end, and then added to their bags. */
#include "table.h"

#include "arithmetic.h"
#include "kernels.h"

#include <inttypes.h>
#include <string.h>

static size_t bag_end(const qdist_bags *bags, size_t bag) {
    return bag + 1 < bags->n_bags ? (size_t)bags->offsets[bag + 1] : bags->n_ids;
}

static qd_status check_bags(const qdist_bags *bags) {
    if (bags->mode != QDIST_SUM && bags->mode != QDIST_MEAN)
        return qd_fail_usage("the mode is %" PRIu64 ", and must be QDIST_SUM or QDIST_MEAN", bags->mode);
    if (bags->n_bags == 0) return bags->n_ids ? qd_fail_usage("there are ids but no bags") : QD_OK;
    if (!bags->offsets) return qd_fail_usage("`offsets` is NULL");
    for (size_t i = 0; i < bags->n_bags; i++) {
        int64_t offset = bags->offsets[i];
        if ((i ? offset < bags->offsets[i - 1] : offset != 0) || (uint64_t)offset > bags->n_ids)
            return qd_fail_usage("offset %zu is %" PRId64
                                 "; offsets start at 0, and never fall or pass the number of ids, %zu",
                                 i, offset, bags->n_ids);
    }
    return QD_OK;
}

static qd_status add_bags(qdist_reader *reader, qd_workspace *workspace, const qdist_bags *bags,
                          float *sums) {
    const qd_kernel_table *kernels = qd_kernels();
    size_t n_cols = reader->decoder.row_values, bag = 0;
    float *rows = qd_buffer_bytes(&workspace->bag_rows, reader->n_batch_rows * reader->row_bytes);
    QD_NEED(rows);
    for (size_t first = 0; first < bags->n_ids; first += reader->n_batch_rows) {
        size_t end = qd_min(first + reader->n_batch_rows, bags->n_ids);
        qd_row_list batch = {(const uint64_t *)bags->ids + first, 0, end - first};
        QD_TRY(qd_table_read(reader, workspace, batch, rows));
        for (size_t at = first, n; at < end; at += n) {
            while (bag_end(bags, bag) == at) bag++;
            n = qd_min(bag_end(bags, bag), end) - at;
            kernels->add_rows(rows + (at - first) * n_cols, bags->weights ? bags->weights + at : NULL, n,
                              n_cols, sums + bag * n_cols);
        }
    }
    return QD_OK;
}

static void divide_by_sizes(const qdist_bags *bags, size_t n_cols, float *sums) {
    for (size_t bag = 0; bag < bags->n_bags; bag++) {
        float size = (float)(bag_end(bags, bag) - (size_t)bags->offsets[bag]);
        if (size > 1)
            for (size_t i = 0; i < n_cols; i++) sums[bag * n_cols + i] /= size;
    }
}

static qdist_status pool(qdist_reader *reader, const qdist_bags *bags, float *sums, size_t n_bytes) {
    if (reader->decoder.dtype != QD_F32)
        return qd_refuse(QDIST_INVALID, "only a reader that gives F32 can pool, and this one gives %s",
                         qd_dtype_name(reader->decoder.dtype));
    QD_PASS(check_bags(bags));
    QD_PASS(qd_table_check_ids(reader, bags->ids, bags->n_ids));
    QD_PASS(qd_table_check_buffer(reader, bags->n_bags, sums, n_bytes));
    if (bags->n_bags == 0 || reader->row_bytes == 0) return QDIST_OK;
    memset(sums, 0, bags->n_bags * reader->row_bytes);
    qd_workspace *workspace = qd_workspace_borrow(&reader->workspaces);
    if (!workspace) return (qdist_status)qd_fail_memory();
    qd_status status = add_bags(reader, workspace, bags, sums);
    qd_workspace_return(&reader->workspaces, workspace);
    if (bags->mode == QDIST_MEAN) divide_by_sizes(bags, reader->decoder.row_values, sums);
    return (qdist_status)status;
}

qdist_status qdist_pool(qdist_reader *reader, const qdist_bags *bags, float *buffer, size_t buffer_bytes) {
    QD_REQUIRE(reader);
    QD_REQUIRE(bags);
    qdist_bags chosen;
    QD_PASS(qd_take_struct(&chosen, sizeof chosen, bags));
    return qd_table_outcome(reader, pool(reader, &chosen, buffer, buffer_bytes));
}
