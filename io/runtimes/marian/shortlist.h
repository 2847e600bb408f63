/* Marian's binary shortlist: for each source word, the target words that a lexical table makes likeliest.
 *
 *     0   u64: magic, checksum of the whole u64s from 16 on, first, best, number of offsets, number of ids
 *     48  u64 offsets, counted in ids: source word s owns those from offset s up to offset s + 1
 *         u32 target ids, rising for each source word */
#ifndef QD_SHORTLIST_H
#define QD_SHORTLIST_H

#include "model.h"

typedef struct {
    const char *table, *source_vocabulary, *target_vocabulary, *output;
    uint64_t first, best;
    double threshold; /* Marian compares it with the target's id */
    bool is_dry_run;
} qd_shortlist_request;

typedef struct {
    qd_model inputs; /* has the notes. The caller frees it, after a failure too. */
    uint64_t n_pairs_read, n_pairs_kept, n_bytes;
} qd_shortlist_outcome;

/* Local. Replaces the output once the new one is complete. */
qd_status qd_write_shortlist(const qd_shortlist_request *request, qd_shortlist_outcome *outcome);

#endif
