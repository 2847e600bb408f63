#include "spare.h"

#include "guess.h"

qd_spare_kind qd_spare_kind_of(const qd_settings *settings, const qd_tensor *tensor) {
    const char *const *globs = settings->family->left_out;
    uint64_t n_layers = qd_count_of(settings, QD_N_LAYERS);
    qd_identity guess = qd_guess_identity(tensor->name, tensor->n_dims);
    if (guess.is_in_prediction_layer) return QD_IN_PREDICTION_LAYER;
    if (guess.is_in_side_network && qd_is_wrapper(settings->config)) return QD_IN_TOWER;
    if (guess.has_layer && guess.layer >= n_layers &&
        guess.layer - n_layers < qd_count_of(settings, QD_N_PREDICTION_LAYERS))
        return QD_IN_PREDICTION_LAYER;
    return globs && qd_matches_any(tensor->name, globs) ? QD_UNUSED : QD_NOT_SPARE;
}
