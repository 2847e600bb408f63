/* Decodes one tensor from its mapped parts, whatever its scheme. Rows here are the user's: indices of the
 * first axis, each a run of the view's elements. */
#ifndef QD_DECODER_H
#define QD_DECODER_H

#include "mapped.h"
#include "whole.h"

/* Does not change once it is open. */
typedef struct {
    const qd_tensor *tensor;
    qd_codec codec;
    qd_dtype dtype; /* that it gives */
    uint64_t n_rows, row_values;
    const void *parts[QD_MAX_PARTS];
    uint64_t row_stride_bytes[QD_MAX_PARTS]; /* roughly; only for prefetching */
    atomic_bool *is_verified;                /* for each slice, or NULL if none needs checking */
    void *state;                             /* of a whole scheme */
} qd_decoder;

/* Messages here give the cause alone. Close it after a failure too. */
qd_status qd_decoder_open(qd_decoder *decoder, const qdist_archive *archive, const qdist_tensor_info *info,
                          qd_dtype dtype);
void qd_decoder_close(qd_decoder *decoder);

/* What one thread needs to decode; 0 for a streamed scheme. It starts as zeros, aligned to 64 bytes. */
uint64_t qd_decoder_scratch_bytes(const qd_decoder *decoder);

/* The rows exist, hold values, and start on bytes. Fails only on a wrong checksum. */
qd_status qd_decoder_read(const qd_decoder *decoder, qd_row_list rows, void *values, void *scratch);

/* How many rows of `row_values` to decode at once into a buffer: enough that a scheme can share work among
 * them, and few enough to stay in the CPU's caches. */
uint64_t qd_batch_rows(uint64_t row_values);

#endif
