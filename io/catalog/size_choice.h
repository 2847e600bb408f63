/* --size and --bits: which type each tensor of a GGUF file gets. Rank 0 only. */
#ifndef QD_SIZE_CHOICE_H
#define QD_SIZE_CHOICE_H

#include "ends.h"
#include "privacy.h"

/* One of them is 0. */
typedef struct {
    uint64_t n_bytes; /* of the files */
    double bits;      /* of the tensors, for each weight */
} qd_budget;

enum { QD_N_SIZE_CANDIDATES = 2 };

typedef struct {
    qd_text types; /* as --types-from reads them */
    double cost;   /* an estimate of the KL divergence */
    bool is_underfilled;
} qd_size_candidate;

/* Starts as zeros. The first candidate is qdist's own. The second, unless it is the same or there is none, is
 * the largest standard mix that fits, with the rest of the budget spent in the same way. */
typedef struct {
    qd_size_candidate candidates[QD_N_SIZE_CANDIDATES];
    size_t n_candidates;
    const char *nearest_mix; /* or NULL */
    uint64_t importance_checksum;
    qd_privacy privacy; /* of the inputs */
} qd_size_choice;

/* The conversion's recipe has an imatrix, or awaits one, and no scheme. */
qd_status qd_choose_for_size(const qd_conversion *conversion, uint64_t memory_bytes, qd_budget budget,
                             qd_size_choice *choice);
void qd_size_choice_free(qd_size_choice *choice);

#endif
