#include "layout_mark.h"

#include "arithmetic.h"
#include "distributed.h"
#include "file.h"
#include "megatron_names.h"
#include "nemo.h"
#include "safetensors.h"
#include "settings.h"
#include "settings_dialects.h"

#include <stdio.h>
#include <string.h>

/* In __metadata__, each key is this and a setting's name, and each value is JSON. */
#define MARK "qdist.megatron."
#define CENTERS_NORMS "layernorm_zero_centered_gamma"
#define EXPERT_BLOCK "moe_mlp_glu_interleave_size"
#define SHARED_BLOCK "moe_shared_expert_glu_interleave_size"

/* Megatron-Bridge undoes the interleaving of gates when it saves, so the first two are all that it needs. */
enum { N_BRIDGE_KEYS = 2 };
static const char *const keys[] = {CENTERS_NORMS,
                                   "rotary_interleaved",
                                   EXPERT_BLOCK,
                                   "moe_grouped_gemm",
                                   SHARED_BLOCK,
                                   "use_grouped_gemm_for_shared_expert",
                                   "tensor_model_parallel_size",
                                   "expert_tensor_parallel_size"};

/* The first setting that departs from the habits of the family, or NULL. Only RMSNorm has families. */
static const char *find_unusual(const qd_megatron_settings *settings) {
    const json_object *values = settings->values;
    const char *norm = qd_json_get_string(values, "normalization");
    if (norm && strcmp(norm, "RMSNorm") != 0) return NULL;
    bool is_gemma = strstr(qd_class_of_settings(values), "Gemma") ||
                    qd_json_get_flag(values, "apply_embedding_scaling", false);
    if (settings->interleaves_rope) return "rotary_interleaved";
    for (const char *const *key = QD_WORDS(EXPERT_BLOCK, SHARED_BLOCK); *key; key++)
        if (settings->trainer != QD_BRIDGE && qd_setting(values, *key, 0) != 0) return *key;
    return settings->has_zero_centered_norms != is_gemma || !settings->trainer ? CENTERS_NORMS : NULL;
}

/* YAML is a side file. `args` lie in the form files of rank folders or of one kind of distributed checkpoint.
 */
static bool keeps_settings(const qd_model *model, qd_megatron_trainer trainer, const qd_format *sink) {
    if (sink->holds_any_form) return true;
    if (sink == &qd_format_safetensors) return qd_model_find_file(model, QD_SAFETENSORS_METADATA_FILE);
    if (!trainer || !sink->holds_side_files) return false;
    if (trainer != QD_MEGATRON_LM) return true;
    if (qd_model_find_file(model, QD_NEMO_ARGUMENTS_FILE)) return false;
    qd_distributed_kind kind = qd_distributed_kind_of(model);
    return sink->merge_ranks || (kind != QD_NOT_DISTRIBUTED &&
                                 strcmp(sink->name, kind == QD_DISTRIBUTED_DCP ? "dcp" : "zarr") == 0);
}

static qd_status add_mark(qd_model *model, const qd_megatron_settings *settings) {
    qd_text line = {0};
    qd_text_add(&line, "{\"format\":\"pt\"");
    for (size_t i = 0; i < (settings->trainer == QD_BRIDGE ? N_BRIDGE_KEYS : QD_COUNT(keys)); i++) {
        json_object *value = json_object_object_get(settings->values, keys[i]);
        if (json_object_is_type(value, json_type_int))
            qd_text_format(&line, ",\"" MARK "%s\":\"%d\"", keys[i], json_object_get_int(value));
        else if (json_object_is_type(value, json_type_boolean) || i == 0)
            qd_text_format(&line, ",\"" MARK "%s\":\"%s\"", keys[i],
                           json_object_get_boolean(value) ? "true" : "false");
    }
    qd_text_add(&line, "}\n");
    qd_status status = qd_add_side_text(model, QD_SAFETENSORS_METADATA_FILE, &line);
    qd_text_free(&line);
    return status;
}

static qd_status mark(qd_model *model, const qd_megatron_settings *settings, const qd_format *sink) {
    const char *unusual = settings->values ? find_unusual(settings) : NULL;
    if (!unusual || keeps_settings(model, settings->trainer, sink)) return QD_OK;
    if (sink == &qd_format_safetensors) return add_mark(model, settings);
    return qd_fail("%s: its tensors are right only with the %s of %s, which the %s format would lose; add "
                   "--like to get Hugging Face's tensors, or write a .safetensors or .qd file",
                   model->path, unusual, settings->label, sink->name);
}

qd_status qd_megatron_mark_layout(qd_model *model, const qd_format *sink) {
    if (!qd_has_megatron_names(model)) return QD_OK;
    qd_megatron_settings settings;
    unsigned long n_failures = qd_count_system_failures();
    /* A copy does not depend on settings that cannot be read. */
    qd_status status = qd_megatron_read_settings(model, &settings) == QD_OK
                           ? mark(model, &settings, sink)
                           : qd_unless_system_failed(n_failures, QD_OK);
    qd_megatron_settings_free(&settings);
    return status;
}

static qd_status take_marks(const json_object *metadata, qd_megatron_settings *settings) {
    for (size_t i = 0; i < QD_COUNT(keys); i++) {
        char key[64];
        snprintf(key, sizeof key, MARK "%s", keys[i]);
        const char *value = qd_json_get_string(metadata, key);
        if (!value) continue;
        settings->label = QD_SAFETENSORS_METADATA_KEY;
        if (!settings->values) QD_NEED(settings->values = json_object_new_object());
        QD_TRY_IN(qd_put_setting(settings->values, keys[i], "%s", value), "%s", key);
    }
    return QD_OK;
}

qd_status qd_read_layout_mark(const qd_model *model, qd_megatron_settings *settings) {
    qd_safetensors_metadata lines = {0};
    json_object *metadata = NULL;
    qd_status status = qd_safetensors_metadata_load(model, &lines);
    const char *line = qd_safetensors_metadata_of(&lines, 0);
    if (status == QD_OK && *line) status = qd_json_parse(line, strlen(line), &metadata);
    if (status == QD_OK) status = take_marks(metadata, settings);
    json_object_put(metadata);
    qd_safetensors_metadata_free(&lines);
    return status;
}
