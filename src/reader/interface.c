#include "interface.h"

#include "arithmetic.h"

#include <inttypes.h>
#include <string.h>

_Static_assert((int)QDIST_FAILED == (int)QD_FAILED && (int)QDIST_INVALID == (int)QD_USAGE,
               "QD_PASS casts one status to the other");

enum { MAX_STRUCT_BYTES = 4096 };

const char *qdist_version(void) {
    return QDIST_VERSION;
}

const char *qdist_message(void) {
    return qd_message();
}

static qd_status read_size(const void *theirs, size_t *n_bytes) {
    memcpy(n_bytes, theirs, sizeof *n_bytes);
    if (*n_bytes >= sizeof *n_bytes && *n_bytes <= MAX_STRUCT_BYTES) return QD_OK;
    return qd_fail_usage("`struct_bytes` is %zu; set it to the size of its struct", *n_bytes);
}

qd_status qd_take_struct(void *ours, size_t n_bytes, const void *theirs) {
    memset(ours, 0, n_bytes);
    if (!theirs) return QD_OK;
    size_t n_their_bytes;
    QD_TRY(read_size(theirs, &n_their_bytes));
    for (size_t i = n_bytes; i < n_their_bytes; i++)
        if (((const char *)theirs)[i])
            return qd_fail_usage("libqdist " QDIST_VERSION
                                 " does not know the field at byte %zu of a struct; "
                                 "leave it zero or use a newer library",
                                 i);
    memcpy(ours, theirs, qd_min(n_bytes, n_their_bytes));
    return QD_OK;
}

qd_status qd_give_struct(const void *ours, size_t n_bytes, void *theirs) {
    size_t n_their_bytes;
    QD_TRY(read_size(theirs, &n_their_bytes));
    memset(theirs, 0, n_their_bytes);
    memcpy(theirs, ours, qd_min(n_bytes, n_their_bytes));
    memcpy(theirs, &n_their_bytes, sizeof n_their_bytes);
    return QD_OK;
}

qd_status qd_check_flags(uint64_t flags, uint64_t known) {
    if (!(flags & ~known)) return QD_OK;
    return qd_fail_usage("libqdist " QDIST_VERSION " does not know the flags 0x%" PRIx64
                         "; drop them or use a newer library",
                         flags & ~known);
}
