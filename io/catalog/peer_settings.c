/* Whether two checkpoints have the same settings. Those that only one states do not count, nor those that say
 * how it was trained or stored. Two config.json of a family are also compared as transformers reads them,
 * with their defaults and older spellings. */
#include "peers.h"

#include "arithmetic.h"
#include "entries.h"
#include "file.h"
#include "gguf.h"
#include "hf_config.h"
#include "hf_folder.h"
#include "marian_settings.h"
#include "recall.h"
#include "settings.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define WAY_OUT "only checkpoints of one model can be averaged"
#define F32_PRECISION 1e-6 /* in which GGUF keeps them */

static bool is_incidental(const char *key) {
    static const char *const globs[] = {"_*",
                                        "*dtype",
                                        "*version",
                                        "*name_or_path",
                                        "architectures",
                                        "auto_map",
                                        "quantization_config",
                                        "compression_config",
                                        "use_cache",
                                        "cache_implementation",
                                        "*token_id",
                                        "*dropout*",
                                        "*pdrop",
                                        "initializer_*",
                                        "*loss_coef",
                                        "output_*",
                                        "gradient_checkpointing",
                                        "pretraining_tp",
                                        "unsloth_*",
                                        NULL};
    return qd_matches_any(key, globs);
}

static bool is_near(double a, double b) {
    return a == b || fabs(a - b) <= F32_PRECISION * fabs(a);
}

static bool is_number(const json_object *value) {
    return json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
}

static qd_status refuse(const char *key, const char *first, const char *other) {
    return qd_fail("its %s is %.200s, not %.200s", key, other, first);
}

static qd_status compare_json(const char *key, json_object *first, json_object *other) {
    if (!first || !other || is_incidental(key)) return QD_OK;
    if (json_object_is_type(first, json_type_object) && json_object_is_type(other, json_type_object)) {
        json_object_iter member;
        json_object_object_foreachC(first, member)
            QD_TRY(compare_json(member.key, member.val, json_object_object_get(other, member.key)));
        return QD_OK;
    }
    size_t n_items = qd_json_length(first);
    if (n_items > 0 && n_items == qd_json_length(other)) {
        for (size_t i = 0; i < n_items; i++)
            QD_TRY(
                compare_json(key, json_object_array_get_idx(first, i), json_object_array_get_idx(other, i)));
        return QD_OK;
    }
    bool is_real =
        is_number(first) && is_number(other) &&
        json_object_is_type(first, json_type_double) + json_object_is_type(other, json_type_double) > 0;
    if (is_real ? is_near(json_object_get_double(first), json_object_get_double(other))
                : json_object_equal(first, other))
        return QD_OK;
    return refuse(key, json_object_get_string(first), json_object_get_string(other));
}

static qd_status compare_ropes(const qd_rope *first, const qd_rope *other) {
    if (first->type != other->type)
        return refuse("rope_type", qd_rope_names[first->type], qd_rope_names[other->type]);
    if (!is_near(first->theta, other->theta))
        return refuse("rope_theta", qd_float_figure(first->theta).text, qd_float_figure(other->theta).text);
    if (!is_near(first->factor, other->factor))
        return refuse("rope's factor", qd_float_figure(first->factor).text,
                      qd_float_figure(other->factor).text);
    return QD_OK;
}

static qd_status compare_values(const qd_settings *first, const qd_settings *other) {
    for (qd_setting_id id = 1; id < QD_N_SETTINGS; id++) {
        const qd_setting_row *row = qd_config_rows_for(first->family->hf, id);
        if (row && !is_near(first->values[id], other->values[id]))
            return refuse(row->key, qd_float_figure(first->values[id]).text,
                          qd_float_figure(other->values[id]).text);
    }
    return QD_OK;
}

/* Reading adds the defaults to the config. One that its family cannot read is compared as it is. */
static bool read_by_family(json_object *config, qd_settings *settings) {
    const qd_family *family = qd_family_of(config);
    return family && qd_read_settings(settings, family, config) == QD_OK;
}

/* Elsewhere a null may stand for a default that the other spells out. */
static qd_status compare_switches(json_object *first, json_object *other) {
    for (const char *const *key = QD_WORDS("rope_scaling", "sliding_window"); *key; key++) {
        json_object *a, *b;
        if (json_object_object_get_ex(first, *key, &a) && json_object_object_get_ex(other, *key, &b) &&
            !a != !b)
            return refuse(*key, json_object_to_json_string(a), json_object_to_json_string(b));
    }
    return QD_OK;
}

/* Of inputs that are adapters: what scales their factors. */
static qd_status compare_adapters(json_object *first, json_object *other) {
    if (!first || !other) return QD_OK;
    for (const char *const *key =
             QD_WORDS("peft_type", "lora_alpha", "use_rslora", "trainable_token_indices");
         *key; key++)
        QD_TRY(compare_json(*key, json_object_object_get(first, *key), json_object_object_get(other, *key)));
    json_object *a = json_object_object_get(first, "alpha_pattern"),
                *b = json_object_object_get(other, "alpha_pattern");
    if (!a || !b || json_object_equal(a, b)) return QD_OK;
    return refuse("alpha_pattern", json_object_get_string(a), json_object_get_string(b));
}

/* A GGUF does not tell Llama from Mistral, nor whether a head that it stores was tied. */
static qd_status compare_configs(json_object *first, json_object *other, bool has_gguf) {
    if (!first || !other) return QD_OK;
    qd_settings a = {0}, b = {0};
    bool are_known = read_by_family(first, &a) && read_by_family(other, &b);
    if (has_gguf) {
        json_object_object_del(other, "model_type");
        json_object_object_del(other, "tie_word_embeddings");
    }
    QD_TRY(compare_json(QD_HF_CONFIG, first, other));
    if (!are_known) return compare_switches(first, other);
    QD_TRY(compare_ropes(&a.rope, &b.rope));
    return has_gguf || a.family != b.family ? QD_OK : compare_values(&a, &b);
}

qd_status qd_compare_with_like(json_object *own, json_object *like) {
    /* The tensors show whether the head is tied, and a text model may be put beside towers. */
    json_object *text = qd_json_get(like, "text_config", json_type_object);
    if (text && !qd_json_get(own, "text_config", json_type_object)) return compare_configs(own, text, true);
    json_object *configs[] = {own, like};
    for (size_t i = 0; i < QD_COUNT(configs); i++) {
        json_object_object_del(configs[i], "tie_word_embeddings");
        QD_TRY(qd_suggest(&(qd_settings){.config = configs[i]}, "tie_word_embeddings", "false"));
    }
    return compare_configs(own, like, false);
}

/* NULL unless the model still has a GGUF's entries. */
static qd_status read_entries(const qd_model *model, json_object **own) {
    const qd_side_file *file = qd_model_find_file(model, QD_GGUF_ENTRIES_FILE);
    if (!file) return QD_OK;
    qd_text entries = {0};
    qd_status status = qd_side_file_load(file, &entries);
    if (status == QD_OK) {
        qd_gguf_bytes value = qd_gguf_find_entry(&entries, "general.architecture").value;
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)qd_min(value.length, sizeof name),
                 value.length ? value.data : "");
        status = qd_read_own_entries(&entries, name, own);
        if (status == QD_OK) json_object_object_add(*own, "architecture", json_object_new_string(name));
    }
    qd_text_free(&entries);
    return status;
}

typedef struct {
    json_object *config, *adapter, *entries;
} stated;

static qd_status read_stated(const qd_model *model, stated *s) {
    QD_TRY_IN(qd_load_json_file(model, QD_HF_CONFIG, &s->config), "%s", model->path);
    QD_TRY_IN(qd_load_json_file(model, QD_HF_ADAPTER_CONFIG, &s->adapter), "%s", model->path);
    QD_TRY_IN(read_entries(model, &s->entries), "%s", model->path);
    return QD_OK;
}

static qd_status compare_stated(const qd_model *first, const qd_model *other, stated s[2]) {
    QD_TRY(read_stated(first, &s[0]));
    QD_TRY(read_stated(other, &s[1]));
    bool has_gguf = strcmp(first->format, QD_GGUF_FORMAT) == 0 || strcmp(other->format, QD_GGUF_FORMAT) == 0;
    bool do_differ;
    QD_TRY(qd_compare_marian_settings(first, other, &do_differ));
    if (!do_differ && compare_configs(s[0].config, s[1].config, has_gguf) == QD_OK &&
        compare_adapters(s[0].adapter, s[1].adapter) == QD_OK &&
        compare_json("entries", s[0].entries, s[1].entries) == QD_OK)
        return QD_OK;
    return qd_fail("%s: %s as in %s; " WAY_OUT, other->path, qd_message(), first->path);
}

qd_status qd_require_same_settings(const qd_model *first, const qd_model *other) {
    stated s[2] = {0};
    qd_status status = compare_stated(first, other, s);
    for (size_t i = 0; i < 2; i++) {
        json_object_put(s[i].config);
        json_object_put(s[i].adapter);
        json_object_put(s[i].entries);
    }
    return status;
}
