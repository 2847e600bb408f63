/* Naming the tensor in the message of a failed read or write. */
#ifndef QD_AT_TENSOR_H
#define QD_AT_TENSOR_H

#include "status.h"

/* A stop stays a stop, since a failure would cost the job its finished work. A slow read may end in one. */
static inline qd_status qd_at_tensor(qd_status status, const char *name) {
    if (status == QD_OK || status == QD_STOPPED) return status;
    return qd_fail("%s (at tensor '%s')", qd_message(), name);
}

#endif
