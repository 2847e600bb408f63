/* Making and examining the values of a pickle's graph. */
#include "pickle.h"

#include "arithmetic.h"

#include <stdlib.h>
#include <string.h>

bool qd_py_is_object(const qd_py *value) {
    return qd_py_is(value, QD_PY_CALL) || qd_py_is(value, QD_PY_INSTANCE);
}

static qd_py *slot_of(const qd_py *object, size_t slot) {
    return qd_py_is_object(object) ? object->items[slot] : NULL;
}

const char *qd_py_string(const qd_py *value) {
    bool is_string = qd_py_is(value, QD_PY_STRING) || qd_py_is(value, QD_PY_OLD_STRING);
    return is_string && strlen(value->text) == value->count ? value->text : NULL;
}

bool qd_py_count(const qd_py *value, uint64_t *count) {
    if (!qd_py_is(value, QD_PY_INT) || value->integer < 0) return false;
    *count = (uint64_t)value->integer;
    return true;
}

static const qd_py *as_sequence(const qd_py *value) {
    static const char *const spellings[] = {"torch.Size",         "builtins.set",          "__builtin__.set",
                                            "builtins.frozenset", "__builtin__.frozenset", NULL};
    const char *name = qd_py_class(value);
    if (name && qd_matches_any(name, spellings)) value = qd_py_argument(value, 0);
    return value && value->kind >= QD_PY_TUPLE && value->kind <= QD_PY_FROZENSET ? value : NULL;
}

size_t qd_py_length(const qd_py *sequence) {
    sequence = as_sequence(sequence);
    return sequence ? sequence->count : 0;
}

qd_py *qd_py_item(const qd_py *sequence, size_t index) {
    sequence = as_sequence(sequence);
    return sequence && index < sequence->count ? sequence->items[index] : NULL;
}

bool qd_py_shape(const qd_py *sequence, uint64_t shape[QD_MAX_DIMS], size_t *n_dims) {
    sequence = as_sequence(sequence);
    if (!sequence || sequence->count > QD_MAX_DIMS) return false;
    *n_dims = sequence->count;
    for (size_t i = 0; i < sequence->count; i++)
        if (!qd_py_count(sequence->items[i], &shape[i])) return false;
    return true;
}

static const qd_py *as_dict(const qd_py *value) {
    return qd_py_is(value, QD_PY_DICT) ? value : slot_of(value, QD_PY_ENTRIES);
}

size_t qd_py_entries(const qd_py *dict) {
    dict = as_dict(dict);
    return dict ? dict->count / 2 : 0;
}

qd_py *qd_py_key(const qd_py *dict, size_t index) {
    return index < qd_py_entries(dict) ? as_dict(dict)->items[2 * index] : NULL;
}

qd_py *qd_py_value(const qd_py *dict, size_t index) {
    return index < qd_py_entries(dict) ? as_dict(dict)->items[2 * index + 1] : NULL;
}

qd_py *qd_py_get(const qd_py *dict, const char *key) {
    size_t length = strlen(key);
    for (size_t i = 0; i < qd_py_entries(dict); i++) {
        const qd_py *candidate = qd_py_key(dict, i);
        const char *text = candidate && candidate->count == length ? qd_py_string(candidate) : NULL;
        if (text && strcmp(text, key) == 0) return qd_py_value(dict, i);
    }
    return NULL;
}

const char *qd_py_global(const qd_py *value) {
    return qd_py_is(value, QD_PY_GLOBAL) ? value->text : NULL;
}

const char *qd_py_class(const qd_py *object) {
    return qd_py_global(slot_of(object, QD_PY_CALLEE));
}

bool qd_py_has_class(const qd_py *object, const char *name) {
    const char *found = qd_py_class(object);
    return found && strcmp(found, name) == 0;
}

qd_py *qd_py_argument(const qd_py *object, size_t index) {
    const qd_py *arguments = slot_of(object, QD_PY_ARGUMENTS);
    return arguments && index < arguments->count ? arguments->items[index] : NULL;
}

qd_py *qd_py_state(const qd_py *object) {
    return slot_of(object, QD_PY_STATE);
}

qd_py *qd_py_attribute(const qd_py *object, const char *name) {
    return qd_py_get(qd_py_state(object), name);
}

enum { QUEUED = 0x80 };

typedef QD_LIST(qd_py *) value_queue;

static qd_status enqueue(value_queue *queue, qd_py *value) {
    if (!value || value->kind < QD_PY_TUPLE || value->marks & QUEUED) return QD_OK;
    QD_APPEND(*queue, value);
    value->marks |= QUEUED;
    return QD_OK;
}

qd_status qd_py_each_persistent(qd_py *root, qd_status (*visit)(void *context, qd_py *persistent),
                                void *context) {
    value_queue queue = {0};
    qd_status status = enqueue(&queue, root);
    for (size_t i = 0; status == QD_OK && i < queue.count; i++) {
        qd_py *value = queue.items[i];
        if (value->kind == QD_PY_PERSISTENT)
            status = visit(context, value);
        else
            for (size_t j = 0; status == QD_OK && j < value->count; j++)
                status = enqueue(&queue, value->items[j]);
    }
    for (size_t i = 0; i < queue.count; i++) queue.items[i]->marks &= (uint8_t)~QUEUED;
    free(queue.items);
    return status;
}

qd_py *qd_py_new(qd_arena *arena, qd_py_kind kind) {
    qd_py *value = qd_arena_allocate(arena, 1, sizeof *value);
    if (value) value->kind = (uint8_t)kind;
    return value;
}

qd_py *qd_py_new_int(qd_arena *arena, int64_t integer) {
    qd_py *value = qd_py_new(arena, QD_PY_INT);
    if (value) value->integer = integer;
    return value;
}

qd_py *qd_py_new_bool(qd_arena *arena, bool truth) {
    qd_py *value = qd_py_new_int(arena, truth);
    if (value) value->kind = QD_PY_BOOL;
    return value;
}

qd_py *qd_py_new_text(qd_arena *arena, qd_py_kind kind, const void *bytes, size_t n_bytes) {
    qd_py *value = n_bytes <= QD_PICKLE_MAX_BYTES ? qd_py_new(arena, kind) : NULL;
    if (!value || !(value->text = qd_arena_copy(arena, bytes, n_bytes))) return NULL;
    value->count = (uint32_t)n_bytes;
    return value;
}

qd_py *qd_py_new_string(qd_arena *arena, const char *string) {
    return string ? qd_py_new_text(arena, QD_PY_STRING, string, strlen(string)) : NULL;
}

qd_py *qd_py_new_global(qd_arena *arena, const char *module, const char *name) {
    qd_py *value = module && name ? qd_py_new(arena, QD_PY_GLOBAL) : NULL;
    if (!value || !(value->text = qd_arena_format(arena, "%s.%s", module, name))) return NULL;
    value->count = (uint32_t)strlen(value->text);
    value->n_module_bytes = (uint32_t)strlen(module);
    return value;
}

qd_py *qd_py_new_items(qd_arena *arena, qd_py_kind kind, qd_py *const *items, size_t n_items) {
    qd_py *value = qd_py_new(arena, kind);
    if (!value || !(value->items = qd_arena_allocate(arena, n_items, sizeof(qd_py *)))) return NULL;
    value->count = value->capacity = (uint32_t)n_items;
    for (size_t i = 0; i < n_items; i++)
        if (!(value->items[i] = items[i])) return NULL;
    return value;
}

qd_py *qd_py_new_shape(qd_arena *arena, const uint64_t *shape, size_t n_dims) {
    qd_py *items[QD_MAX_DIMS];
    for (size_t i = 0; i < n_dims; i++) items[i] = qd_py_new_int(arena, (int64_t)shape[i]);
    return qd_py_new_items(arena, QD_PY_TUPLE, items, n_dims);
}

qd_py *qd_py_new_call(qd_arena *arena, qd_py *callee, qd_py *arguments) {
    qd_py *value = callee && arguments ? qd_py_new(arena, QD_PY_CALL) : NULL;
    if (!value || !(value->items = qd_arena_allocate(arena, QD_PY_SLOTS, sizeof(qd_py *)))) return NULL;
    value->count = QD_PY_SLOTS;
    value->items[QD_PY_CALLEE] = callee;
    value->items[QD_PY_ARGUMENTS] = arguments;
    return value;
}

qd_py *qd_py_new_instance(qd_arena *arena, qd_py *class_global, qd_py *state) {
    qd_py *value = state ? qd_py_new_call(arena, class_global, qd_py_new(arena, QD_PY_TUPLE)) : NULL;
    if (!value) return NULL;
    value->kind = QD_PY_INSTANCE;
    value->items[QD_PY_STATE] = state;
    return value;
}

/* An object keeps its elements and entries in containers of their own, made on first use. */
static qd_py *container_of(qd_arena *arena, qd_py *value, size_t slot, qd_py_kind kind) {
    if (!qd_py_is_object(value)) return value;
    if (!value->items[slot]) value->items[slot] = qd_py_new(arena, kind);
    return value->items[slot];
}

static qd_status push(qd_arena *arena, qd_py *container, qd_py *item) {
    QD_NEED(container && item);
    if (container->count == container->capacity) {
        qd_py **items;
        uint32_t capacity = (uint32_t)qd_max(2, (uint64_t)container->capacity * 2);
        QD_NEED(items = qd_arena_allocate(arena, capacity, sizeof(qd_py *)));
        if (container->count) memcpy(items, container->items, container->count * sizeof(qd_py *));
        container->items = items;
        container->capacity = capacity;
    }
    container->items[container->count++] = item;
    return QD_OK;
}

qd_status qd_py_append(qd_arena *arena, qd_py *list, qd_py *item) {
    return push(arena, container_of(arena, list, QD_PY_ELEMENTS, QD_PY_LIST), item);
}

qd_status qd_py_put(qd_arena *arena, qd_py *dict, qd_py *key, qd_py *value) {
    dict = container_of(arena, dict, QD_PY_ENTRIES, QD_PY_DICT);
    QD_TRY(push(arena, dict, key));
    return push(arena, dict, value);
}
