#include "settings.h"

#include "arithmetic.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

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

qd_status qd_read_count(const json_object *object, const char *key, double *value) {
    *value = qd_setting(object, key, *value);
    if (*value >= 1 && *value <= MAX_COUNT && *value == floor(*value)) return QD_OK;
    return qd_fail("%s is missing, or not a count from 1 to %d; mend it", key, MAX_COUNT);
}

qd_status qd_add_members(json_object *config, json_object *members, const char *const *kept) {
    for (struct lh_entry *entry = json_object_get_object(members)->head; entry; entry = entry->next) {
        const char *key = lh_entry_k(entry);
        if (qd_matches_any(key, kept) && json_object_object_get_ex(config, key, NULL)) continue;
        if (json_object_object_add(config, key, lh_entry_v(entry)) != 0) return qd_fail_memory();
        json_object_get(lh_entry_v(entry));
    }
    return QD_OK;
}

static qd_status add_text(json_object *config, const char *text, bool replaces) {
    if (!text) return QD_OK;
    json_object *members;
    QD_TRY(qd_json_parse(text, strlen(text), &members));
    qd_status status = qd_add_members(config, members, replaces ? QD_WORDS(NULL) : QD_WORDS("*"));
    json_object_put(members);
    return status;
}

/* The head belongs to the wrapper, and so does the say in tying it. */
static qd_status bring_up_text_config(json_object *config) {
    json_object *inner = qd_json_get(config, "text_config", json_type_object);
    if (!inner || !qd_is_wrapper(config)) return QD_OK;
    return qd_add_members(config, inner,
                          QD_WORDS("model_type", "architectures", "text_config", "tie_word_embeddings"));
}

/* 0 for a setting that must be given. */
static double default_for(const double *values, qd_setting_id id) {
    if (id == QD_N_KEY_HEADS) return values[QD_N_HEADS];
    if (id == QD_HEAD_DIM) return floor(values[QD_HIDDEN] / fmax(1, values[QD_N_HEADS]));
    return id == QD_EXPERT_FFN ? values[QD_FFN] : 0;
}

static qd_status read_row(qd_settings *settings, const qd_setting_row *row, bool is_last) {
    const json_object *object = settings->config;
    const char *key = row->key;
    for (const char *dot; (dot = strchr(key, '.')); key = dot + 1) {
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)(dot - key), key);
        object = qd_json_get(object, name, json_type_object);
    }
    double *value = &settings->values[row->setting];
    if (!json_object_object_get(object, key) && (row->is_optional || !is_last)) return QD_OK;
    if (row->setting >= QD_FIRST_FLAG) {
        bool is_on = *value != 0;
        QD_TRY(qd_read_flag(object, key, &is_on));
        *value = is_on;
        return QD_OK;
    }
    if (*value == 0) *value = default_for(settings->values, row->setting);
    if (row->is_optional && qd_setting(object, key, 0) == 0) {
        *value = 0;
        return QD_OK;
    }
    return (row->setting < QD_FIRST_REAL_SETTING ? qd_read_count : qd_read_positive)(object, key, value);
}

static qd_status read_rows(qd_settings *settings) {
    for (qd_setting_id id = 1; id < QD_N_SETTINGS; id++)
        for (const qd_setting_row *row = qd_config_rows_for(settings->family->hf, id);
             row && row->setting == id; row++)
            if (qd_holds(settings, row->when)) QD_TRY(read_row(settings, row, row[1].setting != id));
    return QD_OK;
}

qd_status qd_read_setting_rows(qd_settings *settings, const qd_setting_row *rows) {
    for (; rows && rows->key; rows++) QD_TRY(read_row(settings, rows, true));
    return QD_OK;
}

static qd_status read_rope(qd_settings *settings) {
    double *values = settings->values;
    if (qd_has(settings, QD_HAS_TWO_ROPES)) QD_TRY(qd_keep_full_layers_rope(settings->config));
    QD_TRY(qd_rope_read(&settings->rope, settings->config, qd_count_of(settings, QD_CONTEXT)));
    double share = qd_has(settings, QD_TURNS_PART) ? settings->rope.share : 1;
    if (values[QD_ROTARY] == 0) values[QD_ROTARY] = floor(values[QD_HEAD_DIM] * share);
    if (qd_count_of(settings, QD_HEAD_DIM) % 2 != 0 || values[QD_HEAD_DIM] > MAX_HEAD_DIM)
        return qd_fail("head_dim must be even, and at most %d; mend it", MAX_HEAD_DIM);
    if (!(values[QD_ROTARY] >= 2 && values[QD_ROTARY] <= values[QD_HEAD_DIM]) ||
        qd_count_of(settings, QD_ROTARY) % 2 != 0)
        return qd_fail("the rope must turn an even number of a head's rows; mend partial_rotary_factor");
    QD_TRY(qd_read_rope_sections(settings));
    return qd_rope_check_lists(&settings->rope, qd_count_of(settings, QD_ROTARY) / 2);
}

void qd_count_heads_rows(qd_settings *settings) {
    double *values = settings->values;
    values[QD_QUERIES] = values[QD_N_HEADS] * values[QD_HEAD_DIM];
    values[QD_KEYS] = values[QD_N_KEY_HEADS] * values[QD_HEAD_DIM];
    values[QD_QKV] = values[QD_QUERIES] + 2 * values[QD_KEYS];
    values[QD_GATE_AND_UP] = 2 * values[QD_FFN];
}

qd_status qd_read_settings(qd_settings *settings, const qd_family *family, json_object *config) {
    *settings = (qd_settings){.family = family, .config = config};
    for (qd_setting_id id = 0; id < QD_N_SETTINGS; id++) settings->values[id] = family->values[id];
    settings->values[QD_ONE] = settings->values[QD_HAS_HEAD] = 1;
    QD_TRY(bring_up_text_config(config));
    QD_TRY(add_text(config, family->fixed, true));
    QD_TRY(add_text(config, family->defaults, false));
    QD_TRY(add_text(config, common_defaults, false));
    QD_TRY(read_rows(settings));
    if (family->derive) QD_TRY(family->derive(settings));
    if (settings->values[QD_N_LAYERS] > QD_MAX_LAYERS)
        return qd_fail("it gives more layers than the limit of %d; mend it", QD_MAX_LAYERS);
    qd_count_heads_rows(settings);
    return qd_has(settings, QD_HAS_NO_ROPE) ? QD_OK : read_rope(settings);
}

const char *qd_class_of(const qd_settings *settings) {
    json_object *classes = qd_json_get(settings->config, "architectures", json_type_array);
    return classes ? qd_json_as_string(json_object_array_get_idx(classes, 0)) : NULL;
}

/* Only the class's ending counts, since FSDP puts its own name in front. */
bool qd_is_base_model(const qd_settings *settings) {
    const char *name = qd_class_of(settings), *base = settings->family->base_class;
    return name && base && qd_ends_with(name, base);
}
