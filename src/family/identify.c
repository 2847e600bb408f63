#include "identify.h"

#include "family.h"
#include "guess.h"

qd_identity qd_identity_of(const qd_tensor *tensor) {
    qd_identity known = tensor->identity, identity = qd_guess_identity(tensor->name, tensor->n_dims);
    if (!known.is_known) return identity;
    identity.is_known = true;
    if (known.role < QD_OWN_ROLE) {
        identity.role = known.role;
        identity.parameter = known.parameter;
    }
    identity.has_layer = known.has_layer;
    identity.layer = known.layer;
    identity.has_expert = known.has_expert;
    identity.expert = known.expert;
    return identity;
}

static bool has_known_tensor(const qd_model *model) {
    for (size_t i = 0; i < model->tensors.count; i++)
        if (model->tensors.items[i].identity.is_known) return true;
    return false;
}

void qd_identify_tensors(const struct json_object *config, qd_model *model) {
    if (config && !has_known_tensor(model)) qd_identify_by_family(config, model);
    for (size_t i = 0; i < model->tensors.count; i++)
        model->tensors.items[i].identity = qd_identity_of(&model->tensors.items[i]);
    qd_guess_conv1d(model);
}

void qd_identify_renamed(qd_model *model) {
    for (size_t i = 0; i < model->tensors.count; i++) model->tensors.items[i].identity.is_known = false;
    qd_identify_tensors(NULL, model);
}
