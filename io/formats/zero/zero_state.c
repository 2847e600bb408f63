/* From rank 0's state to the model. Masters come first, then frozen weights, then tied names, and only what
 * is none of those comes from the state's `module`. That order matters, since `module` also has a rounded
 * copy or a placeholder of each. The tensors are then listed in `module`'s order, which is the model's own.
 */
#include "zero.h"

#include "arithmetic.h"
#include "boxes.h"
#include "file.h"
#include "stop.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define USE_UNIVERSAL "convert it with DeepSpeed's ds_to_universal.py, and give what that writes"
#define SAVE_WHOLE "have the trainer save the whole model"

static qd_py *entry_of(const qd_zero *zero, const char *key) {
    return qd_py_get(zero->state.root, key);
}

static uint64_t count_or_one(const qd_py *value) {
    uint64_t count;
    return qd_py_count(value, &count) ? count : 1;
}

static qd_zero_weight *find_weight(const qd_zero *zero, const char *name) {
    uint64_t index;
    return name && qd_dictionary_find(&zero->names, name, &index) ? &zero->weights.items[index] : NULL;
}

static qd_status add_entry(qd_zero *zero, qd_zero_weight weight) {
    QD_TRY(qd_check_stop());
    if (find_weight(zero, weight.name))
        return qd_fail("%s: tensor '%s': it is listed twice; " QD_DAMAGED, zero->state_path, weight.name);
    QD_TRY(qd_dictionary_add(&zero->names, weight.name, zero->weights.count));
    QD_APPEND(zero->weights, weight);
    return QD_OK;
}

qd_status qd_zero_add_weight(qd_zero *zero, const char *name, qd_array values) {
    return add_entry(zero, (qd_zero_weight){.name = name, .values = values});
}

qd_status qd_zero_parameter_at(const qd_zero *zero, const qd_py *shapes, size_t index,
                               qd_zero_parameter *parameter) {
    const char *name = qd_py_string(qd_py_key(shapes, index));
    bool is_sound = name && qd_py_shape(qd_py_value(shapes, index), parameter->shape, &parameter->n_dims);
    uint64_t bound = 1;
    for (size_t i = 0; is_sound && i < parameter->n_dims; i++)
        is_sound = qd_multiply(bound, qd_max(parameter->shape[i], 1), &bound) && bound <= QD_MAX_ELEMENTS;
    if (!is_sound)
        return qd_fail("%s: a parameter's name or shape is malformed; " QD_DAMAGED, zero->state_path);
    QD_TRY_IN(qd_check_name(name), "%s", zero->state_path);
    QD_NEED(parameter->name = qd_arena_string(&zero->model->arena, name));
    parameter->n_elements = qd_shape_elements(parameter->shape, parameter->n_dims);
    return QD_OK;
}

qd_status qd_zero_stored_array(qd_zero *zero, const qd_torch_container *container, qd_py *tensor,
                               qd_array *array) {
    if (!qd_torch_is_tensor(tensor)) return qd_fail("it is not a tensor; " QD_DAMAGED);
    qd_arena *arena = &zero->model->arena;
    qd_torch_bare view;
    QD_TRY(qd_torch_describe(container, tensor, &view));
    *array = (qd_array){.dtype = view.dtype, .n_dims = (uint32_t)view.n_dims, .store = view.box.bytes.store};
    QD_NEED(array->shape = qd_arena_copy(arena, view.shape, view.n_dims * sizeof *view.shape));
    return qd_array_set_boxes(arena, array, &view.box, 1);
}

static qd_status open_state(qd_zero *zero) {
    const qd_zero_listing *listing = &zero->listing;
    if (listing->expert_file[0])
        return qd_fail("%s: it has experts in files of their own, such as %s, and qdist does not join "
                       "DeepSpeed's expert-parallel ranks; " SAVE_WHOLE,
                       zero->folder, listing->expert_file);
    if (listing->layer_file[0])
        return qd_fail("%s: it has layers in files of their own, such as %s, and qdist does not join "
                       "DeepSpeed's pipeline stages; " SAVE_WHOLE,
                       zero->folder, listing->layer_file);
    if (listing->has_whole_state && listing->states.n_files)
        return qd_fail("%s: it has model files of both ZeRO-3 and an earlier stage; " QD_ZERO_ONE_SAVE,
                       zero->folder);
    zero->is_stage_3 = zero->lists_frozen = listing->states.n_files > 0;
    zero->state_path = qd_zero_state_path(zero, 0);
    QD_TRY(qd_zero_open_file(zero, zero->state_path,
                             "and it has the parameters' names and shapes; copy it too", &zero->state));
    if (entry_of(zero, "module") && entry_of(zero, "buffer_names")) return QD_OK;
    return qd_fail("%s: it is not the state that DeepSpeed 0.6 or later saves; convert that file itself",
                   zero->state_path);
}

static qd_status check_grid(qd_zero *zero) {
    const qd_py *sizes = entry_of(zero, "checkpoint_parallel_dimensions");
    uint64_t n_shares = count_or_one(sizes ? qd_py_get(sizes, "tp_degree") : entry_of(zero, "mp_world_size"));
    if (qd_py_length(entry_of(zero, "num_experts")) || qd_py_length(entry_of(zero, "ds_autoep_layers")) ||
        qd_py_length(entry_of(zero, "autoep_layers")))
        return qd_fail(
            "%s: its experts are spread over expert-parallel ranks, which qdist does not join; " SAVE_WHOLE,
            zero->state_path);
    if (count_or_one(qd_py_get(sizes, "pp_degree")) > 1 || qd_py_is(entry_of(zero, "module"), QD_PY_NONE))
        return qd_fail("%s: it is of a pipeline stage, and qdist does not join DeepSpeed's; " SAVE_WHOLE,
                       zero->state_path);
    if (zero->listing.last_model_rank >= qd_max(n_shares, 1))
        return qd_fail("%s: it has files of more model-parallel ranks than its state counts, such as %s, and "
                       "qdist does not join DeepSpeed's pipeline stages; " SAVE_WHOLE,
                       zero->folder, zero->listing.model_rank_file);
    zero->is_tensor_parallel = n_shares > 1;
    if (!zero->is_tensor_parallel || zero->listing.is_universal) return QD_OK;
    return qd_fail("%s: its weights are cut across %" PRIu64
                   " tensor-parallel ranks, which qdist does not join; " USE_UNIVERSAL,
                   zero->folder, n_shares);
}

static qd_status add_stored(qd_zero *zero, const char *name, qd_py *tensor) {
    qd_array values;
    QD_TRY_IN(qd_zero_stored_array(zero, &zero->state, tensor, &values), "%s: tensor '%s'", zero->state_path,
              name);
    return qd_zero_add_weight(zero, name, values);
}

static qd_status refuse_share(const qd_zero *zero, const char *name) {
    return qd_fail(
        "%s: tensor '%s': it is frozen, so it was not joined across the tensor-parallel ranks; " SAVE_WHOLE,
        zero->state_path, name);
}

static qd_status refuse_excluded(const qd_zero *zero) {
    return qd_fail("%s: it was saved with exclude_frozen_parameters, so it lacks the frozen weights; save it "
                   "without that, or give the adapter that was trained to --lora",
                   zero->state_path);
}

static qd_status add_frozen(qd_zero *zero) {
    const qd_py *shapes = entry_of(zero, "frozen_param_shapes"),
                *tensors = entry_of(zero, "frozen_param_fragments");
    if (zero->lists_frozen && qd_py_is(shapes, QD_PY_NONE)) return refuse_excluded(zero);
    if (qd_py_entries(shapes) != qd_py_entries(tensors))
        return qd_fail("%s: its frozen weights and their shapes differ in number; " QD_DAMAGED,
                       zero->state_path);
    for (size_t i = 0; i < qd_py_entries(tensors); i++) {
        const char *name = qd_py_string(qd_py_key(tensors, i));
        if (!name) return qd_fail("%s: a frozen weight has no name; " QD_DAMAGED, zero->state_path);
        if (zero->is_tensor_parallel) return refuse_share(zero, name);
        if (!zero->is_stage_3) QD_TRY(add_stored(zero, name, qd_py_value(tensors, i)));
    }
    bool has_other_states = zero->is_stage_3 && (!zero->listing.is_universal || qd_py_entries(shapes));
    return has_other_states ? qd_zero_read_fragments(zero, shapes) : QD_OK;
}

/* Which of two names of one parameter the groups use depends on DeepSpeed's version. */
static qd_status tie_names(qd_zero *zero) {
    const qd_py *shared = entry_of(zero, "shared_params");
    for (size_t i = 0; i < qd_py_entries(shared); i++) {
        const char *alias = qd_py_string(qd_py_key(shared, i)), *name = qd_py_string(qd_py_value(shared, i));
        const qd_zero_weight *first = find_weight(zero, name), *second = find_weight(zero, alias);
        if (!alias || !name || !first == !second) continue;
        const qd_zero_weight *known = first ? first : second;
        QD_TRY(add_entry(zero, (qd_zero_weight){.name = first ? alias : name,
                                                .owner = known->owner ? known->owner : known->name}));
    }
    return QD_OK;
}

/* Equal for two names of one view. Empty where it holds no elements. */
static qd_status describe_view(const qd_zero *zero, qd_py *tensor, qd_text *key) {
    qd_torch_bare view;
    QD_TRY(qd_torch_describe(&zero->state, tensor, &view));
    key->length = 0;
    if (qd_shape_elements(view.shape, view.n_dims) == 0) return QD_OK;
    qd_text_format(key, "%p %" PRIu64 " %d %u", (const void *)view.box.bytes.store,
                   view.box.bytes.offset_bytes, (int)view.dtype, view.box.flags);
    qd_text_add_shape(key, view.shape, view.n_dims);
    qd_text_add_shape(key, view.strides, view.n_dims);
    return qd_text_status(key);
}

typedef struct {
    qd_zero *zero;
    const qd_py *module;
    qd_dictionary buffers;
    qd_text key;
    size_t n_renamed; /* parameters that `module` lists under another name */
    size_t n_skipped;
} module_reader;

static qd_status index_views(module_reader *r) {
    qd_zero *zero = r->zero;
    r->n_renamed = zero->weights.count;
    for (size_t i = 0; i < qd_py_entries(r->module); i++) {
        const qd_zero_weight *weight = find_weight(zero, qd_py_string(qd_py_key(r->module, i)));
        if (!weight) continue;
        r->n_renamed -= r->n_renamed > 0;
        if (!qd_torch_is_tensor(qd_py_value(r->module, i))) continue;
        QD_TRY_IN(describe_view(zero, qd_py_value(r->module, i), &r->key), "%s: tensor '%s'",
                  zero->state_path, weight->name);
        if (r->key.length && !qd_dictionary_find(&zero->views, r->key.data, &(uint64_t){0}))
            QD_TRY(qd_dictionary_add(&zero->views, r->key.data, (uint64_t)(weight - zero->weights.items)));
    }
    const qd_py *buffers = entry_of(zero, "buffer_names");
    for (size_t i = 0; i < qd_py_length(buffers); i++) {
        const char *name = qd_py_string(qd_py_item(buffers, i));
        if (name && !qd_dictionary_find(&r->buffers, name, &(uint64_t){0}))
            QD_TRY(qd_dictionary_add(&r->buffers, name, 0));
    }
    return QD_OK;
}

/* A buffer; a frozen weight of stage 1; or a tied name that an older DeepSpeed did not list. */
static qd_status add_from_module(module_reader *r, const char *name, qd_py *tensor) {
    qd_zero *zero = r->zero;
    bool is_buffer = qd_dictionary_find(&r->buffers, name, &(uint64_t){0});
    /* A wrapper's hook may rename the entries of a state dict, and such an entry is a master's rounded copy.
     */
    if (!is_buffer && r->n_renamed) {
        if (++r->n_skipped <= r->n_renamed) return QD_OK;
        return qd_fail("%s: its `module` and its groups name the weights differently, so the frozen ones "
                       "cannot be told from the trained; " SAVE_WHOLE,
                       zero->state_path);
    }
    QD_TRY_IN(describe_view(zero, tensor, &r->key), "%s: tensor '%s'", zero->state_path, name);
    uint64_t index;
    if (r->key.length && zero->weights.items && qd_dictionary_find(&zero->views, r->key.data, &index)) {
        const qd_zero_weight *known = &zero->weights.items[index];
        return add_entry(zero,
                         (qd_zero_weight){.name = name, .owner = known->owner ? known->owner : known->name});
    }
    if (!is_buffer && zero->is_stage_3 && !r->key.length)
        return qd_fail(
            "%s: tensor '%s': it is an empty placeholder, with no master and no frozen share; " SAVE_WHOLE,
            zero->state_path, name);
    if (!is_buffer && zero->is_tensor_parallel) return refuse_share(zero, name);
    if (r->key.length) QD_TRY(qd_dictionary_add(&zero->views, r->key.data, zero->weights.count));
    return add_stored(zero, name, tensor);
}

static qd_status read_module(module_reader *r) {
    QD_TRY(index_views(r));
    for (size_t i = 0; i < qd_py_entries(r->module); i++) {
        const char *name = qd_py_string(qd_py_key(r->module, i));
        qd_py *value = qd_py_value(r->module, i);
        if (name && qd_torch_is_tensor(value) && !find_weight(r->zero, name))
            QD_TRY(add_from_module(r, name, value));
    }
    return QD_OK;
}

static qd_status add_others(qd_zero *zero) {
    module_reader r = {.zero = zero, .module = entry_of(zero, "module")};
    qd_status status = read_module(&r);
    qd_dictionary_free(&r.buffers);
    qd_text_free(&r.key);
    return status;
}

/* Stage 1 does not record the exclusion, but it keeps the second name of a tied weight. */
static qd_status check_tied_names(const qd_zero *zero) {
    const qd_py *shared = entry_of(zero, "shared_params");
    for (size_t i = 0; i < qd_py_entries(shared); i++)
        if (!find_weight(zero, qd_py_string(qd_py_value(shared, i)))) return refuse_excluded(zero);
    return QD_OK;
}

static qd_status list_weight(qd_zero *zero, qd_zero_weight *weight) {
    qd_model *model = zero->model;
    if (!weight || weight->place) return QD_OK;
    if (weight->owner) {
        qd_zero_weight *owner = find_weight(zero, weight->owner);
        QD_TRY(list_weight(zero, owner));
        QD_TRY(qd_model_add_tied_name(model, weight->name, owner->place - 1));
    } else {
        const qd_array *values = &weight->values;
        qd_tensor *tensor;
        QD_TRY(
            qd_model_add_tensor(model, weight->name, values->dtype, values->shape, values->n_dims, &tensor));
        tensor->parts[0] = *values;
    }
    weight->place = model->tensors.count;
    return QD_OK;
}

static qd_status list_weights(qd_zero *zero) {
    const qd_py *module = entry_of(zero, "module");
    for (size_t i = 0; i < qd_py_entries(module); i++)
        QD_TRY(list_weight(zero, find_weight(zero, qd_py_string(qd_py_key(module, i)))));
    for (size_t i = 0; i < zero->weights.count; i++) QD_TRY(list_weight(zero, &zero->weights.items[i]));
    return QD_OK;
}

static qd_status add_masters(qd_zero *zero) {
    const qd_py *groups = entry_of(zero, "param_shapes");
    if (qd_py_is(groups, QD_PY_LIST))
        return zero->listing.is_universal ? qd_zero_read_universal(zero, groups)
                                          : qd_zero_read_masters(zero, groups);
    if (qd_py_entries(groups) || zero->listing.optimizers[0].n_files || zero->listing.optimizers[1].n_files ||
        zero->listing.is_universal)
        return qd_fail("%s: it does not list the parameters of each group, so the masters cannot be told "
                       "apart; convert that file itself, for the weights that it has",
                       zero->state_path);
    return qd_model_note(zero->model, "it was saved without ZeRO's optimizer, so it has no masters, and the "
                                      "module's own weights are read");
}

qd_status qd_zero_read(qd_zero *zero) {
    QD_TRY(open_state(zero));
    QD_TRY(check_grid(zero));
    zero->n_ranks = count_or_one(entry_of(zero, "dp_world_size"));
    QD_TRY(add_masters(zero));
    QD_TRY(add_frozen(zero));
    QD_TRY(tie_names(zero));
    QD_TRY(add_others(zero));
    QD_TRY(check_tied_names(zero));
    QD_TRY_IN(list_weights(zero), "%s", zero->state_path);
    return QD_OK;
}

void qd_zero_close(qd_zero *zero) {
    qd_reader_close(&zero->reader);
    qd_torch_container_close(&zero->state);
    free(zero->weights.items);
    qd_dictionary_free(&zero->names);
    qd_dictionary_free(&zero->views);
}
