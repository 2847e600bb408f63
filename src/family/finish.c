/* What a model needs besides lowering, if the target stores it under the dialect's names alone. */
#include "translate.h"

#include "stop.h"
#include "tensors.h"

#include <stdlib.h>

static int compare_tensors(const void *left, const void *right) {
    return qd_compare_identities((*(const qd_tensor *const *)left)->identity,
                                 (*(const qd_tensor *const *)right)->identity);
}

qd_status qd_sort_known(qd_model *model, qd_tensor ***sorted, size_t *count) {
    QD_NEW(&model->arena, *sorted, model->tensors.count);
    *count = 0;
    for (size_t i = 0; i < model->tensors.count; i++)
        if (model->tensors.items[i].identity.is_known) (*sorted)[(*count)++] = &model->tensors.items[i];
    qsort(*sorted, *count, sizeof **sorted, compare_tensors);
    return QD_OK;
}

static qd_status make_zero_bias(const qd_settings *settings, qd_model *model, qd_tensor *tensor) {
    qd_array zeros = {.dtype = QD_F32, .n_dims = 1, .shape = tensor->shape, .store = tensor->parts->store};
    QD_TRY(qd_expr_fill(&model->arena, zeros, 0, &zeros));
    QD_TRY(qd_tensor_of_values(&model->arena, tensor, &zeros, tensor));
    QD_NEED(tensor->name =
                qd_arena_string(&model->arena, qd_spell(settings->family->hf, tensor->identity).text));
    model->n_elements += tensor->shape[0];
    return QD_OK;
}

qd_status qd_add_zero_biases(const qd_settings *settings, qd_model *model) {
    if (!settings->family->may_lack_biases) return QD_OK;
    size_t n_tensors = model->tensors.count, count;
    QD_TRY(qd_reserve(&model->tensors.items, &model->tensors.capacity, 2 * n_tensors, sizeof(qd_tensor)));
    qd_tensor **sorted;
    const qd_settings *layers;
    QD_TRY(qd_sort_known(model, &sorted, &count));
    QD_TRY(qd_list_layers(&model->arena, settings, &layers));
    for (size_t i = 0; i < count; i++) {
        qd_tensor bias = *sorted[i], *key = &bias;
        const qd_settings *layer = bias.identity.has_layer ? &layers[bias.identity.layer] : settings;
        bias.identity.parameter = QD_PARAMETER_BIAS;
        if (!qd_has(layer, qd_weight_for(layer, bias.identity.role)->bias) ||
            bsearch(&key, sorted, count, sizeof *sorted, compare_tensors))
            continue;
        QD_TRY(make_zero_bias(settings, model, &bias));
        QD_APPEND(model->tensors, bias);
    }
    return QD_OK;
}

static qd_status stack(qd_model *model, qd_tensor **experts, size_t n_experts) {
    qd_tensor *first = *experts, *list = calloc(n_experts, sizeof *list), joined;
    QD_NEED(list);
    uint64_t shape[QD_MAX_AXES + 1] = {n_experts};
    for (size_t i = 0; i < first->n_dims; i++) shape[i + 1] = first->shape[i];
    for (size_t i = 0; i < n_experts; i++) list[i] = *experts[i];
    qd_status status = qd_tensor_join_rows(&model->arena, list, n_experts, &joined);
    free(list);
    QD_TRY(status);
    QD_TRY(qd_tensor_reshape(&model->arena, &joined, shape, first->n_dims + 1, &joined));
    joined.identity.has_expert = false;
    return qd_model_substitute(model, first, joined);
}

qd_status qd_take_aliases(const qd_dialect *dialect, qd_model *model) {
    qd_tensor **sorted;
    size_t count;
    bool *is_replaced;
    QD_TRY(qd_sort_known(model, &sorted, &count));
    QD_NEW(&model->arena, is_replaced, model->tensors.count);
    for (size_t first = 0, n = 1; first < count; first += n, n = 1) {
        qd_tensor *tensor = sorted[first];
        if (!tensor->alias)
            return qd_fail("tensor '%s': the output has no name for it; --exclude it", tensor->name);
        if (!tensor->identity.has_expert || !qd_row_for(dialect, NULL, tensor->identity.role)->is_stacked)
            continue;
        for (; first + n < count && sorted[first + n]->identity.expert == n; n++)
            is_replaced[sorted[first + n] - model->tensors.items] = true;
        QD_TRY(qd_check_stop());
        QD_TRY_IN(stack(model, sorted + first, n), "tensor '%s'", tensor->alias);
    }
    for (size_t i = 0; i < count; i++) {
        if (!sorted[i]->former_name) sorted[i]->former_name = sorted[i]->name;
        sorted[i]->name = sorted[i]->alias;
        sorted[i]->alias = NULL;
    }
    return qd_model_replace(model, is_replaced);
}
