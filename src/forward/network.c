#include "network.h"

#include "blas.h"
#include "expr.h"
#include "json_text.h"
#include "kernels.h"

#include <stdlib.h>
#include <string.h>

/* A model that cannot be computed still has its settings and operands. */
static qd_status list_formulas(qd_network *network) {
    unsigned long n_failures = qd_count_system_failures();
    if (qd_list_formulas(&network->arena, network->layers, network->n_layers, &network->formulas) != QD_OK)
        QD_NEED(network->refusal = qd_arena_string(&network->arena, qd_message()));
    return qd_unless_system_failed(n_failures, QD_OK);
}

qd_status qd_network_open(qd_network *network, const char *config, size_t length) {
    qd_settings settings;
    qd_prepare_blas();
    QD_TRY(qd_json_parse(config, length, &network->config));
    const qd_family *family = qd_family_of(network->config);
    if (!family) return qd_fail("its model_type is not among those that `qdist families` lists");
    QD_TRY(qd_read_settings(&settings, family, network->config));
    network->n_layers = (uint32_t)qd_count_of(&settings, QD_N_LAYERS);
    QD_TRY(qd_list_layers(&network->arena, &settings, &network->layers));
    return list_formulas(network);
}

void qd_network_free(qd_network *network) {
    json_object_put(network->config);
    qd_arena_free(&network->arena);
    *network = (qd_network){0};
}

static int compare_operands(const void *left, const void *right) {
    qd_identity a = ((const qd_operand *)left)->identity, b = ((const qd_operand *)right)->identity;
    return a.has_layer != b.has_layer ? a.has_layer - b.has_layer : qd_compare_identities(a, b);
}

static qd_status find_values(qd_arena *arena, const qd_tensor *tensor, qd_array *values) {
    QD_TRY(qd_expr_values(arena, tensor, values));
    if (qd_kernels_take(values->dtype) || qd_dtype_is_integer(values->dtype)) return QD_OK;
    return qd_expr_map(arena, values, (qd_map){.scale = 1}, QD_F32, values);
}

void qd_widen_values(const void *values, qd_dtype dtype, size_t n_values, float *floats) {
    if (qd_kernels_take(dtype)) {
        qd_kernels()->convert(values, dtype, floats, QD_F32, n_values);
        return;
    }
    size_t n_bytes = qd_dtype_bytes(dtype, 1);
    for (size_t i = 0; i < n_values; i++) {
        uint64_t number = 0; /* a negative one comes out too large for any expert */
        memcpy(&number, (const char *)values + i * n_bytes, n_bytes);
        floats[i] = (float)number;
    }
}

qd_status qd_list_operands(qd_model *model, uint32_t n_layers, const qd_operands **lists) {
    qd_operand *all;
    qd_operands *each;
    size_t count = 0;
    QD_NEW(&model->arena, all, model->tensors.count);
    QD_NEW(&model->arena, each, n_layers + 1);
    for (const qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        if (!t->identity.is_known) continue;
        uint64_t n_cols = t->n_dims ? t->shape[t->n_dims - 1] : 1;
        all[count] = (qd_operand){.identity = t->identity,
                                  .name = t->name,
                                  .view = {.n_rows = qd_tensor_elements(t) / n_cols, .n_cols = n_cols}};
        QD_TRY_IN(find_values(&model->arena, t, &all[count++].values), "tensor '%s'", t->name);
    }
    qsort(all, count, sizeof *all, compare_operands);
    for (const qd_operand *operand = all; operand < all + count; operand++) {
        qd_operands *list = &each[operand->identity.has_layer ? operand->identity.layer : n_layers];
        if (list->count++ == 0) list->items = operand;
    }
    *lists = each;
    return QD_OK;
}

const qd_operand *qd_find_operand(qd_operands operands, qd_identity identity) {
    if (operands.count == 0) return NULL;
    qd_operand wanted = {.identity = identity};
    return bsearch(&wanted, operands.items, operands.count, sizeof wanted, compare_operands);
}

const qd_operand *qd_head_of(const qd_network *network) {
    qd_identity identity = {.role = QD_ROLE_HEAD, .parameter = QD_PARAMETER_WEIGHT};
    const qd_operand *head = qd_find_operand(network->outer, identity);
    identity.role = QD_ROLE_EMBEDDING;
    return head ? head : qd_find_operand(network->outer, identity);
}
