/* A row's tensor takes the place of the weight of its first role. The weights of its other roles go, and the
 * tensors of the rows that continue it are added. */
#include "translate.h"

#include "forms.h"
#include "stop.h"

#include <stdlib.h>

typedef struct {
    qd_identity identity;
    size_t index;
} entry;

typedef struct {
    qd_model *model;
    QD_LIST(entry) known; /* sorted, once a row needs it */
    QD_LIST(size_t) replaced;
} lowerer;

static int compare_entries(const void *left, const void *right) {
    return qd_compare_identities(((const entry *)left)->identity, ((const entry *)right)->identity);
}

static qd_status list_known(lowerer *l) {
    for (size_t i = 0; i < l->model->tensors.count; i++) {
        const qd_tensor *tensor = &l->model->tensors.items[i];
        if (tensor->identity.is_known) QD_APPEND(l->known, (entry){.identity = tensor->identity, .index = i});
    }
    qsort(l->known.items, l->known.count, sizeof *l->known.items, compare_entries);
    return QD_OK;
}

static qd_status gather_weights(lowerer *l, const qd_tensor_row *row, qd_tensor *weights) {
    entry wanted = {.identity = weights->identity};
    for (size_t i = 1; i < qd_count_roles(row); i++) {
        if (l->known.count == 0) QD_TRY(list_known(l));
        wanted.identity.role = (qd_role)qd_role_in(row, i);
        const entry *found = bsearch(&wanted, l->known.items, l->known.count, sizeof wanted, compare_entries);
        if (!found)
            return qd_fail("%s holds it together with tensors that are missing; give the whole model",
                           qd_spell_row(row, wanted.identity).text);
        weights[i] = l->model->tensors.items[found->index];
        QD_APPEND(l->replaced, found->index);
    }
    return QD_OK;
}

/* A short last axis would pass for a kernel's, and a block of codes would then span several rows. */
static void view_as_rows(qd_tensor *tensor) {
    size_t last = tensor->n_dims - 1;
    tensor->view = (qd_extent){qd_shape_elements(tensor->shape, last), tensor->shape[last]};
}

static qd_status lower_weight(lowerer *l, qd_use use, size_t index) {
    qd_model *model = l->model;
    qd_tensor weights[QD_MAX_FUSED_ROLES] = {model->tensors.items[index]};
    QD_TRY(gather_weights(l, use.row, weights));
    size_t n_parts = qd_count_continued(use.row);
    for (size_t i = 0; i < n_parts; i++, use.row++) {
        qd_tensor tensor;
        QD_TRY(qd_give_form(&model->arena, use, weights, &tensor));
        if (tensor.n_dims > 2 && tensor.parts != weights->parts) view_as_rows(&tensor);
        QD_NEED(tensor.alias = qd_arena_string(&model->arena, qd_spell_row(use.row, tensor.identity).text));
        if (n_parts > 1) {
            tensor.former_name = weights->former_name ? weights->former_name : weights->name;
            QD_NEED(tensor.name = qd_arena_format(&model->arena, "%s[%zu]", weights->name, i));
        }
        if (i > 0) {
            tensor.tied_to = QD_UNTIED;
            model->n_elements += qd_tensor_elements(&tensor);
            QD_APPEND(model->tensors, tensor);
        } else if (tensor.parts == weights->parts) {
            model->tensors.items[index] = tensor;
        } else {
            QD_TRY(qd_model_substitute(model, &model->tensors.items[index], tensor));
        }
    }
    return QD_OK;
}

static qd_status lower(lowerer *l, const qd_settings *settings, const qd_dialect *dialect) {
    qd_model *model = l->model;
    const qd_settings *layers;
    QD_TRY(qd_list_layers(&model->arena, settings, &layers));
    for (size_t i = 0, n_tensors = model->tensors.count; i < n_tensors; i++) {
        qd_identity identity = model->tensors.items[i].identity;
        if (!identity.is_known) continue;
        QD_TRY(qd_check_stop());
        qd_use use = {.settings = identity.has_layer ? &layers[identity.layer] : settings,
                      .parameter = identity.parameter};
        use.row = qd_row_for(dialect, use.settings, identity.role);
        const char *name = model->tensors.items[i].name;
        if (use.row && use.row->role == identity.role)
            QD_TRY_IN(lower_weight(l, use, i), "tensor '%s'", name);
    }
    if (l->replaced.count == 0) return QD_OK;
    bool *is_replaced;
    QD_NEW(&model->arena, is_replaced, model->tensors.count);
    for (size_t i = 0; i < l->replaced.count; i++) is_replaced[l->replaced.items[i]] = true;
    return qd_model_replace(model, is_replaced);
}

qd_status qd_lower(const qd_settings *settings, const qd_dialect *dialect, qd_model *model) {
    lowerer l = {.model = model};
    qd_status status = lower(&l, settings, dialect);
    free(l.known.items);
    free(l.replaced.items);
    return status;
}
