/* Finding a checkpoint's settings. A trainer's YAML file comes before Megatron-LM's `args`, which say less.
 */
#include "settings_dialects.h"

#include "arithmetic.h"
#include "dcp.h"
#include "file.h"
#include "layout_mark.h"
#include "nemo.h"
#include "settings.h"
#include "torch.h"
#include "torch_container.h"
#include "yaml_tree.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define ARGUMENTS "the saved `args`"

enum { MAX_ARGUMENTS = 100 * 1000, MAX_VALUES = 1000 * 1000, MAX_TEXT_BYTES = 256 };

static const struct {
    const char *name, *section;
    qd_megatron_trainer trainer;
} yaml_files[] = {
    {QD_BRIDGE_CONFIG, "model", QD_BRIDGE},
    {QD_NEMO_2_CONFIG, "config", QD_NEMO_2},
    {QD_NEMO_CONFIG, NULL, QD_NEMO_1},
};

void qd_megatron_settings_free(qd_megatron_settings *settings) {
    json_object_put(settings->values);
    *settings = (qd_megatron_settings){0};
}

void qd_summarize_settings(qd_megatron_settings *settings) {
    const json_object *values = settings->values;
    settings->has_zero_centered_norms = qd_json_get_flag(values, "layernorm_zero_centered_gamma", false);
    settings->interleaves_rope = qd_json_get_flag(values, "rotary_interleaved", false);
    qd_json_get_count(values, "tensor_model_parallel_size", &settings->n_tensor_ranks);
    qd_json_get_count(values, "pipeline_model_parallel_size", &settings->n_pipeline_ranks);
    qd_json_get_count(values, "expert_model_parallel_size", &settings->n_expert_ranks);
}

/* Megatron-Bridge's newer classes keep Megatron Core's settings in a section of their own, and NeMo 2 has the
 * tokenizer beside the model's. */
static qd_status take_section(json_object *root, const char *name, qd_megatron_settings *settings) {
    json_object *section = name ? qd_json_get(root, name, json_type_object) : root;
    if (!section) return qd_fail("it has no section '%s'; mend it, or remove the file", name);
    QD_TRY(qd_copy_settings(section, &settings->values));
    json_object *core = qd_json_get(section, "transformer", json_type_object);
    if (core) QD_TRY(qd_add_members(settings->values, core, QD_WORDS("*")));
    json_object *tokenizer = qd_json_get(root, "tokenizer", json_type_object);
    if (!tokenizer) return QD_OK;
    QD_NEED(json_object_object_add(settings->values, "tokenizer", tokenizer) == 0);
    json_object_get(tokenizer);
    return QD_OK;
}

static qd_status read_yaml(const qd_model *model, qd_megatron_settings *settings) {
    qd_iteration iteration;
    QD_TRY(qd_find_iteration(model, &iteration));
    for (size_t i = 0; i < QD_COUNT(yaml_files); i++) {
        char name[64];
        snprintf(name, sizeof name, "%s%s", iteration.name, yaml_files[i].name);
        const qd_side_file *file = qd_model_find_file(model, name);
        if (!file) continue;
        settings->trainer = yaml_files[i].trainer;
        settings->label = file->name;
        json_object *root;
        QD_TRY(qd_yaml_load(file, &root));
        qd_status status = take_section(root, yaml_files[i].section, settings);
        json_object_put(root);
        QD_TRY_IN(status, "%s", file->name);
        break;
    }
    return QD_OK;
}

/* What JSON has no value for becomes a word, which no setting takes for a number. */
static json_object *new_scalar(const qd_py *value) {
    if (qd_py_is(value, QD_PY_BOOL)) return json_object_new_boolean(value->integer != 0);
    if (qd_py_is(value, QD_PY_INT)) return json_object_new_int64(value->integer);
    if (qd_py_is(value, QD_PY_FLOAT) && isfinite(value->real)) return json_object_new_double(value->real);
    const char *text =
        qd_py_is(value, QD_PY_STRING) || qd_py_is(value, QD_PY_GLOBAL) ? value->text : "an object";
    return json_object_new_string_len(text, (int)strnlen(text, MAX_TEXT_BYTES));
}

static qd_status fill_list(json_object *list, const qd_py *sequence) {
    for (size_t i = 0; i < qd_min(qd_py_length(sequence), QD_MAX_LAYERS); i++) {
        json_object *item = new_scalar(qd_py_item(sequence, i));
        QD_NEED(item);
        if (json_object_array_add(list, item) == 0) continue;
        json_object_put(item);
        return qd_fail_memory();
    }
    return QD_OK;
}

static qd_status add_argument(json_object *values, const char *key, const qd_py *argument, size_t *n_values) {
    bool is_list = qd_py_is(argument, QD_PY_LIST) || qd_py_is(argument, QD_PY_TUPLE);
    json_object *value = NULL;
    if (!qd_py_is(argument, QD_PY_NONE))
        QD_NEED(value = is_list ? json_object_new_array() : new_scalar(argument));
    if (json_object_object_add(values, key, value) != 0) {
        json_object_put(value);
        return qd_fail_memory();
    }
    if (is_list) QD_TRY(fill_list(value, argument));
    *n_values += qd_json_length(value);
    return *n_values <= MAX_VALUES ? QD_OK : qd_fail("its `args` pass the limit of %d values", MAX_VALUES);
}

static qd_status take_arguments(const qd_py *root, qd_megatron_settings *settings) {
    const qd_py *saved = qd_py_get(root, "args"),
                *arguments = qd_py_state(saved) ? qd_py_state(saved) : saved;
    if (qd_py_entries(arguments) == 0) return QD_OK;
    if (qd_py_entries(arguments) > MAX_ARGUMENTS)
        return qd_fail("its `args` pass the limit of %d names", MAX_ARGUMENTS);
    settings->trainer = QD_MEGATRON_LM;
    settings->label = ARGUMENTS;
    QD_NEED(settings->values = json_object_new_object());
    size_t n_values = 0;
    for (size_t i = 0; i < qd_py_entries(arguments); i++) {
        const qd_py *key = qd_py_key(arguments, i);
        if (qd_py_is(key, QD_PY_STRING) && key->count <= MAX_TEXT_BYTES)
            QD_TRY(add_argument(settings->values, key->text, qd_py_value(arguments, i), &n_values));
    }
    return QD_OK;
}

typedef struct {
    const qd_model *model;
    qd_megatron_settings *settings;
    qd_text *pickled; /* gets the state that holds the arguments; or NULL */
    qd_model scratch; /* has the stores that reading needs */
    qd_reader reader;
} searcher;

/* Loading it checks an archive's checksum. */
static qd_status load(searcher *s, const qd_side_file *file, qd_range *range) {
    const void *bytes = file->bytes;
    if (!bytes) {
        qd_text text = {0};
        qd_status status = qd_side_file_load(file, &text);
        if (status == QD_OK) bytes = qd_arena_copy(&s->scratch.arena, text.data, text.length);
        qd_text_free(&text);
        QD_TRY(status);
        QD_NEED(bytes);
    }
    return qd_add_memory_range(&s->scratch, s->model->path, bytes, file->size_bytes, range);
}

/* A byte entry has the state in a list. */
static qd_status take_state(const searcher *s, qd_py *root) {
    if (qd_py_is(root, QD_PY_LIST) || qd_py_is(root, QD_PY_TUPLE)) root = qd_py_item(root, 0);
    QD_TRY(take_arguments(root, s->settings));
    return s->pickled && s->settings->values ? qd_pickle_write(root, 2, s->pickled) : QD_OK;
}

static qd_status read_torch_file(searcher *s, qd_range range) {
    qd_torch_container container = {0};
    qd_status status = qd_torch_container_open(&s->reader, &s->scratch, range, &container);
    if (status == QD_OK) status = take_state(s, container.root);
    qd_torch_container_close(&container);
    return status;
}

/* The byte entries lie joined in the index's order. */
static qd_status read_common_entry(searcher *s, const qd_dcp_index *index, const qd_side_file *entries) {
    uint64_t offset_bytes = 0;
    for (size_t i = 0; i < qd_py_entries(index->entries); i++) {
        const char *name = qd_py_string(qd_py_key(index->entries, i));
        const qd_dcp_item *item =
            qd_dcp_is_bytes(qd_py_value(index->entries, i)) ? qd_dcp_find(index, name, NULL, 0) : NULL;
        if (!item) continue;
        if (!qd_within(offset_bytes, item->size_bytes, entries->size_bytes))
            return qd_fail("its byte entries are not as long as its index says; convert the original again");
        if (qd_starts_with(name, "common_state/")) {
            qd_range range;
            QD_TRY(load(s, entries, &range));
            range.offset_bytes += offset_bytes;
            range.size_bytes = item->size_bytes;
            QD_TRY_IN(read_torch_file(s, range), "entry '%s'", name);
            break;
        }
        offset_bytes += item->size_bytes;
    }
    return QD_OK;
}

static qd_status read_distributed(searcher *s) {
    const qd_side_file *common = qd_model_find_file(s->model, QD_DCP_FORM "state/common.pt");
    if (!common) common = qd_model_find_file(s->model, QD_ZARR_FORM "state/common.pt");
    qd_range range;
    if (common) {
        QD_TRY(load(s, common, &range));
        QD_TRY_IN(read_torch_file(s, range), "common.pt");
    }
    const qd_side_file *form = qd_model_find_file(s->model, QD_DCP_INDEX_FORM),
                       *entries = qd_model_find_file(s->model, QD_DCP_BYTES_FORM);
    if (s->settings->values || !form || !entries) return QD_OK;
    QD_TRY(load(s, form, &range));
    qd_dcp_index index = {0};
    qd_status status = qd_dcp_index_read(&s->reader, range, &index);
    if (status == QD_OK) status = read_common_entry(s, &index, entries);
    qd_arena_free(&index.arena);
    return status;
}

/* Every rank's file has the same. */
static qd_status read_rank_file(searcher *s) {
    for (size_t i = 0; i < s->model->files.count; i++) {
        const qd_side_file *file = &s->model->files.items[i];
        if (!qd_matches_any(file->name,
                            QD_WORDS(QD_NEMO_ARGUMENTS_FILE, QD_NEMO_RANK_FORM "*" QD_TORCH_TREE_ENDING,
                                     QD_TORCH_FORM QD_TORCH_TREE_ENDING)))
            continue;
        qd_range range;
        qd_py *root;
        QD_TRY(load(s, file, &range));
        QD_TRY(qd_pickle_parse(&s->reader, range, &s->scratch.arena, &root, NULL));
        return take_arguments(root, s->settings);
    }
    return QD_OK;
}

static qd_status read_arguments(const qd_model *model, qd_megatron_settings *settings) {
    searcher s = {.model = model, .settings = settings};
    qd_status status = read_distributed(&s);
    if (status == QD_OK && !settings->values) status = read_rank_file(&s);
    qd_reader_close(&s.reader);
    qd_model_free(&s.scratch);
    return status;
}

qd_status qd_megatron_keep_arguments(qd_model *model) {
    if (qd_model_find_file(model, QD_NEMO_ARGUMENTS_FILE)) return QD_OK;
    qd_megatron_settings settings = {0};
    qd_text pickled = {0};
    searcher s = {.model = model, .settings = &settings, .pickled = &pickled};
    qd_status status = read_distributed(&s);
    if (status == QD_OK && pickled.length) status = qd_add_side_text(model, QD_NEMO_ARGUMENTS_FILE, &pickled);
    qd_reader_close(&s.reader);
    qd_model_free(&s.scratch);
    qd_text_free(&pickled);
    qd_megatron_settings_free(&settings);
    return status;
}

qd_status qd_megatron_read_settings(qd_model *model, qd_megatron_settings *settings) {
    *settings = (qd_megatron_settings){0};
    QD_TRY(read_yaml(model, settings));
    if (!settings->values) QD_TRY(read_arguments(model, settings));
    if (!settings->values) QD_TRY(qd_read_layout_mark(model, settings));
    if (!settings->values) return QD_OK;
    QD_TRY_IN(qd_adopt_settings(settings->values, settings->trainer), "%s", settings->label);
    for (const char *const *key = QD_WORDS("layernorm_zero_centered_gamma", "rotary_interleaved"); *key;
         key++)
        QD_TRY_IN(qd_read_flag(settings->values, *key, &(bool){false}), "%s", settings->label);
    qd_summarize_settings(settings);
    return QD_OK;
}
