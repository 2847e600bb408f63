/* A model's settings as GGUF's entries, by the rows of its architecture's dialect. */
#include "architecture.h"

#include "hf_config.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

qd_key qd_key_for(const char *architecture, const char *setting) {
    qd_key key;
    snprintf(key.text, sizeof key.text, "%s.%s", architecture, setting);
    return key;
}

/* A sliding window changes nothing until a text outgrows it, and dynamic scaling nothing within the context.
 */
static qd_status limit_context(const qd_llm *llm, qd_model *model, double *context) {
    uint64_t window;
    QD_TRY(qd_find_window(&llm->settings, &window));
    const char *lacking = llm->settings.rope.type == QD_ROPE_DYNAMIC ? "dynamic rope scaling" : NULL;
    if (window && !llm->architecture->window_period) {
        *context = (double)window;
        lacking = "sliding window";
    }
    if (llm->architecture->find_shorter_context) {
        const char *setting = llm->architecture->find_shorter_context(&llm->settings, context);
        if (setting) lacking = setting;
    }
    if (!lacking) return QD_OK;
    return qd_model_note(model, "llama.cpp has no %s for %s, so the file's context ends at %.0f tokens",
                         lacking, llm->architecture->name, *context);
}

/* The family and the size. A folder's name would not reach an archive, and _name_or_path is often a private
 * path or the model that this one was tuned from. llama.cpp also changes its tokenizer for some names. */
static void put_name(const qd_family *family, const qd_model *model, qd_text *entries) {
    double count = 0;
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        if (t->alias) count += (double)qd_tensor_elements(t);
    char name[64];
    snprintf(name, sizeof name, count < 1e9 ? "%s-%.0fM" : "%s-%.1fB", family->model_type,
             count < 1e9 ? fmax(1, count / 1e6) : count / 1e9);
    qd_gguf_put_text(entries, "general.name", name);
}

typedef struct {
    const char *architecture;
    const qd_settings *settings, *layers;
    qd_text *entries;
} entry_writer;

static qd_gguf_value_type type_of(qd_setting_id id) {
    return id < QD_FIRST_REAL_SETTING ? QD_GGUF_U32 : id < QD_FIRST_FLAG ? QD_GGUF_F32 : QD_GGUF_BOOL;
}

static void put_list(const entry_writer *w, const qd_setting_row *row, const char *key) {
    qd_gguf_value_type type = type_of(row->setting);
    uint64_t length = row->is_per_layer ? qd_count_of(w->settings, QD_N_LAYERS) : row->n_listed;
    qd_gguf_put_array(w->entries, key, type == QD_GGUF_U32 ? QD_GGUF_I32 : type, length);
    for (uint64_t i = 0; i < length; i++) {
        double value = !row->is_per_layer                   ? w->settings->values[row->setting + i]
                       : qd_holds(&w->layers[i], row->when) ? w->layers[i].values[row->setting]
                                                            : 0;
        qd_gguf_add_number(w->entries, type, type == QD_GGUF_BOOL ? value != 0 : value);
    }
}

static qd_status put_setting(void *context, const qd_setting_row *row) {
    const entry_writer *w = context;
    if (row->per_layer_when && qd_has(w->settings, row->per_layer_when))
        return put_setting(context,
                           &(qd_setting_row){.key = row->key, .setting = row->setting, .is_per_layer = true});
    double value = w->settings->values[row->setting];
    qd_key key = qd_key_for(w->architecture, row->key);
    if (!row->is_per_layer && !qd_holds(w->settings, row->when)) return QD_OK;
    if (row->setting < QD_FIRST_REAL_SETTING && value > INT32_MAX)
        return qd_fail("%s would be %.0f, which is more than GGUF holds; mend the sizes", key.text, value);
    if (row->is_per_layer || row->n_listed)
        put_list(w, row, key.text);
    else if (row->setting >= QD_FIRST_FLAG)
        qd_gguf_put(w->entries, key.text, QD_GGUF_BOOL, &(bool){value != 0});
    else if (value == 0 && !row->keeps_zero)
        return QD_OK;
    else if (row->setting < QD_FIRST_REAL_SETTING)
        qd_gguf_put_count(w->entries, key.text, (uint32_t)value);
    else
        qd_gguf_put_float(w->entries, key.text, (float)value);
    return QD_OK;
}

/* llama.cpp learns a classifier's size from their number. */
static void put_labels(const qd_llm *llm, qd_text *entries) {
    uint32_t n_labels = (uint32_t)qd_count_of(&llm->settings, QD_N_LABELS);
    qd_gguf_put_array(entries, qd_key_for(llm->architecture->name, "classifier.output_labels").text,
                      QD_GGUF_STRING, n_labels);
    for (uint32_t i = 0; i < n_labels; i++) {
        char usual[32];
        snprintf(usual, sizeof usual, "LABEL_%u", i);
        const char *label = qd_json_get_string(qd_json_get(llm->config, "id2label", json_type_object),
                                               usual + strlen("LABEL_"));
        if (!label) label = usual;
        qd_gguf_add_string(entries, label, strlen(label));
    }
}

static qd_status describe(const qd_llm *llm, qd_model *model, qd_text *entries) {
    const char *name = llm->architecture->name;
    qd_settings settings = llm->settings;
    bool is_causal = true;
    QD_TRY(limit_context(llm, model, &settings.values[QD_CONTEXT]));
    QD_TRY(qd_read_flag(llm->config, "is_causal", &is_causal));
    /* Without this entry, llama.cpp's programs would run T5's encoder with a causal mask. */
    is_causal &= llm->architecture->logits_from != QD_NO_LOGITS;
    qd_gguf_put_text(entries, "general.architecture", name);
    qd_gguf_put_text(entries, "general.type", "model");
    put_name(settings.family, model, entries);
    entry_writer writer = {.architecture = name, .settings = &settings, .entries = entries};
    QD_TRY(qd_list_layers(&model->arena, &settings, &writer.layers));
    QD_TRY(qd_each_entry_row(llm->architecture->dialect, put_setting, &writer));
    if (qd_has(&settings, QD_N_LABELS)) put_labels(llm, entries);
    if (!is_causal) qd_gguf_put(entries, qd_key_for(name, "attention.causal").text, QD_GGUF_BOOL, &is_causal);
    return qd_has(&settings, QD_HAS_NO_ROPE) ? QD_OK : qd_llm_describe_rope(llm, model, entries);
}

qd_status qd_llm_describe(const qd_llm *llm, qd_model *model, qd_text *entries) {
    QD_TRY_IN(describe(llm, model, entries), QD_HF_CONFIG);
    return QD_OK;
}
