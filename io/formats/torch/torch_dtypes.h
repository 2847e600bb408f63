/* The classes of torch's storages. torch.h declares what other formats need of its dtypes. */
#ifndef QD_TORCH_DTYPES_H
#define QD_TORCH_DTYPES_H

#include "dtype.h"
#include "status.h"

typedef struct {
    const char *dtype_name;
    unsigned n_bytes;
    unsigned n_number_bytes; /* what byte order applies to: half of a complex element */
} qd_torch_element;

/* From a global such as "torch.FloatStorage". It knows those of dtypes that qdist does not read, too. */
qd_status qd_torch_storage_element(const char *global, qd_torch_element *element);

/* "FloatStorage", or NULL for a dtype that needs an untyped storage. */
const char *qd_torch_storage_class(qd_dtype dtype);

#endif
