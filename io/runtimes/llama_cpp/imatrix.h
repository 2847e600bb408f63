/* llama.cpp's importance matrix: for each weight, how strongly each of its inputs is driven. */
#ifndef QD_IMATRIX_H
#define QD_IMATRIX_H

#include "model.h"

/* Gives the model's tensors their importance, which stays in the file. */
qd_status qd_read_imatrix(qd_model *model, const char *path);

#endif
