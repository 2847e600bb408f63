#include "biases.h"

bool qd_is_absent_bias(const qd_settings *settings, const char *name) {
    bool is_known = false;
    for (qd_match match = {.dialect = settings->family->hf, .name = name}; qd_next_match(&match);) {
        qd_identity identity = match.identity;
        if (identity.layer >= qd_count_of(settings, QD_N_LAYERS)) continue;
        qd_settings own = identity.has_layer ? qd_settings_of_layer(settings, identity.layer) : *settings;
        const qd_weight *weight = qd_weight_for(&own, identity.role);
        if (weight && qd_has(&own, weight->bias)) return false;
        is_known |= weight != NULL;
    }
    return is_known;
}
