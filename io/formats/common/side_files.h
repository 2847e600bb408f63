/* The files that travel with a checkpoint's weights. */
#ifndef QD_SIDE_FILES_H
#define QD_SIDE_FILES_H

#include "format.h"

/* Adds the files under the model's folder that are not its stores already, and notes those that no output
 * takes. What only a lossless archive takes is not opened, but named in `spare_files`. */
qd_status qd_add_folder_side_files(qd_model *model, const char *folder);

/* Adds those too, with all that their folders hold. */
qd_status qd_add_spare_files(qd_model *model);

#endif
