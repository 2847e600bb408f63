/* Meta's and Mistral's own checkpoints. */
#ifndef QD_META_H
#define QD_META_H

#include "format.h"

#define QD_META_PARAMS "params.json"

extern const qd_format qd_format_meta;

struct json_object;

/* The object with the model's settings in a parsed params.json, which may be NULL. */
struct json_object *qd_meta_settings(struct json_object *params);

#endif
