#include "families.h"

#include "arithmetic.h"

#include <string.h>

#define JSON(...) #__VA_ARGS__

enum {
    DENSE = QD_HAS_BASICS | QD_HAS_DENSE_FFN,
    SPARSE = QD_HAS_BASICS | QD_HAS_EXPERTS,
};

static const qd_architecture llama = {
    .name = "llama", .pairs_neighbours = true, .normalizes_experts = true, .takes_rope_factors = true};
static const qd_architecture qwen2 = {.name = "qwen2", .needs_square_queries = true};
static const qd_architecture qwen2moe = {
    .name = "qwen2moe", .needs_square_queries = true, .needs_head = true};
static const qd_architecture qwen3 = {.name = "qwen3"};
static const qd_architecture qwen3moe = {.name = "qwen3moe", .normalizes_experts = true};

// clang-format off
static const char common_defaults[] = JSON({
    "max_position_embeddings": 32768, "rope_theta": 1e4, "rms_norm_eps": 1e-6,
    "sliding_window": 4096, "max_window_layers": 28});

static const qd_family families[] = {
    {.model_type = "llama", .base_class = "LlamaModel", .architecture = &llama,
     .needed_sets = DENSE, .optional_sets = QD_HAS_QKV_BIASES | QD_HAS_OUTPUT_BIAS | QD_HAS_FFN_BIASES,
     .defaults = JSON({"max_position_embeddings": 2048}),
     .fixed = JSON({"use_sliding_window": false, "layer_types": null, "qkv_bias": false})},
    {.model_type = "mistral", .base_class = "MistralModel", .architecture = &llama,
     .needed_sets = DENSE,
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8}),
     .fixed = JSON({"use_sliding_window": true, "max_window_layers": 0})},
    {.model_type = "mixtral", .base_class = "MixtralModel", .architecture = &llama,
     .needed_sets = SPARSE,
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8, "rope_theta": 1e6,
                       "rms_norm_eps": 1e-5, "sliding_window": null, "num_experts_per_tok": 2}),
     .fixed = JSON({"use_sliding_window": true, "max_window_layers": 0, "layer_types": null,
                    "norm_topk_prob": true, "moe_intermediate_size": null})},
    {.model_type = "qwen2", .base_class = "Qwen2Model", .architecture = &qwen2, .fallback = &llama,
     .needed_sets = DENSE | QD_HAS_QKV_BIASES,
     .defaults = JSON({"num_key_value_heads": 32})},
    {.model_type = "qwen2_moe", .base_class = "Qwen2MoeModel", .architecture = &qwen2moe,
     .needed_sets = SPARSE | QD_HAS_SHARED_EXPERT, .optional_sets = QD_HAS_QKV_BIASES,
     .defaults = JSON({"num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": true}),
     .fixed = JSON({"attention_bias": false}), .slides_first_layers = true},
    {.model_type = "qwen3", .base_class = "Qwen3Model", .architecture = &qwen3,
     .needed_sets = DENSE | QD_HAS_QK_NORMS,
     .defaults = JSON({"num_key_value_heads": 32, "head_dim": 128})},
    {.model_type = "qwen3_moe", .base_class = "Qwen3MoeModel", .architecture = &qwen3moe,
     .needed_sets = SPARSE | QD_HAS_QK_NORMS,
     .defaults = JSON({"num_key_value_heads": 4, "num_experts_per_tok": 8}),
     .fixed = JSON({"max_window_layers": 0, "layer_types": null})},
};
// clang-format on

static qd_status add_settings(json_object *config, const char *text, bool replaces) {
    if (!text) return QD_OK;
    json_object *settings;
    QD_TRY(qd_json_parse(text, strlen(text), &settings));
    qd_status status = QD_OK;
    for (struct lh_entry *entry = json_object_get_object(settings)->head; entry; entry = entry->next) {
        if (!replaces && json_object_object_get_ex(config, lh_entry_k(entry), NULL)) continue;
        if (json_object_object_add(config, lh_entry_k(entry), lh_entry_v(entry)) == 0)
            json_object_get(lh_entry_v(entry));
        else
            status = qd_fail_memory();
    }
    json_object_put(settings);
    return status;
}

qd_status qd_find_family(json_object *config, const qd_family **family) {
    const char *type = qd_json_get_string(config, "model_type");
    for (size_t i = 0; type && i < QD_COUNT(families); i++) {
        if (strcmp(families[i].model_type, type) != 0) continue;
        *family = &families[i];
        QD_TRY(add_settings(config, families[i].fixed, true));
        QD_TRY(add_settings(config, families[i].defaults, false));
        return add_settings(config, common_defaults, false);
    }
    qd_set_message("its model_type is '%s', and qdist writes GGUF for", type ? type : "");
    for (size_t i = 0; i < QD_COUNT(families); i++)
        qd_set_message("%s %s%s", qd_message(), families[i].model_type,
                       i + 1 < QD_COUNT(families) ? "," : "");
    return qd_fail("%s; make a float GGUF with llama.cpp's convert_hf_to_gguf.py, and give qdist that",
                   qd_message());
}
