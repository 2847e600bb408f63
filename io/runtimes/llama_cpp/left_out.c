/* A GGUF file holds one language model. Towers go into a file of their own, which qdist does not write, and
 * prediction layers only speed up decoding. */
#include "architecture.h"

#include "guess.h"
#include "names.h"

qd_status qd_llm_leave_out(const qd_llm *llm, qd_model *model) {
    const qd_settings *settings = &llm->settings;
    const char *const *globs = settings->family->left_out;
    uint64_t n_layers = qd_count_of(settings, QD_N_LAYERS);
    bool is_wrapper = qd_is_wrapper(settings->config);
    qd_mention towers = {0}, predictors = {0}, others = {0};
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (t->identity.is_known) continue;
        qd_identity guess = qd_guess_identity(t->name, t->n_dims);
        bool is_in_tower = is_wrapper && guess.is_in_side_network && !guess.is_in_prediction_layer;
        bool predicts = guess.is_in_prediction_layer ||
                        (guess.has_layer && guess.layer >= n_layers &&
                         guess.layer - n_layers < qd_count_of(settings, QD_N_PREDICTION_LAYERS));
        t->is_spare = is_in_tower || predicts || (globs && qd_matches_any(t->name, globs));
        if (t->is_spare) qd_mention_add(is_in_tower ? &towers : predicts ? &predictors : &others, t->name);
    }
    QD_TRY(qd_mention_note(&towers, model,
                           "GGUF takes only the language model, so it reads text alone; left out"));
    QD_TRY(qd_mention_note(&predictors, model, "left out, since only speculative decoding uses them"));
    return qd_mention_note(&others, model, "left out, since llama.cpp does not use them");
}
