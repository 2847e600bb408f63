#include "decoder.h"

#include "arithmetic.h"
#include "checksum.h"
#include "file.h"
#include "prefetch.h"
#include "stored.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 64, BATCH_VALUES = 1 << 18, MAX_BATCH_ROWS = 1 << 14, PREFETCH_ROWS = 16 };

uint64_t qd_batch_rows(uint64_t row_values) {
    return qd_min(MAX_BATCH_ROWS, qd_ceil_div(BATCH_VALUES, qd_max(row_values, 1)));
}

static const char *part_at(const qd_decoder *decoder, size_t part, uint64_t row, uint64_t col) {
    const qd_part_layout *layout = &decoder->codec.parts[part];
    return (const char *)decoder->parts[part] +
           qd_dtype_bytes(layout->dtype, row * layout->extent.n_cols + col);
}

static uint64_t stored_checksum(const qd_decoder *decoder, qd_region slice) {
    uint64_t sum = 0;
    for (size_t i = 0; i < decoder->codec.n_parts; i++) {
        const qd_part_layout *part = &decoder->codec.parts[i];
        qd_region region = qd_part_region(part, slice);
        bool is_contiguous = region.n_cols == part->extent.n_cols;
        uint64_t run_bytes = qd_dtype_bytes(part->dtype, is_contiguous ? qd_area(region) : region.n_cols);
        qd_checksum checksum;
        qd_checksum_start(&checksum);
        for (uint64_t run = 0; run < (is_contiguous ? 1 : region.n_rows); run++)
            qd_checksum_add(&checksum, part_at(decoder, i, region.row + run, region.col), run_bytes);
        sum += qd_checksum_value(&checksum);
    }
    return sum;
}

/* Two threads may check one slice at once, which is cheaper than making either wait. */
static qd_status verify_slice(const qd_decoder *decoder, uint64_t index) {
    if (atomic_load_explicit(&decoder->is_verified[index], memory_order_relaxed)) return QD_OK;
    const qd_tensor *tensor = decoder->tensor;
    qd_region slice = qd_grid_at(qd_whole(tensor->view), tensor->slice, index);
    if (stored_checksum(decoder, slice) != tensor->checksums[index].stored) {
        if (qd_is_whole(&decoder->codec)) slice = qd_whole(tensor->view);
        uint64_t first = slice.row * tensor->view.n_cols + slice.col;
        uint64_t last = first + (slice.n_rows - 1) * tensor->view.n_cols + slice.n_cols - 1;
        return qd_fail("wrong checksum in rows %" PRIu64 " to %" PRIu64 "; " QD_DAMAGED,
                       first / decoder->row_values, last / decoder->row_values);
    }
    atomic_store_explicit(&decoder->is_verified[index], true, memory_order_relaxed);
    return QD_OK;
}

static qd_status verify_region(const qd_decoder *decoder, qd_region region) {
    qd_extent step = decoder->tensor->slice;
    uint64_t n_across = qd_ceil_div(decoder->tensor->view.n_cols, step.n_cols);
    for (uint64_t i = region.row / step.n_rows; i * step.n_rows < region.row + region.n_rows; i++)
        for (uint64_t j = region.col / step.n_cols; j * step.n_cols < region.col + region.n_cols; j++)
            QD_TRY(verify_slice(decoder, i * n_across + j));
    return QD_OK;
}

static qd_status prepare_whole(qd_decoder *decoder) {
    const qd_codec *codec = &decoder->codec;
    /* Every slice's checksum covers all of every part. */
    if (decoder->is_verified && qd_tensor_slices(decoder->tensor) > 0) QD_TRY(verify_slice(decoder, 0));
    decoder->is_verified = NULL;
    uint64_t n_bytes = qd_round_up(codec->state_bytes + 1, ALIGNMENT);
    QD_NEED(decoder->state = aligned_alloc(ALIGNMENT, n_bytes));
    memset(decoder->state, 0, n_bytes);
    return codec->scheme->prepare(codec, decoder->parts, decoder->state);
}

qd_status qd_decoder_open(qd_decoder *decoder, const qdist_archive *archive, const qdist_tensor_info *info,
                          qd_dtype dtype) {
    const qd_tensor *tensor = &archive->model.tensors.items[info->owner];
    *decoder = (qd_decoder){.tensor = tensor,
                            .dtype = dtype,
                            .n_rows = info->n_rows,
                            .row_values = info->row_values,
                            .is_verified = qd_verified_slices(archive, tensor)};
    QD_TRY(qd_tensor_codec(tensor, &decoder->codec));
    for (size_t i = 0; i < tensor->n_parts; i++) {
        decoder->parts[i] = qd_mapped_part(archive, tensor, i);
        decoder->row_stride_bytes[i] = qd_array_bytes(&tensor->parts[i]) / qd_max(info->n_rows, 1);
    }
    return qd_is_whole(&decoder->codec) ? prepare_whole(decoder) : QD_OK;
}

void qd_decoder_close(qd_decoder *decoder) {
    free(decoder->state);
}

uint64_t qd_decoder_scratch_bytes(const qd_decoder *decoder) {
    uint64_t n_cols = decoder->tensor->view.n_cols;
    if (!qd_is_whole(&decoder->codec)) return 0;
    return qd_round_up(decoder->codec.scratch_bytes, ALIGNMENT) +
           qd_batch_rows(n_cols) * n_cols * sizeof(float);
}

static qd_whole_decoder whole_decoder(const qd_decoder *decoder, char *scratch) {
    return (qd_whole_decoder){.codec = &decoder->codec,
                              .state = decoder->state,
                              .scratch = scratch,
                              .room =
                                  (float *)(scratch + qd_round_up(decoder->codec.scratch_bytes, ALIGNMENT)),
                              .n_room_rows = qd_batch_rows(decoder->tensor->view.n_cols)};
}

/* The region lies in one row of the view or is as wide as the view, so each part holds it densely. */
static qd_status read_region(const qd_decoder *decoder, qd_region region, void *values, void *scratch) {
    const qd_codec *codec = &decoder->codec;
    if (qd_is_whole(codec)) {
        qd_decode_whole(whole_decoder(decoder, scratch),
                        (qd_row_list){.ids = NULL, .first = region.row, .n_rows = region.n_rows}, region.col,
                        region.n_cols, values, decoder->dtype);
        return QD_OK;
    }
    if (decoder->is_verified) QD_TRY(verify_region(decoder, region));
    const void *parts[QD_MAX_PARTS];
    for (size_t i = 0; i < codec->n_parts; i++) {
        qd_region held = qd_part_region(&codec->parts[i], region);
        parts[i] = part_at(decoder, i, held.row, held.col);
    }
    codec->scheme->decode(codec, region, parts, values, decoder->dtype);
    return QD_OK;
}

static qd_status read_range(const qd_decoder *decoder, uint64_t first_row, uint64_t n_rows, char *values,
                            void *scratch) {
    uint64_t n_cols = decoder->tensor->view.n_cols;
    if (decoder->row_values == n_cols)
        return read_region(decoder,
                           (qd_region){.row = first_row, .col = 0, .n_rows = n_rows, .n_cols = n_cols},
                           values, scratch);
    for (uint64_t at = first_row * decoder->row_values, end = at + n_rows * decoder->row_values; at < end;) {
        qd_region region = {.row = at / n_cols,
                            .col = at % n_cols,
                            .n_rows = 1,
                            .n_cols = qd_min(n_cols - at % n_cols, end - at)};
        if (region.n_cols == n_cols) region.n_rows = (end - at) / n_cols;
        QD_TRY(read_region(decoder, region, values, scratch));
        values += qd_dtype_bytes(decoder->dtype, qd_area(region));
        at += qd_area(region);
    }
    return QD_OK;
}

static void prefetch_row(const qd_decoder *decoder, uint64_t row) {
    for (size_t i = 0; i < qd_streamed_parts(&decoder->codec); i++) {
        uint64_t stride = decoder->row_stride_bytes[i];
        qd_prefetch((const char *)decoder->parts[i] + row * stride, stride);
    }
}

qd_status qd_decoder_read(const qd_decoder *decoder, qd_row_list rows, void *values, void *scratch) {
    if (!rows.ids) return read_range(decoder, rows.first, rows.n_rows, values, scratch);
    if (qd_is_whole(&decoder->codec) && decoder->row_values == decoder->tensor->view.n_cols) {
        qd_decode_whole(whole_decoder(decoder, scratch), rows, 0, decoder->row_values, values,
                        decoder->dtype);
        return QD_OK;
    }
    uint64_t row_bytes = qd_dtype_bytes(decoder->dtype, decoder->row_values);
    for (uint64_t i = 0, n_fetched = 0; i < rows.n_rows; i++) {
        while (n_fetched < qd_min(i + PREFETCH_ROWS, rows.n_rows))
            prefetch_row(decoder, rows.ids[n_fetched++]);
        QD_TRY(read_range(decoder, rows.ids[i], 1, (char *)values + i * row_bytes, scratch));
    }
    return QD_OK;
}
