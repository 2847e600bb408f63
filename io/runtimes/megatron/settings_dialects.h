/* How each trainer spells Megatron Core's settings. Those that a model class adds have Megatron-Bridge's
 * names, and `_target_` names the class. */
#ifndef QD_SETTINGS_DIALECTS_H
#define QD_SETTINGS_DIALECTS_H

#include "json_text.h"
#include "megatron_settings.h"

#define QD_KEEP_NAMES "a .safetensors or .qd file keeps the weights under Megatron's names"

/* These two change the object in place. Spelling leaves out what the trainer would not heed. */
qd_status qd_adopt_settings(json_object *values, qd_megatron_trainer trainer);
qd_status qd_spell_settings(json_object *values, qd_megatron_trainer trainer);

/* Fills in what follows from `values`. */
void qd_summarize_settings(qd_megatron_settings *settings);

/* A function or class, which is saved as its name or as an object with `_target_`. "" for anything else. */
const char *qd_target_of(json_object *value);

/* Without its module, such as "Gemma2ModelProvider". */
const char *qd_class_of_settings(const json_object *values);

/* Gives the key this JSON, whether or not it has a value. */
QD_PRINTF(3) qd_status qd_put_setting(json_object *values, const char *key, const char *format, ...);

/* A new object with the same members. */
qd_status qd_copy_settings(json_object *values, json_object **copy);

#endif
