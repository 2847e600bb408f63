/* qdist_probe is qdist, linked with wrappers that measure it and that stand in for a cluster. It is never
 * installed. Each rank writes what it saw to PROBE_FOLDER/RANK.json.
 *
 *   PROBE_SLICE_SECONDS   a slice of 2^21 values takes at least this long; the rest of the time is slept
 *   PROBE_SLOW_RANK       on this rank, four times as long
 *   PROBE_HOLLOW          after a rank's first slices no data moves, and the output takes no space
 *   PROBE_NO_JOURNAL      nothing is journaled, and nothing is synced before the commit */
#ifndef QD_PROBE_H
#define QD_PROBE_H

#include <stdio.h>

/* Called when MPI has started. */
void probe_start(void);

/* Prints members of a JSON object, each with a comma after it. */
void probe_print_work(FILE *out);

#endif
