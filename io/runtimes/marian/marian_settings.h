/* The settings that a Marian model carries among its tensors. */
#ifndef QD_MARIAN_SETTINGS_H
#define QD_MARIAN_SETTINGS_H

#include "model.h"

/* Whether both models have a setting other than the version that differs. The message then says which. */
qd_status qd_compare_marian_settings(const qd_model *first, const qd_model *other, bool *do_differ);

#endif
