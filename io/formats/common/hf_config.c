#include "hf_config.h"

#include "arithmetic.h"
#include "file.h"
#include "identify.h"
#include "json_text.h"

#include <string.h>

#define QUANTIZATION "quantization_config"

enum { MAX_SECTION_DEPTH = 4 };

/* The keys that lead from the top of the config to one of its objects. */
typedef struct {
    const char *keys[MAX_SECTION_DEPTH];
    size_t depth;
} section;

/* Where a member stands in the config's text. */
typedef struct {
    const section *within;
    size_t depth;
    const char *key;
    const char *object;       /* the text after its object's brace */
    const char *previous_end; /* of the member before it, or of the last one if it is absent */
    const char *value, *end;  /* NULL if it is absent */
} member_search;

qd_status qd_load_json_file(const qd_model *model, const char *name, json_object **object) {
    const qd_side_file *file = qd_model_find_file(model, name);
    *object = NULL;
    if (!file) return QD_OK;
    qd_text text = {0};
    qd_status status = qd_side_file_load(file, &text);
    if (status == QD_OK) status = qd_check_not_placeholder(text.data, text.length, name);
    if (status == QD_OK && qd_json_parse(text.data, text.length, object) != QD_OK)
        status = qd_fail("%s: %s; mend it, or download it again", name, qd_message());
    qd_text_free(&text);
    return status;
}

/* Loaders look in the language model's section too, and under the key of compressed-tensors' first releases.
 */
static const struct {
    section within;
    const char *key;
} quantization_places[] = {
    {{.depth = 0}, QUANTIZATION}, {{{"text_config"}, 1}, QUANTIZATION}, {{.depth = 0}, "compression_config"}};

static json_object *find_section(json_object *config, const section *within) {
    for (size_t i = 0; i < within->depth; i++)
        config = qd_json_get(config, within->keys[i], json_type_object);
    return config;
}

json_object *qd_quantization_config(json_object *config) {
    json_object *found = NULL;
    for (size_t i = 0; !found && i < QD_COUNT(quantization_places); i++)
        found = qd_json_get(find_section(config, &quantization_places[i].within), quantization_places[i].key,
                            json_type_object);
    return found;
}

void qd_read_block(const json_object *object, const char *key, qd_extent *extent) {
    uint64_t block[2];
    size_t n;
    if (qd_json_get_counts(object, key, block, 2, &n) && n == 2 && block[0] && block[1])
        *extent = (qd_extent){block[0], block[1]};
}

static qd_status search_object(member_search *search, const char *text, size_t length);

static qd_status visit_member(void *context, const qd_json_member *member) {
    member_search *search = context;
    if (search->depth < search->within->depth) {
        if (strcmp(member->key, search->within->keys[search->depth]) != 0) return QD_OK;
        search->depth++;
        qd_status status = search_object(search, member->text, member->length);
        search->depth--;
        return status;
    }
    const char *end = member->text + member->length;
    while (strchr(" \t\r\n", end[-1])) end--;
    if (strcmp(member->key, search->key) == 0) {
        if (search->end) return qd_fail("it has '%s' twice; remove one", search->key);
        search->value = member->text;
        search->end = end;
    } else if (!search->end) {
        search->previous_end = end;
    }
    return QD_OK;
}

static qd_status search_object(member_search *search, const char *text, size_t length) {
    search->object = strchr(text, '{') + 1;
    return qd_json_each_member(text, length, visit_member, search);
}

static const char *splice(qd_arena *arena, const char *text, const member_search *at, const char *value) {
    const char *before = at->previous_end ? at->previous_end : at->object;
    if (at->value && value)
        return qd_arena_format(arena, "%.*s%s%s", (int)(at->value - text), text, value, at->end);
    if (value)
        return qd_arena_format(arena, "%.*s%s\n  \"%s\": %s%s", (int)(before - text), text,
                               at->previous_end ? "," : "", at->key, value, before);
    const char *next = at->end + strspn(at->end, " \t\r\n");
    return qd_arena_format(arena, "%.*s%s", (int)(before - text), text,
                           !at->previous_end && *next == ',' ? next + 1 : at->end);
}

/* Sets a member of a section that exists, or cuts out one that exists if `value` is NULL. The rest of the
 * text stays as it was written. */
static qd_status set_member(qd_model *model, const section *within, const char *key, const char *value) {
    const qd_side_file *file = qd_model_find_file(model, QD_HF_CONFIG);
    qd_text text = {0};
    member_search search = {.within = within, .key = key};
    qd_status status = qd_side_file_load(file, &text);
    if (status == QD_OK) status = search_object(&search, text.data, text.length);
    const char *spliced = status == QD_OK ? splice(&model->arena, text.data, &search, value) : NULL;
    qd_text_free(&text);
    QD_TRY_IN(status, QD_HF_CONFIG);
    QD_NEED(spliced);
    model->files.items[file - model->files.items] =
        (qd_side_file){.name = file->name, .size_bytes = strlen(spliced), .bytes = spliced};
    return QD_OK;
}

qd_status qd_set_config_member(qd_model *model, const char *object, const char *key, const char *value) {
    return set_member(model, &(section){.keys = {object}, .depth = object != NULL}, key, value);
}

qd_status qd_cut_config_member(qd_model *model, const char *key, bool *was_there) {
    json_object *config;
    *was_there = qd_load_json_file(model, QD_HF_CONFIG, &config) == QD_OK &&
                 json_object_object_get_ex(config, key, NULL);
    json_object_put(config);
    return *was_there ? set_member(model, &(section){.depth = 0}, key, NULL) : QD_OK;
}

static qd_status set_quantization(qd_model *model, json_object *config, const char *object) {
    for (size_t i = 0; i < QD_COUNT(quantization_places); i++) {
        const section *within = &quantization_places[i].within;
        const char *key = quantization_places[i].key, *value = i == 0 ? object : NULL;
        if (value || json_object_object_get_ex(find_section(config, within), key, NULL))
            QD_TRY(set_member(model, within, key, value));
    }
    return QD_OK;
}

bool qd_is_quantization_file(const char *name) {
    static const char *const files[] = {QD_MODELOPT_CONFIG, "quantize_config.json", "quant_config.json",
                                        "quantization_config.json", NULL};
    return qd_matches_any(name, files);
}

qd_status qd_set_quantization_config(qd_model *model, const char *object, bool *was_there) {
    qd_side_file *files = model->files.items;
    size_t n_kept = 0;
    for (size_t i = 0; i < model->files.count; i++)
        if (!qd_is_quantization_file(files[i].name)) files[n_kept++] = files[i];
    bool had_other = n_kept < model->files.count;
    model->files.count = n_kept;
    json_object *config;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &config));
    if (was_there) *was_there = had_other || qd_quantization_config(config);
    qd_status status = config ? set_quantization(model, config, object) : QD_OK;
    json_object_put(config);
    return status;
}

/* A composite model has a section for each of its networks, and each may name a type. */
static qd_status set_dtypes(qd_model *model, json_object *object, section within, const char *value) {
    bool is_named = false;
    json_object_object_foreach(object, key, member) {
        if (strcmp(key, "dtype") == 0 || strcmp(key, "torch_dtype") == 0) {
            is_named = true;
            QD_TRY(set_member(model, &within, key, value));
        }
        bool is_network = qd_json_get_string(member, "model_type") || qd_ends_with(key, "_config");
        if (!is_network || strcmp(key, QUANTIZATION) == 0 || within.depth == MAX_SECTION_DEPTH ||
            !json_object_is_type(member, json_type_object))
            continue;
        section inner = within;
        inner.keys[inner.depth++] = key;
        QD_TRY(set_dtypes(model, member, inner, value));
    }
    /* Otherwise transformers goes by the first tensor, which may be a norm that was not cast. */
    bool needs_one = !is_named && within.depth == 0 && qd_json_get_string(object, "model_type");
    return needs_one ? set_member(model, &within, "torch_dtype", value) : QD_OK;
}

qd_status qd_set_config_dtype(qd_model *model, qd_dtype dtype) {
    static const char *const values[] = {[QD_F16] = "\"float16\"",
                                         [QD_BF16] = "\"bfloat16\"",
                                         [QD_F32] = "\"float32\"",
                                         [QD_F64] = "\"float64\""};
    json_object *config;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &config));
    qd_status status = config ? set_dtypes(model, config, (section){.depth = 0}, values[dtype]) : QD_OK;
    json_object_put(config);
    return status;
}

qd_status qd_identify_by_config(qd_model *model) {
    json_object *config = NULL;
    unsigned long n_failures = qd_count_system_failures();
    qd_identify_tensors(qd_load_json_file(model, QD_HF_CONFIG, &config) == QD_OK ? config : NULL, model);
    json_object_put(config);
    return qd_unless_system_failed(n_failures, QD_OK);
}
