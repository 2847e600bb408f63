/* What torch.save writes for objects that hold no tensor. */
#ifndef QD_TORCH_OBJECTS_H
#define QD_TORCH_OBJECTS_H

#include "pickle.h"

/* Appends the whole file. */
qd_status qd_torch_save_objects(qd_py *root, qd_text *file);

#endif
