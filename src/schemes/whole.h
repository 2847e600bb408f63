/* Decoding a whole scheme into any columns and any float type. */
#ifndef QD_WHOLE_H
#define QD_WHOLE_H

#include "model.h"
#include "scheme.h"

typedef struct {
    const qd_codec *codec;
    const void *state;
    void *scratch;
    float *room; /* for `n_room_rows` rows of the view */
    uint64_t n_room_rows;
} qd_whole_decoder;

/* Writes `n_cols` values of each row, from column `col` on. */
void qd_decode_whole(qd_whole_decoder with, qd_row_list rows, uint64_t col, uint64_t n_cols, void *values,
                     qd_dtype dtype);

/* What a whole codec needs to stay in memory while it is decoded, and how many rows of that are for decoding
 * into. 0 bytes for any other, and for an open one. */
uint64_t qd_loaded_bytes(const qd_codec *codec);
uint64_t qd_loaded_rows(const qd_codec *codec);

/* A tensor of a whole scheme, in one rank's memory. It starts as zeros. */
typedef struct {
    qd_codec codec;
    char *name, *path; /* of the tensor and file that it was read from; NULL if it was made here */
    void *memory, *parts[QD_MAX_PARTS], *state, *scratch;
    float *rows;
    uint64_t checksum; /* of the parts, as every slice records it */
} qd_loaded;

/* Replaces what it held with parts of zeros. */
qd_status qd_loaded_allocate(qd_loaded *loaded, const qd_codec *codec);

/* Once the parts are filled in. */
qd_status qd_loaded_prepare(qd_loaded *loaded);

/* Likewise for parts that were read. */
qd_status qd_loaded_prepare_read(qd_loaded *loaded, const qd_store *store, const char *name);

/* `store` is NULL for any file. Parts that were made here stand for any tensor. */
bool qd_loaded_holds(const qd_loaded *loaded, const qd_store *store, const char *name);

void qd_loaded_decode(const qd_loaded *loaded, qd_region region, void *values, qd_dtype dtype);

void qd_loaded_free(qd_loaded *loaded);

#endif
