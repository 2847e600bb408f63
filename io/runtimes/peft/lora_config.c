/* adapter_config.json. PEFT keeps adding variants, each behind a key that is null or false by default, so a
 * key that is set and unknown is refused: it may change what the factors mean. */
#include "merger.h"

#include "arithmetic.h"
#include "file.h"
#include "rename.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define WITH_PEFT "merge it with PEFT, and convert that model"
#define B_LAYOUT "lora_B_layout"
#define UNSLOTHS_RECORD "unsloth_fused_expert_lora"
#define BY_EXPERT "grouped_by_expert"
#define BY_RANK "rank_major"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_."

/* regcomp copies what a '+' repeats, and needs tens of kilobytes for any expression. */
enum { MAX_REGEX_BYTES = 512, MAX_REPEATS = 6, MAX_REGEXES = 1024 };

/* No module, with the name of a parameter after it, is longer. */
enum { MAX_KEY_BYTES = QD_MAX_NAME_BYTES };

/* clang-format off */
/* They are followed here, or only say which tensors there are, how these started, or how they were trained. */
static const char *const known_keys[] = {
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision",
    "inference_mode", "runtime_config", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora",
    "use_dora", "lora_bias", "bias", "lora_dropout", "fan_in_fan_out", "merge_weights", "target_modules",
    "exclude_modules", "target_parameters", "layers_to_transform", "layers_pattern", "modules_to_save",
    "trainable_token_indices", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie",
    "init_lora_weights", "eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config",
    "velora_config", "monteclora_config", "megatron_core", "qalora_group_size",
    B_LAYOUT, UNSLOTHS_RECORD, NULL};

static const struct {
    const char *key, *cause;
} refused_keys[] = {
    {"alora_invocation_tokens", "aLoRA acts only after those tokens, so no weights can stand for it; serve it beside its base"},
    {"arrow_config", "Arrow chooses among adapters for each token, so no weights can stand for it; serve it beside its base"},
    {"layer_replication", "it adds layers to the model; " WITH_PEFT},
    {"use_qalora", "QA-LoRA pools its inputs, which qdist does not merge; serve it beside its base"},
    {"use_bdlora", "BD-LoRA has block-diagonal factors, which qdist does not merge; " WITH_PEFT},
    {"kasa_config", "KaSA truncates the base's weights; " WITH_PEFT},
    {"megatron_config", "it is one rank's share of an adapter for Megatron's layers; " WITH_PEFT},
};

static const struct {
    const char *task, *class;
} task_classes[] = {
    {"SEQ_CLS", "ForSequenceClassification"},
    {"TOKEN_CLS", "ForTokenClassification"},
    {"QUESTION_ANS", "ForQuestionAnswering"},
};
/* clang-format on */

static bool is_set(json_object *value) {
    if (json_object_is_type(value, json_type_object)) return json_object_object_length(value) > 0;
    if (json_object_is_type(value, json_type_array)) return json_object_array_length(value) > 0;
    return json_object_get_boolean(value);
}

static qd_status check_keys(json_object *json) {
    json_object_object_foreach(json, key, value) {
        /* An empty object turns a variant on with its defaults. */
        bool is_on = is_set(value) || json_object_is_type(value, json_type_object);
        for (size_t i = 0; is_on && i < QD_COUNT(refused_keys); i++)
            if (strcmp(key, refused_keys[i].key) == 0)
                return qd_fail("it sets %s: %s", key, refused_keys[i].cause);
        if (is_set(value) && !qd_matches_any(key, known_keys))
            return qd_fail("it sets %s, which qdist does not know; " WITH_PEFT
                           ", or remove that key if only training used it",
                           key);
    }
    return QD_OK;
}

/* The others take the adapter's first values out of the base, as PEFT does again whenever it loads one. */
static qd_status check_start(json_object *json) {
    const char *start = qd_json_get_string(json, "init_lora_weights");
    if (!start || qd_matches_any(start, QD_WORDS("[gG]aussian", "eva", "orthogonal", "mica", "nora")))
        return QD_OK;
    return qd_fail(
        "its init_lora_weights is '%s', so it was trained on altered weights; save it with PEFT's "
        "path_initial_model_for_weight_conversion, or give the altered model and set that key to true",
        start);
}

/* What Python and POSIX would read differently, or what could make regcomp take very long. */
static qd_status check_regex(const char *key) {
    size_t n_repeats = 0;
    for (const char *c = key; *c; c++) {
        n_repeats += *c == '+';
        bool is_odd = strchr("{=", *c) || (*c == '\\' && strchr("<>`'0", c[1])) ||
                      (strchr("*+?", *c) && c[1] && strchr("*+", c[1])) || qd_starts_with(c, "[:") ||
                      qd_starts_with(c, "()");
        if (is_odd) return qd_fail("qdist does not take '%.2s' in a regular expression", c);
        c += *c == '\\';
    }
    return strlen(key) > MAX_REGEX_BYTES || n_repeats > MAX_REPEATS ? qd_fail("it is too intricate") : QD_OK;
}

/* As PEFT matches a key: to the name's end, from its start or from a dot. */
static qd_status compile(qd_pattern *pattern) {
    QD_TRY(check_regex(pattern->key));
    qd_text text = {0};
    const char *end;
    qd_text_format(&text, "^(.*\\.)?(%s)$", pattern->key);
    regex_t *regex = malloc(sizeof *regex);
    qd_status status = regex ? qd_text_status(&text) : qd_fail_memory();
    if (status == QD_OK) status = qd_compile_regex(text.data, regex, &end);
    qd_text_free(&text);
    if (status == QD_OK)
        pattern->regex = regex;
    else
        free(regex);
    return status;
}

static bool read_number(json_object *value, double *number) {
    *number = json_object_get_double(value);
    return (json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double)) &&
           isfinite((float)*number);
}

/* Copies as much of the text as the key is long, but for the key's dots. `masked` may be `text`. */
static void apply_mask(const char *key, const char *text, char masked[MAX_KEY_BYTES + 1]) {
    size_t i = 0;
    for (; key[i]; i++) masked[i] = (char)(key[i] == '.' ? '.' : text[i]);
    masked[i] = '\0';
}

static qd_status index_key(qd_patterned *setting, size_t index) {
    const char *key = setting->patterns.items[index].key;
    char mask[MAX_KEY_BYTES + 1];
    size_t length = strlen(key);
    if (length > MAX_KEY_BYTES) return QD_OK;
    QD_TRY(qd_dictionary_add(&setting->indices, key, index));
    apply_mask(key, memset(mask, 'x', length), mask);
    if (qd_dictionary_find(&setting->masks, mask, &(uint64_t){0})) return QD_OK;
    QD_APPEND(setting->probes, index);
    return qd_dictionary_add(&setting->masks, mask, index);
}

static qd_status read_patterned(json_object *json, const char *key, const char *patterns_key,
                                qd_patterned *setting) {
    json_object *value, *patterns = json_object_object_get(json, patterns_key);
    setting->otherwise = 8; /* PEFT's default for both */
    if (json_object_object_get_ex(json, key, &value) && !read_number(value, &setting->otherwise))
        return qd_fail("its %s is not a number; mend it", key);
    if (!patterns) return QD_OK;
    if (!json_object_is_type(patterns, json_type_object))
        return qd_fail("its %s is not an object; mend it", patterns_key);
    size_t n_regexes = 0;
    json_object_object_foreach(patterns, text, number) {
        QD_APPEND(setting->patterns, (qd_pattern){.key = text});
        qd_pattern *pattern = &setting->patterns.items[setting->patterns.count - 1];
        if (!read_number(number, &pattern->value))
            return qd_fail("%s: '%s' has no number; mend it", patterns_key, text);
        if (!text[strspn(text, NAME_CHARACTERS)]) {
            QD_TRY(index_key(setting, setting->patterns.count - 1));
            continue;
        }
        QD_APPEND(setting->probes, setting->patterns.count - 1);
        if (++n_regexes > MAX_REGEXES)
            return qd_fail("its %s has more than %d regular expressions; name the modules in full",
                           patterns_key, MAX_REGEXES);
        if (compile(pattern) != QD_OK)
            return qd_fail("%s: '%s': %s; or name the modules in full", patterns_key, text, qd_message());
    }
    return QD_OK;
}

static qd_status read_config(qd_lora_config *config) {
    json_object *json = config->json;
    const char *type = qd_json_get_string(json, "peft_type"), *task = qd_json_get_string(json, "task_type");
    if (!type) return qd_fail("it has no peft_type; give an adapter that PEFT saved");
    if (strcmp(type, "LORA") != 0)
        return qd_fail("its peft_type is %s, and qdist merges only LORA; " WITH_PEFT, type);
    QD_TRY(check_keys(json));
    QD_TRY(check_start(json));
    config->uses_rslora = is_set(json_object_object_get(json, "use_rslora"));
    config->uses_dora = is_set(json_object_object_get(json, "use_dora"));
    for (size_t i = 0; task && i < QD_COUNT(task_classes); i++)
        if (strcmp(task, task_classes[i].task) == 0) config->task_class = task_classes[i].class;
    QD_TRY(read_patterned(json, "r", "rank_pattern", &config->rank));
    return read_patterned(json, "lora_alpha", "alpha_pattern", &config->alpha);
}

qd_status qd_read_lora_config(const qd_side_file *file, qd_lora_config *config) {
    qd_text text = {0};
    qd_status status = qd_side_file_load(file, &text);
    if (status == QD_OK && qd_json_parse(text.data, text.length, &config->json) != QD_OK)
        status = qd_fail("%s; mend it, or download it again", qd_message());
    qd_text_free(&text);
    QD_TRY_IN(status == QD_OK ? read_config(config) : status, "%s", file->name);
    return QD_OK;
}

static void free_patterns(qd_patterned *setting) {
    for (size_t i = 0; i < setting->patterns.count; i++) {
        if (setting->patterns.items[i].regex) regfree(setting->patterns.items[i].regex);
        free(setting->patterns.items[i].regex);
    }
    free(setting->patterns.items);
    free(setting->probes.items);
    qd_dictionary_free(&setting->indices);
    qd_dictionary_free(&setting->masks);
}

void qd_lora_config_free(qd_lora_config *config) {
    free_patterns(&config->rank);
    free_patterns(&config->alpha);
    json_object_put(config->json);
}

/* The pattern that matches, of those that the probe stands for; or UINT64_MAX. */
static uint64_t find_match(const qd_patterned *setting, size_t probe, const char *module) {
    const qd_pattern *pattern = &setting->patterns.items[probe];
    uint64_t index = UINT64_MAX;
    if (pattern->regex) return regexec(pattern->regex, module, 0, NULL, 0) == 0 ? probe : index;
    size_t length = strlen(pattern->key), n_bytes = strlen(module);
    if (length > n_bytes || (length < n_bytes && module[n_bytes - length - 1] != '.')) return index;
    char key[MAX_KEY_BYTES + 1];
    apply_mask(pattern->key, module + n_bytes - length, key);
    qd_dictionary_find(&setting->indices, key, &index);
    return index;
}

/* The first pattern that matches counts. */
double qd_value_for(const qd_patterned *setting, const char *module) {
    uint64_t first = UINT64_MAX;
    for (size_t i = 0; i < setting->probes.count && setting->probes.items[i] < first; i++)
        first = qd_min(first, find_match(setting, setting->probes.items[i], module));
    return first == UINT64_MAX ? setting->otherwise : setting->patterns.items[first].value;
}

/* Unsloth trained such adapters in an order of its own, and only later began to record which. */
qd_status qd_read_expert_order(const qd_lora_config *config, const char *parameter, bool *is_by_expert) {
    json_object *record = qd_json_get(config->json, UNSLOTHS_RECORD, json_type_object);
    json_object *own =
        qd_json_get(qd_json_get(record, "parameters", json_type_object), parameter, json_type_object);
    const char *order = qd_json_get_string(own, B_LAYOUT),
               *a_order = qd_json_get_string(record, "lora_A_layout");
    if (!order) order = qd_json_get_string(record, B_LAYOUT);
    if (!order) order = qd_json_get_string(config->json, B_LAYOUT);
    if (!order &&
        qd_json_get_flag(qd_json_get(config->json, "auto_mapping", json_type_object), "unsloth_fixed", false))
        return qd_fail("Unsloth has ordered the experts in lora_B in two ways, and adapter_config.json does "
                       "not say which; set its " B_LAYOUT " to \"" BY_EXPERT
                       "\" if unsloth_zoo was older than 2026.9.6, and otherwise to \"" BY_RANK "\"");
    *is_by_expert = order && strcmp(order, BY_EXPERT) == 0;
    const char *unknown = a_order && strcmp(a_order, BY_EXPERT) != 0               ? a_order
                          : order && !*is_by_expert && strcmp(order, BY_RANK) != 0 ? order
                                                                                   : NULL;
    return unknown ? qd_fail("qdist does not know the layout '%s' of its experts; merge it with the trainer "
                             "that saved it",
                             unknown)
                   : QD_OK;
}

bool qd_is_end_of(const char *name, const char *end) {
    return qd_ends_with(name, end) &&
           (strlen(name) == strlen(end) || name[strlen(name) - strlen(end) - 1] == '.');
}

bool qd_lists_module(const json_object *list, const char *name) {
    for (size_t i = 0; i < qd_json_length(list); i++) {
        const char *entry = qd_json_as_string(json_object_array_get_idx(list, i));
        if (entry && qd_is_end_of(name, entry)) return true;
    }
    return false;
}
