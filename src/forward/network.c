#include "network.h"

#include "blas.h"
#include "expr.h"
#include "json_text.h"

#include <stdlib.h>

qd_status qd_network_open(qd_network *network, const char *config, size_t length) {
    qd_settings settings;
    qd_prepare_blas();
    QD_TRY(qd_json_parse(config, length, &network->config));
    const qd_family *family = qd_family_of(network->config);
    if (!family) return qd_fail("its model_type is not among those that `qdist families` lists");
    QD_TRY(qd_read_settings(&settings, family, network->config));
    network->n_layers = (uint32_t)qd_count_of(&settings, QD_N_LAYERS);
    return qd_list_layers(&network->arena, &settings, &network->layers);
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
        QD_TRY_IN(qd_expr_values(&model->arena, t, &all[count++].values), "tensor '%s'", t->name);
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
