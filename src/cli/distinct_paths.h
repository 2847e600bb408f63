/* An output refuses to replace the model that it is made from. This guards a command's other files. */
#ifndef QD_DISTINCT_PATHS_H
#define QD_DISTINCT_PATHS_H

#include "command.h"

/* Collective. Fails if the output, which may be NULL, or an option's is an option's input or another output.
 */
qd_status qd_check_distinct_paths(const qd_arguments *arguments, const qd_world *world, const char *output);

#endif
