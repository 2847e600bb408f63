/* Alphas: fixed multipliers for the activations that enter each matrix, from the decoder's --dump-quantmult.
 */
#ifndef QD_ALPHAS_H
#define QD_ALPHAS_H

#include "model.h"

/* Adds a tensor NAME_QuantMultA for each that the log describes, in place of any that the model has. */
qd_status qd_add_alphas(qd_model *model, const char *log_path);

#endif
