/* One FBTT module among a model's tensors. */
#ifndef QD_FBTT_MODULE_H
#define QD_FBTT_MODULE_H

#include "fbtt.h"
#include "names.h"

/* Those that it lacks are NULL. */
typedef struct {
    const qd_tensor *parts[QD_TT_N_ROLES];
    const qd_tensor *strides, *frequencies;
    const qd_tensor *optimizer_states[QD_TT_MAX_CORES + 1]; /* the last is the cache's */
    uint64_t n_tables;
    qd_tt_layout layout;
} qd_fbtt_module;

/* Finds the keys of a module, and checks them against each other and the sizes. */
qd_status qd_fbtt_find_module(const qd_names *names, const char *name, const qd_fbtt_sizes *sizes,
                              qd_fbtt_module *module);

#endif
