#ifndef QD_PREFETCH_H
#define QD_PREFETCH_H

#include "arithmetic.h"

/* Asks for the cache lines of the first few bytes. The CPU follows a longer run by itself. */
static inline void qd_prefetch(const void *bytes, uint64_t n_bytes) {
    enum { LINE = 64, MAX_BYTES = 4 * LINE };
    n_bytes = qd_min(n_bytes, MAX_BYTES);
    for (uint64_t at = 0; at < n_bytes; at += LINE) __builtin_prefetch((const char *)bytes + at);
    __builtin_prefetch((const char *)bytes + n_bytes - (n_bytes > 0));
    /* GCC takes a function that only prefetches for one with no effect, and drops its calls. */
    __asm__ volatile("");
}

#endif
