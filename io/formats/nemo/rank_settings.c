#include "rank_settings.h"

#include "arithmetic.h"
#include "hf_config.h"
#include "json_text.h"
#include "nemo.h"
#include "settings.h"

#include <inttypes.h>
#include <stdio.h>

static qd_status add_argument(qd_model_config *config, const char *key, const qd_py *value) {
    char text[32] = "";
    if (qd_py_is(value, QD_PY_BOOL)) snprintf(text, sizeof text, "%s", value->integer ? "true" : "false");
    if (qd_py_is(value, QD_PY_INT)) snprintf(text, sizeof text, "%" PRId64, value->integer);
    if (qd_py_is(value, QD_PY_FLOAT)) snprintf(text, sizeof text, "%g", value->real);
    if (qd_py_string(value)) snprintf(text, sizeof text, "%s", qd_py_string(value));
    return key && *text ? qd_config_add(config, key, text) : QD_OK;
}

qd_status qd_config_read_arguments(qd_model_config *config, const qd_py *root) {
    config->label = "the saved `args`";
    const qd_py *arguments = qd_py_state(qd_py_get(root, "args"));
    for (size_t i = 0; i < qd_py_entries(arguments); i++)
        QD_TRY(add_argument(config, qd_py_string(qd_py_key(arguments, i)), qd_py_value(arguments, i)));
    return add_argument(config, "checkpoint_version", qd_py_get(root, "checkpoint_version"));
}

static qd_status add_sizes(qd_model_config *config, const qd_settings *settings) {
    static const struct {
        const char *key;
        qd_setting_id id;
    } sizes[] = {{"num_layers", QD_N_LAYERS},
                 {"hidden_size", QD_HIDDEN},
                 {"ffn_hidden_size", QD_FFN},
                 {"num_attention_heads", QD_N_HEADS},
                 {"num_query_groups", QD_N_KEY_HEADS},
                 {"kv_channels", QD_HEAD_DIM},
                 {"num_experts", QD_N_EXPERTS},
                 {"moe_ffn_hidden_size", QD_EXPERT_FFN},
                 {"moe_shared_expert_intermediate_size", QD_SHARED_FFN},
                 {"q_lora_rank", QD_QUERY_RANK},
                 {"kv_lora_rank", QD_KV_RANK},
                 {"qk_head_dim", QD_UNTURNED},
                 {"qk_pos_emb_head_dim", QD_ROTARY},
                 {"v_head_dim", QD_VALUE_DIM}};
    for (size_t i = 0; i < QD_COUNT(sizes); i++) {
        char text[32];
        snprintf(text, sizeof text, "%" PRIu64, qd_count_of(settings, sizes[i].id));
        QD_TRY(qd_config_add(config, sizes[i].key, text));
    }
    QD_TRY(qd_config_add(config, "multi_latent_attention", qd_has(settings, QD_KV_RANK) ? "true" : "false"));
    QD_TRY(qd_config_add(config, "share_embeddings_and_output_weights",
                         qd_has(settings, QD_IS_TIED) ? "true" : "false"));
    /* Every family that Megatron trains is gated, and the shapes have to confirm it. */
    return qd_config_add(config, "gated_linear_unit", "true");
}

static qd_status read_json(qd_model_config *config, json_object *json) {
    const qd_family *family = qd_family_of(json);
    if (!family)
        return qd_fail("it has no " QD_NEMO_CONFIG " or saved `args` to tell how the tensors are split; add "
                       "--like with the Hugging Face folder of a model that `qdist families` lists");
    qd_settings settings;
    config->label = QD_HF_CONFIG;
    QD_TRY_IN(qd_read_settings(&settings, family, json), "%s", QD_HF_CONFIG);
    return add_sizes(config, &settings);
}

qd_status qd_read_rank_settings(qd_model *model, const qd_model *like, qd_model_config *config) {
    qd_py *root;
    QD_TRY(qd_nemo_saved_state(model, &config->arena, &root));
    if (root) return qd_config_read_arguments(config, root);
    const qd_side_file *yaml = qd_model_find_file(model, QD_NEMO_CONFIG);
    if (yaml) return qd_config_read_yaml(config, yaml);
    return qd_config_read_json(config, like ? like : model);
}

qd_status qd_config_read_json(qd_model_config *config, const qd_model *model) {
    json_object *json;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &json));
    qd_status status = read_json(config, json);
    json_object_put(json);
    return status;
}

uint64_t qd_config_experts(const qd_model_config *config) {
    return qd_max(qd_config_count(config, "", "num_experts"), qd_config_count(config, "", "num_moe_experts"));
}

qd_status qd_edit_nemo_config(qd_model *model, const qd_model_config *config, const qd_config_edit *edits,
                              size_t n_edits) {
    const qd_side_file *original = qd_model_find_file(model, QD_NEMO_CONFIG);
    if (!original || config->yaml.length == 0) return QD_OK;
    qd_text text = {0};
    qd_status status = qd_config_splice(config, edits, n_edits, &text);
    qd_side_file spliced = {.name = original->name, .size_bytes = text.length};
    if (status == QD_OK) spliced.bytes = qd_arena_copy(&model->arena, text.data, text.length);
    qd_text_free(&text);
    QD_TRY(status);
    QD_NEED(spliced.bytes);
    model->files.items[original - model->files.items] = spliced;
    return QD_OK;
}
