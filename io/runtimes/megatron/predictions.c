#include "predictions.h"

#include "arithmetic.h"
#include "megatron.h"
#include "megatron_names.h"
#include "names.h"

#include <inttypes.h>
#include <string.h>

#define NO_PLACE "tensor '%s': a prediction layer of this config.json has no place for it"
#define WAY_OUT "; to leave those layers out, give --like a config.json whose num_nextn_predict_layers is 0"

static bool has_own_shape(const qd_settings *settings, const qd_tensor *tensor, unsigned n_inputs) {
    uint64_t hidden = qd_count_of(settings, QD_HIDDEN);
    return tensor->n_dims == (n_inputs ? 2 : 1) && tensor->shape[0] == hidden &&
           (!n_inputs || tensor->shape[1] == n_inputs * hidden);
}

/* Sets a bit for each of the layer's own tensors. */
static qd_status respell(const qd_settings *settings, qd_model *model, qd_tensor *tensor, const char *rest,
                         uint64_t layer, unsigned *found) {
    for (const char *const *inner = qd_megatron_predicting_layers; *inner; inner++)
        if (qd_starts_with(rest, *inner))
            return qd_respell(model, tensor, "decoder.layers.%" PRIu64 ".%s", layer, rest + strlen(*inner));
    for (const qd_prediction_name *own = qd_prediction_names; own->hf; own++) {
        if (strcmp(rest, own->megatron) != 0 || !has_own_shape(settings, tensor, own->n_inputs)) continue;
        *found |= 1U << (own - qd_prediction_names);
        tensor->identity = (qd_identity){.role = own->n_inputs ? QD_ROLE_UNKNOWN : QD_ROLE_SOME_NORM};
        return qd_respell(model, tensor, "model.layers.%" PRIu64 ".%s", layer, own->hf);
    }
    return qd_fail(NO_PLACE WAY_OUT, tensor->name);
}

static qd_status check_own_tensors(const unsigned *found, uint64_t n_layers) {
    for (uint64_t i = 0; i < n_layers; i++)
        for (const qd_prediction_name *own = qd_prediction_names; own->hf; own++)
            if (!(found[i] >> (own - qd_prediction_names) & 1))
                return qd_fail("it lacks the tensor 'mtp.layers.%" PRIu64 ".%s'" WAY_OUT, i, own->megatron);
    return QD_OK;
}

qd_status qd_number_predictions(qd_settings *settings, qd_model *model) {
    uint64_t n_layers = qd_count_of(settings, QD_N_LAYERS), n_held = 0;
    uint64_t n_wanted = qd_min(qd_count_of(settings, QD_N_PREDICTION_LAYERS), QD_MAX_LAYERS);
    bool *is_dropped;
    unsigned *found;
    QD_NEW(&model->arena, is_dropped, model->tensors.count);
    QD_NEW(&model->arena, found, n_wanted + 1);
    qd_mention dropped = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_tensor *tensor = &model->tensors.items[i];
        qd_identity place = {0};
        if (qd_match_pattern(QD_MEGATRON_LAYER, tensor->name, &place) && place.layer >= n_layers)
            return qd_fail("tensor '%s': config.json has only %" PRIu64
                           " layers; use the config of the model that was trained",
                           tensor->name, n_layers);
        size_t length = qd_match_pattern("mtp.layers.{L}.", tensor->name, &place);
        if (length == 0 && qd_starts_with(tensor->name, "mtp.")) return qd_fail(NO_PLACE, tensor->name);
        is_dropped[i] = length && place.layer >= n_wanted;
        if (is_dropped[i]) qd_mention_add(&dropped, tensor->name);
        if (length == 0 || is_dropped[i]) continue;
        n_held = qd_max(n_held, place.layer + 1);
        QD_TRY(respell(settings, model, tensor, tensor->name + length, n_layers + place.layer,
                       &found[place.layer]));
    }
    QD_TRY(check_own_tensors(found, n_held ? n_wanted : 0));
    settings->values[QD_N_LAYERS] += (double)n_held;
    settings->values[QD_N_PREDICTION_LAYERS] = (double)n_held;
    QD_TRY(qd_model_drop(model, is_dropped));
    return qd_mention_note(&dropped, model, "left out, since config.json has no such prediction layer");
}

static bool wants_copy(const qd_model *like, const char *name) {
    for (size_t i = 0; like && i < like->tensors.count; i++)
        if (strcmp(like->tensors.items[i].name, name) == 0) return true;
    return !like || like->tensors.count == 0;
}

static qd_status add_copy(qd_model *model, const qd_model *like, uint64_t layer, const char *rest,
                          size_t owner) {
    qd_tensor copy = model->tensors.items[owner];
    QD_NEED(copy.name = qd_arena_format(&model->arena, "model.layers.%" PRIu64 ".%s.weight", layer, rest));
    copy.former_name = NULL;
    copy.identity = (qd_identity){0};
    copy.tied_to = copy.tied_to == QD_UNTIED ? owner : copy.tied_to;
    if (wants_copy(like, copy.name)) QD_APPEND(model->tensors, copy);
    return QD_OK;
}

qd_status qd_complete_predictions(const qd_settings *settings, qd_model *model, const qd_model *like) {
    uint64_t end = qd_count_of(settings, QD_N_LAYERS),
             first = end - qd_count_of(settings, QD_N_PREDICTION_LAYERS);
    size_t embedding = 0, head = SIZE_MAX;
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_tensor *tensor = &model->tensors.items[i];
        qd_identity place = {0};
        if (qd_match_pattern(QD_MEGATRON_LAYER, tensor->name, &place) && place.layer >= first)
            return qd_fail(NO_PLACE WAY_OUT, tensor->former_name ? tensor->former_name : tensor->name);
        if (!tensor->identity.is_known) continue;
        if (tensor->identity.role == QD_ROLE_EMBEDDING) embedding = i;
        if (tensor->identity.role == QD_ROLE_HEAD) head = i;
    }
    for (uint64_t layer = first; layer < end; layer++) {
        QD_TRY(add_copy(model, like, layer, "embed_tokens", embedding));
        QD_TRY(add_copy(model, like, layer, "shared_head.head", head == SIZE_MAX ? embedding : head));
    }
    return QD_OK;
}
