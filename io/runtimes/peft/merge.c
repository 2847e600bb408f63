/* Each of an adapter's tensors is parsed into a module, and what it is to that module. They are then applied
 * in the order in which PEFT's model is built: tensors that were loaded over the base's, rows of tokens,
 * modules that were trained whole, and last the factors. The edits go to a copy of the model's list, which
 * replaces it once all have found their place. */
#include "merger.h"

#include "arithmetic.h"
#include "guess.h"
#include "hf_config.h"
#include "identify.h"
#include "scheme.h"
#include "stop.h"
#include "tensors.h"

#include <stdlib.h>
#include <string.h>

/* In the order in which they apply. */
typedef enum { LOADED, TOKEN_ROWS, TRAINED_WHOLE, FACTOR_A, FACTOR_B, BIAS, MAGNITUDES, TRAINING_ONLY } kind;

typedef struct {
    const qd_tensor *tensor;
    const char *name; /* in the base: a module's, or for a whole tensor that tensor's */
    kind kind;
    unsigned depth;
    bool is_embedding;
} entry;

static const struct {
    const char *word;
    kind kind;
    bool is_embedding;
} markers[] = {
    {"lora_A", FACTOR_A},
    {"lora_B", FACTOR_B},
    {"lora_embedding_A", FACTOR_A, true},
    {"lora_embedding_B", FACTOR_B, true},
    {"lora_magnitude_vector", MAGNITUDES},
    {"trainable_tokens_delta", TOKEN_ROWS},
    {"trainable_tokens_original|lora_velora_*|lora_monteclora_*", TRAINING_ONLY},
};

/* PEFT wraps each module whose name ends with an entry of the list, dot or no dot. */
static bool is_in_modules_to_save(const qd_merger *m, const char *name) {
    json_object *list = qd_json_get(m->lora.json, "modules_to_save", json_type_array);
    for (size_t i = 0; i < qd_json_length(list); i++) {
        const char *end = qd_json_as_string(json_object_array_get_idx(list, i));
        for (const char *at = name; end && *end && (at = strstr(at, end)) != NULL; at++)
            if (at[strlen(end)] == '.') return true;
    }
    return false;
}

/* What follows a marker may be the adapter's own name, and then the parameter's. */
static qd_status parse_ending(const char *ending, entry *e) {
    if (qd_starts_with(ending, ".default")) ending += strlen(".default");
    if (e->kind == FACTOR_B && strcmp(ending, ".bias") == 0)
        e->kind = BIAS;
    else if (*ending && strcmp(ending, ".weight") != 0 && e->kind != TRAINING_ONLY)
        return qd_fail("tensor '%s': it is no part of a LoRA that qdist knows; save the adapter with PEFT's "
                       "save_pretrained",
                       e->tensor->name);
    return QD_OK;
}

static qd_status parse(qd_merger *m, const qd_tensor *tensor, entry *e) {
    const char *word = tensor->name;
    if (qd_starts_with(word, "base_model.model.")) word += strlen("base_model.model.");
    QD_TRY(qd_check_stop());
    char *name, *end;
    QD_NEW(&m->edited.arena, name, strlen(word) + 1);
    *e = (entry){.tensor = tensor, .name = end = name, .kind = LOADED};
    bool is_original = false;
    for (size_t length; *word; word += length + (word[length] == '.')) {
        length = strcspn(word, ".");
        for (size_t i = 0; i < QD_COUNT(markers); i++) {
            if (!qd_is_listed_word(word, length, markers[i].word)) continue;
            e->kind = markers[i].kind;
            e->is_embedding = markers[i].is_embedding;
            return parse_ending(word + length, e);
        }
        e->depth += qd_is_listed_word(word, length, "base_layer");
        is_original |= qd_is_listed_word(word, length, "original_module");
        if (qd_starts_with(word, "modules_to_save.default.")) length = strlen("modules_to_save.default");
        if (qd_is_listed_word(word, length, "base_layer|original_module|token_adapter|modules_to_save*"))
            continue;
        if (end > name) *end++ = '.';
        end = mempcpy(end, word, length);
    }
    if (!is_original && e->depth == 0 && is_in_modules_to_save(m, name)) e->kind = TRAINED_WHOLE;
    return QD_OK;
}

/* The factors of one parameter become neighbours. */
static int compare_entries(const void *left, const void *right) {
    const entry *a = left, *b = right;
    int order = (int)qd_min(a->kind, FACTOR_A) - (int)qd_min(b->kind, FACTOR_A);
    /* Of two values for one tied matrix, PEFT loads the head's last. */
    if (order == 0) order = (int)!!strstr(a->name, "lm_head") - (int)!!strstr(b->name, "lm_head");
    if (order == 0) order = strcmp(a->name, b->name);
    if (order == 0) order = (a->depth > b->depth) - (a->depth < b->depth);
    return order ? order : strcmp(a->tensor->name, b->tensor->name);
}

static size_t owner_of(const qd_merger *m, size_t index) {
    size_t owner = m->edited.tensors.items[index].tied_to;
    return owner == QD_UNTIED ? index : owner;
}

static bool is_end(const qd_merger *m, size_t index) {
    return (m->embedding != QD_NOWHERE && owner_of(m, index) == owner_of(m, m->embedding)) ||
           index == m->head;
}

static void copy_values(qd_tensor *to, qd_tensor from) {
    from.name = to->name;
    from.former_name = to->former_name;
    from.identity = to->identity;
    from.shard = to->shard;
    from.tied_to = to->tied_to;
    *to = from;
}

/* An edit of the embedding's own memory reaches every name that it has. */
static void share_edit(qd_merger *m, size_t index) {
    if (!is_end(m, index) || (index == m->head && !m->is_tied)) return;
    qd_tensor *tensors = m->edited.tensors.items;
    for (size_t i = 0; i < m->edited.tensors.count; i++)
        if (i != index && is_end(m, i) && (i != m->head || m->is_tied))
            copy_values(&tensors[i], tensors[index]);
}

/* The values take the type of the tensor that they replace, as they do when PEFT loads them. */
static qd_status take_values(qd_arena *arena, const qd_tensor *saved, qd_tensor *tensor) {
    qd_array values;
    QD_TRY(qd_expr_values(arena, saved, &values));
    if (values.dtype != tensor->dtype)
        QD_TRY(qd_expr_map(arena, &values, (qd_map){.scale = 1}, QD_F32, &values));
    if (values.dtype != tensor->dtype && !qd_dtype_is_wide_float(tensor->dtype))
        return qd_fail("it is %s, and the model's is %s; " QD_OWN_BASE, qd_dtype_name(saved->dtype),
                       qd_dtype_name(tensor->dtype));
    QD_TRY(qd_tensor_of_values(arena, tensor, &values, tensor));
    tensor->scheme = values.dtype == tensor->dtype ? &qd_spec_none : &qd_spec_f32;
    tensor->rel_error = 0;
    return QD_OK;
}

static qd_status add_classifier_tensor(qd_merger *m, const entry *e, size_t *index) {
    for (*index = m->model->tensors.count; *index < m->edited.tensors.count; ++*index)
        if (strcmp(m->edited.tensors.items[*index].name, e->name) == 0) return QD_OK;
    qd_tensor tensor = *e->tensor;
    QD_NEED(tensor.name = qd_arena_string(&m->model->arena, e->name));
    if (m->embedding != QD_NOWHERE) tensor.dtype = m->edited.tensors.items[m->embedding].dtype;
    tensor.tied_to = QD_UNTIED;
    QD_APPEND(m->edited.tensors, tensor);
    m->adds_classifier = true;
    return QD_OK;
}

static bool has_shape(const qd_tensor *a, const qd_tensor *b, bool but_for_rows) {
    bool is_same = a->n_dims == b->n_dims;
    for (size_t i = but_for_rows; is_same && i < a->n_dims; i++) is_same = a->shape[i] == b->shape[i];
    return is_same;
}

static qd_status replace(qd_merger *m, const entry *e) {
    size_t index = qd_place_of(m, "%s", e->name);
    bool is_classifier = qd_is_classifier(m, e->name);
    if (index == QD_NOWHERE && is_classifier) QD_TRY(add_classifier_tensor(m, e, &index));
    if (index == QD_NOWHERE)
        return qd_fail("tensor '%s': the model has no place for it; " QD_OWN_BASE "%s", e->tensor->name,
                       m->lora.task_class ? "" : ", and set its task_type if it is a classifier");
    qd_tensor *tensor = &m->edited.tensors.items[index];
    bool has_labels = is_classifier && !qd_matches_any(e->name, QD_WORDS("pre_*", "*.dense.*"));
    bool may_resize = has_labels || is_end(m, index) || qd_ends_with(tensor->name, "lm_head.bias");
    if (!has_shape(e->tensor, tensor, may_resize) || qd_tensor_elements(e->tensor) == 0)
        return qd_refuse_shape(e->tensor, tensor);
    QD_TRY_IN(take_values(&m->model->arena, e->tensor, tensor), "tensor '%s'", e->tensor->name);
    if (has_labels && tensor->n_dims == 2) m->classifier = index;
    if (e->kind == LOADED || qd_json_get_flag(m->lora.json, "ensure_weight_tying", false))
        share_edit(m, index);
    else
        qd_mark_own_edit(m, index);
    return QD_OK;
}

/* A tied head follows the embedding's rows, unless it has rows of its own. */
static qd_status replace_rows(qd_merger *m, const entry *e, bool has_two) {
    size_t index = qd_place_of(m, "%s.weight", e->name);
    if (index == QD_NOWHERE)
        return qd_fail("tensor '%s': the model has no embedding for it; " QD_OWN_BASE, e->tensor->name);
    if (index == m->head && m->is_tied && !has_two) return QD_OK;
    QD_TRY(qd_replace_token_rows(m, index, e->name, e->tensor));
    if (has_two || index == m->head)
        qd_mark_own_edit(m, index);
    else
        share_edit(m, index);
    return QD_OK;
}

/* With one list of tokens, what PEFT may save for a tied head is a copy of the embedding's rows. */
static bool has_own_head_rows(qd_merger *m, const entry *entries, size_t n_entries) {
    if (!qd_json_get(m->lora.json, "trainable_token_indices", json_type_object)) return false;
    for (const entry *e = entries; e < entries + n_entries; e++)
        if (e->kind == TOKEN_ROWS && m->is_tied && qd_place_of(m, "%s.weight", e->name) == m->head)
            return true;
    return false;
}

/* Takes the entries of one parameter, from *next on. */
static qd_status apply_factors(qd_merger *m, const entry **next, const entry *end) {
    qd_factors f = {.module = (*next)->name, .depth = (*next)->depth};
    const qd_tensor *unused, **slots[] = {[FACTOR_A] = &f.a,
                                          [FACTOR_B] = &f.b,
                                          [BIAS] = &f.bias,
                                          [MAGNITUDES] = &f.magnitudes,
                                          [TRAINING_ONLY] = &unused};
    for (; *next < end && strcmp((*next)->name, f.module) == 0 && (*next)->depth == f.depth; ++*next) {
        const entry *e = *next;
        unused = NULL;
        if (*slots[e->kind])
            return qd_fail("tensor '%s': it is there twice, once as '%s'; save the adapter again",
                           e->tensor->name, (*slots[e->kind])->name);
        *slots[e->kind] = e->tensor;
        f.is_embedding |= e->is_embedding;
    }
    QD_TRY(qd_check_stop());
    return f.a || f.b || f.bias || f.magnitudes ? qd_apply_factors(m, &f) : QD_OK;
}

/* The module of the same name in the next layer, or NULL. */
static qd_status name_successor(qd_merger *m, const char *module, const char **successor) {
    *successor = NULL;
    for (const char *word = module; (word = strchr(word, '.')) != NULL;) {
        size_t n_digits = strspn(++word, "0123456789");
        if (n_digits == 0 || word[n_digits] != '.') continue;
        QD_NEED(*successor = qd_arena_format(&m->edited.arena, "%.*s%llu%s", (int)(word - module), module,
                                             strtoull(word, NULL, 10) + 1, word + n_digits));
        break;
    }
    return QD_OK;
}

static bool is_in_main_layer(const qd_tensor *tensor) {
    return tensor->identity.is_known && tensor->identity.has_layer && !tensor->identity.is_in_side_network;
}

/* Each tensor of an adapter for a shallower model of the same width has a place, and so has one pipeline
 * stage's share. They show by ending before the layers do. */
static qd_status check_depth(qd_merger *m, const entry *e, const entry *end) {
    json_object *json = m->lora.json, *excluded = json_object_object_get(json, "exclude_modules");
    if (json_object_object_get(json, "layers_to_transform") || qd_json_as_string(excluded)) return QD_OK;
    const qd_tensor *tensors = m->edited.tensors.items;
    uint32_t deepest = 0;
    for (size_t i = 0; i < m->model->tensors.count; i++)
        if (is_in_main_layer(&tensors[i]) && tensors[i].parts != m->model->tensors.items[i].parts)
            deepest = (uint32_t)qd_max(deepest, tensors[i].identity.layer);
    for (; e < end; e++) {
        const char *next = NULL;
        if (e->kind == FACTOR_A) QD_TRY(name_successor(m, e->name, &next));
        size_t index = next ? qd_place_of(m, "%s.weight", next) : QD_NOWHERE;
        /* The lists may name every module, so only the last layer's successors are looked for in them. */
        if (index == QD_NOWHERE || !is_in_main_layer(&tensors[index]) ||
            tensors[index].identity.layer <= deepest)
            continue;
        if (qd_lists_module(json_object_object_get(json, "target_modules"), next) &&
            !qd_lists_module(excluded, next))
            return qd_fail("it ends before the model's layers do, with nothing for '%s', which "
                           "target_modules names; " QD_OWN_BASE
                           ", or list the adapter's layers in layers_to_transform",
                           next);
    }
    return QD_OK;
}

static qd_status apply(qd_merger *m, const qd_model *adapter) {
    size_t n_entries = adapter->tensors.count;
    if (n_entries == 0) return qd_fail("it has no tensors; save it again, with all ranks' shares gathered");
    entry *entries;
    QD_NEW(&m->edited.arena, entries, n_entries);
    for (size_t i = 0; i < n_entries; i++) QD_TRY(parse(m, &adapter->tensors.items[i], &entries[i]));
    qsort(entries, n_entries, sizeof *entries, compare_entries);
    bool has_two = has_own_head_rows(m, entries, n_entries);
    const entry *e = entries, *end = entries + n_entries;
    /* A model's own weights would all find their place. */
    if (end[-1].kind < FACTOR_A)
        return qd_fail("it has no lora_A or lora_B, so these are no adapter's weights; give the folder that "
                       "PEFT's save_pretrained wrote");
    for (; e < end && e->kind < FACTOR_A; e++)
        QD_TRY(e->kind == TOKEN_ROWS ? replace_rows(m, e, has_two) : replace(m, e));
    while (e < end) QD_TRY(apply_factors(m, &e, end));
    return check_depth(m, entries, end);
}

static qd_status commit(qd_merger *m, const qd_model *adapter) {
    qd_model *model = m->model;
    size_t n_before = model->tensors.count, n_edited = 0;
    bool *is_dropped;
    QD_NEW(&m->edited.arena, is_dropped, m->edited.tensors.count);
    QD_TRY(qd_settle_heads(m, is_dropped));
    for (size_t i = 0; i < m->edited.tensors.count; i++) {
        qd_tensor tensor = m->edited.tensors.items[i];
        if (tensor.tied_to != QD_UNTIED && tensor.parts != m->edited.tensors.items[tensor.tied_to].parts)
            tensor.tied_to = QD_UNTIED;
        tensor.identity = i < n_before ? model->tensors.items[i].identity : (qd_identity){0};
        if (i >= n_before) {
            tensor.shard = n_before ? model->tensors.items[n_before - 1].shard : 0;
            n_edited += !is_dropped[i];
            QD_APPEND(model->tensors, tensor);
            continue;
        }
        const qd_tensor *old = &model->tensors.items[i];
        n_edited += tensor.parts != old->parts;
        if (tensor.parts != old->parts && old->checksums && old->tied_to == QD_UNTIED)
            QD_APPEND(model->replaced, *old);
        model->tensors.items[i] = tensor;
    }
    size_t n_dropped = model->dropped_names.count;
    QD_TRY(qd_model_drop(model, is_dropped));
    if (m->lacks_head) model->dropped_names.count = n_dropped;
    for (const qd_tensor *t = adapter->tensors.items; t < adapter->tensors.items + adapter->tensors.count;
         t++)
        if (t->checksums && t->tied_to == QD_UNTIED) QD_APPEND(model->replaced, *t);
    return qd_model_note(model, "merged the adapter in %s into %zu tensor%s", adapter->path, n_edited,
                         n_edited == 1 ? "" : "s");
}

static qd_status merge(qd_merger *m, qd_adapter *adapter) {
    qd_model *model = m->model;
    QD_TRY(qd_read_lora_config(&adapter->config, &m->lora));
    QD_TRY(qd_open_adapter(model, adapter));
    QD_TRY(qd_check_stop());
    adapter->tensors->path = adapter->path;
    m->family = qd_family_of(m->config);
    for (size_t i = 0; i < model->tensors.count; i++) {
        QD_APPEND(m->edited.tensors, model->tensors.items[i]);
        m->edited.tensors.items[i].identity = (qd_identity){0};
    }
    qd_identify_tensors(m->config, &m->edited);
    QD_TRY(qd_find_heads(m));
    QD_TRY(qd_index_places(m));
    QD_TRY(apply(m, adapter->tensors));
    QD_TRY(commit(m, adapter->tensors));
    return qd_take_adapter_tokenizer(model, adapter);
}

qd_status qd_merge_adapter(qd_model *model, qd_adapter *adapter) {
    qd_merger m = {.model = model};
    QD_TRY_IN(qd_load_json_file(model, QD_HF_CONFIG, &m.config), "%s", model->path);
    qd_status status = merge(&m, adapter);
    if (status != QD_OK) qd_prefix_message("the adapter in %s", adapter->path);
    json_object_put(m.config);
    qd_lora_config_free(&m.lora);
    qd_model_free(&m.edited);
    free(m.places.items);
    return status;
}
