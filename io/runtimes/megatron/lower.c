/* The family's tables do most of it. Prediction layers pass through them as layers after the last, and are
 * named apart afterwards. Hugging Face's files may also repeat a table that Megatron holds once, and may give
 * several types to what Megatron holds in one tensor. */
#include "megatron_lower.h"

#include "access.h"
#include "arithmetic.h"
#include "file.h"
#include "guess.h"
#include "hf_config.h"
#include "json_text.h"
#include "megatron.h"
#include "megatron_names.h"
#include "names.h"
#include "prequantized.h"
#include "settings_dialects.h"
#include "stop.h"
#include "tensor_parallel.h"
#include "tensors.h"
#include "tie.h"
#include "translate.h"
#include "wrappers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const size_t PIECE_BYTES = 1 << 20;

typedef struct {
    qd_model *model;
    json_object *config;
    qd_settings settings; /* whose layers include the prediction layers that the model has */
    uint64_t n_layers;    /* without those */
} lowerer;

static qd_status refuse_family(const json_object *config) {
    const json_object *inner =
        qd_is_wrapper(config) ? qd_json_get(config, "text_config", json_type_object) : config;
    const char *type = qd_json_get_string(inner, "model_type"), *comma = "";
    qd_set_message("its model_type is '%s', and qdist has Megatron's form only of", type ? type : "");
    for (const qd_family *const *family = qd_families; *family; family++) {
        if (!(*family)->megatron) continue;
        qd_set_message("%s%s %s", qd_message(), comma, (*family)->model_type);
        comma = ",";
    }
    return qd_fail("%s; --to dcp keeps its own names", qd_message());
}

static qd_status read_config(lowerer *l) {
    QD_TRY(qd_load_json_file(l->model, QD_HF_CONFIG, &l->config));
    if (!l->config)
        return qd_fail("it has no " QD_HF_CONFIG
                       ", and Megatron needs the model's settings; give the Hugging "
                       "Face folder, or name one with --like");
    const qd_family *family = qd_family_of(l->config);
    if (!family || !family->megatron) return refuse_family(l->config);
    QD_TRY_IN(qd_read_settings(&l->settings, family, l->config), QD_HF_CONFIG);
    if (qd_count_of(&l->settings, QD_N_HEADS) % qd_count_of(&l->settings, QD_N_KEY_HEADS) != 0)
        return qd_fail(QD_HF_CONFIG ": num_key_value_heads does not divide num_attention_heads; mend it");
    l->n_layers = qd_count_of(&l->settings, QD_N_LAYERS);
    return QD_OK;
}

/* The rest of the name if the tensor is in one of the config's prediction layers, and otherwise NULL. */
static const char *in_prediction_layer(const lowerer *l, const qd_tensor *tensor, qd_identity *place) {
    *place = (qd_identity){0};
    size_t length = qd_match_pattern(QD_HF_LAYER, tensor->name, place);
    bool is_in = length && place->layer >= l->n_layers && place->layer < QD_MAX_LAYERS &&
                 place->layer - l->n_layers < qd_count_of(&l->settings, QD_N_PREDICTION_LAYERS);
    return is_in ? tensor->name + length : NULL;
}

/* transformers saves a model without them, whatever its config says. */
static void count_prediction_layers(lowerer *l) {
    double *n_layers = &l->settings.values[QD_N_LAYERS];
    for (size_t i = 0; i < l->model->tensors.count; i++) {
        qd_identity place;
        if (in_prediction_layer(l, &l->model->tensors.items[i], &place) && place.layer >= *n_layers)
            *n_layers = place.layer + 1;
    }
}

static size_t find_weight(const lowerer *l, qd_role role) {
    return qd_find_weight(l->settings.family, l->model, role);
}

static qd_status settle_head(const lowerer *l) {
    size_t head = find_weight(l, QD_ROLE_HEAD);
    bool is_tied = qd_has(&l->settings, QD_IS_TIED);
    if (head == QD_NO_TENSOR && !is_tied)
        return qd_fail("it has no lm_head.weight, and " QD_HF_CONFIG
                       " does not set tie_word_embeddings; give the whole language model");
    if (head == QD_NO_TENSOR || !is_tied || find_weight(l, QD_ROLE_EMBEDDING) != QD_NO_TENSOR) return QD_OK;
    /* safetensors' own save_model keeps the head's name. */
    return qd_respell(l->model, &l->model->tensors.items[head], "%s",
                      qd_name_of_weight(l->settings.family, QD_ROLE_EMBEDDING).text);
}

static qd_status widen(qd_arena *arena, const qd_tensor *tensor, qd_tensor *wide) {
    QD_TRY(qd_tensor_map(arena, tensor, (qd_map){.scale = 1}, wide));
    wide->dtype = QD_F32;
    wide->scheme = &qd_spec_none;
    return QD_OK;
}

static qd_status compare_bytes(const qd_array *a, const qd_array *b, char *pieces, bool *is_equal) {
    qd_access *access = NULL;
    qd_status status = qd_access_open(&access, 4 * PIECE_BYTES, false, true);
    *is_equal = true;
    for (uint64_t at = 0, end = qd_array_bytes(a); status == QD_OK && *is_equal && at < end;
         at += PIECE_BYTES) {
        uint64_t n_bytes = qd_min(PIECE_BYTES, end - at);
        status = qd_check_stop();
        if (status == QD_OK) status = qd_access_read(access, a, at, n_bytes, pieces, NULL);
        if (status == QD_OK) status = qd_access_read(access, b, at, n_bytes, pieces + PIECE_BYTES, NULL);
        *is_equal = status == QD_OK && memcmp(pieces, pieces + PIECE_BYTES, n_bytes) == 0;
    }
    qd_access_close(access);
    return status;
}

/* Every row counts, since training may have touched only those of a few new tokens. */
static qd_status is_copy_of(qd_arena *arena, qd_tensor table, qd_tensor copy, bool *is_copy) {
    *is_copy = copy.n_dims == 2 && memcmp(copy.shape, table.shape, 2 * sizeof *copy.shape) == 0;
    if (!*is_copy || qd_compare_copies(&table, &copy) == QD_COPIES_EQUAL) return QD_OK;
    if (!qd_is_none(table.scheme) || !qd_is_none(copy.scheme) || table.parts->dtype != copy.parts->dtype) {
        QD_TRY(widen(arena, &table, &table));
        QD_TRY(widen(arena, &copy, &copy));
    }
    char *pieces = malloc(2 * PIECE_BYTES);
    QD_NEED(pieces);
    qd_status status = compare_bytes(table.parts, copy.parts, pieces, is_copy);
    free(pieces);
    return status;
}

/* The table that Megatron takes in this tensor's place, or QD_NO_TENSOR. */
static size_t find_shared_table(const lowerer *l, const qd_tensor *tensor) {
    bool is_tied = qd_has(&l->settings, QD_IS_TIED);
    if (tensor->identity.is_known)
        return is_tied && tensor->identity.role == QD_ROLE_HEAD ? find_weight(l, QD_ROLE_EMBEDDING)
                                                                : QD_NO_TENSOR;
    qd_identity place;
    const char *rest = in_prediction_layer(l, tensor, &place);
    if (rest && strcmp(rest, "shared_head.head.weight") == 0)
        return find_weight(l, is_tied ? QD_ROLE_EMBEDDING : QD_ROLE_HEAD);
    return rest && strcmp(rest, "embed_tokens.weight") == 0 ? find_weight(l, QD_ROLE_EMBEDDING)
                                                            : QD_NO_TENSOR;
}

static qd_status drop_spare_tensors(const lowerer *l) {
    qd_model *model = l->model;
    bool *is_dropped, is_wrapper = qd_is_wrapper(l->config);
    QD_NEW(&model->arena, is_dropped, model->tensors.count);
    qd_mention towers = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_tensor *tensor = &model->tensors.items[i];
        size_t table = find_shared_table(l, tensor);
        if (table != QD_NO_TENSOR) {
            tensor->identity.is_known = false;
            QD_TRY_IN(is_copy_of(&model->arena, model->tensors.items[table], *tensor, &is_dropped[i]),
                      "tensor '%s'", tensor->name);
        } else if (!tensor->identity.is_known) {
            qd_identity guess = qd_guess_identity(tensor->name, tensor->n_dims);
            bool is_in_tower = is_wrapper && guess.is_in_side_network;
            is_dropped[i] = is_in_tower || guess.is_recomputed || guess.is_static_scale;
            if (is_in_tower) qd_mention_add(&towers, tensor->name);
        }
    }
    QD_TRY(qd_model_drop(model, is_dropped));
    return qd_mention_note(&towers, model, "Megatron takes only the language model; left out");
}

/* A cast that an archive keeps would otherwise decide the type. */
static qd_dtype written_dtype(const qd_tensor *tensor) {
    bool is_cast = tensor->n_parts == 1 && qd_dtype_is_wide_float(tensor->parts->dtype);
    return is_cast && !tensor->has_joined_scales && !qd_is_computed(tensor) ? tensor->parts->dtype
                                                                            : tensor->dtype;
}

/* Where fused roles, layers or experts have several types, F32 holds them all. */
static qd_status unify_types(const lowerer *l) {
    qd_model *model = l->model;
    unsigned dtypes[QD_N_ROLES][2] = {0}; /* a bit for each, by the first role of a row and by parameter */
    _Static_assert(QD_N_DTYPES <= 32, "a bit for each dtype");
    for (int pass = 0; pass < 2; pass++) {
        for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
            const qd_tensor_row *row = t->identity.is_known
                                           ? qd_row_for(l->settings.family->megatron, NULL, t->identity.role)
                                           : NULL;
            if (!row) continue;
            if (!qd_dtype_is_wide_float(t->dtype))
                return qd_fail(
                    "tensor '%s': it is %s without scales that qdist can apply, and Megatron trains "
                    "floats; give the model as it was before quantizing",
                    t->name, qd_dtype_name(t->dtype));
            unsigned *seen = &dtypes[row->role][t->identity.parameter == QD_PARAMETER_BIAS];
            *seen |= 1U << written_dtype(t);
            if (pass == 0 || (*seen & (*seen - 1)) == 0) continue;
            qd_tensor wide;
            QD_TRY_IN(widen(&model->arena, t, &wide), "tensor '%s'", t->name);
            QD_TRY(qd_model_substitute(model, t, wide));
        }
    }
    return QD_OK;
}

static qd_status respell_own(const lowerer *l, qd_tensor *tensor, uint64_t *n_found) {
    qd_identity place;
    const char *rest = in_prediction_layer(l, tensor, &place);
    uint64_t hidden = qd_count_of(&l->settings, QD_HIDDEN);
    for (const qd_prediction_name *own = qd_prediction_names; rest && own->hf; own++) {
        if (strcmp(rest, own->hf) != 0 || tensor->n_dims != (own->n_inputs ? 2 : 1) ||
            tensor->shape[0] != hidden || (own->n_inputs && tensor->shape[1] != own->n_inputs * hidden))
            continue;
        ++*n_found;
        tensor->identity = (qd_identity){.role = own->n_inputs ? QD_ROLE_UNKNOWN : QD_ROLE_SOME_NORM,
                                         .parameter = QD_PARAMETER_WEIGHT,
                                         .is_known = true};
        return qd_respell(l->model, tensor, "mtp.layers.%" PRIu64 ".%s", place.layer - l->n_layers,
                          own->megatron);
    }
    return QD_OK;
}

static qd_status name_prediction_layers(const lowerer *l) {
    qd_model *model = l->model;
    uint64_t n_found = 0, n_wanted = 0;
    for (const qd_prediction_name *own = qd_prediction_names; own->hf; own++)
        n_wanted += qd_count_of(&l->settings, QD_N_LAYERS) - l->n_layers;
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        qd_identity place = {0};
        size_t length = t->identity.is_known ? qd_match_pattern(QD_MEGATRON_LAYER, t->name, &place) : 0;
        if (length && place.layer >= l->n_layers)
            QD_TRY(qd_respell(model, t, "mtp.layers.%" PRIu64 ".%s%s", place.layer - l->n_layers,
                              qd_megatron_predicting_layers[0], t->name + length));
        else if (!t->identity.is_known)
            QD_TRY(respell_own(l, t, &n_found));
    }
    if (n_found == n_wanted) return QD_OK;
    return qd_fail(
        "a prediction layer's enorm, hnorm, eh_proj or shared_head.norm is missing or has the wrong "
        "shape; give the whole model");
}

/* Every name is stored. */
static void untie(qd_model *model) {
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (t->tied_to != QD_UNTIED) model->n_elements += qd_tensor_elements(t);
        t->tied_to = QD_UNTIED;
    }
}

static qd_status write_text_config(const lowerer *l, json_object *config, qd_text *text) {
    const qd_family *family = l->settings.family;
    json_object *inner = qd_json_get(config, "text_config", json_type_object);
    if (inner) QD_TRY(qd_add_members(config, inner, QD_WORDS("text_config")));
    for (const char *const *key = QD_WORDS("text_config", "vision_config", "audio_config", "auto_map"); *key;
         key++)
        json_object_object_del(config, *key);
    QD_TRY(qd_put_setting(config, "model_type", "\"%s\"", family->model_type));
    QD_TRY(qd_put_setting(config, "architectures", "[\"%s\"]", family->model_class));
    QD_TRY(
        qd_put_setting(config, "tie_word_embeddings", qd_has(&l->settings, QD_IS_TIED) ? "true" : "false"));
    qd_json_add_file(text, config);
    qd_model *model = l->model;
    size_t index = (size_t)(qd_model_find_file(model, QD_HF_CONFIG) - model->files.items);
    QD_TRY(qd_add_side_text(model, QD_HF_CONFIG, text));
    model->files.items[index] = model->files.items[--model->files.count];
    return QD_OK;
}

/* The towers stay behind, so the config for the way back is that of the language model. */
static qd_status unwrap_config(const lowerer *l) {
    if (!qd_is_wrapper(l->config)) return QD_OK;
    json_object *config;
    QD_TRY(qd_load_json_file(l->model, QD_HF_CONFIG, &config));
    qd_text text = {0};
    qd_status status = write_text_config(l, config, &text);
    qd_text_free(&text);
    json_object_put(config);
    return status;
}

static qd_status lower(lowerer *l) {
    qd_model *model = l->model;
    QD_TRY(read_config(l));
    QD_TRY(qd_refuse_packed_tensors(model));
    count_prediction_layers(l);
    const qd_settings *settings = &l->settings;
    const qd_family *family = settings->family;
    qd_status status = settle_head(l);
    if (status == QD_OK) status = qd_lift(settings, family->hf, model);
    if (status != QD_OK) QD_TRY(qd_refuse_wrappers(model));
    QD_TRY(status);
    QD_TRY(drop_spare_tensors(l));
    untie(model);
    QD_TRY(qd_add_zero_biases(settings, model));
    QD_TRY(unify_types(l));
    QD_TRY(qd_lower(settings, family->megatron, model));
    QD_TRY(qd_take_aliases(family->megatron, model));
    QD_TRY(name_prediction_layers(l));
    return unwrap_config(l);
}

qd_status qd_megatron_lower_whole(qd_model *model) {
    lowerer l = {.model = model};
    qd_status status = lower(&l);
    json_object_put(l.config);
    return status;
}

bool qd_megatron_can_lower(const qd_model *model) {
    json_object *config = NULL;
    unsigned long n_failures = qd_count_system_failures();
    const qd_family *family =
        qd_load_json_file(model, QD_HF_CONFIG, &config) == QD_OK ? qd_family_of(config) : NULL;
    json_object_put(config);
    /* A failed read must not pass for another kind of model. Lowering reads it again. */
    if (qd_count_system_failures() != n_failures) return true;
    for (size_t i = 0; family && family->megatron && i < model->tensors.count; i++)
        if (qd_parse_name(family->hf, model->tensors.items[i].name).has_layer) return true;
    return false;
}

qd_status qd_megatron_check_choices(const qd_proposal *proposal) {
    for (size_t i = 0; i < proposal->source->tensors.count; i++) {
        const qd_tensor *tensor = &proposal->source->tensors.items[i];
        if (proposal->choices[i].is_kept == tensor->identity.is_known) continue;
        if (tensor->identity.is_known)
            return qd_fail_usage("tensor '%s': Megatron needs it; change --include or --exclude",
                                 tensor->former_name ? tensor->former_name : tensor->name);
        if (tensor->identity.role == QD_ROLE_HEAD && !tensor->identity.has_layer)
            return qd_fail(
                "tensor '%s': it differs from the embedding, which Megatron would take in its place; "
                "set tie_word_embeddings to false in " QD_HF_CONFIG ", or --exclude it",
                tensor->name);
        return qd_fail("tensor '%s': Megatron has no place for it in a model of this " QD_HF_CONFIG
                       "; if the model works without it, --exclude it",
                       tensor->name);
    }
    return QD_OK;
}
