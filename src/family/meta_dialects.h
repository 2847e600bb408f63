/* The names of Meta's reference code, which Mistral and torchtitan have taken over and added to. */
#ifndef QD_META_DIALECTS_H
#define QD_META_DIALECTS_H

#include "family.h"

/* Enough to recognise a model by, whatever its family. */
extern const qd_dialect qd_meta_names;

/* NULL if the family has none. */
const qd_dialect *qd_meta_dialect_of(const qd_family *family);

/* Gives gpt-oss's experts names in which a weight and its bias have a common stem, as rows need. */
qd_status qd_respell_meta_name(qd_arena *arena, const char **name);

#endif
