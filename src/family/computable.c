/* The models for which no formula says what transformers computes. */
#include "formula.h"

#include <string.h>

#define WAY_OUT "convert this model without calibration"

qd_status qd_refuse_setting(const char *what) {
    return qd_fail("qdist does not compute a model with %s; " WAY_OUT, what);
}

static bool has_recurrent_layer(const qd_settings *settings) {
    for (uint32_t i = 0; i < qd_count_of(settings, QD_N_LAYERS); i++)
        if (qd_settings_of_layer(settings, i).values[QD_IS_RECURRENT] != 0) return true;
    return false;
}

qd_status qd_check_predicts_tokens(const qd_settings *settings) {
    const qd_family *family = settings->family;
    if (family->has_encoder)
        return qd_fail("a %s model has an encoder, and qdist computes only decoders; " WAY_OUT,
                       family->model_type);
    if (qd_own_code_of(settings))
        return qd_fail("auto_map names the model's own code, %s, and qdist would compute a plain %s; remove "
                       "auto_map if that is the same, or " WAY_OUT,
                       qd_own_code_of(settings), family->model_type);
    if (qd_has_usual_class(settings)) return QD_OK;
    return qd_fail("architectures names %s, and qdist computes only the logits of a %s; name that class if "
                   "the model has its head, or " WAY_OUT,
                   qd_class_of(settings), family->model_class);
}

static bool follows(const qd_decoder *decoder, const char *key) {
    for (const qd_setting_row *row = decoder->settings; row && row->key; row++)
        if (strcmp(row->key, key) == 0) return true;
    return decoder->follows && qd_matches_any(key, decoder->follows);
}

static qd_status check_demand(void *context, const qd_json_member *demand) {
    const qd_settings *settings = context;
    if (follows(settings->family->decoder, demand->key) || qd_meets_demand(settings->config, demand))
        return QD_OK;
    return qd_fail("qdist computes %s only with %s %.*s; " WAY_OUT, settings->family->model_type, demand->key,
                   (int)demand->length, demand->text);
}

static qd_status check_demands(const qd_settings *settings, const char *demands) {
    return demands ? qd_json_each_member(demands, strlen(demands), check_demand, (void *)settings) : QD_OK;
}

qd_status qd_check_computable(const qd_settings *settings) {
    const qd_family *family = settings->family;
    QD_TRY(qd_check_predicts_tokens(settings));
    if (!family->decoder)
        return qd_fail("%s %s, which qdist does not compute; use llama.cpp's llama-imatrix and "
                       "llama-perplexity on a GGUF of it",
                       has_recurrent_layer(settings) ? "it has the recurrent layers of" : "its family is",
                       family->model_type);
    QD_TRY(check_demands(settings, family->demands));
    QD_TRY(check_demands(settings, QD_JSON({"is_causal" : true})));
    QD_TRY(qd_read_flag(settings->config, "use_sliding_window", &(bool){false}));
    if (qd_find_unknown_layer_type(settings))
        return qd_fail("layer_types has '%s', which qdist does not know for %s; " WAY_OUT,
                       qd_find_unknown_layer_type(settings), family->model_type);
    if (qd_has_layer_overrides(settings)) return qd_refuse_setting("this per_layer_config");
    return qd_has_stray_rotary_factor(settings) ? qd_refuse_setting("this partial_rotary_factor") : QD_OK;
}
