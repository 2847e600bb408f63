#include "compressed_modules.h"

#include "arithmetic.h"
#include "compressed.h"
#include "hf_config.h"
#include "json_text.h"

#include <string.h>

#define READ_DIRECTLY "read directly by the model"

const qd_expert_layout qd_usual_experts = {.gate = "gate_proj", .up = "up_proj", .down = "down_proj"};
static const qd_expert_layout transposed_experts = {
    .gate = "gate_proj", .up = "up_proj", .down = "down_proj", .may_be_transposed = true};
static const qd_expert_layout numbered_experts = {.gate = "w1", .up = "w3", .down = "w2"};
static const qd_expert_layout mixtral_experts = {
    .gate = "w1", .up = "w3", .down = "w2", .block = "block_sparse_moe"};
/* The rows of the gate and of the rest alternate, and stay so. */
static const qd_expert_layout gpt_oss_experts = {.up = "gate_up_proj",
                                                 .down = "down_proj",
                                                 .may_be_transposed = true,
                                                 .packed_up = QD_GPT_OSS_UP_CODES,
                                                 .packed_down = QD_GPT_OSS_DOWN_CODES};

/* Each model type of transformers that departs from the usual: linear modules that keep their names' tails,
 * and experts that load as they were saved. */
static const qd_loader_row model_types[] = {
    {.submodule = QD_IN_ROUTER, .reason = "router"},
    {.submodule = QD_IN_EMBEDDING, .reason = "embedding"},
    {.submodule = QD_IN_HEAD, .reason = "head"},
    {.submodule = QD_IN_INDEXER, .reason = "chooses among tokens"},
    {.types =
         "afmoe|axk1|axk2|bailing_hybrid|beam|cohere2_moe|deepseek_ocr2|deepseek_v2|deepseek_v3|"
         "deepseek_v32|dots1|ernie4_5_moe|exaone_moe|flex_olmo|flint|glm4_moe|glm4_moe_lite|glm4v_moe|"
         "glm5_next*|glm_moe_dsa|hunyuan_v1_moe|hy_v3|jamba|kimi_k2|kimi_k25|kolibri1*|laguna|longcat_flash|"
         "mellum|mimo_v2_flash|minicpm5_moe|nemotron_h|olmoe|param2moe|qwen2_moe|qwen3_5_moe_text|qwen3_moe|"
         "qwen3_next|qwen3_omni_moe*|qwen4_exp_text|qwen4_moe_text|sarvam_mla|sarvam_moe|solar_open|"
         "unlimited_ocr*",
     .experts = &qd_usual_experts},
    {.types = "kimi_linear|minimax_m2|mixtral", .experts = &mixtral_experts},
    {.types = "deepseek_v4", .experts = &numbered_experts},
    {.types = "llama4_text", .traits = QD_SPLITS_EXPERTS, .experts = &transposed_experts},
    {.types = "gemma4|gemma4_text|granitemoe|mistral4|qwen3_vl_moe|qwen3_vl_moe_text",
     .traits = QD_KEEPS_STACKS,
     .experts = &transposed_experts,
     .limit = "experts only with --runtime vllm"},
    {.types = "gpt_oss",
     .traits = QD_KEEPS_STACKS,
     .experts = &gpt_oss_experts,
     .limit = "experts only with --runtime vllm, in int4 or int8"},
    {.types = "gpt2", .limit = "stays in floats"},
    {.types = "bailing_hybrid|glm5_next*|olmo_hybrid|ovis2_5|step3p7", .traits = QD_JOINS_FLOATS},
    {.types = "kimi_linear",
     .if_tensor = "q_conv1d",
     .traits = QD_JOINS_FLOATS,
     .limit = "fp8 or W8A8; int4 and int8 with --runtime vllm"},
    {.types = "qwen4_exp_text|qwen4_moe_text", .if_tensor = "shard_*", .traits = QD_JOINS_FLOATS},
    {.types = "t5|mt5|umt5|longt5|pop2piano|udop|switch_transformers|pix2struct_*",
     .traits = QD_NEEDS_WEIGHT | QD_NOT_IN_VLLM,
     .floats = "wo",
     .reason = READ_DIRECTLY},
    {.types =
         "blt*|bridgetower*|chinese_clip*|clap*|clipseg*|clvp*|cvt|dinov3_vit|"
         "fastspeech2_conformer|funnel|groupvit*|hiera|ijepa|kosmos_2_text_model|kosmos_2_vision_model|"
         "mgp-str|mlcd*|owlv2*|owlvit*|pe_audio*|pvt|pvt_v2|recurrent_gemma|rwkv|sam3|seggpt|swiftformer|"
         "swin2sr|timesformer|videoprism*|vitdet|vjepa2|xclip*|xlstm|pi05|d_fine|deimv2|deformable_detr|lw_"
         "detr|rt_detr*|pp_doclayout*|*grounding-dino|mask2former|oneformer",
     .traits = QD_NEEDS_WEIGHT | QD_NOT_IN_VLLM},
    {.types = "clip|clip_*|falcon|modernbert*|siglip*", .traits = QD_NEEDS_WEIGHT},
    {.types = "mamba|mamba2|falcon_mamba|gpt_bigcode|nanochat|neomme",
     .floats = "dt_proj|out_proj|c_proj|o_proj|down_proj",
     .reason = READ_DIRECTLY,
     .only_if_packed = true},
    {.types = "clvp*", .floats = "c_fc|c_proj", .reason = "Conv1D"},
    {.types = "deepseek_v4", .floats = "wo_a|o_a_proj|compressor", .reason = READ_DIRECTLY},
    {.types = "zamba|zamba2", .floats = "shared_transf*", .reason = "tied"},
    {.types = "gte|hrm_text|jina_embeddings_v3|lara_mini|minimax_m3_vl*|molmo2*|molmo3*|nomic_bert|param2moe|"
              "radio|sapiens2|sarvam_moe",
     .traits = QD_CUTS_ROWS | QD_NEEDS_WEIGHT | QD_RENAMES_LEAVES},
    {.types = "audio-spectrogram-transformer|axk2|bailing_hybrid|beit|cohere_asr*|cosmos3_*|deepseek_v4|deit|"
              "dory|exaone|hunyuan_vl|hy_v4*|ijepa|kimi_k25_vision|lfm3|liquid_codec|minicpm5_"
              "moe|mistral_large4*|pixio|"
              "segformer|swin|timesfm2_5|vit|vit_mae|vit_msn|vivit|*detr*|d_fine|maskformer|pp_doclayout*",
     .traits = QD_RENAMES_LEAVES},
    {.types = "glm5_next*|gpt_oss|hy_v3|jamba|kimi_linear|laguna|lfm2*|step3p*",
     .traits = QD_RENAMES_PARENTS},
    {.types = "blip-2|qwen2_5_omni|qwen3_omni_moe", .traits = QD_SKIPS_FORWARD},
    {.types = "bark|blip|clvp|instructblip|instructblipvideo|kosmos-2|rag",
     .traits = QD_SKIPS_FORWARD | QD_NOT_IN_VLLM},
    {.types = "step3p5_vision", .traits = QD_FLOAT_TOWER},
    {.types =
         "diffusion_gemma|dinov2*|ergo|ibert|inkling*|qianfan_ocr|rf_detr|shieldgemma2|tipsv2*|wavtokenizer",
     .traits = QD_UNLOADABLE},
};
_Static_assert(QD_COUNT(model_types) <= 64, "qd_loader has a bit for each row");

bool qd_names_a_network(const char *glob) {
    static const char *const words[] = {"*encoder*", "*vis*",       "*tower*", "*image*", "*audio*",
                                        "*sam_*",    "*projector*", "*bbox*",  "*mtp*",   NULL};
    return glob && qd_matches_any(glob, words);
}

static const qd_fused_set fused_sets[] = {
    {.members = "q_proj|k_proj|v_proj",
     .last = "v_proj",
     .glob = ".[qkv]_proj" QD_WEIGHT,
     .names = {"qkv_proj", "kv_proj"}},
    {.members = "query|key|value",
     .last = "value",
     .glob = ".[qkv][uea]*[ye]" QD_WEIGHT,
     .names = {"qkv_proj"}},
    {.members = "gate_proj|up_proj",
     .last = "up_proj",
     .glob = ".[gu][ap]*_proj" QD_WEIGHT,
     .names = {"gate_up_proj"}},
    {.members = "w1|w3", .last = "w3", .glob = ".w[13]" QD_WEIGHT, .names = {"gate_up_proj", "w13"}},
    {.members = "c_fc_0|c_fc_1", .last = "c_fc_1", .glob = ".c_fc_[01]" QD_WEIGHT, .names = {"gate_up_proj"}},
    {.members = "q_a_proj|kv_a_proj_with_mqa",
     .last = "kv_a_proj_with_mqa",
     .glob = ".[qk]*_a_proj*" QD_WEIGHT,
     .names = {"fused_qkv_a_proj"}},
    {.members = "in_proj_qkv|in_proj_z",
     .last = "in_proj_z",
     .glob = ".in_proj_[qz]*" QD_WEIGHT,
     .names = {"in_proj_qkvz"}},
    {.members = "in_proj_b|in_proj_a",
     .last = "in_proj_a",
     .glob = ".in_proj_[ab]" QD_WEIGHT,
     .names = {"in_proj_ba"}},
};

bool qd_has_leaf(const qd_module_name *module, const char *list) {
    return qd_is_listed_word(module->leaf, (size_t)(module->end - module->leaf), list);
}

qd_module_name qd_spell_module(const char *name, qd_identity identity) {
    size_t length = strlen(name) - (qd_ends_with(name, QD_WEIGHT) ? strlen(QD_WEIGHT) : 0);
    const char *dot = memrchr(name, '.', length);
    qd_module_name module = {
        .name = name, .leaf = dot ? dot + 1 : name, .end = name + length, .identity = identity};
    qd_name_number layer = qd_list_index(name);
    if (!layer.start || layer.end >= module.end) return module;
    module.layer = layer.start;
    module.tail = layer.end + 1;
    return module;
}

const qd_fused_set *qd_find_fused_set(const qd_module_name *module) {
    for (size_t i = 0; module->leaf > module->name && i < QD_COUNT(fused_sets); i++)
        if (qd_has_leaf(module, fused_sets[i].members)) return &fused_sets[i];
    return NULL;
}

bool qd_is_named_like_linear(const qd_module_name *module) {
    return qd_has_leaf(module,
                       "*proj*|*fc*|*dense*|*linear*|*qkv*|*_out|*_pack|query*|key*|value*|to_*|c_attn|"
                       "w*|W*|q|k|v|o");
}

static bool lists_type(const qd_loader_row *row, const char *type) {
    return row->types && qd_is_listed_word(type, strlen(type), row->types);
}

const char *qd_compressed_limit(const char *model_type) {
    for (size_t i = 0; i < QD_COUNT(model_types); i++)
        if (model_types[i].limit && lists_type(&model_types[i], model_type)) return model_types[i].limit;
    return NULL;
}

static bool has_tensor(const qd_model *model, const char *list) {
    for (size_t i = 0; i < model->tensors.count; i++)
        if (qd_has_listed_word(model->tensors.items[i].name, strlen(model->tensors.items[i].name), list))
            return true;
    return false;
}

/* json-c limits the depth. */
static void add_types(const qd_model *model, qd_loader *loader, json_object *config, bool is_side) {
    const char *type = qd_json_get_string(config, "model_type");
    for (size_t i = 0; type && i < QD_COUNT(model_types); i++) {
        if (!lists_type(&model_types[i], type)) continue;
        if (model_types[i].if_tensor && !has_tensor(model, model_types[i].if_tensor)) continue;
        loader->rows |= (uint64_t)1 << i;
        if (model_types[i].experts) loader->experts = model_types[i].experts;
        *(is_side ? &loader->side_traits : &loader->traits) |= model_types[i].traits;
    }
    json_object_object_foreach(config, key, value) {
        if (json_object_is_type(value, json_type_object))
            add_types(model, loader, value,
                      is_side || qd_is_listed_word(key, strlen(key), "vision_config|audio_config"));
    }
}

/* A base model counts as one that generates, since it is loaded under a head. */
static bool may_generate(json_object *config) {
    static const char *const others[] = {
        "*Classification", "*QuestionAnswering", "*Detection",    "*Segmentation",
        "*Prediction",     "*Retrieval",         "*EncoderModel", NULL};
    json_object *classes = qd_json_get(config, "architectures", json_type_array);
    const char *name = classes ? json_object_get_string(json_object_array_get_idx(classes, 0)) : NULL;
    return !name || !qd_matches_any(name, others);
}

qd_status qd_read_loader(const qd_model *model, qd_loader *loader) {
    json_object *config;
    *loader = (qd_loader){0};
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &config));
    if (config) add_types(model, loader, config, false);
    if (qd_json_get(config, "auto_map", json_type_object)) loader->traits |= QD_CUSTOM_CODE;
    if (qd_json_get_flag(config, "is_encoder_decoder", false) && has_tensor(model, QD_DECODER_WORDS))
        loader->traits |= QD_ENCODES_FIRST;
    if (!may_generate(config)) loader->traits &= ~(unsigned)(QD_ENCODES_FIRST | QD_SKIPS_FORWARD);
    json_object_put(config);
    return QD_OK;
}

const qd_loader_row *qd_find_float_row(const qd_loader *loader, const qd_module_name *module,
                                       bool is_packed) {
    for (size_t i = 0; module->layer && i < QD_COUNT(model_types); i++) {
        const qd_loader_row *row = &model_types[i];
        if (row->submodule && row->submodule == module->identity.submodule) return row;
        if (row->floats && (!row->types || loader->rows >> i & 1) && (is_packed || !row->only_if_packed) &&
            qd_has_listed_word(module->tail, (size_t)(module->end - module->tail), row->floats))
            return row;
    }
    return NULL;
}
