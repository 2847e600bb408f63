/* A tensor as a table of rows: its decoder, behind its cache.
 *
 * A call borrows a workspace, so that any number of threads can share a reader without a lock. A range of
 * rows goes straight to the decoder. A list of ids goes through the cache in batches, and the misses of a
 * batch are decoded together. Pooling reads rows in batches that pay no heed to where bags end, and then
 * adds them to their bags. */
#include "arithmetic.h"
#include "cache.h"
#include "decoder.h"
#include "kernels.h"
#include "workspace.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct qdist_reader {
    qd_workspaces workspaces;
    qdist_archive *archive;
    const char *name;
    qd_decoder decoder;
    uint64_t row_bytes, n_batch_rows;
    qd_cache *cache; /* or NULL */
};

/* Puts the file and the tensor before the message of a failure. */
static qdist_status outcome(const qdist_reader *reader, qdist_status status) {
    if (status != QDIST_OK) qd_prefix_message("%s: tensor '%s'", reader->archive->model.path, reader->name);
    return status;
}

static bool has_whole_byte_rows(const qd_decoder *decoder) {
    return decoder->row_values * qd_dtype_bits(decoder->dtype) % 8 == 0;
}

static qd_status open_table(qdist_reader *reader, const qdist_tensor_info *info,
                            qdist_reader_options options) {
    bool gives_f32 = info->is_float && !(options.flags & QDIST_OWN_DTYPE);
    qd_dtype dtype = gives_f32 ? QD_F32 : reader->archive->model.tensors.items[info->owner].dtype;
    QD_TRY(qd_decoder_open(&reader->decoder, reader->archive, info, dtype));
    reader->row_bytes = qd_dtype_bytes(dtype, info->row_values);
    reader->n_batch_rows = qd_batch_rows(info->row_values);
    return qd_cache_open(options.cache_bytes, info->n_rows, reader->row_bytes, &reader->cache);
}

qdist_status qdist_reader_open(qdist_archive *archive, size_t index, const qdist_reader_options *options,
                               qdist_reader **reader) {
    QD_REQUIRE(reader);
    *reader = NULL;
    QD_REQUIRE(archive);
    qdist_reader_options chosen;
    QD_PASS(qd_take_struct(&chosen, sizeof chosen, options));
    QD_PASS(qd_check_flags(chosen.flags, QDIST_OWN_DTYPE));
    qdist_tensor_info info = {.struct_bytes = sizeof info};
    QD_PASS(qdist_describe_tensor(archive, index, &info));
    qdist_reader *opened = aligned_alloc(_Alignof(qdist_reader), sizeof *opened);
    if (!opened) return (qdist_status)qd_fail_memory();
    *opened = (qdist_reader){.archive = archive, .name = info.name};
    atomic_fetch_add(&archive->n_users, 1);
    if (outcome(opened, (qdist_status)open_table(opened, &info, chosen)) != QDIST_OK) {
        qdist_reader_close(opened);
        return QDIST_FAILED;
    }
    *reader = opened;
    return QDIST_OK;
}

void qdist_reader_close(qdist_reader *reader) {
    if (!reader) return;
    qd_workspaces_free(&reader->workspaces);
    qd_cache_close(reader->cache);
    qd_decoder_close(&reader->decoder);
    qdist_close(reader->archive);
    free(reader);
}

static qd_status decode(const qdist_reader *reader, qd_workspace *workspace, qd_row_list rows, void *values) {
    void *scratch = qd_buffer_bytes(&workspace->scratch, qd_decoder_scratch_bytes(&reader->decoder));
    QD_NEED(scratch);
    return qd_decoder_read(&reader->decoder, rows, values, scratch);
}

/* Takes at most a batch. The misses are decoded together, so that they can share work. */
static qd_status read_through_cache(qdist_reader *reader, qd_workspace *workspace, const uint64_t *ids,
                                    size_t n_ids, char *values) {
    uint64_t n_most = reader->n_batch_rows, row_bytes = reader->row_bytes;
    uint32_t *places = qd_buffer_bytes(&workspace->missed_places, n_most * sizeof *places);
    uint64_t *missed_ids = qd_buffer_bytes(&workspace->missed_ids, n_most * sizeof *missed_ids);
    char *rows = qd_buffer_bytes(&workspace->missed_rows, n_most * row_bytes);
    QD_NEED(places && missed_ids && rows);
    size_t n_missed = qd_cache_find(reader->cache, ids, n_ids, values, places);
    qd_lane *lane = qd_own_lane(&reader->workspaces);
    atomic_fetch_add_explicit(&lane->n_hits, n_ids - n_missed, memory_order_relaxed);
    if (n_missed == 0) return QD_OK;
    atomic_fetch_add_explicit(&lane->n_misses, n_missed, memory_order_relaxed);
    for (size_t i = 0; i < n_missed; i++) missed_ids[i] = ids[places[i]];
    QD_TRY(decode(reader, workspace, (qd_row_list){missed_ids, 0, n_missed}, rows));
    for (size_t i = 0; i < n_missed; i++)
        memcpy(values + places[i] * row_bytes, rows + i * row_bytes, row_bytes);
    qd_cache_offer(reader->cache, missed_ids, n_missed, rows, &workspace->random_state);
    return QD_OK;
}

/* The rows exist and hold values. */
static qd_status read_table(qdist_reader *reader, qd_workspace *workspace, qd_row_list rows, void *values) {
    if (!rows.ids || !reader->cache) return decode(reader, workspace, rows, values);
    for (uint64_t done = 0; done < rows.n_rows; done += reader->n_batch_rows)
        QD_TRY(read_through_cache(reader, workspace, rows.ids + done,
                                  qd_min(reader->n_batch_rows, rows.n_rows - done),
                                  (char *)values + done * reader->row_bytes));
    return QD_OK;
}

static qdist_status check_ids(const qdist_reader *reader, const int64_t *ids, size_t n_ids) {
    if (!ids && n_ids > 0) return qd_refuse(QDIST_INVALID, "`ids` is NULL");
    for (size_t i = 0; i < n_ids; i++)
        if ((uint64_t)ids[i] >= reader->decoder.n_rows)
            return qd_refuse(QDIST_OUT_OF_RANGE,
                             "row %" PRId64 " is out of range; it has %" PRIu64 " rows, from 0", ids[i],
                             reader->decoder.n_rows);
    return QDIST_OK;
}

static qd_status check_buffer(const qdist_reader *reader, uint64_t n_rows, const void *buffer,
                              size_t buffer_bytes) {
    uint64_t n_bits;
    if (!qd_multiply(n_rows, reader->decoder.row_values * qd_dtype_bits(reader->decoder.dtype), &n_bits))
        return qd_fail_usage("no buffer can hold %" PRIu64 " rows", n_rows);
    if (n_bits / 8 > buffer_bytes)
        return qd_fail_usage("%" PRIu64 " rows of %s need a buffer of %" PRIu64 " bytes, not %zu", n_rows,
                             qd_dtype_name(reader->decoder.dtype), n_bits / 8, buffer_bytes);
    return buffer || n_bits == 0 ? QD_OK : qd_fail_usage("`buffer` is NULL");
}

static qd_status read_into(qdist_reader *reader, qd_row_list rows, void *buffer, size_t buffer_bytes) {
    const qd_decoder *decoder = &reader->decoder;
    if (rows.n_rows == 0 || decoder->row_values == 0) return QD_OK;
    if (!has_whole_byte_rows(decoder) && (rows.ids || rows.n_rows < decoder->n_rows))
        return qd_fail_usage("its rows of %s do not fill whole bytes; read the whole tensor",
                             qd_dtype_name(decoder->dtype));
    QD_TRY(check_buffer(reader, rows.n_rows, buffer, buffer_bytes));
    qd_workspace *workspace = qd_workspace_borrow(&reader->workspaces);
    QD_NEED(workspace);
    qd_status status = read_table(reader, workspace, rows, buffer);
    qd_workspace_return(&reader->workspaces, workspace);
    return status;
}

qdist_status qdist_read_all(qdist_reader *reader, void *buffer, size_t buffer_bytes) {
    QD_REQUIRE(reader);
    return qdist_read_range(reader, 0, reader->decoder.n_rows, buffer, buffer_bytes);
}

qdist_status qdist_read_range(qdist_reader *reader, uint64_t first_row, uint64_t n_rows, void *buffer,
                              size_t buffer_bytes) {
    QD_REQUIRE(reader);
    if (!qd_within(first_row, n_rows, reader->decoder.n_rows))
        return outcome(reader, qd_refuse(QDIST_OUT_OF_RANGE,
                                         "%" PRIu64 " rows from row %" PRIu64
                                         " are out of range; it has %" PRIu64 " rows",
                                         n_rows, first_row, reader->decoder.n_rows));
    qd_row_list rows = {.ids = NULL, .first = first_row, .n_rows = n_rows};
    return outcome(reader, (qdist_status)read_into(reader, rows, buffer, buffer_bytes));
}

qdist_status qdist_read_rows(qdist_reader *reader, const int64_t *ids, size_t n_ids, void *buffer,
                             size_t buffer_bytes) {
    QD_REQUIRE(reader);
    QD_PASS(outcome(reader, check_ids(reader, ids, n_ids)));
    qd_row_list rows = {.ids = (const uint64_t *)ids, .first = 0, .n_rows = n_ids};
    return outcome(reader, (qdist_status)read_into(reader, rows, buffer, buffer_bytes));
}

qdist_status qdist_describe_cache(const qdist_reader *reader, qdist_cache_info *info) {
    QD_REQUIRE(reader);
    QD_REQUIRE(info);
    qd_cache_size size = reader->cache ? qd_cache_measure(reader->cache) : (qd_cache_size){0};
    qdist_cache_info ours = {.n_rows = size.n_rows, .max_rows = size.max_rows, .n_bytes = size.n_bytes};
    for (size_t i = 0; i < QD_N_LANES; i++) {
        ours.n_hits += reader->workspaces.lanes[i].n_hits;
        ours.n_misses += reader->workspaces.lanes[i].n_misses;
    }
    return (qdist_status)qd_give_struct(&ours, sizeof ours, info);
}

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
        qd_row_list batch = {.ids = (const uint64_t *)bags->ids + first, .first = 0, .n_rows = end - first};
        QD_TRY(read_table(reader, workspace, batch, rows));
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
    QD_PASS(check_ids(reader, bags->ids, bags->n_ids));
    QD_PASS(check_buffer(reader, bags->n_bags, sums, n_bytes));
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
    return outcome(reader, pool(reader, &chosen, buffer, buffer_bytes));
}
