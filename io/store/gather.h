/* Reading consecutive elements of an array that is made of boxes. */
#ifndef QD_GATHER_H
#define QD_GATHER_H

#include "reader.h"
#include "strided.h"

typedef struct {
    qd_reader *reader;
    char *staging; /* QD_STAGING_BYTES */
    uint32_t *crc; /* if set, the shares of the boxes' CRCs are XORed into it; see qd_array_covers_its_crcs */
} qd_gatherer;

qd_status qd_gather(const qd_gatherer *gatherer, const qd_array *array, uint64_t first, uint64_t n_elements,
                    void *elements);

#endif
