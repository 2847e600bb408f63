/* What the public functions share: their statuses, and structs whose size the caller states. */
#ifndef QD_INTERFACE_H
#define QD_INTERFACE_H

#include "qdist.h"
#include "status.h"

#define qd_refuse(status, ...) (qd_set_message(__VA_ARGS__), (status))

/* Returns from a public function if a call, public or not, failed. */
#define QD_PASS(call)                                                                                        \
    do {                                                                                                     \
        qdist_status pass_status = (qdist_status)(call);                                                     \
        if (pass_status != QDIST_OK) return pass_status;                                                     \
    } while (0)

#define QD_REQUIRE(pointer)                                                                                  \
    do {                                                                                                     \
        if (!(pointer)) return qd_refuse(QDIST_INVALID, "%s: `%s` is NULL", __func__, #pointer);             \
    } while (0)

/* Copies the caller's struct into ours, which is left as zeros where theirs is shorter or NULL. */
qd_status qd_take_struct(void *ours, size_t n_bytes, const void *theirs);

/* Copies ours into the caller's, which keeps its `struct_bytes`. */
qd_status qd_give_struct(const void *ours, size_t n_bytes, void *theirs);

qd_status qd_check_flags(uint64_t flags, uint64_t known);

#endif
