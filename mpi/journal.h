/* What a job has finished, kept in its staging folder so that a later run can go on from there. Rank 0
 * only. */
#ifndef QD_JOURNAL_H
#define QD_JOURNAL_H

#include "slice.h"

/* Consecutive slices of a pass, whose output has been synced. */
typedef struct {
    uint64_t pass; /* 0 for the one that writes; trials count from 1 */
    uint64_t first, n_slices;
    uint64_t task; /* the first slice's */
    const qd_slice_result *results;
    const qd_finding *finding; /* of a fit, or NULL */
} qd_mark;

/* Starts as zeros. */
typedef struct {
    const char *path; /* NULL unless it is open */
    int fd;
    qd_text earlier, pending;
    uint64_t size_bytes;
    uint64_t layout;  /* a fingerprint of the output's files, once they have been laid out and synced; or 0 */
    size_t layout_at; /* in `earlier`: marks of pass 0 before this are of files that are gone */
    bool has_marks;
    uint64_t pause;                   /* the stamp that ended the journal when it was opened, or 0 */
    bool is_trusted;                  /* nothing has changed since then, so the marks need no recheck */
    bool was_idle;                    /* the run that paused had added no marks */
    bool is_rechecked, has_new_marks; /* by this run */
} qd_journal;

/* Reads what there is, or starts anew. A journal with marks of another job is left as it is, and fails with
 * *is_foreign set. */
qd_status qd_journal_open(qd_journal *journal, const char *path, uint64_t fingerprint, bool *is_foreign);
void qd_journal_close(qd_journal *journal);

/* The next mark that an earlier run left for this pass. *at starts at 0. */
bool qd_journal_next(const qd_journal *journal, uint64_t pass, size_t *at, qd_mark *mark);

/* Voids the marks of pass 0, and syncs. */
qd_status qd_journal_set_layout(qd_journal *journal, uint64_t layout);

/* Ends the journal of a run that was stopped, with a stamp of its command, input and output. That makes a
 * recheck count as progress, but not twice in a row: some file systems never show the same stamp again. */
qd_status qd_journal_pause(qd_journal *journal, uint64_t stamp);

void qd_journal_add(qd_journal *journal, qd_mark mark);

/* Writes what was added. That outlives the process; with `syncs`, the host too. */
qd_status qd_journal_flush(qd_journal *journal, bool syncs);

#endif
