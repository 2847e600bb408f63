/* A checkpoint's config.json: a given one is held to the settings, and without one the settings make it. */
#include "computation.h"

#include "arithmetic.h"
#include "config_tokenizer.h"
#include "file.h"
#include "hf_config.h"
#include "nemo.h"
#include "settings_dialects.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define NAME_LIKE "add --like with the Hugging Face folder of the model, which needs no weights"

/* The largest that released models with latent attention have. */
static const double MAX_LATENT_EPSILON = 1.01e-5;

/* A trainer saves all of its settings. Where one of these is missing, an absent setting need not have had its
 * default. */
static const char *const essential_keys[] = {"num_layers",
                                             "hidden_size",
                                             "num_attention_heads",
                                             "normalization",
                                             "activation_func",
                                             "position_embedding_type",
                                             NULL};

/* Other classes and layers may compute what no setting tells. */
static const char *const known_classes[] = {"",
                                            "*GPTModelConfig",
                                            "GPTModelProvider",
                                            "MLAModelProvider",
                                            "GPTConfig",
                                            "Llama[23CM]*",
                                            "CodeLlama*",
                                            "Mistral*",
                                            "Mixtral*",
                                            "Qwen2[5CM]*",
                                            "Qwen3[CM]*",
                                            "DeepSeekV[23][CLM]*",
                                            "DeepSeekConfig",
                                            "KimiK2*",
                                            "Moonlight*",
                                            "GLM45[AM]*",
                                            "GLMMoEModel*",
                                            "GPTOSS*",
                                            "Gemma[CM]*",
                                            "CodeGemma*",
                                            "Gemma[23][CM]*",
                                            NULL};
static const char *const known_layers[] = {"",
                                           "megatron.core.models.gpt.gpt_layer_specs*",
                                           "*.default_layer_spec",
                                           "*.local_layer_spec",
                                           "*.transformer_engine*_layer_spec",
                                           "*.gemma[23]_layer_spec",
                                           NULL};

/* Some trainers' layers have these without a setting for them. */
static const struct {
    const char *glob, *key;
} telling_tensors[] = {
    {"*.shared_experts.gate_weight", "moe_shared_expert_gate"},
    {"*.self_attention.k*_layernorm.weight", "qk_layernorm"},
    {"*.linear_kv_up_proj.layer_norm_weight", "qk_layernorm"},
    {"*.linear_qkv.bias", "add_qkv_bias"},
};

typedef struct {
    const qd_megatron_settings *settings;
    qd_model *model;
    const qd_model *like;
    json_object *values, *config;
    const qd_tensor *embedding;
    /* Versions of Megatron-LM differ in whether they pass some arguments on to the model. */
    qd_computation trained, unheeded;
    qd_computation served;
} settler;

static const char *find_missing_key(const settler *s) {
    for (const char *const *key = essential_keys; *key; key++)
        if (!json_object_object_get(s->values, *key)) return *key;
    return NULL;
}

static qd_status look_at_tensors(settler *s) {
    bool is_seen[QD_COUNT(telling_tensors)] = {0};
    for (const qd_tensor *t = s->model->tensors.items; t < s->model->tensors.items + s->model->tensors.count;
         t++) {
        if (!s->embedding && t->n_dims == 2 && qd_ends_with(t->name, "embedding.word_embeddings.weight"))
            s->embedding = t;
        for (size_t i = 0; i < QD_COUNT(telling_tensors); i++)
            is_seen[i] = is_seen[i] || qd_matches_any(t->name, QD_WORDS(telling_tensors[i].glob));
    }
    for (size_t i = 0; i < QD_COUNT(telling_tensors); i++)
        if (is_seen[i]) QD_TRY(qd_put_setting(s->values, telling_tensors[i].key, "true"));
    return QD_OK;
}

static qd_status read_trained(settler *s) {
    qd_megatron_trainer trainer = s->settings->trainer;
    QD_TRY_IN(qd_computation_of_settings(s->values, trainer, &s->trained), "%s", s->settings->label);
    const double *facts = s->trained.facts;
    if (facts[QD_FACT_KV_RANK] != 0 && facts[QD_FACT_EPSILON] > MAX_LATENT_EPSILON)
        return qd_fail(
            "%s: layernorm_epsilon is %g, and transformers' latent norms always add 1e-06; " QD_KEEP_NAMES,
            s->settings->label, facts[QD_FACT_EPSILON]);
    s->unheeded = s->trained;
    if (trainer != QD_MEGATRON_LM) return QD_OK;
    json_object *values = NULL;
    qd_status status = qd_copy_settings(s->values, &values);
    if (status == QD_OK) {
        json_object_object_del(values, "rope_scaling_factor");
        json_object_object_del(values, "seq_len_interpolation_factor");
        /* Before this argument came, latent attention's original context was max_position_embeddings. */
        if (!json_object_object_get_ex(values, "cache_mla_latents", NULL))
            status = qd_suggest(&(qd_settings){.config = values}, "original_max_position_embeddings", "%.0f",
                                s->trained.facts[QD_FACT_CONTEXT]);
    }
    if (status == QD_OK) status = qd_computation_of_settings(values, trainer, &s->unheeded);
    json_object_put(values);
    return status;
}

/* What the settings leave open is taken to be as the config says. */
static qd_status fill_in(settler *s) {
    qd_text members = {0};
    json_object *implied;
    qd_write_settings(&s->served, &members);
    QD_TRY(qd_parse_members(&members, &implied));
    qd_status status = qd_add_members(s->values, implied, QD_WORDS("*"));
    json_object_put(implied);
    QD_TRY(status);
    if (s->served.facts[QD_FACT_EMBEDDING_SCALE] == 1) return QD_OK;
    return qd_suggest(&(qd_settings){.config = s->values}, "apply_embedding_scaling", "true");
}

static uint64_t count_of(const json_object *values, const char *key, uint64_t otherwise) {
    uint64_t count;
    return qd_json_get_count(values, key, &count) && count > 0 && count <= INT32_MAX ? count : otherwise;
}

/* The rows that the trainer gives the embedding for so many tokens. */
static uint64_t padded(const settler *s, uint64_t n_tokens) {
    return qd_round_up(n_tokens, count_of(s->values, "make_vocab_size_divisible_by", 128) *
                                     count_of(s->values, "tensor_model_parallel_size", 1));
}

/* 0 unless the settings tell. Megatron-LM keeps a vocab_size that most of its tokenizers ignore, and one of
 * them has added a token to it in some versions. */
static uint64_t count_stated_tokens(const settler *s) {
    uint64_t n_tokens = count_of(s->settings->values, "vocab_size", 0), n_rows = s->embedding->shape[0];
    const char *tokenizer = qd_json_get_string(s->values, "tokenizer_type");
    if (s->settings->trainer != QD_MEGATRON_LM || n_tokens == 0 || n_tokens == n_rows) return n_tokens;
    n_tokens += tokenizer && strcmp(tokenizer, "NullTokenizer") == 0;
    return padded(s, n_tokens) == n_rows ? n_tokens : 0;
}

/* The rows past vocab_size are cut, so they must be padding. */
static qd_status check_vocabulary(const settler *s) {
    if (!s->embedding) return QD_OK;
    uint64_t n_rows = s->embedding->shape[0], n_served = (uint64_t)s->served.facts[QD_FACT_VOCABULARY];
    uint64_t n_stated = count_of(s->settings->values, "vocab_size", 0);
    if (n_stated && count_stated_tokens(s) == 0) n_stated = 0;
    bool tells_padding = json_object_object_get(s->values, "make_vocab_size_divisible_by");
    if (n_stated ? n_stated <= n_served : !tells_padding || n_rows <= padded(s, n_served)) return QD_OK;
    return qd_fail(
        "%s has %s %" PRIu64 ", but " QD_HF_CONFIG " has vocab_size = %" PRIu64
        ", so trained tokens would be cut off; raise vocab_size, and use the tokenizer of the training",
        s->settings->label, n_stated ? "vocab_size =" : "too little padding for an embedding of",
        n_stated ? n_stated : n_rows, n_served);
}

static qd_status check_config(settler *s) {
    const qd_model *owner = s->like ? s->like : s->model;
    QD_TRY(qd_load_json_file(owner, QD_HF_CONFIG, &s->config));
    QD_TRY_IN(qd_computation_of_config(s->config, &s->served), QD_HF_CONFIG);
    if (find_missing_key(s)) QD_TRY(fill_in(s));
    QD_TRY(read_trained(s));
    qd_difference difference;
    if (!qd_find_difference(&s->unheeded, &s->served, &difference) ||
        !qd_find_difference(&s->trained, &s->served, &difference))
        return check_vocabulary(s);
    return qd_fail("it was trained with %s (in %s), but %s%s" QD_HF_CONFIG
                   " has %s; give --like a copy of that "
                   "folder with the value of the training, or %s, so that qdist makes the config",
                   difference.megatron, s->settings->label, s->like ? s->like->path : "its ",
                   s->like ? "/" : "", difference.hf, s->like ? "leave --like out" : "remove that file");
}

static qd_status check_tells_enough(const settler *s) {
    const char *label = s->settings->label, *missing = find_missing_key(s);
    if (missing)
        return qd_fail("%s: there is no %s, so the model cannot be told; " NAME_LIKE, label, missing);
    const char *class_name = qd_class_of_settings(s->values);
    const char *layers = qd_target_of(json_object_object_get(s->values, "transformer_layer_spec"));
    if (!qd_matches_any(class_name, known_classes) || !qd_matches_any(layers, known_layers))
        return qd_fail(
            "%s: the model is built by '%.200s', which may compute what no setting tells; " NAME_LIKE, label,
            qd_matches_any(class_name, known_classes) ? layers : class_name);
    return s->embedding ? QD_OK : qd_fail("it has no embedding to tell the vocabulary's size; " NAME_LIKE);
}

static qd_status check_is_plain(const settler *s) {
    qd_difference difference, reverse;
    if (qd_find_difference(&s->trained, &s->unheeded, &difference) &&
        qd_find_difference(&s->unheeded, &s->trained, &reverse))
        return qd_fail("%s: versions of Megatron-LM compute with either %s or %s; " NAME_LIKE,
                       s->settings->label, difference.megatron, reverse.megatron);
    if (s->trained.facts[QD_FACT_CONTEXT] != 0) return QD_OK;
    return qd_fail("%s: there is no seq_length, so the context cannot be told; " NAME_LIKE,
                   s->settings->label);
}

/* Keeping a row too many is harmless: Megatron computes with it too. */
static qd_status count_tokens(const settler *s, const qd_vocabulary *vocabulary, double *n_tokens) {
    uint64_t n_rows = s->embedding->shape[0], count = count_stated_tokens(s);
    const json_object *tokenizer = qd_json_get(s->values, "tokenizer", json_type_object);
    bool adds_tokens = count_of(s->values, "vocab_extra_ids", 0) ||
                       count_of(tokenizer, "num_sentinel_tokens", 0) ||
                       json_object_object_get(tokenizer, "special_tokens");
    if (count || (!adds_tokens && padded(s, vocabulary->n_tokens) == n_rows))
        count = qd_max(count, qd_min(vocabulary->n_tokens, n_rows));
    *n_tokens = (double)(count ? count : n_rows);
    if (count || vocabulary->n_tokens == n_rows) return QD_OK;
    return qd_model_note(s->model,
                         "its settings do not tell which of the embedding's %" PRIu64
                         " rows are padding, so all are kept; --like gives the vocabulary's size",
                         n_rows);
}

/* A null keeps transformers from taking the family's usual id. */
static void add_token_id(qd_text *members, const char *key, int64_t id, double n_tokens) {
    if (id >= 0 && (double)id < n_tokens)
        qd_add_member(members, key, "%" PRId64, id);
    else
        qd_add_member(members, key, "null");
}

static qd_status write_config(settler *s, const qd_family *family) {
    qd_vocabulary vocabulary;
    double *n_tokens = &s->trained.facts[QD_FACT_VOCABULARY];
    QD_TRY(qd_read_vocabulary(s->model, &vocabulary));
    QD_TRY(count_tokens(s, &vocabulary, n_tokens));
    qd_text members = {0}, text = {0};
    qd_write_config(&s->trained, family, &members);
    add_token_id(&members, "bos_token_id", vocabulary.bos, *n_tokens);
    add_token_id(&members, "eos_token_id", vocabulary.eos, *n_tokens);
    add_token_id(&members, "pad_token_id", vocabulary.padding, *n_tokens);
    /* The weights' own type replaces it. */
    qd_add_member(&members, "torch_dtype", "\"float32\"");
    QD_TRY(qd_parse_members(&members, &s->config));
    qd_json_add_file(&text, s->config);
    qd_status status = qd_add_side_text(s->model, QD_HF_CONFIG, &text);
    qd_text_free(&text);
    return status;
}

static qd_status make_config(settler *s) {
    const char *label = s->settings->label;
    QD_TRY(check_tells_enough(s));
    QD_TRY(read_trained(s));
    QD_TRY(check_is_plain(s));
    const qd_family *family = qd_choose_family(&s->trained, qd_class_of_settings(s->values));
    QD_TRY(write_config(s, family));
    if (qd_computation_of_config(s->config, &s->served) != QD_OK)
        return qd_fail("%s: the nearest family is %s, for which %.*s; " QD_KEEP_NAMES, label,
                       family->model_type, (int)strcspn(qd_message(), ";"), qd_message());
    qd_difference difference;
    if (!qd_find_difference(&s->trained, &s->served, &difference)) return QD_OK;
    return qd_fail("%s: it has %s, but the nearest family, %s, has %s; " QD_KEEP_NAMES, label,
                   difference.megatron, family->model_type, difference.hf);
}

/* NeMo keeps its settings beside its weights, and the weights alone do not tell how they lie. */
static qd_status refuse_bare_weights(qd_model *model) {
    char real[PATH_MAX];
    if (!realpath(model->path, real) ||
        !qd_matches_any(strrchr(real, '/') + 1, QD_WORDS("weights", "model_weights", QD_NEMO_WEIGHTS)))
        return QD_OK;
    *strrchr(real, '/') = '\0';
    for (const char *const *name = QD_WORDS(QD_NEMO_CONFIG, QD_NEMO_2_CONFIG); *name; name++) {
        const char *path = qd_arena_format(&model->arena, "%s/%s", real, *name);
        struct stat info;
        QD_NEED(path);
        if (qd_is_found(stat(path, &info), path))
            return qd_fail("its settings lie outside it, in %s; give the folder %s", *name, real);
    }
    return QD_OK;
}

static qd_status settle(settler *s) {
    bool has_config = s->like || qd_model_find_file(s->model, QD_HF_CONFIG);
    if (!s->settings->values) QD_TRY(refuse_bare_weights(s->model));
    if (!s->settings->trainer)
        return has_config
                   ? QD_OK
                   : qd_fail("it is Megatron's checkpoint, with neither settings nor a " QD_HF_CONFIG
                             "; " NAME_LIKE ", or write a .safetensors or .qd file, which keeps its names");
    QD_TRY(qd_copy_settings(s->settings->values, &s->values));
    QD_TRY(look_at_tensors(s));
    return has_config ? check_config(s) : make_config(s);
}

qd_status qd_megatron_settle_config(const qd_megatron_settings *settings, qd_model *model,
                                    const qd_model *like) {
    QD_TRY(qd_gather_hf_files(settings, model));
    /* It would describe the model from which the training started. */
    if (!like) QD_TRY(qd_set_quantization_config(model, NULL, NULL));
    settler s = {.settings = settings, .model = model, .like = like};
    qd_status status = settle(&s);
    json_object_put(s.values);
    json_object_put(s.config);
    QD_TRY(status);
    if (like || qd_has_hf_tokenizer(model)) return QD_OK;
    return qd_model_note(model,
                         "it has no tokenizer that transformers loads; --like brings that of a folder");
}
