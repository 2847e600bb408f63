/* llama.cpp's importance matrix: for each weight, how strongly each of its inputs is driven. */
#ifndef QD_IMATRIX_H
#define QD_IMATRIX_H

#include "recipe.h"

/* Gives the model's tensors their importance, which stays in the file. The recipe is for --rename. */
qd_status qd_read_imatrix(qd_model *model, const char *path, const qd_recipe *recipe);

/* For a dry run: gives the identified model what a calibration would, without the values. */
qd_status qd_expect_imatrix(qd_model *model);

#endif
