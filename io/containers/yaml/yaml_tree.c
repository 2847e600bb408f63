#include "yaml_tree.h"

#include "arithmetic.h"
#include "file.h"
#include "json_text.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <yaml.h>

/* libyaml's time grows with the square of the depth. */
enum { MAX_YAML_MIB = 16, MAX_DEPTH = 100, MAX_NODES = 500 * 1000 };

typedef struct {
    json_object *container; /* its parent's */
    const char *key;        /* that awaits its value, or NULL */
    const char *anchor;
    size_t n_earlier_aliases;
} level;

typedef struct {
    level levels[MAX_DEPTH + 1]; /* the first is a list of the document alone */
    size_t depth, n_nodes, n_aliases;
    json_object *anchors;
    qd_arena arena;
} builder;

static json_object *new_number(const char *text) {
    if (text[strspn(text, "0123456789+-.eE")]) return NULL;
    char *end;
    double number = strtod(text, &end);
    if (end == text || *end || !isfinite(number)) return NULL;
    return strpbrk(text, ".eE") || fabs(number) > 0x1p53 ? json_object_new_double(number)
                                                         : json_object_new_int64((int64_t)number);
}

static qd_status new_scalar(const yaml_event_t *event, json_object **value) {
    const char *text = (const char *)event->data.scalar.value;
    *value = NULL;
    if (event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE) {
        if (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0) return QD_OK;
        bool is_true = strcasecmp(text, "true") == 0;
        *value =
            is_true || strcasecmp(text, "false") == 0 ? json_object_new_boolean(is_true) : new_number(text);
    }
    if (!*value) QD_NEED(*value = json_object_new_string(text));
    return QD_OK;
}

static bool awaits_key(const builder *b) {
    return json_object_is_type(b->levels[b->depth].container, json_type_object) && !b->levels[b->depth].key;
}

/* Takes the value over. */
static qd_status add_value(builder *b, json_object *value) {
    level *parent = &b->levels[b->depth];
    if (awaits_key(b)) {
        json_object_put(value);
        return qd_fail("one of its keys is not text; mend it");
    }
    int result = parent->key ? json_object_object_add(parent->container, parent->key, value)
                             : json_object_array_add(parent->container, value);
    parent->key = NULL;
    if (result == 0) return QD_OK;
    json_object_put(value);
    return qd_fail_memory();
}

static qd_status add_anchor(builder *b, const char *anchor, json_object *value) {
    if (!anchor) return QD_OK;
    QD_NEED(json_object_object_add(b->anchors, anchor, value) == 0);
    json_object_get(value);
    return QD_OK;
}

static qd_status add_scalar(builder *b, const yaml_event_t *event) {
    if (awaits_key(b)) {
        QD_NEED(b->levels[b->depth].key = qd_arena_string(&b->arena, (const char *)event->data.scalar.value));
        return QD_OK;
    }
    json_object *value;
    QD_TRY(new_scalar(event, &value));
    QD_TRY(add_value(b, value));
    return add_anchor(b, (const char *)event->data.scalar.anchor, value);
}

static qd_status add_alias(builder *b, const char *anchor) {
    json_object *value;
    b->n_aliases++;
    if (json_object_object_get_ex(b->anchors, anchor, &value)) return add_value(b, json_object_get(value));
    QD_NEED(value = json_object_new_string("*"));
    return add_value(b, value);
}

static qd_status open_container(builder *b, json_object *container, const yaml_char_t *anchor) {
    QD_NEED(container);
    QD_TRY(add_value(b, container));
    if (b->depth == MAX_DEPTH) return qd_fail("it passes the limit of %d levels; flatten it", MAX_DEPTH);
    level *opened = &b->levels[++b->depth];
    *opened = (level){.container = container, .n_earlier_aliases = b->n_aliases};
    if (anchor) QD_NEED(opened->anchor = qd_arena_string(&b->arena, (const char *)anchor));
    return QD_OK;
}

static qd_status close_container(builder *b) {
    const level *closed = &b->levels[b->depth--];
    return closed->n_earlier_aliases == b->n_aliases ? add_anchor(b, closed->anchor, closed->container)
                                                     : QD_OK;
}

static qd_status take_event(builder *b, const yaml_event_t *event) {
    if (++b->n_nodes > MAX_NODES) return qd_fail("it passes the limit of %d values; shorten it", MAX_NODES);
    switch (event->type) {
    case YAML_SCALAR_EVENT:
        return add_scalar(b, event);
    case YAML_ALIAS_EVENT:
        return add_alias(b, (const char *)event->data.alias.anchor);
    case YAML_MAPPING_START_EVENT:
        return open_container(b, json_object_new_object(), event->data.mapping_start.anchor);
    case YAML_SEQUENCE_START_EVENT:
        return open_container(b, json_object_new_array(), event->data.sequence_start.anchor);
    case YAML_MAPPING_END_EVENT:
    case YAML_SEQUENCE_END_EVENT:
        return close_container(b);
    default:
        return QD_OK;
    }
}

static qd_status take_events(builder *b, yaml_parser_t *parser) {
    for (bool is_over = false; !is_over;) {
        yaml_event_t event;
        if (!yaml_parser_parse(parser, &event))
            return qd_fail("it is not valid YAML (%s at line %zu); mend it",
                           parser->problem ? parser->problem : "out of memory",
                           parser->problem_mark.line + 1);
        is_over = event.type == YAML_DOCUMENT_END_EVENT || event.type == YAML_STREAM_END_EVENT;
        qd_status status = take_event(b, &event);
        yaml_event_delete(&event);
        QD_TRY(status);
    }
    return QD_OK;
}

static qd_status parse(builder *b, const qd_text *text, json_object **mapping) {
    QD_NEED(b->levels[0].container = json_object_new_array());
    QD_NEED(b->anchors = json_object_new_object());
    yaml_parser_t parser;
    QD_NEED(yaml_parser_initialize(&parser));
    yaml_parser_set_input_string(&parser, (const unsigned char *)text->data, text->length);
    qd_status status = take_events(b, &parser);
    yaml_parser_delete(&parser);
    QD_TRY(status);
    json_object *root = json_object_array_get_idx(b->levels[0].container, 0);
    if (!json_object_is_type(root, json_type_object)) return qd_fail("it holds no settings by name; mend it");
    *mapping = json_object_get(root);
    return QD_OK;
}

qd_status qd_yaml_load(const qd_side_file *file, json_object **mapping) {
    *mapping = NULL;
    if (file->size_bytes > MAX_YAML_MIB * QD_MIB)
        return qd_fail("%s: it passes the limit of %d MiB; shorten it", file->name, MAX_YAML_MIB);
    qd_text text = {0};
    builder b = {0};
    qd_status status = qd_side_file_load(file, &text);
    if (status == QD_OK && (status = parse(&b, &text, mapping)) != QD_OK) qd_prefix_message("%s", file->name);
    json_object_put(b.levels[0].container);
    json_object_put(b.anchors);
    qd_arena_free(&b.arena);
    qd_text_free(&text);
    return status;
}
