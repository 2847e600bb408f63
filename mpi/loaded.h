/* A tensor of a whole scheme, in one rank's memory and ready to decode. */
#ifndef QD_LOADED_H
#define QD_LOADED_H

#include "access.h"
#include "scheme.h"

/* Starts as zeros. */
typedef struct {
    qd_codec codec;
    char *name; /* of the tensor that it was read from; NULL if it was made here */
    void *memory, *parts[QD_MAX_PARTS], *state, *scratch;
    float *rows;
    uint64_t checksum; /* of the parts, as every slice records it */
} qd_loaded;

/* Replaces what it held with parts of zeros. */
qd_status qd_loaded_allocate(qd_loaded *loaded, const qd_codec *codec);

/* Once the parts are filled in. */
qd_status qd_loaded_prepare(qd_loaded *loaded);

/* Allocates, reads and prepares, unless it holds this tensor already or one that was made here. */
qd_status qd_loaded_read(qd_loaded *loaded, qd_access *access, const qd_tensor *tensor, const qd_codec *codec,
                         bool is_output);

/* A sink may have made narrow factors F32, and left out their scales. So the checksum is of what was written.
 */
qd_status qd_loaded_write(const qd_loaded *loaded, qd_access *access, const qd_tensor *tensor,
                          uint32_t *written);

/* The same checksum, of what the output holds now. */
qd_status qd_loaded_sum_output(qd_access *access, const qd_tensor *tensor, uint32_t *written);

void qd_loaded_decode(const qd_loaded *loaded, qd_region region, void *values, qd_dtype dtype);

void qd_loaded_free(qd_loaded *loaded);

#endif
