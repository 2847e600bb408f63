/* The files that travel with a checkpoint's weights. */
#ifndef QD_SIDE_FILES_H
#define QD_SIDE_FILES_H

#include "format.h"

/* Adds the files under the model's folder that are not its stores already, and notes those that no output
 * takes. What only a lossless archive takes is not opened, but named in `spare_files`. */
qd_status qd_add_folder_side_files(qd_model *model, const char *folder);

/* Likewise, but passes over the entries of the folder itself that `is_own` takes for the format's. */
qd_status qd_add_side_files_beside(qd_model *model, const char *folder,
                                   bool (*is_own)(const char *path, const char *name));

/* Adds those too, with all that their folders hold. */
qd_status qd_add_spare_files(qd_model *model);

#endif
