#include "torch_paths.h"

#include "arithmetic.h"
#include "torch_rebuild.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A small pickle can refer to its containers so often that the paths through them are countless. */
enum { MAX_REPEATED_STEPS = 1000 * 1000, MAX_WORK = QD_PICKLE_MAX_STEPS, MAX_NAMES_MIB = 256 };

enum {
    OPEN = 1,   /* on the path that is being walked */
    BARREN = 2, /* has no tensor below it, and is not walked again */
    LISTED = 4,
    SHARED = 8, /* listed more than once */
};

typedef struct {
    qd_torch_paths *paths;
    qd_arena *arena;
    char name[QD_MAX_NAME_BYTES + 2]; /* one that is too long stays so */
    size_t length, depth;
    bool is_in_extra_state;
    uint64_t n_tensors, n_repeated, n_name_bytes, work;
} walker;

#define too_shared()                                                                                         \
    qd_fail("its shared references expand past the limit of %d paths; save each tensor under fewer names",   \
            MAX_REPEATED_STEPS)

static qd_status spend(walker *w, uint64_t work) {
    w->work += work;
    return w->work > MAX_WORK ? too_shared() : QD_OK;
}

static void extend_name(walker *w, const char *text, size_t n_bytes) {
    n_bytes = qd_min(n_bytes, sizeof w->name - 1 - w->length);
    memcpy(w->name + w->length, text, n_bytes);
    w->name[w->length += n_bytes] = '\0';
}

static bool is_text(const qd_py *value) {
    return value && (value->kind == QD_PY_STRING || value->kind == QD_PY_OLD_STRING);
}

/* A key that is neither text nor an integer counts by its position, as a list's items do. */
static void add_key(walker *w, const qd_py *key, size_t position) {
    char number[32];
    if (key && is_text(key)) {
        extend_name(w, key->text, key->count);
        return;
    }
    if (key && key->kind == QD_PY_INT)
        snprintf(number, sizeof number, "%" PRId64, key->integer);
    else
        snprintf(number, sizeof number, "%s%zu", key ? "#" : "", position);
    extend_name(w, number, strlen(number));
}

static bool is_extra_state(const qd_py *key) {
    static const char ending[] = "_extra_state";
    size_t n_bytes = strlen(ending);
    return is_text(key) && key->count >= n_bytes &&
           memcmp(key->text + key->count - n_bytes, ending, n_bytes) == 0;
}

static qd_status keep_name(walker *w, qd_torch_step *step) {
    if (strlen(w->name) != w->length)
        return qd_fail("tensor '%s': its name goes on after a NUL character; rename it", w->name);
    w->n_name_bytes += w->length;
    if (w->n_name_bytes > MAX_NAMES_MIB * QD_MIB)
        return qd_fail("its tensors' names together pass the limit of %d MiB; save it in parts",
                       MAX_NAMES_MIB);
    QD_NEED(step->name = qd_arena_copy(w->arena, w->name, w->length));
    return QD_OK;
}

static qd_status walk(walker *w, qd_torch_step step);

static bool may_hold_tensors(const qd_py *value) {
    return value->kind >= QD_PY_TUPLE && value->kind != QD_PY_PERSISTENT && !(value->marks & (OPEN | BARREN));
}

static qd_status descend(walker *w, qd_torch_step step, const qd_py *key, size_t position) {
    step.value = step.container->items[step.index];
    step.is_extra_state = step.is_entry && !w->is_in_extra_state && is_extra_state(key);
    QD_TRY(spend(w, 1));
    w->paths->has_objects |= step.value->kind < QD_PY_TUPLE;
    if (!step.is_extra_state && !may_hold_tensors(step.value)) return QD_OK;
    if (step.container->marks & SHARED && ++w->n_repeated > MAX_REPEATED_STEPS) return too_shared();
    if (w->depth >= QD_PICKLE_MAX_DEPTH) return qd_pickle_fail_depth();
    size_t length = w->length;
    if (w->depth++) extend_name(w, ".", 1);
    step.key_at = (uint32_t)w->length;
    add_key(w, key, position);
    w->is_in_extra_state ^= step.is_extra_state;
    QD_TRY(walk(w, step));
    w->is_in_extra_state ^= step.is_extra_state;
    w->depth--;
    w->name[w->length = length] = '\0';
    return QD_OK;
}

static void mark_listed(qd_py *container) {
    container->marks |= container->marks & LISTED ? SHARED : LISTED;
}

/* Positions count on through all of an object's sequences, so that they cannot collide. */
static qd_status walk_items(walker *w, uint32_t parent, qd_py *sequence, size_t *position) {
    if (!sequence) return QD_OK;
    mark_listed(sequence);
    for (uint32_t i = 0; i < sequence->count; i++)
        QD_TRY(descend(w, (qd_torch_step){.container = sequence, .index = i, .parent = parent}, NULL,
                       (*position)++));
    return QD_OK;
}

static qd_status lists_key(walker *w, const qd_py *names, const qd_py *key, bool *is_listed) {
    *is_listed = false;
    for (size_t i = 0; is_text(key) && !*is_listed && i < qd_py_length(names); i++) {
        const qd_py *name = qd_py_item(names, i);
        QD_TRY(spend(w, 1 + key->count / 64));
        *is_listed = is_text(name) && name->count == key->count && !memcmp(name->text, key->text, key->count);
    }
    return QD_OK;
}

static qd_status walk_entries(walker *w, uint32_t parent, qd_py *dict, bool are_attributes,
                              const qd_py *skipped) {
    if (dict && qd_py_is_object(dict)) dict = dict->items[QD_PY_ENTRIES];
    if (!dict || dict->kind != QD_PY_DICT) return QD_OK;
    mark_listed(dict);
    for (uint32_t i = 0; i < dict->count; i += 2) {
        qd_torch_step step = {
            .container = dict, .index = i + 1, .parent = parent, .is_entry = !are_attributes};
        bool is_skipped;
        QD_TRY(lists_key(w, skipped, dict->items[i], &is_skipped));
        if (!is_skipped) QD_TRY(descend(w, step, dict->items[i], i / 2));
    }
    return QD_OK;
}

static qd_status walk_module(walker *w, uint32_t parent, const qd_py *module) {
    QD_TRY(walk_entries(w, parent, qd_py_attribute(module, "_parameters"), true, NULL));
    QD_TRY(walk_entries(w, parent, qd_py_attribute(module, "_buffers"), true,
                        qd_py_attribute(module, "_non_persistent_buffers_set")));
    return walk_entries(w, parent, qd_py_attribute(module, "_modules"), true, NULL);
}

static qd_status walk_object(walker *w, uint32_t parent, qd_py *object) {
    qd_py *state = qd_py_state(object);
    QD_TRY(spend(w, 4 * qd_py_entries(state)));
    if (qd_py_has_class(object, "collections.OrderedDict")) {
        /* A state dict's _metadata only holds the versions of its modules. */
        w->paths->has_objects |= qd_py_entries(state) > (size_t)(qd_py_get(state, "_metadata") != NULL);
        return walk_entries(w, parent, object, false, NULL);
    }
    w->paths->has_objects = true;
    if (qd_py_get(state, "_parameters") && qd_py_get(state, "_modules"))
        return walk_module(w, parent, object);
    /* Trainers and their callbacks all point at each other, so only the first path into one gives names. */
    if (!object->items[QD_PY_ENTRIES]) object->marks |= BARREN;
    size_t position = 0;
    QD_TRY(walk_items(w, parent, object->items[QD_PY_ARGUMENTS], &position));
    QD_TRY(walk_items(w, parent, object->items[QD_PY_ELEMENTS], &position));
    QD_TRY(walk_entries(w, parent, object->items[QD_PY_KEYWORDS], true, NULL));
    QD_TRY(walk_entries(w, parent, object, false, NULL));
    if (!state || state->kind == QD_PY_DICT) return walk_entries(w, parent, state, true, NULL);
    return descend(w, (qd_torch_step){.container = object, .index = QD_PY_STATE, .parent = parent}, NULL,
                   position);
}

static qd_status walk_below(walker *w, uint32_t parent, qd_py *value) {
    /* Protocols spell a set in two ways, and it has no order to name its items by. */
    if (value->kind > QD_PY_LIST && qd_py_length(value)) {
        w->paths->has_objects = true;
        return QD_OK;
    }
    if (qd_py_is_object(value)) return walk_object(w, parent, value);
    if (value->kind == QD_PY_DICT) return walk_entries(w, parent, value, false, NULL);
    return walk_items(w, parent, value, &(size_t){0});
}

static qd_status walk(walker *w, qd_torch_step step) {
    qd_py *value = step.value;
    size_t index = w->paths->steps.count;
    uint64_t n_tensors = w->n_tensors;
    step.is_tensor = qd_torch_is_tensor(value);
    if (step.is_tensor || step.is_extra_state) QD_TRY(keep_name(w, &step));
    QD_APPEND(w->paths->steps, step);
    w->paths->has_objects |= step.is_tensor && qd_torch_has_attributes(value);
    if (step.is_tensor) {
        w->n_tensors++;
        return QD_OK;
    }
    if (may_hold_tensors(value)) {
        value->marks |= OPEN;
        QD_TRY(walk_below(w, (uint32_t)index, value));
        value->marks &= (uint8_t)~OPEN;
    }
    if (w->n_tensors > n_tensors) return QD_OK;
    value->marks |= BARREN;
    w->paths->steps.count = index + step.is_extra_state;
    return QD_OK;
}

qd_status qd_torch_find_paths(qd_py *root, const char *prefix, qd_arena *arena, qd_torch_paths *paths) {
    walker w = {.paths = paths, .arena = arena};
    extend_name(&w, prefix, strlen(prefix));
    paths->has_objects = root->kind < QD_PY_TUPLE;
    return walk(&w, (qd_torch_step){.value = root});
}

bool qd_torch_step_is_shared(const qd_torch_step *step) {
    return step->container && step->container->marks & SHARED;
}
