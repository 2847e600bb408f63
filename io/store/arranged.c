/* Some runtimes flip a code's bits, pad rows to whole words, or pack the nibbles of several rows into each
 * word. A range in C order is cut into runs whose stored bytes are contiguous and fit one buffer: as many
 * whole bands as there are, or else a part of one row. Each run is moved in one call, and rearranged in that
 * buffer. */
#include "arranged.h"

#include "arithmetic.h"

#include <string.h>

enum { WORD_BYTES = sizeof(uint32_t) };

/* A band is the rows whose bytes mingle in the file. */
typedef struct {
    qd_arrangement how;
    uint64_t n_rows, row_bytes;
    uint64_t band_rows, band_bytes; /* in the file */
    uint64_t stride;                /* from a row's byte to its next */
} shape;

/* Whole bands, or else some bytes of one row, and the bytes of the file that hold them. */
typedef struct {
    qd_region bytes;
    uint64_t first, n_stored;
    bool has_whole_bands;
} run;

static shape shape_of(const qd_array *array) {
    qd_arrangement how = array->arrangement;
    shape s = {.how = how,
               .n_rows = array->shape[0],
               .row_bytes = qd_array_bytes(array) / array->shape[0],
               .band_rows = how.packs_rows ? QD_PACKED_ROWS : 1,
               .stride = how.packs_rows ? WORD_BYTES : 1};
    s.band_bytes = qd_arranged_bytes(array) / qd_ceil_div(s.n_rows, s.band_rows);
    return s;
}

static uint64_t place_of(const shape *s, uint64_t row, uint64_t col) {
    return row / s->band_rows * s->band_bytes + col * s->stride;
}

static run next_run(const shape *s, uint64_t offset_bytes, uint64_t n_bytes) {
    uint64_t row = offset_bytes / s->row_bytes, col = offset_bytes % s->row_bytes,
             n_rows = n_bytes / s->row_bytes;
    uint64_t n_bands = row + n_rows == s->n_rows ? qd_ceil_div(n_rows, s->band_rows) : n_rows / s->band_rows;
    n_bands = qd_min(n_bands, QD_ARRANGING_BYTES / s->band_bytes);
    if (col == 0 && row % s->band_rows == 0 && n_bands > 0)
        return (run){
            .bytes = {.row = row, .n_rows = qd_min(n_rows, n_bands * s->band_rows), .n_cols = s->row_bytes},
            .first = place_of(s, row, 0),
            .n_stored = n_bands * s->band_bytes,
            .has_whole_bands = true};
    uint64_t n_cols = qd_min(qd_min(n_bytes, s->row_bytes - col), QD_ARRANGING_BYTES / s->stride);
    return (run){.bytes = {.row = row, .col = col, .n_rows = 1, .n_cols = n_cols},
                 .first = place_of(s, row, col),
                 .n_stored = n_cols * s->stride};
}

qd_status qd_arranged_read(qd_mover read, void *context, const qd_array *array, uint64_t offset_bytes,
                           uint64_t n_bytes, void *bytes) {
    shape s = shape_of(array);
    uint8_t stored[QD_ARRANGING_BYTES + WORD_BYTES], *to = bytes;
    for (uint64_t done = 0; done < n_bytes;) {
        run r = next_run(&s, offset_bytes + done, n_bytes - done);
        /* What holds the bytes may be read only in whole words. */
        uint64_t n_before = s.how.pads_rows ? r.first % WORD_BYTES : 0;
        uint64_t n_read = s.how.pads_rows ? qd_round_up(n_before + r.n_stored, WORD_BYTES) : r.n_stored;
        QD_TRY(read(context, array, r.first - n_before, n_read, stored));
        for (uint64_t row = r.bytes.row; row < r.bytes.row + r.bytes.n_rows; row++, done += r.bytes.n_cols) {
            const uint8_t *from = stored + n_before + (place_of(&s, row, r.bytes.col) - r.first);
            for (uint64_t i = 0; s.how.packs_rows && i < r.bytes.n_cols; i++)
                to[done + i] = from[i * WORD_BYTES + row % QD_PACKED_ROWS / 2] >> row % 2 * 4 & 15;
            if (s.how.packs_rows) continue;
            for (uint64_t i = 0; i < r.bytes.n_cols; i++) to[done + i] = from[i] ^ s.how.flipped_bits;
        }
    }
    return QD_OK;
}

qd_status qd_arranged_write(qd_mover write, void *context, const qd_array *array, uint64_t offset_bytes,
                            uint64_t n_bytes, const void *bytes) {
    shape s = shape_of(array);
    uint8_t stored[QD_ARRANGING_BYTES];
    const uint8_t *from = bytes;
    for (uint64_t done = 0; done < n_bytes;) {
        run r = next_run(&s, offset_bytes + done, n_bytes - done);
        if (s.how.packs_rows && !r.has_whole_bands)
            return qd_fail("%s: packed rows were not written together", array->store->label);
        memset(stored, 0, r.n_stored);
        for (uint64_t row = r.bytes.row; row < r.bytes.row + r.bytes.n_rows; row++, done += r.bytes.n_cols) {
            uint8_t *to = stored + (place_of(&s, row, r.bytes.col) - r.first);
            for (uint64_t i = 0; s.how.packs_rows && i < r.bytes.n_cols; i++)
                to[i * WORD_BYTES + row % QD_PACKED_ROWS / 2] |= (uint8_t)(from[done + i] << row % 2 * 4);
            if (s.how.packs_rows) continue;
            for (uint64_t i = 0; i < r.bytes.n_cols; i++) to[i] = from[done + i] ^ s.how.flipped_bits;
        }
        QD_TRY(write(context, array, r.first, r.n_stored, stored));
    }
    return QD_OK;
}
