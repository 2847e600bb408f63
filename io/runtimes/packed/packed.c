/* Finds the keys, lets each one's layout describe its weight, and only then edits the model, since the index
 * of names points into it. */
#include "packed.h"

#include "arithmetic.h"
#include "hf_config.h"
#include "identify.h"
#include "json_text.h"
#include "prequantized.h"
#include "stop.h"
#include "stored.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    qd_tensor weight;
    size_t first_taken, n_taken;
} joined_weight;

typedef struct {
    qd_unpacker unpacker;
    const qd_layout *const *layouts;
    qd_wishes wishes;
    QD_LIST(joined_weight) joined;
    size_t *joined_as; /* for each tensor that is a key, its place in that list plus one */
    size_t n_unsound;
    bool is_abandoned; /* a model that is joined whole or not at all */
} unpacking;

const qd_tensor *qd_find_part(const qd_unpacker *unpacker, const char *name, const char *ending,
                              const char *suffix) {
    if (!qd_ends_with(name, ending)) return NULL;
    char wanted[2 * QD_MAX_NAME_BYTES];
    snprintf(wanted, sizeof wanted, "%.*s%s", (int)(strlen(name) - strlen(ending)), name, suffix);
    return qd_names_find(&unpacker->names, wanted);
}

static qd_status add_taken(qd_unpacker *unpacker, const qd_tensor *part) {
    QD_APPEND(unpacker->taken, (size_t)(part - unpacker->model->tensors.items));
    return QD_OK;
}

const qd_tensor *qd_take(qd_unpacker *unpacker, const qd_tensor *part) {
    if (part && unpacker->taking == QD_OK) unpacker->taking = add_taken(unpacker, part);
    return part;
}

const qd_tensor *qd_take_part(qd_unpacker *unpacker, const char *name, const char *ending,
                              const char *suffix) {
    return qd_take(unpacker, qd_find_part(unpacker, name, ending, suffix));
}

void qd_take_input_scales(qd_unpacker *unpacker, const char *weight) {
    static const char *const modules[] = {".input_scale", ".qscale_act", ".scale_input"};
    static const char *const stacks[] = {"_input_scale", "_activation_scale"};
    bool is_module = qd_ends_with(weight, ".weight");
    for (size_t i = 0; i < (is_module ? QD_COUNT(modules) : QD_COUNT(stacks)); i++)
        qd_take_part(unpacker, weight, is_module ? ".weight" : "", is_module ? modules[i] : stacks[i]);
}

qd_status qd_shape_weight(qd_unpacker *unpacker, qd_dtype dtype, const uint64_t *shape, size_t n_dims,
                          const qd_spec *spec, qd_tensor *weight) {
    qd_arena *arena = &unpacker->model->arena;
    uint64_t n_elements = 1;
    for (size_t i = 0; i < n_dims; i++)
        if (!qd_multiply(n_elements, qd_max(shape[i], 1), &n_elements) || n_elements > QD_MAX_ELEMENTS)
            return qd_fail("its shape passes the limit of 2^48 elements; the file is probably damaged");
    if (shape != weight->shape) QD_NEED(weight->shape = qd_arena_copy(arena, shape, n_dims * sizeof *shape));
    weight->n_dims = (uint32_t)n_dims;
    weight->dtype = dtype;
    const qd_store *store = weight->parts->store;
    weight->view = (qd_extent){.n_rows = qd_shape_elements(shape, n_dims - 1), .n_cols = shape[n_dims - 1]};
    qd_codec codec;
    QD_TRY(qd_codec_open(&codec, spec, (qd_matrix){.dtype = dtype, .view = weight->view}));
    /* Most weights have the spec of the one before, and share it. */
    if (unpacker->last_spec) weight->scheme = unpacker->last_spec;
    QD_TRY(qd_tensor_set_codec(weight, &codec, arena));
    unpacker->last_spec = weight->scheme;
    for (size_t i = 0; i < weight->n_parts; i++) weight->parts[i].store = store;
    return QD_OK;
}

static bool may_be_key(const qd_layout *layout, const qd_tensor *tensor) {
    return (!layout->may_be_key || layout->may_be_key(tensor)) &&
           qd_ends_with(tensor->name, layout->key_ending);
}

static bool may_have_keys(const qd_model *model, const qd_layout *const *layouts) {
    for (size_t i = 0; i < model->tensors.count; i++)
        for (const qd_layout *const *layout = layouts; *layout; layout++)
            if (may_be_key(*layout, &model->tensors.items[i])) return true;
    return false;
}

static const qd_layout *find_layout(const unpacking *u, const qd_tensor *key) {
    for (const qd_layout *const *layout = u->layouts; *layout; layout++)
        if ((*layout)->join && may_be_key(*layout, key) &&
            (!(*layout)->claims || (*layout)->claims(&u->unpacker, key)))
            return *layout;
    return NULL;
}

static size_t owner_of(const qd_model *model, size_t index) {
    size_t owner = model->tensors.items[index].tied_to;
    return owner == QD_UNTIED ? index : owner;
}

static const joined_weight *joined_at(const unpacking *u, size_t index) {
    return index != QD_UNTIED && u->joined_as[index] ? &u->joined.items[u->joined_as[index] - 1] : NULL;
}

static bool have_same_parts(const qd_unpacker *unpacker, const joined_weight *a, const joined_weight *b) {
    const size_t *taken = unpacker->taken.items;
    bool is_same = a && b && a->n_taken == b->n_taken;
    for (size_t i = 0; is_same && i < a->n_taken; i++)
        is_same = owner_of(unpacker->model, taken[a->first_taken + i]) ==
                  owner_of(unpacker->model, taken[b->first_taken + i]);
    return is_same;
}

static qd_status add_joined(unpacking *u, size_t index, joined_weight joined) {
    QD_APPEND(u->joined, joined);
    u->joined_as[index] = u->joined.count;
    return QD_OK;
}

static qd_status check_taken(const qd_unpacker *unpacker, const qd_tensor *key, const joined_weight *joined) {
    const qd_tensor *namesake =
        joined->weight.name == key->name ? NULL : qd_names_find(&unpacker->names, joined->weight.name);
    for (size_t i = 0; i < joined->n_taken; i++) {
        const qd_tensor *part =
            &unpacker->model->tensors.items[unpacker->taken.items[joined->first_taken + i]];
        if (namesake && part == namesake) namesake = NULL;
        if (!qd_is_none(part->scheme))
            return qd_fail("its part '%s' has been rounded to %s; start from the released checkpoint",
                           part->name, qd_spec_text(part->scheme).text);
    }
    return namesake ? qd_fail("it is there twice, once as '%s'; remove one", key->name) : QD_OK;
}

/* After a failure, in a model that is joined whole or not at all. */
static qd_status abandon(unpacking *u, bool is_needed) {
    u->is_abandoned = true;
    if (is_needed || u->wishes.all == QD_JOIN) return QD_FAILED;
    return qd_model_note(u->unpacker.model, "the packed tensors stay as they are: %s", qd_message());
}

static qd_status join_weight(unpacking *u, const qd_layout *layout, size_t index) {
    qd_unpacker *unpacker = &u->unpacker;
    const qd_tensor *key = &unpacker->model->tensors.items[index];
    joined_weight joined = {.weight = *key, .first_taken = unpacker->taken.count};
    qd_tensor *weight = &joined.weight;
    if (strcmp(layout->key_ending, layout->weight_ending) != 0)
        QD_NEED(weight->name = qd_arena_format(&unpacker->model->arena, "%.*s%s",
                                               (int)(strlen(key->name) - strlen(layout->key_ending)),
                                               key->name, layout->weight_ending));
    weight->checksums = NULL;
    weight->has_joined_scales = true;
    qd_wish wish = u->wishes.ask ? u->wishes.ask(u->wishes.context, weight) : u->wishes.all;
    if (wish < QD_JOIN_IF_SOUND && !unpacker->is_whole) {
        unpacker->model->n_left_packed++;
        return QD_OK;
    }
    qd_status status = layout->join(unpacker, key, weight);
    QD_TRY(unpacker->taking);
    joined.n_taken = unpacker->taken.count - joined.first_taken;
    if (status == QD_OK && wish < QD_JOIN_IF_SOUND && weight->packing)
        status = qd_fail("it has no scheme, and qdist could write it only as floats");
    if (status == QD_OK) status = check_taken(unpacker, key, &joined);
    if (status != QD_OK) {
        qd_prefix_message("tensor '%s'", weight->name);
        unpacker->taken.count = joined.first_taken;
        u->n_unsound++;
        if (unpacker->is_whole)
            return abandon(u, wish == QD_JOIN && (!layout->may_stay || unpacker->is_damaged));
        return wish == QD_JOIN ? status : QD_OK;
    }
    /* The same codes under other scales are other values. */
    if (!have_same_parts(unpacker, &joined, joined_at(u, key->tied_to))) weight->tied_to = QD_UNTIED;
    return add_joined(u, index, joined);
}

/* A tied name without parts of its own takes its owner's. */
static qd_status follow_owner(unpacking *u, size_t index) {
    const qd_tensor *tensor = &u->unpacker.model->tensors.items[index];
    joined_weight joined = *joined_at(u, tensor->tied_to);
    joined.weight.name = tensor->name;
    joined.weight.tied_to = tensor->tied_to;
    return add_joined(u, index, joined);
}

static qd_status replace_parts(unpacking *u) {
    qd_model *model = u->unpacker.model;
    bool *is_replaced;
    QD_NEW(&model->arena, is_replaced, model->tensors.count);
    for (size_t i = 0; i < u->unpacker.taken.count; i++) is_replaced[u->unpacker.taken.items[i]] = true;
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_tensor *tensor = &model->tensors.items[i];
        const joined_weight *joined = joined_at(u, i);
        if (joined) {
            tensor->tied_to = joined->weight.tied_to;
            QD_TRY(qd_model_substitute(model, tensor, joined->weight));
            is_replaced[i] = false;
            continue;
        }
        if (joined_at(u, tensor->tied_to)) tensor->tied_to = QD_UNTIED;
        /* The scales of activations and of the cache serve only a runtime that computes with the codes. */
        if (!is_replaced[i] && u->n_unsound + model->n_left_packed == 0)
            is_replaced[i] = qd_identity_of(tensor).is_static_scale;
        tensor->is_scales = is_replaced[i];
    }
    return qd_model_replace(model, is_replaced);
}

static const qd_layout *find_whole(const qd_layout *const *layouts, const char *method) {
    while (*layouts && !((*layouts)->whole_method && strcmp((*layouts)->whole_method, method) == 0))
        layouts++;
    return *layouts;
}

static qd_status unpack(unpacking *u) {
    qd_unpacker *unpacker = &u->unpacker;
    qd_model *model = unpacker->model;
    QD_TRY(qd_load_json_file(model, QD_HF_CONFIG, &unpacker->config));
    unpacker->quantization = qd_quantization_config(unpacker->config);
    const char *method = qd_json_get_string(unpacker->quantization, "quant_method");
    unpacker->method = method ? method : "";
    const qd_layout *whole = find_whole(u->layouts, unpacker->method);
    unpacker->is_whole = whole != NULL;
    if (whole && u->wishes.all == QD_LEAVE_PACKED) return QD_OK;
    if (whole && qd_check_quantization_method(unpacker->quantization) != QD_OK) return abandon(u, false);
    QD_TRY(qd_names_index(model, &unpacker->names));
    QD_NEED(u->joined_as = calloc(model->tensors.count, sizeof *u->joined_as));
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        QD_TRY(qd_check_stop());
        const qd_layout *layout = find_layout(u, tensor);
        if (layout)
            QD_TRY(join_weight(u, layout, i));
        else if (joined_at(u, tensor->tied_to))
            QD_TRY(follow_owner(u, i));
        if (u->is_abandoned) return QD_OK;
    }
    if (whole) QD_TRY(whole->finish(unpacker));
    QD_TRY(unpacker->taking);
    return whole || u->joined.count ? replace_parts(u) : QD_OK;
}

qd_status qd_unpack(qd_model *model, const qd_layout *const *layouts, qd_wishes wishes) {
    if (!may_have_keys(model, layouts)) return QD_OK;
    unpacking u = {.unpacker = {.model = model}, .layouts = layouts, .wishes = wishes};
    unsigned long n_failures = qd_count_system_failures();
    qd_status status = qd_unless_system_failed(n_failures, unpack(&u));
    json_object_put(u.unpacker.config);
    json_object_put(u.unpacker.full_config);
    qd_names_free(&u.unpacker.names);
    free(u.unpacker.taken.items);
    free(u.joined.items);
    free(u.joined_as);
    return status;
}
