/* Megatron's prediction (MTP) layers, on the way to Hugging Face's names. Messages give the cause. */
#ifndef QD_MEGATRON_PREDICTIONS_H
#define QD_MEGATRON_PREDICTIONS_H

#include "settings.h"

/* Before lifting: numbers them after the model's other layers, and adds them to those of the settings. Those
 * for which the config has no place are dropped. Afterwards QD_N_PREDICTION_LAYERS counts the rest. */
qd_status qd_number_predictions(qd_settings *settings, qd_model *model);

/* After lowering: Megatron's share the model's embedding and head, and Hugging Face's have copies, unless the
 * weights of `like` show that this model does without. `like` may be NULL. */
qd_status qd_complete_predictions(const qd_settings *settings, qd_model *model, const qd_model *like);

#endif
