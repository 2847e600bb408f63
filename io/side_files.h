/* The files that travel with a folder's weights. */
#ifndef QD_SIDE_FILES_H
#define QD_SIDE_FILES_H

#include "model.h"

/* Adds each file under `folder` that is neither one of the model's stores nor another copy of its weights,
 * and notes those that it leaves out. */
qd_status qd_add_folder_side_files(qd_model *model, const char *folder);

#endif
