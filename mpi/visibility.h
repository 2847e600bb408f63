/* Whether the paths of a job lead to the same files on every host. */
#ifndef QD_VISIBILITY_H
#define QD_VISIBILITY_H

#include "job.h"

/* Collective. The work folder must be the very one that rank 0 has. The input may be a copy, which is then
 * compared by samples. A failure names the host. */
qd_status qd_check_same_files(const qd_job *job);

/* Local. `mode` is that of access(). */
qd_status qd_check_visible(const char *path, const char *label, int mode);

#endif
