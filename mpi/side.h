/* One side of a task, its source or its target: the bytes of the batch at hand, their checksums and their
 * values. Local. */
#ifndef QD_SIDE_H
#define QD_SIDE_H

#include "access.h"
#include "checksum.h"
#include "loaded.h"

typedef struct {
    qd_checksum checksums[QD_MAX_PARTS];
    const qd_tensor *tensor;
    const qd_codec *codec;
    const qd_loaded *loaded; /* in place of batches and tiles, for a whole scheme */
    char *batch[QD_MAX_PARTS];
    void *tile[QD_MAX_PARTS];
    void *decoded;   /* room for a tile */
    uint32_t *crc;   /* of the first part, if one is wanted; see qd_slice_result */
    bool has_summed; /* a tile of this slice */
} qd_side;

typedef struct {
    const void *bytes;
    qd_dtype dtype;
} qd_tile_values;

static inline bool qd_side_is_raw(const qd_side *s) {
    return s->codec->scheme == &qd_scheme_none;
}

typedef enum { QD_READ, QD_WRITE, QD_READ_BACK } qd_direction;

/* Moves every streamed part of a batch between the storage and `batch`, and adds to the CRC. */
qd_status qd_side_transfer(qd_access *access, const qd_side *s, qd_region batch, qd_direction way);

/* Points `tile` into `batch`. */
void qd_side_locate(qd_side *s, qd_region batch, qd_region tile);

/* Adds the located tile to the checksums of the slice. */
void qd_side_sum_tile(qd_side *s, qd_region tile);

/* Of the slice so far: all its parts, or only those that it writes. */
uint64_t qd_side_checksum(const qd_side *s);
uint32_t qd_side_written_checksum(const qd_side *s, qd_region slice);

/* The located tile's values. A raw side's stay where they are, in their own dtype. */
qd_tile_values qd_side_decode(const qd_side *s, qd_region tile, void *into, qd_dtype dtype);

#endif
