#include "statistics.h"

#include "arithmetic.h"
#include "checksum.h"

enum { PIECE_BYTES = 1 << 18 };

/* Writes the bytes, or reads the file's if they are NULL. An offset of 0 stands for none. */
static qd_status transfer(qd_statistics_file *file, uint64_t offset_bytes, uint64_t n_bytes,
                          const void *bytes) {
    qd_array array = {.dtype = QD_U8, .store = file->store, .offset_bytes = offset_bytes};
    if (offset_bytes == 0) return QD_OK;
    if (bytes) QD_TRY(qd_access_write(*file->access, &array, 0, n_bytes, bytes));
    for (uint64_t done = 0, n; done < n_bytes; done += n) {
        char room[PIECE_BYTES];
        n = qd_min(n_bytes - done, sizeof room);
        if (!bytes) QD_TRY(qd_access_read_back(*file->access, &array, done, n, room));
        const char *piece = bytes ? (const char *)bytes + done : room;
        file->checksum += qd_scramble(qd_checksum_of(piece, n) + offset_bytes + done);
    }
    return QD_OK;
}

qd_block_place qd_place_block(const qd_site *site, uint64_t set, qd_hessian_block block) {
    uint64_t n_cols = qd_set_cols(site);
    return (qd_block_place){.block = block,
                            .order_offset = site->order_offset + (set * n_cols + block.col) * sizeof(int32_t),
                            .factor_offset =
                                site->factor_offset +
                                (set * qd_hessian_values(n_cols) + block.offset) * sizeof(uint16_t)};
}

static qd_status transfer_sums(qd_statistics_file *file, const qd_site *site, const float *sums,
                               const float *count) {
    for (size_t i = 0; i < QD_MAX_READERS; i++) {
        QD_TRY(transfer(file, site->sums_offsets[i], site->n_cols * sizeof *sums, sums));
        QD_TRY(transfer(file, site->count_offsets[i], sizeof *count, count));
    }
    return QD_OK;
}

static qd_status transfer_block(qd_statistics_file *file, qd_block_place place, const int32_t *order,
                                const uint16_t *factor) {
    uint64_t n = place.block.n_cols;
    QD_TRY(transfer(file, place.order_offset, n * sizeof *order, order));
    return transfer(file, place.factor_offset, qd_triangle_offset(n, n) * sizeof *factor, factor);
}

qd_status qd_write_sums(qd_statistics_file *file, const qd_site *site, const float *sums, float count) {
    return transfer_sums(file, site, sums, &count);
}

qd_status qd_write_block(qd_statistics_file *file, qd_block_place place, const int32_t *order,
                         const uint16_t *factor) {
    return transfer_block(file, place, order, factor);
}

qd_status qd_write_sensitivity(qd_statistics_file *file, uint64_t offset_bytes, float value) {
    return transfer(file, offset_bytes, sizeof value, &value);
}

qd_status qd_reread_site(qd_statistics_file *file, const qd_site *site) {
    for (uint64_t set = 0; site->factor_offset && set < site->n_sets; set++)
        for (qd_hessian_block block = {0}; qd_next_hessian_block(qd_set_cols(site), &block);)
            QD_TRY(transfer_block(file, qd_place_block(site, set, block), NULL, NULL));
    return transfer_sums(file, site, NULL, NULL);
}
