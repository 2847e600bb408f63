/* Whether config.json ties the head to the embedding. Most leave it to their family's default. One that
 * cannot be read ties nothing. */
#ifndef QD_TIE_H
#define QD_TIE_H

#include "family.h"
#include "model.h"

qd_status qd_ties_head(const qd_model *model, bool *is_tied);

/* Also gives the config's family, or NULL. */
qd_status qd_read_tie(const qd_model *model, const qd_family **family, bool *is_tied);

#endif
