/* How sentence-transformers makes one vector of a text's hidden states. */
#include "architecture.h"
#include "arithmetic.h"
#include "file.h"
#include "hf_config.h"
#include "llama_cpp.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define MODULES_FILE "modules.json"
#define INPUT_FILE "sentence_bert_config.json"
#define WAY_OUT QD_SERVE_AS_HF ", or remove " MODULES_FILE " and do that step yourself"

/* Older configs have a flag for each mode, and newer ones name the modes in pooling_mode. */
static const struct {
    const char *name, *flag;
    qd_pooling pooling;
} modes[] = {
    {.name = "mean", .flag = "pooling_mode_mean_tokens", .pooling = QD_POOLING_MEAN},
    {.name = "cls", .flag = "pooling_mode_cls_token", .pooling = QD_POOLING_CLS},
    {.name = "lasttoken", .flag = "pooling_mode_lasttoken", .pooling = QD_POOLING_LAST},
    {.name = "max", .flag = "pooling_mode_max_tokens"},
    {.name = "mean_sqrt_len_tokens", .flag = "pooling_mode_mean_sqrt_len_tokens"},
    {.name = "weightedmean", .flag = "pooling_mode_weightedmean_tokens"},
};

static qd_status find_mode(const json_object *config, const char **mode) {
    json_object *given = json_object_object_get(config, "pooling_mode");
    size_t n_modes = qd_json_length(given);
    *mode = given ? qd_json_as_string(n_modes ? json_object_array_get_idx(given, 0) : given) : modes[0].name;
    for (size_t i = 0; !given && i < QD_COUNT(modes); i++) {
        bool is_on = false;
        QD_TRY(qd_read_flag(config, modes[i].flag, &is_on));
        if (is_on) *mode = modes[i].name;
        n_modes += is_on;
    }
    if (n_modes > 1) return qd_fail("it joins several poolings, and llama.cpp applies one; " WAY_OUT);
    return *mode ? QD_OK : qd_fail("pooling_mode is not the name of a pooling; mend it");
}

static qd_status read_mode(const json_object *config, qd_pooling *pooling) {
    const char *mode;
    bool includes_prompt = true;
    QD_TRY(find_mode(config, &mode));
    QD_TRY(qd_read_flag(config, "include_prompt", &includes_prompt));
    for (size_t i = 0; i < QD_COUNT(modes); i++)
        if (strcmp(modes[i].name, mode) == 0) *pooling = modes[i].pooling;
    if (!*pooling)
        return qd_fail("the pooling is '%s', and llama.cpp has mean, cls and lasttoken; " WAY_OUT, mode);
    if (includes_prompt || *pooling == QD_POOLING_LAST) return QD_OK;
    return qd_fail("include_prompt is false, and llama.cpp would pool the prompt too; " WAY_OUT);
}

static qd_status read_pooling_module(const qd_model *model, const char *folder, qd_pooling *pooling) {
    char name[QD_MAX_NAME_BYTES];
    snprintf(name, sizeof name, "%s/" QD_HF_CONFIG, folder ? folder : "");
    json_object *config;
    QD_TRY(qd_load_json_file(model, name, &config));
    qd_status status =
        config ? read_mode(config, pooling)
               : qd_fail("it is missing, though " MODULES_FILE " lists it; give the whole folder");
    json_object_put(config);
    QD_TRY_IN(status, "%s", name);
    return QD_OK;
}

static qd_status read_modules(const qd_model *model, const json_object *modules, qd_pooling *pooling) {
    /* llama.cpp's programs normalize a pooled vector by default. A LogitScore only picks among the logits. */
    static const char *const harmless[] = {"sentence_transformers.*.Transformer",
                                           "sentence_transformers.*.Dropout",
                                           "sentence_transformers.*.LogitScore", NULL};
    for (size_t i = 0; i < qd_json_length(modules); i++) {
        json_object *module = json_object_array_get_idx(modules, i);
        const char *type = qd_json_get_string(module, "type");
        if (!type) return qd_fail(MODULES_FILE ": a module has no type; mend it");
        bool is_known = qd_starts_with(type, "sentence_transformers.");
        if (is_known && !*pooling && qd_ends_with(type, ".Pooling"))
            QD_TRY(read_pooling_module(model, qd_json_get_string(module, "path"), pooling));
        else if (!qd_matches_any(type, harmless) &&
                 !(is_known && *pooling && qd_ends_with(type, ".Normalize")))
            return qd_fail(MODULES_FILE ": llama.cpp would not apply the module %s; " WAY_OUT, type);
    }
    return QD_OK;
}

/* sentence-transformers gives these to transformers' loaders, where they win over the folder's own settings.
 */
static qd_status check_overrides(json_object *overrides, const char *key, const json_object *config) {
    static const char *const harmless[] = {"trust_remote_code",
                                           "use_cache",
                                           "*dtype",
                                           "*attn_implementation",
                                           "*dropout",
                                           "use_fast",
                                           "padding*",
                                           "truncation*",
                                           "*max_length",
                                           "clean_up_tokenization_spaces",
                                           NULL};
    if (!overrides) return QD_OK;
    json_object_object_foreach(overrides, name, value) {
        if (qd_matches_any(name, harmless) || json_object_equal(value, json_object_object_get(config, name)))
            continue;
        return qd_fail("its %s sets %s, which the file would not follow; load the %s with that setting, save "
                       "it to the folder and remove the setting here, or " QD_SERVE_AS_HF,
                       key, name, config ? "config" : "tokenizer");
    }
    return QD_OK;
}

/* BERT's tokenizer is converted only if it puts texts in lower case itself. */
static qd_status check_lower_case(const qd_model *model) {
    json_object *tokenizer;
    QD_TRY(qd_load_json_file(model, "tokenizer_config.json", &tokenizer));
    const char *name = qd_json_get_string(tokenizer, "tokenizer_class");
    bool is_bert = name && qd_starts_with(name, "BertTokenizer");
    json_object_put(tokenizer);
    return is_bert ? QD_OK : qd_fail("llama.cpp would ignore do_lower_case; " WAY_OUT);
}

static qd_status check_input_settings(const qd_model *model, const json_object *input,
                                      const json_object *config) {
    static const char *const keys[] = {"config_kwargs", "config_args", "processor_kwargs", "tokenizer_args"};
    for (size_t i = 0; i < QD_COUNT(keys); i++)
        QD_TRY(check_overrides(qd_json_get(input, keys[i], json_type_object), keys[i],
                               qd_starts_with(keys[i], "config") ? config : NULL));
    return qd_json_get_flag(input, "do_lower_case", false) ? check_lower_case(model) : QD_OK;
}

static qd_status check_input(const qd_model *model, const json_object *config) {
    json_object *input;
    QD_TRY(qd_load_json_file(model, INPUT_FILE, &input));
    qd_status status = check_input_settings(model, input, config);
    json_object_put(input);
    QD_TRY_IN(status, INPUT_FILE);
    return QD_OK;
}

qd_status qd_read_pooling(const qd_model *model, const json_object *config, qd_pooling *pooling) {
    const qd_side_file *file = qd_model_find_file(model, MODULES_FILE);
    *pooling = QD_POOLING_NONE;
    if (!file) return QD_OK;
    QD_TRY(check_input(model, config));
    qd_text text = {0};
    json_object *modules = NULL;
    qd_status status = qd_side_file_load(file, &text);
    if (status == QD_OK && qd_json_parse_list(text.data, text.length, &modules) != QD_OK)
        status = qd_fail(MODULES_FILE ": %s; mend it, or download it again", qd_message());
    if (status == QD_OK) status = read_modules(model, modules, pooling);
    json_object_put(modules);
    qd_text_free(&text);
    return status;
}

static qd_status add_file(qd_model *model, const char *name, qd_text *content) {
    qd_status status = qd_add_side_text(model, name, content);
    qd_text_free(content);
    return status;
}

qd_status qd_restore_pooling(qd_model *model, qd_pooling pooling, uint64_t width) {
    if (pooling == QD_POOLING_NONE || pooling > QD_POOLING_LAST) return QD_OK;
    qd_text text = {0};
    qd_text_format(&text, "{\n  \"word_embedding_dimension\": %" PRIu64, width);
    for (size_t i = 0; i < QD_COUNT(modes); i++)
        qd_text_format(&text, ",\n  \"%s\": %s", modes[i].flag,
                       modes[i].pooling == pooling ? "true" : "false");
    qd_text_add(&text, "\n}\n");
    QD_TRY(add_file(model, "1_Pooling/" QD_HF_CONFIG, &text));
    qd_text_add(&text, "[\n  {\"idx\": 0, \"name\": \"0\", \"path\": \"\", "
                       "\"type\": \"sentence_transformers.models.Transformer\"},\n"
                       "  {\"idx\": 1, \"name\": \"1\", \"path\": \"1_Pooling\", "
                       "\"type\": \"sentence_transformers.models.Pooling\"}\n]\n");
    return add_file(model, MODULES_FILE, &text);
}
