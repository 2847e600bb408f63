#include "architecture.h"

#include "arithmetic.h"
#include "entries.h"
#include "hf_config.h"
#include "reader.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum {
    DENSE = QD_HAS_BASICS | QD_HAS_DENSE_FFN,
    SPARSE = QD_HAS_BASICS | QD_HAS_EXPERTS,
    BIASES = QD_HAS_QKV_BIASES | QD_HAS_OTHER_BIASES,
};

static const qd_architecture architectures[] = {
    {"llama", "llama", DENSE, BIASES, .pairs_neighbours = true, .rope_theta = 1e4, 1e-6},
    {"mistral", "llama", DENSE, .pairs_neighbours = true, .rope_theta = 1e4, 1e-6},
    {"mixtral", "llama", SPARSE, .pairs_neighbours = true, .normalizes_experts = true, 1e6, 1e-5},
    {"qwen2", "qwen2", DENSE | QD_HAS_QKV_BIASES, .rope_theta = 1e4, 1e-6},
    {"qwen2_moe", "qwen2moe", SPARSE | QD_HAS_SHARED_EXPERT | QD_HAS_HEAD, QD_HAS_QKV_BIASES,
     .rope_theta = 1e4, 1e-6},
    {"qwen3", "qwen3", DENSE | QD_HAS_QK_NORMS, .rope_theta = 1e4, 1e-6},
    {"qwen3_moe", "qwen3moe", SPARSE | QD_HAS_QK_NORMS, .normalizes_experts = true, 1e4, 1e-6},
};

enum { MAX_SIZE = 1 << 24, MAX_HEAD = 1 << 14 };

static qd_status find_architecture(qd_llm *llm) {
    const char *type = qd_json_get_string(llm->config, "model_type");
    for (size_t i = 0; type && i < QD_COUNT(architectures); i++)
        if (strcmp(architectures[i].model_type, type) == 0)
            return llm->architecture = &architectures[i], QD_OK;
    qd_set_message("its model_type is '%s', and qdist writes GGUF for", type ? type : "");
    for (size_t i = 0; i < QD_COUNT(architectures); i++)
        qd_set_message("%s %s%s", qd_message(), architectures[i].model_type,
                       i + 1 < QD_COUNT(architectures) ? "," : "");
    return qd_fail("%s; make a float GGUF with llama.cpp's convert_hf_to_gguf.py, and give qdist that",
                   qd_message());
}

/* NaN if the setting is there and is no number, such as one in quotes. */
static double number_of(const json_object *object, const char *key, double otherwise) {
    return qd_json_get_number(object, key, json_object_object_get(object, key) ? NAN : otherwise);
}

static qd_status check_numbers(const json_object *object) {
    static const char *const keys[] = {"rope_theta",
                                       "rms_norm_eps",
                                       "partial_rotary_factor",
                                       "factor",
                                       "low_freq_factor",
                                       "high_freq_factor",
                                       "attention_factor",
                                       "beta_fast",
                                       "beta_slow",
                                       "original_max_position_embeddings"};
    for (size_t i = 0; i < QD_COUNT(keys); i++)
        if (!(number_of(object, keys[i], 1) > 0))
            return qd_fail("%s is not a number above 0, without quotes; mend it", keys[i]);
    return QD_OK;
}

/* `otherwise` is 0 for a setting that must be there. */
static qd_status read_size(const qd_llm *llm, const char *key, uint64_t otherwise, uint64_t *size) {
    double number = number_of(llm->config, key, (double)otherwise);
    if (number >= 1 && number <= MAX_SIZE && number == floor(number)) return *size = (uint64_t)number, QD_OK;
    return qd_fail("%s is missing, or not a count from 1 to %d; mend it", key, MAX_SIZE);
}

static qd_status read_experts(qd_llm *llm) {
    uint64_t *sizes = llm->sizes, n_experts = 0;
    qd_json_get_count(llm->config, "num_local_experts", &n_experts);
    QD_TRY(read_size(llm, "num_experts", n_experts, &sizes[QD_EXPERTS]));
    QD_TRY(read_size(llm, "moe_intermediate_size", sizes[QD_FFN], &sizes[QD_EXPERT_FFN]));
    if (llm->architecture->needed_sets & QD_HAS_SHARED_EXPERT)
        QD_TRY(read_size(llm, "shared_expert_intermediate_size", 0, &sizes[QD_SHARED_FFN]));
    if (qd_json_length(qd_json_get(llm->config, "mlp_only_layers", json_type_array)) > 0 ||
        number_of(llm->config, "decoder_sparse_step", 1) != 1)
        return qd_fail("llama.cpp needs experts in every layer, which mlp_only_layers or decoder_sparse_step "
                       "rules out; serve this model with --to hf");
    /* Mixtral has no such setting. */
    bool normalizes = qd_json_get_flag(llm->config, "norm_topk_prob",
                                       strcmp(llm->architecture->model_type, "mixtral") == 0);
    if (normalizes == llm->architecture->normalizes_experts) return QD_OK;
    return qd_fail("llama.cpp runs %s only with norm_topk_prob %s, so it would compute another model; serve "
                   "this one with --to hf",
                   llm->architecture->name, llm->architecture->normalizes_experts ? "true" : "false");
}

static qd_status read_sizes(qd_llm *llm) {
    uint64_t *sizes = llm->sizes;
    QD_TRY(find_architecture(llm));
    QD_TRY(check_numbers(llm->config));
    QD_TRY(check_numbers(qd_json_get(llm->config, "rope_scaling", json_type_object)));
    QD_TRY(check_numbers(qd_json_get(llm->config, "rope_parameters", json_type_object)));
    const char *activation = qd_json_get_string(llm->config, "hidden_act");
    if (activation && strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        return qd_fail("hidden_act is '%s', and llama.cpp would compute silu; serve this model with --to hf",
                       activation);
    QD_TRY(read_size(llm, "num_hidden_layers", 0, &llm->n_layers));
    QD_TRY(read_size(llm, "num_attention_heads", 0, &llm->n_heads));
    QD_TRY(read_size(llm, "num_key_value_heads", llm->n_heads, &llm->n_key_heads));
    QD_TRY(read_size(llm, "hidden_size", 0, &sizes[QD_HIDDEN]));
    QD_TRY(read_size(llm, "vocab_size", 0, &sizes[QD_VOCABULARY]));
    QD_TRY(read_size(llm, "intermediate_size", 0, &sizes[QD_FFN]));
    QD_TRY(read_size(llm, "head_dim", sizes[QD_HIDDEN] / llm->n_heads, &sizes[QD_HEAD]));
    if (sizes[QD_HEAD] % 2 != 0 || sizes[QD_HEAD] > MAX_HEAD)
        return qd_fail("head_dim must be even, and at most %d; mend it", MAX_HEAD);
    sizes[QD_ONE] = 1;
    sizes[QD_QUERIES] = llm->n_heads * sizes[QD_HEAD];
    sizes[QD_KEYS] = llm->n_key_heads * sizes[QD_HEAD];
    return llm->architecture->needed_sets & QD_HAS_EXPERTS ? read_experts(llm) : QD_OK;
}

qd_status qd_llm_read(qd_llm *llm, const qd_model *model) {
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &llm->config));
    if (!llm->config)
        return qd_fail("it has no " QD_HF_CONFIG
                       ", and GGUF needs the model's settings; give the Hugging Face folder, or a GGUF file");
    QD_TRY_IN(read_sizes(llm), QD_HF_CONFIG);
    return QD_OK;
}

/* transformers 5 keeps theta with the scaling, under a new key. */
static json_object *rope_of(const qd_llm *llm) {
    json_object *scaling = qd_json_get(llm->config, "rope_scaling", json_type_object);
    return scaling ? scaling : qd_json_get(llm->config, "rope_parameters", json_type_object);
}

static const char *rope_type(const qd_llm *llm) {
    const char *type = qd_json_get_string(rope_of(llm), "rope_type");
    if (!type) type = qd_json_get_string(rope_of(llm), "type");
    return type ? type : "default";
}

static double rope_theta(const qd_llm *llm) {
    double theta = qd_json_get_number(llm->config, "rope_theta", llm->architecture->rope_theta);
    theta = qd_json_get_number(qd_json_get(llm->config, "rope_parameters", json_type_object), "rope_theta",
                               theta);
    return qd_json_get_number(rope_of(llm), "rope_theta", theta);
}

qd_status qd_llm_add_rope_tensor(const qd_llm *llm, qd_model *model) {
    if (strcmp(rope_type(llm), "llama3") != 0) return QD_OK;
    json_object *rope = rope_of(llm);
    double factor = qd_json_get_number(rope, "factor", 8),
           low = qd_json_get_number(rope, "low_freq_factor", 1),
           high = qd_json_get_number(rope, "high_freq_factor", 4),
           context = qd_json_get_number(rope, "original_max_position_embeddings", 8192);
    uint64_t n_pairs = llm->sizes[QD_HEAD] / 2;
    float *divisors;
    QD_NEW(&model->arena, divisors, n_pairs);
    for (uint64_t i = 0; i < n_pairs; i++) {
        double wavelength = 2 * M_PI * pow(rope_theta(llm), (double)i / (double)n_pairs);
        double unscaled = fmin(1, fmax(0, (context / wavelength - low) / (high - low)));
        divisors[i] = (float)(1 / ((1 - unscaled) / factor + unscaled));
    }
    qd_range range;
    qd_tensor *tensor;
    QD_TRY(qd_add_memory_range(model, QD_HF_CONFIG, divisors, n_pairs * sizeof *divisors, &range));
    QD_TRY(qd_model_add_tensor(model, "rope_freqs.weight", QD_F32, &n_pairs, 1, &tensor));
    tensor->parts->store = range.store;
    tensor->alias = tensor->name;
    return QD_OK;
}

typedef struct {
    char text[96];
} key_text;

static key_text key_for(const qd_llm *llm, const char *setting) {
    key_text key;
    snprintf(key.text, sizeof key.text, "%s.%s", llm->architecture->name, setting);
    return key;
}

static qd_status describe_yarn(const qd_llm *llm, uint64_t context, qd_text *entries) {
    static const struct {
        const char *key;
        double usual;
    } fixed[] = {{"beta_fast", 32}, {"beta_slow", 1}, {"mscale", 0}, {"mscale_all_dim", 0}};
    json_object *rope = rope_of(llm);
    for (size_t i = 0; i < QD_COUNT(fixed); i++)
        if (qd_json_get_number(rope, fixed[i].key, fixed[i].usual) != fixed[i].usual)
            return qd_fail(
                "llama.cpp would ignore YaRN's %s; remove it, and give llama.cpp its --yarn options",
                fixed[i].key);
    if (!qd_json_get_flag(rope, "truncate", true))
        return qd_fail("llama.cpp would ignore YaRN's truncate; serve this model with --to hf");
    double usual = 1 + log(qd_json_get_number(rope, "factor", 1)) / 10,
           wanted = qd_json_get_number(rope, "attention_factor", usual);
    if (wanted != usual)
        qd_gguf_put_float(entries, key_for(llm, "rope.scaling.attn_factor").text, (float)(wanted / usual));
    context = (uint64_t)fmin(qd_json_get_number(rope, "original_max_position_embeddings", (double)context),
                             MAX_SIZE);
    qd_gguf_put_count(entries, key_for(llm, "rope.scaling.original_context_length").text, (uint32_t)context);
    return QD_OK;
}

static qd_status describe_rope(const qd_llm *llm, qd_model *model, uint64_t context, qd_text *entries) {
    const char *type = rope_type(llm);
    double share = qd_json_get_number(llm->config, "partial_rotary_factor", 1);
    if (qd_json_get_number(rope_of(llm), "partial_rotary_factor", share) != 1)
        return qd_fail("partial_rotary_factor is not 1, which llama.cpp cannot run for %s; serve this model "
                       "with --to hf",
                       llm->architecture->name);
    qd_gguf_put_float(entries, key_for(llm, "rope.freq_base").text, (float)rope_theta(llm));
    if (strcmp(type, "default") == 0 || strcmp(type, "llama3") == 0) return QD_OK;
    if (strcmp(type, "dynamic") == 0)
        return qd_model_note(
            model, "GGUF has no dynamic rope scaling, so the model is right up to %" PRIu64 " tokens",
            context);
    if (strcmp(type, "linear") != 0 && strcmp(type, "yarn") != 0)
        return qd_fail("the rope type is '%s', and qdist knows linear, yarn, llama3 and dynamic; remove the "
                       "scaling, or make a float "
                       "GGUF with llama.cpp's convert_hf_to_gguf.py",
                       type);
    double factor = qd_json_get_number(rope_of(llm), "factor", 0);
    if (!(factor > 0)) return qd_fail("the rope's scaling has no factor; mend it");
    qd_gguf_put_text(entries, key_for(llm, "rope.scaling.type").text, type);
    qd_gguf_put_float(entries, key_for(llm, "rope.scaling.factor").text, (float)factor);
    return strcmp(type, "yarn") == 0 ? describe_yarn(llm, context, entries) : QD_OK;
}

static qd_status describe(const qd_llm *llm, qd_model *model, qd_text *entries) {
    const uint64_t *sizes = llm->sizes;
    uint64_t context, n_used = 0, window;
    QD_TRY(read_size(llm, "max_position_embeddings", 2048, &context));
    if (sizes[QD_EXPERTS]) QD_TRY(read_size(llm, "num_experts_per_tok", 0, &n_used));
    if (n_used > sizes[QD_EXPERTS])
        return qd_fail("num_experts_per_tok is more than there are experts; mend it");
    const struct {
        const char *setting;
        uint64_t value;
    } counts[] = {
        {"block_count", llm->n_layers},
        {"context_length", context},
        {"embedding_length", sizes[QD_HIDDEN]},
        {"feed_forward_length", sizes[QD_FFN]},
        {"vocab_size", sizes[QD_VOCABULARY]},
        {"attention.head_count", llm->n_heads},
        {"attention.head_count_kv", llm->n_key_heads},
        {"attention.key_length", sizes[QD_HEAD]},
        {"attention.value_length", sizes[QD_HEAD]},
        {"rope.dimension_count", sizes[QD_HEAD]},
        {"expert_count", sizes[QD_EXPERTS]},
        {"expert_used_count", n_used},
        {"expert_feed_forward_length", sizes[QD_EXPERT_FFN]},
        {"expert_shared_feed_forward_length", sizes[QD_SHARED_FFN]},
    };
    qd_gguf_put_text(entries, "general.architecture", llm->architecture->name);
    qd_gguf_put_text(entries, "general.type", "model");
    for (size_t i = 0; i < QD_COUNT(counts); i++)
        if (counts[i].value)
            qd_gguf_put_count(entries, key_for(llm, counts[i].setting).text, (uint32_t)counts[i].value);
    qd_gguf_put_float(
        entries, key_for(llm, "attention.layer_norm_rms_epsilon").text,
        (float)qd_json_get_number(llm->config, "rms_norm_eps", llm->architecture->norm_epsilon));
    if (qd_json_get_flag(llm->config, "use_sliding_window", true) &&
        qd_json_get_count(llm->config, "sliding_window", &window) && window < context)
        QD_TRY(qd_model_note(
            model, "llama.cpp has no sliding window for %s, so the model is right up to %" PRIu64 " tokens",
            llm->architecture->name, window));
    return describe_rope(llm, model, context, entries);
}

qd_status qd_llm_describe(const qd_llm *llm, qd_model *model, qd_text *entries) {
    QD_TRY_IN(describe(llm, model, entries), QD_HF_CONFIG);
    return QD_OK;
}
