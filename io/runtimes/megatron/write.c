/* The runtimes that load a lowered model from a distributed checkpoint:
 *
 *   Megatron   latest_checkpointed_iteration.txt, release/{the checkpoint, run_config.yaml}
 *   NeMo       model_config.yaml, model_weights/{the checkpoint, with "model." before its keys}
 *
 * Each layer and expert stays a tensor of its own, which becomes some chunks of its stack (dcp_stacks.h). The
 * config and the tokenizer lie beside the checkpoint, for the way back. */
#include "megatron_write.h"

#include "distributed.h"
#include "file.h"
#include "hf_config.h"
#include "json_text.h"
#include "megatron_lower.h"
#include "megatron_names.h"
#include "megatron_settings.h"
#include "nemo.h"
#include "runtime.h"
#include "torch_objects.h"
#include "write_keys.h"

#include <string.h>

#define RELEASE "release"
#define BACKENDS                                                                                             \
    "{\"sharded_backend\": \"torch_dist\", \"sharded_backend_version\": 1, \"common_backend\": \"torch\", "  \
    "\"common_backend_version\": 1}"

/* Megatron-LM reorders the rows of queries, keys and values in a checkpoint of an earlier one. */
#define CHECKPOINT_VERSION 3.0

static qd_status describe(const qd_model *model, qd_megatron_settings *settings) {
    qd_megatron_layout layout = {.dtype = QD_BF16};
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++)
        if (qd_ends_with(t->name, ".linear_proj.weight") && qd_dtype_is_wide_float(t->parts->dtype))
            layout.dtype = t->parts->dtype;
    return qd_megatron_settings_of_config(model, layout, settings);
}

/* This is how Megatron decides it. */
static bool stacks_layers(const qd_megatron_settings *settings) {
    json_object *period = json_object_object_get(settings->values, "moe_layer_freq");
    return !json_object_is_type(period, json_type_array) && json_object_get_int64(period) <= 1 &&
           !qd_json_get_flag(settings->values, "hetereogenous_dist_checkpoint", false);
}

/* They describe the source's files, or an earlier checkpoint. */
static void drop_stale_files(qd_model *model) {
    static const char *const stale[] = {QD_MEGATRON_TRACKER, QD_BRIDGE_CONFIG,        QD_NEMO_CONFIG,
                                        RELEASE "/*",        QD_NEMO_DISTRIBUTED "*", NULL};
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++) {
        qd_side_file file = model->files.items[i];
        if (!qd_is_form_file(&file) && !qd_matches_any(file.name, stale)) model->files.items[n_kept++] = file;
    }
    model->files.count = n_kept;
}

static qd_status lower(qd_model *model, const char *prefix) {
    QD_TRY(qd_megatron_lower_whole(model));
    QD_TRY(qd_add_local_norms(model));
    drop_stale_files(model);
    qd_megatron_settings settings = {0};
    qd_status status = describe(model, &settings);
    if (status == QD_OK) status = qd_give_saved_keys(model, prefix, stacks_layers(&settings));
    qd_megatron_settings_free(&settings);
    return status;
}

static qd_status lower_for_megatron(qd_model *model, const qd_format_options *options) {
    (void)options;
    return lower(model, "");
}

static qd_status lower_for_nemo(qd_model *model, const qd_format_options *options) {
    (void)options;
    return lower(model, "model.");
}

static qd_status add_constant(qd_model *model, const char *name, const char *text) {
    return qd_model_add_file(model, (qd_side_file){.name = name, .size_bytes = strlen(text), .bytes = text});
}

static qd_status add_checkpoint_files(qd_model *model, const char *layout, qd_py *common) {
    QD_TRY(add_constant(model, QD_NEMO_LAYOUT_FILE, layout));
    QD_TRY(add_constant(model, QD_DCP_FORM "metadata.json", BACKENDS));
    qd_text text = {0};
    qd_status status = qd_torch_save_objects(common, &text);
    if (status == QD_OK) status = qd_add_side_text(model, QD_DCP_FORM "state/common.pt", &text);
    text.length = 0;
    if (status == QD_OK) status = qd_list_extra_states(model, &text);
    if (status == QD_OK) status = qd_add_side_text(model, QD_DCP_EMPTY_OBJECTS_FORM, &text);
    qd_text_free(&text);
    return status;
}

static qd_status add_megatron_files(const qd_megatron_settings *settings, qd_model *model) {
    qd_arena *arena = &model->arena;
    qd_py *arguments, *version = qd_py_new(arena, QD_PY_FLOAT);
    QD_NEED(version);
    version->real = CHECKPOINT_VERSION;
    qd_py *common = QD_PY_DICT_OF(arena, qd_py_new_string(arena, "checkpoint_version"), version,
                                  qd_py_new_string(arena, "iteration"), qd_py_new_int(arena, 0));
    QD_TRY(qd_megatron_arguments(settings, arena, &arguments));
    if (arguments) QD_TRY(qd_py_put(arena, common, qd_py_new_string(arena, "args"), arguments));
    QD_TRY(qd_megatron_add_run_config(settings, model));
    for (qd_side_file *file = model->files.items; file < model->files.items + model->files.count; file++)
        if (strcmp(file->name, QD_BRIDGE_CONFIG) == 0) file->name = RELEASE "/" QD_BRIDGE_CONFIG;
    QD_TRY(add_constant(model, QD_MEGATRON_TRACKER, RELEASE));
    return add_checkpoint_files(model, RELEASE "/\n", common);
}

static qd_status add_nemo_files(const qd_megatron_settings *settings, qd_model *model) {
    QD_TRY(qd_megatron_add_nemo_config(settings, model));
    return add_checkpoint_files(model, QD_NEMO_DISTRIBUTED "\n", qd_py_new(&model->arena, QD_PY_DICT));
}

/* The settings name the type that was chosen. */
static qd_status configure(qd_model *model,
                           qd_status (*add_files)(const qd_megatron_settings *, qd_model *)) {
    qd_megatron_settings settings = {0};
    qd_status status = describe(model, &settings);
    if (status == QD_OK) status = add_files(&settings, model);
    qd_megatron_settings_free(&settings);
    QD_TRY_IN(status, "%s", model->path);
    return QD_OK;
}

static qd_status configure_megatron(const qd_sink *sink) {
    return configure(sink->model, add_megatron_files);
}

static qd_status configure_nemo(const qd_sink *sink) {
    return configure(sink->model, add_nemo_files);
}

qd_status qd_megatron_was_lowered(const qd_model *copy, const qd_model *original, bool *was_lowered) {
    *was_lowered = !copy->format_version && !qd_has_rank_files(copy) && qd_has_megatron_names(copy) &&
                   qd_model_find_file(copy, QD_HF_CONFIG);
    if (!*was_lowered || !qd_has_megatron_names(original) || !qd_model_find_file(original, QD_HF_CONFIG))
        return QD_OK;
    if (qd_has_rank_files(original) && qd_distributed_kind_of(copy) != QD_NOT_DISTRIBUTED) return QD_OK;
    /* From one Megatron checkpoint to another, the tracker tells. */
    qd_iteration now, before;
    QD_TRY(qd_find_iteration(copy, &now));
    QD_TRY(qd_find_iteration(original, &before));
    *was_lowered = strcmp(now.name, RELEASE "/") == 0 && strcmp(before.name, now.name) != 0;
    return QD_OK;
}

static qd_status align(qd_model *model, qd_model *original) {
    QD_TRY_IN(qd_megatron_lower_whole(original), "--against %s", original->path);
    QD_TRY(qd_add_local_norms(original));
    return qd_normalize_megatron_names(model, true);
}

/* What came from NeMo goes back as it was. */
static bool wants_translation(const qd_model *source, const qd_recipe *recipe) {
    (void)recipe;
    return !qd_model_find_file(source, QD_NEMO_LAYOUT_FILE) && qd_megatron_can_lower(source);
}

const qd_runtime qd_runtime_megatron_core = {
    .format = &qd_format_megatron,
    .lower = lower_for_megatron,
    .amend = qd_megatron_check_choices,
    .configure = configure_megatron,
    .align = align,
    .takes_families = true,
    .takes_text_only = true,
    .needs_values = true,
    .lowers_new_names = true,
};

#define NEMO_RUNTIME(sink)                                                                                   \
    {                                                                                                        \
        .format = &(sink), .is_wanted = wants_translation, .lower = lower_for_nemo,                          \
        .amend = qd_megatron_check_choices, .configure = configure_nemo, .needs_values = true,               \
        .lowers_new_names = true,                                                                            \
    }

const qd_runtime qd_runtime_nemo = NEMO_RUNTIME(qd_format_nemo);
const qd_runtime qd_runtime_nemo_folder = NEMO_RUNTIME(qd_format_nemo_folder);
