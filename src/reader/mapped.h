/* An archive's index and its mapped bytes. Only `n_users` and `is_verified` change once it is open. */
#ifndef QD_MAPPED_H
#define QD_MAPPED_H

#include "interface.h"
#include "names.h"

#include <stdatomic.h>

struct qdist_archive {
    qd_model model;
    qd_names names;
    const char **scheme_texts; /* one for each tensor */
    const char *bytes;
    uint64_t size_bytes;
    QD_LIST(const qd_side_file *) user_files;
    atomic_bool *is_verified; /* for each slice of each tensor; NULL without QDIST_VERIFY */
    atomic_size_t n_users;    /* its opener and its readers */
};

static inline const char *qd_mapped_part(const qdist_archive *archive, const qd_tensor *tensor, size_t part) {
    return archive->bytes + tensor->parts[part].offset_bytes;
}

/* The tensor's first element of `is_verified`, or NULL. */
atomic_bool *qd_verified_slices(const qdist_archive *archive, const qd_tensor *tensor);

#endif
