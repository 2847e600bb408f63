/* Rank 0's record of one pass over a plan's tasks: what is left to do, and the results of what is done.
 * Slices are numbered through all tasks, in order. Local. */
#ifndef QD_PASS_H
#define QD_PASS_H

#include "journal.h"
#include "output.h"
#include "plan.h"

/* Starts as zeros, but for the first four fields. */
typedef struct {
    qd_plan *plan;
    uint64_t number;          /* in the journal */
    qd_journal *journal;      /* NULL if there is none */
    qd_output *output;        /* that is worth keeping once the journal has a mark */
    qd_slice_result *results; /* if the pass writes and has a journal, only of the tasks yet to be entered */
    bool *was_done;           /* by an earlier run, or marked by this one */
    bool *is_damaged;         /* in the output, since then */
    uint64_t n_slices, n_earlier, n_marked, n_damaged;
    size_t n_entered_tasks;
    uint64_t n_entered, n_released; /* slices of those; and bytes of their results */
    uint32_t *crc_differences;      /* for each task that is first in its group; and last, for the pools */
    bool source_differs;            /* from what an earlier run read */
} qd_pass;

/* Takes in what the journal says of it. Close it after a failure too. */
qd_status qd_pass_open(qd_pass *pass);
void qd_pass_close(qd_pass *pass);

/* Where a run of consecutive slices lies. */
typedef struct {
    uint64_t first, n_slices, n_elements;
    size_t task; /* the first slice's */
} qd_stretch;

/* Once their output is synced. */
qd_status qd_pass_mark(qd_pass *pass, const qd_stretch *stretches, size_t n_stretches, bool syncs);

/* Fails unless the source's slices, read again, are what an earlier run read. Notes those whose output
 * is not what that run wrote. */
qd_status qd_pass_recheck(qd_pass *pass, qd_stretch stretch, const qd_slice_result *read);

/* Once all are rechecked, makes the damaged ones work to do. */
void qd_pass_forget_damaged(qd_pass *pass);

/* Whether the journal still has a mark for a damaged slice that has not been done again. */
bool qd_pass_has_damage(const qd_pass *pass);

/* Walks the slices that are to be done, or else those to be rechecked, in runs. */
typedef struct {
    const qd_pass *pass;
    bool rechecks;
    size_t task;
    uint64_t slice, index; /* within the task, and within the pass */
    uint64_t n_elements_left;
} qd_cursor;

typedef struct {
    qd_stretch stretch;
    size_t n_spans;
    qd_span spans[QD_MAX_RUN_SLICES];
} qd_slice_run;

/* Work leaves out shared tasks. */
qd_cursor qd_cursor_start(const qd_pass *pass, bool rechecks);

/* Raises a run's length so that it ends with a tensor or with a stripe of the output, if it can within
 * `n_most` elements. Ranks that write into one stripe take its lock from each other. */
uint64_t qd_cursor_reach_stripe(const qd_cursor *cursor, uint64_t n_wanted, uint64_t n_most);

/* About as many elements as are wanted, or none at the end. A fit is a run of its own. */
void qd_cursor_cut(qd_cursor *cursor, uint64_t n_wanted, qd_slice_run *run);

#endif
