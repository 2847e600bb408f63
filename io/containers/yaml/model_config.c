#include "model_config.h"

#include "arithmetic.h"
#include "file.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <yaml.h>

/* libyaml's time grows with the square of the depth. */
enum { MAX_YAML_MIB = 16, MAX_DEPTH = 100, MAX_SETTINGS = 10 * 1000, KEPT_DEPTH = 2, KEPT_ITEMS = 8 };

typedef struct {
    qd_model_config *config;
    size_t depth;
    struct {
        bool is_mapping, awaits_value;
        const char *key;
        size_t n_items;
    } levels[MAX_DEPTH + 1];
    size_t n_characters, n_bytes; /* one place in the text: libyaml counts characters */
} yaml_walk;

void qd_config_free(qd_model_config *config) {
    qd_text_free(&config->yaml);
    free(config->settings.items);
    qd_arena_free(&config->arena);
    *config = (qd_model_config){0};
}

static qd_status add_setting(qd_model_config *config, qd_config_entry setting) {
    if (config->settings.count == MAX_SETTINGS)
        return qd_fail("it passes the limit of %d settings; shorten it", MAX_SETTINGS);
    QD_NEED(setting.value = qd_arena_string(&config->arena, setting.value));
    QD_APPEND(config->settings, setting);
    return QD_OK;
}

qd_status qd_config_add(qd_model_config *config, const char *key, const char *value) {
    QD_NEED(key = qd_arena_string(&config->arena, key));
    return add_setting(config, (qd_config_entry){.section = "", .key = key, .value = value});
}

static size_t byte_of(yaml_walk *walk, yaml_mark_t mark) {
    const qd_text *text = &walk->config->yaml;
    for (; walk->n_characters < mark.index && walk->n_bytes < text->length; walk->n_characters++)
        walk->n_bytes += qd_max(1, qd_utf8_length(text->data + walk->n_bytes));
    return walk->n_bytes;
}

static qd_status add_value(yaml_walk *walk, const yaml_event_t *event) {
    static const char *const absent[] = {"", "~", "null", "Null", "NULL", "*${*", "[?][?][?]", NULL};
    qd_config_entry setting = {.section = walk->depth > 1 ? walk->levels[1].key : "",
                               .key = walk->levels[walk->depth].key,
                               .value = (const char *)event->data.scalar.value};
    if (!setting.section || !setting.key || qd_matches_any(setting.value, absent)) return QD_OK;
    /* An anchor stays where it is, since other values may refer to it. */
    size_t length = event->data.scalar.length;
    setting.start = setting.end = byte_of(walk, event->end_mark);
    if (length <= setting.end &&
        memcmp(walk->config->yaml.data + setting.end - length, setting.value, length) == 0)
        setting.start -= length;
    return add_setting(walk->config, setting);
}

static qd_status take_node(yaml_walk *walk, const yaml_event_t *event) {
    bool is_scalar = event->type == YAML_SCALAR_EVENT;
    if (walk->depth <= KEPT_DEPTH && walk->levels[walk->depth].is_mapping) {
        bool is_key = walk->levels[walk->depth].awaits_value ^= true;
        const char **key = &walk->levels[walk->depth].key;
        if (is_key) *key = NULL;
        if (is_key && is_scalar)
            QD_NEED(*key = qd_arena_string(&walk->config->arena, (const char *)event->data.scalar.value));
        if (!is_key && is_scalar) QD_TRY(add_value(walk, event));
    }
    if (walk->depth == KEPT_DEPTH && !walk->levels[KEPT_DEPTH].is_mapping && is_scalar &&
        walk->levels[KEPT_DEPTH].n_items < KEPT_ITEMS) {
        QD_NEED(walk->levels[KEPT_DEPTH].key =
                    qd_arena_format(&walk->config->arena, "%zu", walk->levels[KEPT_DEPTH].n_items++));
        QD_TRY(add_value(walk, event));
    }
    if (is_scalar || event->type == YAML_ALIAS_EVENT) return QD_OK;
    if (walk->depth == MAX_DEPTH) return qd_fail("it passes the limit of %d levels; flatten it", MAX_DEPTH);
    memset(&walk->levels[++walk->depth], 0, sizeof *walk->levels);
    walk->levels[walk->depth].is_mapping = event->type == YAML_MAPPING_START_EVENT;
    return QD_OK;
}

static qd_status walk_events(yaml_walk *walk, yaml_parser_t *parser) {
    for (;;) {
        yaml_event_t event;
        if (!yaml_parser_parse(parser, &event))
            return qd_fail("it is not valid YAML (%s at line %zu); mend it",
                           parser->problem ? parser->problem : "out of memory",
                           parser->problem_mark.line + 1);
        yaml_event_type_t type = event.type;
        bool is_node = type == YAML_SCALAR_EVENT || type == YAML_ALIAS_EVENT ||
                       type == YAML_MAPPING_START_EVENT || type == YAML_SEQUENCE_START_EVENT;
        qd_status status = is_node ? take_node(walk, &event) : QD_OK;
        yaml_event_delete(&event);
        if (status != QD_OK || type == YAML_DOCUMENT_END_EVENT || type == YAML_STREAM_END_EVENT)
            return status;
        walk->depth -= type == YAML_MAPPING_END_EVENT || type == YAML_SEQUENCE_END_EVENT;
    }
}

static qd_status parse(qd_model_config *config) {
    static const char byte_order_mark[] = "\xEF\xBB\xBF";
    yaml_walk walk = {config};
    if (qd_starts_with(config->yaml.data, byte_order_mark)) walk.n_bytes = strlen(byte_order_mark);
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser)) return qd_fail_memory();
    yaml_parser_set_input_string(&parser, (const unsigned char *)config->yaml.data, config->yaml.length);
    qd_status status = walk_events(&walk, &parser);
    yaml_parser_delete(&parser);
    return status;
}

qd_status qd_config_read_yaml(qd_model_config *config, const qd_side_file *file) {
    config->label = file->name;
    if (file->size_bytes > MAX_YAML_MIB * QD_MIB)
        return qd_fail("%s: it passes the limit of %d MiB; shorten it", file->name, MAX_YAML_MIB);
    QD_TRY(qd_side_file_load(file, &config->yaml));
    QD_TRY_IN(parse(config), "%s", file->name);
    return QD_OK;
}

const char *qd_config_text(const qd_model_config *config, const char *section, const char *key) {
    for (size_t i = 0; i < config->settings.count; i++) {
        const qd_config_entry *setting = &config->settings.items[i];
        if (strcmp(setting->key, key) == 0 && strcmp(setting->section, section) == 0) return setting->value;
    }
    return *section ? qd_config_text(config, "", key) : NULL;
}

uint64_t qd_config_count(const qd_model_config *config, const char *section, const char *key) {
    const char *text = qd_config_text(config, section, key);
    if (!text || text[strspn(text, "0123456789")]) return 0;
    uint64_t count = strtoull(text, NULL, 10);
    return count <= INT32_MAX ? count : 0;
}

bool qd_config_is(const qd_model_config *config, const char *section, const char *key, bool truth) {
    const char *text = qd_config_text(config, section, key);
    return text && strcasecmp(text, truth ? "true" : "false") == 0;
}

qd_status qd_config_splice(const qd_model_config *config, const qd_config_edit *edits, size_t n_edits,
                           qd_text *spliced) {
    size_t n_copied = 0;
    for (size_t i = 0; i < config->settings.count; i++) {
        const qd_config_entry *setting = &config->settings.items[i];
        for (const qd_config_edit *edit = edits; edit < edits + n_edits; edit++) {
            if (strcmp(edit->section ? edit->section : "", setting->section) != 0) continue;
            if (strcmp(edit->key, setting->key) != 0 || strcmp(edit->value, setting->value) == 0) continue;
            if (setting->start == setting->end || setting->start < n_copied)
                return qd_fail("%s: cannot change %s; write its value in UTF-8 and without quotes",
                               config->label, setting->key);
            qd_text_append(spliced, config->yaml.data + n_copied, setting->start - n_copied);
            qd_text_add(spliced, edit->value);
            n_copied = setting->end;
        }
    }
    qd_text_append(spliced, config->yaml.data + n_copied, config->yaml.length - n_copied);
    return qd_text_status(spliced);
}
