/* One weight has several names, by the trainer, the layer's implementation and the kind of checkpoint:
 *
 *   decoder.layers.mlp.experts.experts.linear_fc1.weight            torch_dist: [layers, experts, ...]
 *   decoder.layers.3.mlp.experts.experts.linear_fc1.weight          the same, if the layers differ
 *   decoder.layers.3.mlp.experts.experts.5.linear_fc1.weight_w, _v  singleton_local_shards: gate and up
 *   decoder.layers.3.mlp.experts.linear_fc1.weight5                 in memory, with grouped products
 *   decoder.layers.3.mlp.experts.local_experts.5.linear_fc1.weight  in memory, without them
 *
 * Each step below removes one of these differences, with views that read nothing. */
#include "megatron_names.h"

#include "names.h"
#include "stop.h"
#include "tensors.h"
#include "training.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define EMBEDDING "embedding.word_embeddings.weight"
#define LAYERS "decoder.layers."
#define EXPERTS ".mlp.experts."
#define DIGITS "0123456789"

bool qd_has_megatron_names(const qd_model *model) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        const char *layers = strstr(model->tensors.items[i].name, LAYERS);
        if (layers && strstr(layers, ".self_attention.linear_")) return true;
    }
    return false;
}

qd_status qd_respell(qd_model *model, qd_tensor *tensor, const char *format, ...) {
    QD_TRY(qd_check_stop());
    char name[QD_MAX_NAME_BYTES + 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    QD_TRY(qd_check_name(name));
    if (!tensor->former_name) tensor->former_name = tensor->name;
    QD_NEED(tensor->name = qd_arena_string(&model->arena, name));
    return QD_OK;
}

static bool is_bookkeeping(const qd_tensor *tensor) {
    static const char *const globs[] = {"*._extra_state*", "*_tokens_per_expert", "*.inv_freq", NULL};
    return qd_matches_any(tensor->name, globs);
}

static qd_status drop_training_state(qd_model *model) {
    bool *is_dropped;
    QD_NEW(&model->arena, is_dropped, model->tensors.count);
    qd_mention dropped = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        bool is_worth_telling = !is_bookkeeping(tensor);
        is_dropped[i] = !is_worth_telling || qd_is_trainers_tensor(tensor);
        if (is_dropped[i] && is_worth_telling) qd_mention_add(&dropped, tensor->name);
    }
    QD_TRY(qd_model_drop(model, is_dropped));
    return qd_mention_note(&dropped, model, "left out, since only training uses them");
}

/* What lies outside the shortest prefix keeps its name, and is refused later unless it is excluded. */
static qd_status remove_prefix(qd_model *model) {
    qd_tensor *first = model->tensors.items, *end = first + model->tensors.count;
    const char *anchor = NULL;
    for (const qd_tensor *t = first; t < end; t++) {
        if (strstr(t->name, ".adapter.linear_"))
            return qd_fail(
                "tensor '%s': it belongs to an adapter; merge that with NeMo or Megatron-Bridge first",
                t->name);
        bool is_embedding = strcmp(t->name, EMBEDDING) == 0 || qd_ends_with(t->name, "." EMBEDDING);
        if (is_embedding && (!anchor || strlen(t->name) < strlen(anchor))) anchor = t->name;
    }
    if (!anchor) return qd_fail("it has Megatron's layers, but no " EMBEDDING "; give the whole checkpoint");
    size_t length = strlen(anchor) - strlen(EMBEDDING);
    for (qd_tensor *t = first; length && t < end; t++) {
        if (strncmp(t->name, anchor, length) != 0) continue;
        if (!t->former_name) t->former_name = t->name;
        t->name += length;
    }
    return QD_OK;
}

/* Notes the places of the tensors that are now parts of others. */
static qd_status join_halves(qd_model *model, const qd_names *names, bool *is_joined, qd_model *joined) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_tensor halves[] = {model->tensors.items[i], {0}}, whole;
        const char *name = halves->name;
        if (!qd_ends_with(name, "linear_fc1.weight_w") && !qd_ends_with(name, "linear_fc1.bias_w")) continue;
        int length = (int)(strlen(name) - strlen("_w"));
        const char *other = qd_arena_format(&joined->arena, "%.*s_v", length, name);
        QD_NEED(other);
        const qd_tensor *up = qd_names_find(names, other);
        if (!up || up->n_dims == 0 || up->n_dims > 2 || up->n_dims != halves->n_dims ||
            memcmp(up->shape, halves->shape, up->n_dims * sizeof *up->shape) != 0)
            return qd_fail("tensor '%s': it comes without a %s of its shape; give the whole checkpoint", name,
                           other);
        halves[1] = *up;
        QD_TRY_IN(qd_tensor_join_rows(&model->arena, halves, 2, &whole), "tensor '%s'", name);
        QD_TRY(qd_respell(model, &whole, "%.*s", length, name));
        QD_APPEND(joined->tensors, whole);
        is_joined[i] = is_joined[up - model->tensors.items] = true;
    }
    return QD_OK;
}

static qd_status add_joined(qd_model *model, const bool *is_joined, const qd_model *joined) {
    QD_TRY(qd_model_replace(model, is_joined));
    for (size_t i = 0; i < joined->tensors.count; i++) {
        QD_APPEND(model->tensors, joined->tensors.items[i]);
        model->n_elements += qd_tensor_elements(&joined->tensors.items[i]);
    }
    return QD_OK;
}

static qd_status join_gates(qd_model *model) {
    bool *is_joined;
    QD_NEW(&model->arena, is_joined, model->tensors.count);
    qd_names names = {0};
    qd_model joined = {0};
    qd_status status = qd_names_index(model, &names);
    if (status == QD_OK) status = join_halves(model, &names, is_joined, &joined);
    if (status == QD_OK) status = add_joined(model, is_joined, &joined);
    qd_names_free(&names);
    qd_model_free(&joined);
    return status;
}

/* Where in its name a stack lacks a number, or NULL. */
typedef const char *gap_finder(const char *name);

static const char *find_layer_gap(const char *name) {
    return qd_starts_with(name, LAYERS) && !strspn(name + strlen(LAYERS), DIGITS) ? name + strlen(LAYERS)
                                                                                  : NULL;
}

static const char *find_expert_gap(const char *name) {
    const char *experts = strstr(name, EXPERTS "experts.linear_");
    return experts ? experts + strlen(EXPERTS "experts.") : NULL;
}

static qd_status add_entries(qd_model *model, qd_tensor stack, const char *gap) {
    if (stack.shape[0] > QD_MAX_LAYERS || model->tensors.count + stack.shape[0] > QD_MAX_TENSORS)
        return qd_fail("its %" PRIu64 " entries pass the limit of %d, or that of %d tensors; is it damaged?",
                       stack.shape[0], QD_MAX_LAYERS, QD_MAX_TENSORS);
    for (uint64_t i = 0; i < stack.shape[0]; i++) {
        qd_tensor entry = stack;
        /* The name tells which axes are rows. */
        QD_TRY(qd_respell(model, &entry, "%.*s%" PRIu64 ".%s", (int)(gap - stack.name), stack.name, i, gap));
        QD_TRY(qd_tensor_take_entry(&model->arena, &entry, i, &entry));
        QD_APPEND(model->tensors, entry);
    }
    return QD_OK;
}

static qd_status unstack(qd_model *model, gap_finder *find_gap) {
    size_t n_old = model->tensors.count;
    for (size_t i = 0; i < n_old; i++) {
        qd_tensor tensor = model->tensors.items[i];
        const char *gap = find_gap(tensor.name);
        if (gap && tensor.n_dims > 1) QD_TRY_IN(add_entries(model, tensor, gap), "tensor '%s'", tensor.name);
    }
    bool *is_stack;
    QD_NEW(&model->arena, is_stack, model->tensors.count);
    for (size_t i = 0; i < n_old; i++)
        is_stack[i] = find_gap(model->tensors.items[i].name) && model->tensors.items[i].n_dims > 1;
    return qd_model_replace(model, is_stack);
}

static qd_status respell_expert(qd_model *model, qd_tensor *tensor) {
    const char *name = tensor->name, *rest = strstr(name, EXPERTS);
    if (!rest) return QD_OK;
    rest += strlen(EXPERTS);
    int n_before = (int)(rest - name), n_letters = (int)strlen(rest);
    if (qd_starts_with(rest, "experts.") && strspn(rest + strlen("experts."), DIGITS))
        return qd_respell(model, tensor, "%.*slocal_%s", n_before, name, rest);
    if (!qd_matches_any(rest, QD_WORDS("linear_fc[12].weight[0-9]*", "linear_fc[12].bias[0-9]*")))
        return QD_OK;
    while (strchr(DIGITS, rest[n_letters - 1])) n_letters--;
    return qd_respell(model, tensor, "%.*slocal_experts.%s.%.*s", n_before, name, rest + n_letters, n_letters,
                      rest);
}

qd_status qd_normalize_megatron_names(qd_model *model, bool parts_experts) {
    QD_TRY(drop_training_state(model));
    QD_TRY(remove_prefix(model));
    QD_TRY(join_gates(model));
    QD_TRY(unstack(model, find_layer_gap));
    if (parts_experts) QD_TRY(unstack(model, find_expert_gap));
    for (size_t i = 0; i < model->tensors.count; i++) QD_TRY(respell_expert(model, &model->tensors.items[i]));
    return qd_names_check_unique(model);
}
