/* xxHash picks its vector code by the flags that the including level is compiled with. */
#define XXH_INLINE_ALL
#include <xxhash.h>

_Static_assert(sizeof(XXH3_state_t) <= sizeof(qd_checksum), "qd_checksum is too small for this xxHash");
_Static_assert(_Alignof(XXH3_state_t) <= _Alignof(qd_checksum), "qd_checksum is too loosely aligned");

static void checksum_start(qd_checksum *checksum) {
    XXH3_64bits_reset((XXH3_state_t *)checksum);
}

static void checksum_add(qd_checksum *checksum, const void *bytes, size_t n_bytes) {
    XXH3_64bits_update((XXH3_state_t *)checksum, bytes, n_bytes);
}

static uint64_t checksum_value(const qd_checksum *checksum) {
    return XXH3_64bits_digest((const XXH3_state_t *)checksum);
}

static uint64_t checksum_of(const void *bytes, size_t n_bytes) {
    return XXH3_64bits(bytes, n_bytes);
}
