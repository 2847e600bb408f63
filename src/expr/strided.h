/* Copying strided elements out of something that is best read in long runs. */
#ifndef QD_STRIDED_H
#define QD_STRIDED_H

#include "scatter.h"
#include "status.h"

#include <stdbool.h>

enum { QD_STAGING_BYTES = 1 << 18 };

typedef struct {
    qd_status (*read)(const void *context, uint64_t first, uint64_t n_elements, char *into);
    const void *context;
    uint64_t width; /* of an element, in bytes */
    char *staging;  /* QD_STAGING_BYTES */
    bool is_exact;  /* it reads no element that it does not copy */
} qd_strided_source;

/* Reorders the axes, of which none has a count below 2. */
qd_status qd_strided_copy(const qd_strided_source *source, qd_axis *axes, size_t n_axes, uint64_t first,
                          char *into);

#endif
