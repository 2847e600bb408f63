/* The rows that write a config's settings as entries are read backwards. What has no entry, such as whether
 * there are biases, comes from the tensors, and then from what the family demands. This is a guess until
 * recall_check.c has gone the way forwards again. */
#include "recall.h"

#include "entries.h"
#include "forms.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

typedef enum { UNTOLD, TOLD_BY_ABSENCE, TOLD } knowledge;

typedef struct {
    qd_settings settings;
    const qd_architecture *architecture;
    const json_object *entries;
    knowledge known[QD_N_SETTINGS];
} recollection;

static void tell(recollection *r, qd_setting_id id, double value) {
    r->settings.values[id] = value;
    r->known[id] = TOLD;
}

/* A list for the layers has 0 in those that lack the thing. */
static qd_status read_entry(void *context, const qd_setting_row *row) {
    recollection *r = context;
    json_object *value = json_object_object_get(r->entries, row->key);
    if (r->known[row->setting] == TOLD || row->setting == QD_ONE) return QD_OK;
    r->known[row->setting] = TOLD_BY_ABSENCE;
    for (size_t i = 0; i < qd_json_length(value); i++) {
        double number = json_object_get_double(json_object_array_get_idx(value, i));
        if (i < row->n_listed)
            tell(r, row->setting + (qd_setting_id)i, number);
        else if (!row->n_listed && number != 0 && r->known[row->setting] != TOLD)
            tell(r, row->setting, number);
    }
    if (value && !json_object_is_type(value, json_type_array))
        tell(r, row->setting, json_object_get_double(value));
    return QD_OK;
}

static bool is_in_config(const recollection *r, qd_setting_id id) {
    return id && qd_config_rows_for(r->settings.family->hf, id);
}

/* Without a tensor, this only notes which flags a tensor would turn on. */
static void learn(recollection *r, const qd_weight *weight, const qd_tensor *tensor, const qd_match *match) {
    bool is_bias = tensor && match->identity.parameter == QD_PARAMETER_BIAS;
    qd_setting_id flags[] = {weight->shape[0] ? weight->when : QD_NO_SETTING, weight->bias};
    for (size_t i = 0; i < 2; i++)
        if (flags[i] >= QD_FIRST_FLAG && is_in_config(r, flags[i]) && r->known[flags[i]] != TOLD) {
            r->known[flags[i]] = TOLD_BY_ABSENCE;
            r->settings.values[flags[i]] = false;
            if (tensor && (i == 0 || is_bias)) tell(r, flags[i], true);
        }
    if (!tensor || is_bias || match->row->shape[0] || qd_count_roles(match->row) > 1) return;
    for (size_t i = 0; i < QD_MAX_AXES && i + match->row->is_stacked < tensor->n_dims; i++)
        if (is_in_config(r, weight->shape[i]) && r->known[weight->shape[i]] != TOLD)
            tell(r, weight->shape[i], (double)tensor->shape[i + match->row->is_stacked]);
}

static void learn_from_tensor(recollection *r, const qd_tensor *tensor) {
    qd_match match = {.dialect = r->architecture->dialect, .name = tensor ? tensor->name : ""};
    if (tensor && (!qd_next_match(&match) || match.identity.layer >= r->settings.values[QD_N_LAYERS])) return;
    /* A name that exists only under one of the family's flags tells that flag. */
    qd_match other = match;
    if (tensor && match.row->when >= QD_OWN_FLAG && !qd_next_match(&other)) tell(r, match.row->when, true);
    if (match.identity.role == QD_ROLE_HEAD) tell(r, QD_IS_TIED, false);
    for (size_t i = 0; i <= QD_MAX_WEIGHT_LISTS; i++) {
        const qd_weight *weight =
            i < QD_MAX_WEIGHT_LISTS ? r->settings.family->weights[i] : qd_standard_weights;
        bool is_found = false;
        for (; weight && weight->role; weight++) {
            if (tensor && weight->role != match.identity.role) continue;
            learn(r, weight, tensor, &match);
            is_found = true;
        }
        if (tensor && is_found) return;
    }
}

static qd_status write_row(const recollection *r, const qd_setting_row *row) {
    double value = r->settings.values[row->setting];
    bool is_null = value == 0 && (row->setting >= QD_FIRST_REAL_SETTING || r->known[row->setting] != TOLD);
    if (row->setting >= QD_FIRST_FLAG)
        return qd_suggest(&r->settings, row->key, "%s", value ? "true" : "false");
    if (is_null || value == 0)
        return row->is_optional ? qd_suggest(&r->settings, row->key, is_null ? "null" : "0") : QD_OK;
    if (row->setting < QD_FIRST_REAL_SETTING) return qd_suggest(&r->settings, row->key, "%.0f", value);
    return qd_suggest(&r->settings, row->key, "%s", qd_float_figure(value).text);
}

static qd_status write_rows(const recollection *r) {
    const qd_family *family = r->settings.family;
    for (qd_setting_id id = 1; id < QD_N_SETTINGS; id++) {
        bool is_known = r->known[id] != UNTOLD || r->settings.values[id] != family->values[id];
        for (const qd_setting_row *row = qd_config_rows_for(family->hf, id); row && row->setting == id; row++)
            if (is_known && qd_holds(&r->settings, row->when)) QD_TRY(write_row(r, row));
    }
    return QD_OK;
}

static qd_status write_demand(void *settings, const qd_json_member *demand) {
    json_object *value =
        qd_json_length(demand->value) ? json_object_array_get_idx(demand->value, 0) : demand->value;
    return qd_suggest(settings, demand->key, "%s", json_object_to_json_string(value));
}

static const char *layer_type(const qd_settings *settings, const json_object *entries, uint32_t index) {
    (void)settings;
    bool slides = qd_layer_entry(entries, "attention.sliding_window_pattern", index) != 0;
    return slides ? "\"sliding_attention\"" : "\"full_attention\"";
}

static qd_status write_assumptions(recollection *r) {
    const qd_family *family = r->settings.family;
    if (family->demands)
        QD_TRY(qd_json_each_member(family->demands, strlen(family->demands), write_demand, &r->settings));
    if (r->architecture->activations)
        QD_TRY(qd_suggest(&r->settings, family->activation_key ? family->activation_key : "hidden_act",
                          "\"%s\"", r->architecture->activations[0]));
    if (!qd_json_get_flag(r->entries, "attention.causal", true) && !qd_has(&r->settings, QD_HAS_NO_ROPE))
        QD_TRY(qd_suggest(&r->settings, "is_causal", "false"));
    /* Several families have a window by default. */
    bool may_slide = !qd_has(&r->settings, QD_HAS_NO_ROPE) && !qd_has(&r->settings, QD_WINDOW);
    return may_slide ? qd_suggest(&r->settings, "sliding_window", "null") : QD_OK;
}

qd_status qd_recall_config(qd_llm *llm, const qd_model *model, const json_object *entries) {
    const qd_family *family = llm->settings.family;
    QD_NEED(llm->config = json_object_new_object());
    recollection r = {.settings = {.family = family, .config = llm->config},
                      .architecture = llm->architecture,
                      .entries = entries};
    for (qd_setting_id id = 0; id < QD_N_SETTINGS; id++) r.settings.values[id] = family->values[id];
    QD_TRY(qd_suggest(&r.settings, "architectures", "[\"%s\"]", family->model_class));
    QD_TRY(qd_suggest(&r.settings, "model_type", "\"%s\"", family->model_type));
    tell(&r, QD_IS_TIED, true);
    tell(&r, QD_N_PREDICTION_LAYERS, 0);
    QD_TRY(qd_each_entry_row(llm->architecture->dialect, read_entry, &r));
    learn_from_tensor(&r, NULL);
    for (size_t i = 0; i < model->tensors.count; i++) learn_from_tensor(&r, &model->tensors.items[i]);
    for (qd_setting_id id = 1; id < QD_FIRST_REAL_SETTING; id++)
        if (!(r.settings.values[id] >= 0 && r.settings.values[id] <= INT32_MAX))
            return qd_fail("it has a size that is out of range");
    double *values = r.settings.values;
    if (values[QD_N_LAYERS] > (double)model->tensors.count) return qd_fail("it has more layers than tensors");
    if (values[QD_N_KEY_HEADS] == 0) values[QD_N_KEY_HEADS] = values[QD_N_HEADS];
    if (values[QD_HEAD_DIM] == 0)
        values[QD_HEAD_DIM] = floor(values[QD_HIDDEN] / fmax(1, values[QD_N_HEADS]));
    if (family->recall) QD_TRY(family->recall(&r.settings, entries));
    QD_TRY(write_rows(&r));
    if (llm->architecture->windows == QD_LISTED_WINDOWS)
        QD_TRY(qd_suggest_layers(&r.settings, "layer_types", layer_type, entries));
    if (!qd_has(&r.settings, QD_HAS_NO_ROPE)) QD_TRY(qd_recall_rope(&r.settings, model, entries));
    return write_assumptions(&r);
}

/* A family's default could lie outside this vocabulary, so an absent id is null. */
static qd_status suggest_ids(const qd_text *entries, const qd_settings *settings, const char *key,
                             const char *const *names) {
    char list[64] = "";
    size_t count = 0;
    for (; *names; names++) {
        double id = qd_gguf_find_number(entries, qd_key_for("tokenizer.ggml", *names).text, -1);
        size_t length = strlen(list);
        if (id >= 0 && id < INT32_MAX)
            snprintf(list + length, sizeof list - length, "%s%.0f", count++ ? "," : "", id);
    }
    return qd_suggest(settings, key, count > 1 ? "[%s]" : "%s", count ? list : "null");
}

qd_status qd_recall_token_ids(const qd_text *entries, const qd_settings *settings) {
    QD_TRY(suggest_ids(entries, settings, "bos_token_id", QD_WORDS("bos_token_id")));
    QD_TRY(suggest_ids(entries, settings, "eos_token_id",
                       QD_WORDS("eos_token_id", "eot_token_id", "eom_token_id")));
    return suggest_ids(entries, settings, "pad_token_id", QD_WORDS("padding_token_id"));
}
