#include "settings.h"

#include "arithmetic.h"

#include <math.h>
#include <string.h>

#define SLIDING "sliding_attention"

enum { MAX_COUNT = 1 << 24, MAX_HEAD_DIM = 1 << 14 };

// clang-format off
static const char common_defaults[] = QD_JSON({
    "max_position_embeddings": 32768, "rope_theta": 1e4, "rms_norm_eps": 1e-6,
    "sliding_window": 4096, "max_window_layers": 28});
// clang-format on

double qd_setting(const json_object *object, const char *key, double otherwise) {
    return qd_json_get_number(object, key, json_object_object_get(object, key) ? NAN : otherwise);
}

qd_status qd_read_positive(const json_object *object, const char *key, double *value) {
    *value = qd_setting(object, key, *value);
    if (*value > 0x1p-126 && *value < 0x1p127) return QD_OK;
    return qd_fail("%s is missing, or not a number above 0, without quotes; mend it", key);
}

qd_status qd_read_flag(const json_object *object, const char *key, bool *value) {
    if (json_object_object_get(object, key) && !qd_json_get(object, key, json_type_boolean))
        return qd_fail("%s is not true or false, without quotes; mend it", key);
    *value = qd_json_get_flag(object, key, *value);
    return QD_OK;
}

static qd_status read_count(const json_object *object, const char *key, double *value) {
    *value = qd_setting(object, key, *value);
    if (*value >= 1 && *value <= MAX_COUNT && *value == floor(*value)) return QD_OK;
    return qd_fail("%s is missing, or not a count from 1 to %d; mend it", key, MAX_COUNT);
}

static qd_status add_members(json_object *config, const char *text, bool replaces) {
    if (!text) return QD_OK;
    json_object *members;
    QD_TRY(qd_json_parse(text, strlen(text), &members));
    qd_status status = QD_OK;
    for (struct lh_entry *entry = json_object_get_object(members)->head; entry; entry = entry->next) {
        if (!replaces && json_object_object_get_ex(config, lh_entry_k(entry), NULL)) continue;
        if (json_object_object_add(config, lh_entry_k(entry), lh_entry_v(entry)) == 0)
            json_object_get(lh_entry_v(entry));
        else
            status = qd_fail_memory();
    }
    json_object_put(members);
    return status;
}

/* transformers ignores a bias that the config does not ask for. */
static qd_status read_groups(qd_settings *settings) {
    static const struct {
        const char *key;
        unsigned groups;
    } switches[] = {{.key = "attention_bias", .groups = QD_HAS_QKV_BIASES | QD_HAS_OUTPUT_BIAS},
                    {.key = "qkv_bias", .groups = QD_HAS_QKV_BIASES},
                    {.key = "mlp_bias", .groups = QD_HAS_FFN_BIASES}};
    settings->groups = settings->family->groups | QD_HAS_HEAD;
    for (size_t i = 0; i < QD_COUNT(switches); i++) {
        unsigned groups = switches[i].groups & settings->family->optional_groups;
        bool is_on = false;
        if (groups) QD_TRY(qd_read_flag(settings->config, switches[i].key, &is_on));
        if (is_on) settings->groups |= groups;
    }
    return qd_read_flag(settings->config, "tie_word_embeddings", &settings->is_tied);
}

/* 0 for a setting that must be given. */
static double default_for(const double *values, qd_setting_id id) {
    if (id == QD_N_KEY_HEADS) return values[QD_N_HEADS];
    if (id == QD_HEAD_DIM) return floor(values[QD_HIDDEN] / values[QD_N_HEADS]);
    return id == QD_EXPERT_FFN ? values[QD_FFN] : 0;
}

static qd_status read_rows(qd_settings *settings, const qd_dialect *dialect) {
    if (dialect->base) QD_TRY(read_rows(settings, dialect->base));
    for (const qd_setting_row *row = dialect->settings; row && row->key; row++) {
        if (row->group && !(row->group & settings->groups)) continue;
        if (row->is_optional && !json_object_object_get(settings->config, row->key)) continue;
        double *value = &settings->values[row->setting];
        if (*value == 0) *value = default_for(settings->values, row->setting);
        QD_TRY(row->setting < QD_FIRST_REAL_SETTING ? read_count(settings->config, row->key, value)
                                                    : qd_read_positive(settings->config, row->key, value));
    }
    return QD_OK;
}

qd_status qd_read_settings(qd_settings *settings, const qd_family *family, json_object *config) {
    *settings = (qd_settings){.family = family, .config = config, .values = {[QD_ONE] = 1}};
    QD_TRY(add_members(config, family->fixed, true));
    QD_TRY(add_members(config, family->defaults, false));
    QD_TRY(add_members(config, common_defaults, false));
    QD_TRY(read_groups(settings));
    QD_TRY(read_rows(settings, family->hf));
    double *values = settings->values;
    if (qd_count_of(settings, QD_HEAD_DIM) % 2 != 0 || values[QD_HEAD_DIM] > MAX_HEAD_DIM)
        return qd_fail("head_dim must be even, and at most %d; mend it", MAX_HEAD_DIM);
    values[QD_QUERIES] = values[QD_N_HEADS] * values[QD_HEAD_DIM];
    values[QD_KEYS] = values[QD_N_KEY_HEADS] * values[QD_HEAD_DIM];
    return qd_rope_read(&settings->rope, config, qd_count_of(settings, QD_CONTEXT));
}

const char *qd_class_of(const qd_settings *settings) {
    json_object *classes = qd_json_get(settings->config, "architectures", json_type_array);
    return classes ? qd_json_as_string(json_object_array_get_idx(classes, 0)) : NULL;
}

/* Only the class's ending counts, since FSDP puts its own name in front. */
bool qd_is_base_model(const qd_settings *settings) {
    return qd_class_of(settings) && qd_ends_with(qd_class_of(settings), settings->family->base_class);
}

bool qd_has_dense_layers(const qd_settings *settings) {
    return !(settings->groups & QD_HAS_EXPERTS) ||
           qd_json_length(qd_json_get(settings->config, "mlp_only_layers", json_type_array)) > 0 ||
           qd_setting(settings->config, "decoder_sparse_step", 1) != 1;
}

static const char *layer_type(const json_object *types, size_t layer) {
    const char *type = qd_json_as_string(json_object_array_get_idx(types, layer));
    return type ? type : "";
}

bool qd_layer_slides(const qd_settings *settings, uint64_t layer) {
    if (!qd_json_get_flag(settings->config, "use_sliding_window", false)) return false;
    json_object *types = qd_json_get(settings->config, "layer_types", json_type_array);
    if (types) return strcmp(layer_type(types, layer), SLIDING) == 0;
    const qd_family *family = settings->family;
    if (family->window_period && (layer + 1) % family->window_period == 0) return false;
    double border = qd_setting(settings->config, "max_window_layers", 0);
    return !(family->slides_first_layers ? (double)layer >= border : (double)layer < border);
}

qd_status qd_find_window(const qd_settings *settings, uint64_t *window) {
    static const char *const known[] = {SLIDING, "full_attention", "attention", NULL};
    QD_TRY(qd_read_flag(settings->config, "use_sliding_window", &(bool){false}));
    json_object *types = qd_json_get(settings->config, "layer_types", json_type_array);
    for (size_t i = 0; i < qd_json_length(types); i++)
        if (!qd_matches_any(layer_type(types, i), known))
            return qd_fail("layer_types has '%s', and qdist knows only full and sliding attention; serve "
                           "this model with --to hf",
                           layer_type(types, i));
    bool slides = false;
    for (uint64_t layer = 0; !slides && layer < qd_count_of(settings, QD_N_LAYERS); layer++)
        slides = qd_layer_slides(settings, layer);
    double length = 0;
    if (slides && !(qd_setting(settings->config, "sliding_window", INFINITY) >= settings->values[QD_CONTEXT]))
        QD_TRY(read_count(settings->config, "sliding_window", &length));
    *window = (uint64_t)length;
    return QD_OK;
}
