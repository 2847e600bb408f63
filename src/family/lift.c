/* Lifting goes over the tensors three times. It finds each one's row by its name, place and shape. It undoes
 * the rows that are not plain, which takes all the tensors that a weight is spread over. Then it counts the
 * weights of each layer against the settings. */
#include "translate.h"

#include "forms.h"
#include "stop.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define WHOLE_MODEL "give the whole model, with any adapter merged in"

/* How many weights and biases of each role a layer has. The last is for those outside the layers. */
typedef struct {
    uint32_t counts[QD_N_ROLES][2];
} census;

/* A tensor whose row is not plain. */
typedef struct {
    size_t index;
    const qd_tensor_row *row;
    qd_identity identity;
} formed;

typedef struct {
    const qd_dialect *dialect;
    qd_model *model;
    const qd_settings *layers; /* and then the whole model's */
    uint32_t n_layers;
    QD_LIST(formed) formed;
    QD_LIST(qd_tensor) weights;
    QD_LIST(size_t) replaced;
} lifter;

static qd_use use_of(const lifter *l, const qd_tensor_row *row, qd_identity identity) {
    return (qd_use){.settings = &l->layers[identity.has_layer ? identity.layer : l->n_layers],
                    .row = row,
                    .parameter = identity.parameter};
}

static bool has_place(const lifter *l, const qd_tensor_row *row, qd_identity identity) {
    if (identity.layer >= l->n_layers) return false;
    const qd_settings *settings = use_of(l, row, identity).settings;
    for (size_t i = 0; i < qd_count_roles(row); i++) {
        const qd_weight *weight = qd_weight_for(settings, qd_role_in(row, i));
        if (!weight || (identity.parameter == QD_PARAMETER_BIAS && !qd_has(settings, weight->bias)))
            return false;
    }
    return qd_holds(settings, row->when) &&
           (!identity.has_expert || identity.expert < qd_count_of(settings, QD_N_EXPERTS));
}

static qd_shape stored_shape(qd_use use) {
    qd_shape shape = qd_shape_in_dialect(use);
    if (!use.row->is_stacked) return shape;
    memmove(shape.axes + 1, shape.axes, shape.n_dims++ * sizeof *shape.axes);
    shape.axes[0] = qd_count_of(use.settings, QD_N_EXPERTS);
    return shape;
}

static qd_status refuse_shape(const qd_tensor *tensor, qd_shape shape) {
    qd_text shapes = {0};
    qd_text_add_shape(&shapes, tensor->shape, tensor->n_dims);
    qd_text_add(&shapes, ", and config.json makes it ");
    qd_text_add_shape(&shapes, shape.axes, shape.n_dims);
    qd_set_message("tensor '%s': its shape is %s; use the config that was saved with these weights",
                   tensor->name, shapes.data);
    qd_text_free(&shapes);
    return QD_FAILED;
}

/* Where one dialect has several rows for a name, the shape chooses among them. */
static qd_status find_row(lifter *l, size_t index) {
    qd_tensor *tensor = &l->model->tensors.items[index];
    QD_TRY(qd_check_stop());
    tensor->identity.is_known = false;
    const qd_dialect *owner = NULL;
    qd_shape wanted = {0};
    qd_match match = {.dialect = l->dialect, .name = tensor->name};
    while (qd_next_match(&match) && (!owner || owner == match.dialect)) {
        if (!has_place(l, match.row, match.identity)) continue;
        qd_shape shape = stored_shape(use_of(l, match.row, match.identity));
        if (!owner) wanted = shape;
        owner = match.dialect;
        if (tensor->n_dims != shape.n_dims ||
            memcmp(tensor->shape, shape.axes, shape.n_dims * sizeof *shape.axes) != 0)
            continue;
        if (qd_is_plain_row(match.row))
            tensor->identity = match.identity;
        else
            QD_APPEND(l->formed, (formed){.index = index, .row = match.row, .identity = match.identity});
        return QD_OK;
    }
    return owner ? refuse_shape(tensor, wanted) : QD_OK;
}

/* The rows that continue each other lie one after another, and so then do their tensors. */
static int compare_formed(const void *left, const void *right) {
    const formed *a = left, *b = right;
    int order = qd_compare_identities(a->identity, b->identity);
    if (order == 0) order = ((uintptr_t)a->row > (uintptr_t)b->row) - ((uintptr_t)a->row < (uintptr_t)b->row);
    return order ? order : (a->index > b->index) - (a->index < b->index);
}

static qd_status add_weight(lifter *l, const formed *from, size_t set, size_t role, qd_tensor weight) {
    const qd_tensor *source = &l->model->tensors.items[from->index];
    weight.identity = from->identity;
    weight.identity.role = (qd_role)qd_role_in(from->row, role);
    if (from->row->is_stacked) {
        weight.identity.has_expert = true;
        weight.identity.expert = (uint32_t)set;
    }
    const qd_tensor_row *own = qd_own_row_for(l->layers->family->hf, weight.identity.role);
    qd_arena *arena = &l->model->arena;
    QD_NEED(weight.name = own ? qd_arena_string(arena, qd_spell_row(own, weight.identity).text)
                              : qd_arena_format(arena, "%s[%zu][%zu]", source->name, set, role));
    weight.former_name = source->former_name ? source->former_name : source->name;
    weight.tied_to = QD_UNTIED;
    QD_APPEND(l->model->tensors, weight);
    return QD_OK;
}

static qd_status undo(lifter *l, const formed *first, size_t n_parts) {
    qd_model *model = l->model;
    qd_use use = use_of(l, first->row, first->identity);
    size_t n_roles = qd_count_roles(use.row);
    size_t n_sets = qd_count_stacked(use);
    if (n_sets > (QD_MAX_TENSORS - model->tensors.count) / n_roles)
        return qd_fail("its experts pass the limit of %d tensors; convert it in parts", QD_MAX_TENSORS);
    qd_tensor parts[QD_MAX_CONTINUED];
    for (size_t i = 0; i < n_parts; i++) parts[i] = model->tensors.items[first[i].index];
    QD_TRY(qd_reserve(&l->weights.items, &l->weights.capacity, n_sets * n_roles, sizeof *l->weights.items));
    QD_TRY(qd_undo_form(&model->arena, use, parts, l->weights.items));
    if (n_parts == 1 && n_roles == 1 && !use.row->is_stacked) {
        l->weights.items->identity = first->identity;
        return qd_model_substitute(model, &model->tensors.items[first->index], *l->weights.items);
    }
    for (size_t i = 0; i < n_parts; i++) QD_APPEND(l->replaced, first[i].index);
    for (size_t i = 0; i < n_sets * n_roles; i++)
        QD_TRY(add_weight(l, first, i / n_roles, i % n_roles, l->weights.items[i]));
    return QD_OK;
}

/* Fails unless the tensors from this one on are those of a row and of all that continue it. */
static qd_status check_parts(const lifter *l, const formed *first, size_t n_left) {
    const qd_tensor_row *start =
        qd_row_for(l->dialect, use_of(l, NULL, first->identity).settings, first->row->role);
    if (first->row < start || first->row >= start + qd_count_continued(start)) start = first->row;
    for (size_t i = 0; i < qd_count_continued(start); i++)
        if (i >= n_left || first[i].row != start + i ||
            qd_compare_identities(first[i].identity, first->identity))
            return qd_fail("it comes without %s; " WHOLE_MODEL,
                           qd_spell_row(start + i, first->identity).text);
    return QD_OK;
}

static qd_status undo_forms(lifter *l) {
    if (l->formed.count == 0) return QD_OK;
    qsort(l->formed.items, l->formed.count, sizeof *l->formed.items, compare_formed);
    for (size_t i = 0; i < l->formed.count; i += qd_count_continued(l->formed.items[i].row)) {
        const formed *first = &l->formed.items[i];
        const char *name = l->model->tensors.items[first->index].name;
        QD_TRY(qd_check_stop());
        QD_TRY_IN(check_parts(l, first, l->formed.count - i), "tensor '%s'", name);
        QD_TRY_IN(undo(l, first, qd_count_continued(first->row)), "tensor '%s'", name);
    }
    bool *is_replaced;
    QD_NEW(&l->model->arena, is_replaced, l->model->tensors.count);
    for (size_t i = 0; i < l->replaced.count; i++) is_replaced[l->replaced.items[i]] = true;
    return qd_model_replace(l->model, is_replaced);
}

static qd_status check_count(const lifter *l, const qd_weight *weight, qd_identity identity, uint64_t count) {
    const qd_settings *settings = use_of(l, NULL, identity).settings;
    const qd_family *family = settings->family;
    uint64_t wanted = weight->is_per_expert ? qd_count_of(settings, QD_N_EXPERTS) : 1;
    bool is_bias = identity.parameter == QD_PARAMETER_BIAS;
    bool may_lack =
        weight->is_optional || (is_bias && (family->may_lack_biases || !qd_has(settings, weight->bias)));
    if (count == wanted || (count == 0 && may_lack)) return QD_OK;
    const qd_dialect *other = l->dialect == family->hf ? family->gguf->dialect : family->hf;
    return qd_fail(
        "it has %" PRIu64 " tensors %s for %s's %s, where a %s model of this config.json has %" PRIu64
        "; " WHOLE_MODEL,
        count, qd_spell_row(qd_row_for(l->dialect, settings, identity.role), identity).text,
        other == family->hf ? "transformers" : "GGUF",
        qd_spell_row(qd_row_for(other, settings, identity.role), identity).text, family->model_type, wanted);
}

static qd_status check_layer(const lifter *l, uint32_t layer, const census *found) {
    bool has_layer = layer < l->n_layers;
    for (unsigned role = 1; role < QD_N_ROLES; role++) {
        const qd_weight *weight = qd_weight_for(&l->layers[layer], role);
        if (!weight || weight->is_outside_layers == has_layer) continue;
        qd_identity identity = {
            .role = (qd_role)role, .parameter = QD_PARAMETER_WEIGHT, .has_layer = has_layer, .layer = layer};
        QD_TRY(check_count(l, weight, identity, found->counts[role][false]));
        identity.parameter = QD_PARAMETER_BIAS;
        QD_TRY(check_count(l, weight, identity, found->counts[role][true]));
    }
    return QD_OK;
}

/* An expert that is there under two spellings would be counted for one that is missing. */
static qd_status check_experts(qd_model *model) {
    qd_tensor **sorted;
    size_t count;
    QD_TRY(qd_sort_known(model, &sorted, &count));
    for (size_t i = 1; i < count; i++)
        if (sorted[i]->identity.has_expert &&
            qd_compare_identities(sorted[i - 1]->identity, sorted[i]->identity) == 0)
            return qd_fail(
                "tensor '%s': it is the same weight as '%s', and another expert's is missing; " WHOLE_MODEL,
                sorted[i]->name, sorted[i - 1]->name);
    return QD_OK;
}

static qd_status lift(lifter *l) {
    qd_model *model = l->model;
    for (size_t i = 0; i < model->tensors.count; i++) QD_TRY(find_row(l, i));
    QD_TRY(undo_forms(l));
    census *layers;
    QD_NEW(&model->arena, layers, l->n_layers + 1);
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_identity identity = model->tensors.items[i].identity;
        if (!identity.is_known) continue;
        census *layer = &layers[identity.has_layer ? identity.layer : l->n_layers];
        layer->counts[identity.role][identity.parameter == QD_PARAMETER_BIAS]++;
    }
    QD_TRY(check_layer(l, l->n_layers, &layers[l->n_layers]));
    for (uint32_t layer = 0; layer < l->n_layers; layer++) QD_TRY(check_layer(l, layer, &layers[layer]));
    return check_experts(model);
}

qd_status qd_lift(const qd_settings *settings, const qd_dialect *dialect, qd_model *model) {
    lifter l = {.dialect = dialect, .model = model, .n_layers = (uint32_t)qd_count_of(settings, QD_N_LAYERS)};
    if (l.n_layers > model->tensors.count)
        return qd_fail("config.json gives more layers than there are tensors; give the whole model");
    QD_TRY(qd_list_layers(&model->arena, settings, &l.layers));
    qd_status status = lift(&l);
    free(l.formed.items);
    free(l.weights.items);
    free(l.replaced.items);
    return status;
}
