/* --report: a job's findings as JSON, alone or inside the page that draws them. The first two functions are
 * collective, and do nothing if `path` is NULL. */
#ifndef QD_REPORT_FILE_H
#define QD_REPORT_FILE_H

#include "job.h"

/* Before the job: fails if the report could not be written, or would replace anything but a report. */
qd_status qd_check_report(const qd_world *world, const char *path);

/* Only rank 0 has the model, or NULL if there is nothing to report, and the command's own JSON members. */
qd_status qd_write_report(const qd_job *job, const char *path, const qd_model *model, const qd_text *members);

/* Local, for `evaluate`. The first opens the output without beginning it, and the second fills and commits
 * it. */
qd_status qd_open_report(const char *path, qd_privacy privacy, bool keeps_work, qd_output **output);
qd_status qd_write_evaluation(qd_output *output, qd_output_file *file, const qd_text *members);

#endif
