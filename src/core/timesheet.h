/* What this process has spent its time on. For the main thread only. */
#ifndef QD_TIMESHEET_H
#define QD_TIMESHEET_H

/* Whatever is none of the others counts as metadata: opening, planning, laying out, dealing, committing. */
typedef enum { QD_METADATA, QD_READING, QD_ENCODING, QD_WRITING, QD_WAITING, QD_N_ACTIVITIES } qd_activity;

/* Returns the activity that it ends, for the caller to go back to. The first call starts the clock. */
qd_activity qd_turn_to(qd_activity activity);

void qd_read_timesheet(double seconds[QD_N_ACTIVITIES]);

#endif
