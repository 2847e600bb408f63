/* Gives tensors their identities: from their family's table where there is one, and from guess.c otherwise.
 */
#ifndef QD_IDENTIFY_H
#define QD_IDENTIFY_H

#include "model.h"

struct json_object;

/* `config` is the model's parsed config.json, or NULL. Identities that are known already stay. */
void qd_identify_tensors(const struct json_object *config, qd_model *model);

/* Names that the user made up are no family's, so this forgets what was known. */
void qd_identify_renamed(qd_model *model);

/* For one tensor of a model that may not have been through those: what is known of it, and a guess at the
 * rest. */
qd_identity qd_identity_of(const qd_tensor *tensor);

#endif
