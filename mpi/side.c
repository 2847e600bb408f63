#include "side.h"

#include "arithmetic.h"
#include "arranged.h"
#include "crc.h"

static qd_status read_stored(void *access, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                             void *bytes) {
    return qd_access_read_back(access, array, offset_bytes, n_bytes, bytes);
}

static qd_status read_back(qd_access *access, const qd_array *array, uint64_t offset_bytes, uint64_t n_bytes,
                           void *bytes) {
    if (qd_is_arranged(array))
        return qd_arranged_read(read_stored, access, array, offset_bytes, n_bytes, bytes);
    return read_stored(access, array, offset_bytes, n_bytes, bytes);
}

static qd_status move_output(qd_access *access, qd_direction way, const qd_array *array,
                             uint64_t offset_bytes, uint64_t n_bytes, char *bytes, uint32_t *crcs) {
    const qd_array *pieces = array->n_pieces ? array->pieces : array;
    uint64_t piece_bytes = qd_array_bytes(pieces);
    for (uint64_t done = 0, n; done < n_bytes; done += n) {
        uint64_t index = (offset_bytes + done) / piece_bytes, at = (offset_bytes + done) % piece_bytes;
        uint64_t n_left = qd_array_bytes(&pieces[index]) - at;
        n = qd_min(n_bytes - done, n_left);
        if (crcs) crcs[index % 2] ^= qd_crc_share(qd_crc_of(bytes + done, n), n_left - n);
        QD_TRY(way == QD_WRITE ? qd_access_write(access, &pieces[index], at, n, bytes + done)
                               : read_back(access, &pieces[index], at, n, bytes + done));
    }
    return QD_OK;
}

qd_status qd_side_transfer(qd_access *access, const qd_side *s, qd_region batch, qd_direction way) {
    for (size_t i = 0; i < qd_streamed_parts(s->codec); i++) {
        const qd_part_layout *part = &s->codec->parts[i];
        qd_region region = qd_part_region(part, batch);
        if (way == QD_WRITE && part->is_common && batch.row + batch.col > 0) continue;
        bool is_contiguous = region.n_cols == part->extent.n_cols;
        uint64_t run_bytes = qd_dtype_bytes(part->dtype, is_contiguous ? qd_area(region) : region.n_cols);
        for (uint64_t run = 0; run < (is_contiguous ? 1 : region.n_rows); run++) {
            uint64_t offset =
                qd_dtype_bytes(part->dtype, (region.row + run) * part->extent.n_cols + region.col);
            char *bytes = s->batch[i] + run * run_bytes;
            const qd_array *array = &s->tensor->parts[i];
            uint32_t *crc = i == 0 ? s->crc : NULL;
            QD_TRY(way == QD_READ ? qd_access_read(access, array, offset, run_bytes, bytes, crc)
                                  : move_output(access, way, array, offset, run_bytes, bytes, crc));
        }
    }
    return QD_OK;
}

/* A tile is as wide as its batch or lies in one row, so its bytes are consecutive. */
void qd_side_locate(qd_side *s, qd_region batch, qd_region tile) {
    for (size_t i = 0; i < qd_streamed_parts(s->codec); i++) {
        const qd_part_layout *part = &s->codec->parts[i];
        qd_region outer = qd_part_region(part, batch), inner = qd_part_region(part, tile);
        s->tile[i] = s->batch[i] + qd_dtype_bytes(part->dtype, (inner.row - outer.row) * outer.n_cols +
                                                                   inner.col - outer.col);
    }
}

void qd_side_sum_tile(qd_side *s, qd_region tile) {
    for (size_t i = 0; i < qd_streamed_parts(s->codec); i++)
        if (!s->codec->parts[i].is_common || !s->has_summed)
            qd_checksum_add(&s->checksums[i], s->tile[i], qd_part_bytes(&s->codec->parts[i], tile));
    s->has_summed = true;
}

uint64_t qd_side_checksum(const qd_side *s) {
    uint64_t sum = s->loaded ? s->loaded->checksum : 0;
    for (size_t i = 0; i < qd_streamed_parts(s->codec); i++) sum += qd_checksum_value(&s->checksums[i]);
    return sum;
}

/* The first slice alone writes a common part. */
uint32_t qd_side_written_checksum(const qd_side *s, qd_region slice) {
    uint64_t sum = 0;
    for (size_t i = 0; i < qd_streamed_parts(s->codec); i++)
        if (!s->codec->parts[i].is_common || slice.row + slice.col == 0)
            sum += qd_checksum_value(&s->checksums[i]);
    return (uint32_t)sum;
}

qd_tile_values qd_side_decode(const qd_side *s, qd_region tile, void *into, qd_dtype dtype) {
    if (qd_side_is_raw(s)) return (qd_tile_values){.bytes = s->tile[0], .dtype = s->tensor->dtype};
    if (s->loaded)
        qd_loaded_decode(s->loaded, tile, into, dtype);
    else
        s->codec->scheme->decode(s->codec, tile, (const void *const *)s->tile, into, dtype);
    return (qd_tile_values){.bytes = into, .dtype = dtype};
}
