/* A Hugging Face checkpoint stores a head that is tied to its embedding under only one of the two names, and
 * leaves the other to config.json. */
#ifndef QD_TIED_HEAD_H
#define QD_TIED_HEAD_H

#include "mapped.h"

/* The stored tensor that the config ties this absent name to, or NULL. Fails if the config is damaged. */
qdist_status qd_find_tied_tensor(const qdist_archive *archive, const char *name, const qd_tensor **tensor);

/* Whether transformers ties a model of this type whose config does not say. */
bool qd_ties_by_default(const char *model_type);

#endif
