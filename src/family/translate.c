#include "translate.h"

#include "tensors.h"

#include <inttypes.h>
#include <string.h>

/* How many weights and biases of each role a layer has. Layer 0 also counts those outside the layers. */
typedef struct {
    uint32_t counts[QD_N_ROLES][2];
} census;

static unsigned group_of(qd_identity identity) {
    const qd_role_facts *facts = &qd_roles[identity.role];
    return identity.parameter == QD_PARAMETER_BIAS ? facts->bias_group : facts->weight_group;
}

static bool has_place(const qd_settings *settings, qd_identity identity) {
    return group_of(identity) & settings->groups && identity.layer < qd_count_of(settings, QD_N_LAYERS) &&
           (!identity.has_expert || identity.expert < qd_count_of(settings, QD_N_EXPERTS));
}

static qd_status check_shape(const qd_settings *settings, const qd_tensor *tensor) {
    const qd_setting_id *axes = qd_roles[tensor->identity.role].shape;
    uint64_t shape[] = {qd_count_of(settings, axes[0]), qd_count_of(settings, axes[1])};
    size_t n_dims = axes[1] == QD_NO_SETTING || tensor->identity.parameter == QD_PARAMETER_BIAS ? 1 : 2;
    if (tensor->n_dims == n_dims && memcmp(tensor->shape, shape, n_dims * sizeof *shape) == 0) return QD_OK;
    qd_text shapes = {0};
    qd_text_add_shape(&shapes, tensor->shape, tensor->n_dims);
    qd_text_add(&shapes, ", and config.json makes it ");
    qd_text_add_shape(&shapes, shape, n_dims);
    qd_set_message("tensor '%s': its shape is %s; use the config that was saved with these weights",
                   tensor->name, shapes.data);
    qd_text_free(&shapes);
    return QD_FAILED;
}

static qd_status check_count(const qd_settings *settings, qd_identity identity, uint64_t count) {
    const qd_family *family = settings->family;
    uint64_t wanted = qd_roles[identity.role].is_per_expert ? qd_count_of(settings, QD_N_EXPERTS) : 1;
    if (count == wanted || (count == 0 && !(group_of(identity) & family->groups))) return QD_OK;
    return qd_fail("it has %" PRIu64
                   " tensors %s for GGUF's %s, where a %s model of this config.json has %" PRIu64
                   "; give the whole model, with any adapter merged in",
                   count, qd_spell(family->hf, identity).text, qd_spell(family->gguf->dialect, identity).text,
                   family->model_type, wanted);
}

static qd_status check_layer(const qd_settings *settings, uint32_t layer, const census *found) {
    for (qd_role role = 0; role < QD_N_ROLES; role++) {
        if (layer > 0 && qd_roles[role].is_outside_layers) continue;
        qd_identity identity = {.role = role, .parameter = QD_PARAMETER_WEIGHT, .layer = layer};
        QD_TRY(check_count(settings, identity, found->counts[role][false]));
        identity.parameter = QD_PARAMETER_BIAS;
        QD_TRY(check_count(settings, identity, found->counts[role][true]));
    }
    return QD_OK;
}

qd_status qd_lift(const qd_settings *settings, qd_model *model) {
    uint64_t n_layers = qd_count_of(settings, QD_N_LAYERS);
    if (n_layers > model->tensors.count)
        return qd_fail("config.json gives more layers than there are tensors; give the whole model");
    census *layers;
    QD_NEW(&model->arena, layers, n_layers);
    qd_identify_by_family(settings->config, model);
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_identity *identity = &model->tensors.items[i].identity;
        identity->is_known &= has_place(settings, *identity);
        if (!identity->is_known) continue;
        QD_TRY(check_shape(settings, &model->tensors.items[i]));
        layers[identity->layer].counts[identity->role][identity->parameter == QD_PARAMETER_BIAS]++;
    }
    for (uint32_t layer = 0; layer < n_layers; layer++) QD_TRY(check_layer(settings, layer, &layers[layer]));
    return QD_OK;
}

static qd_status pair_halves(qd_arena *arena, const qd_tensor *tensor, uint64_t head_dim, qd_tensor *paired) {
    qd_view rows = {.n_axes = 3,
                    .counts = {tensor->shape[0] / head_dim, head_dim / 2, 2},
                    .strides = {head_dim, 1, head_dim / 2}};
    return qd_tensor_pick_rows(arena, tensor, &rows, tensor->shape, tensor->n_dims, paired);
}

static qd_status give_form(const qd_settings *settings, qd_form form, qd_model *model, qd_tensor *tensor) {
    qd_tensor formed;
    if (form == QD_PAIRED_HALVES)
        QD_TRY(pair_halves(&model->arena, tensor, qd_count_of(settings, QD_HEAD_DIM), &formed));
    else if (form == QD_PLUS_ONE)
        QD_TRY(qd_tensor_map(&model->arena, tensor, (qd_map){.scale = 1, .shift = 1}, &formed));
    else
        return QD_OK;
    return qd_model_substitute(model, tensor, formed);
}

qd_status qd_lower(const qd_settings *settings, const qd_dialect *dialect, qd_model *model) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        qd_tensor *tensor = &model->tensors.items[i];
        const qd_tensor_row *row =
            tensor->identity.is_known ? qd_row_for(dialect, tensor->identity.role) : NULL;
        if (!row) continue;
        QD_NEED(tensor->alias = qd_arena_string(&model->arena, qd_spell(dialect, tensor->identity).text));
        QD_TRY_IN(give_form(settings, row->form, model, tensor), "tensor '%s'", tensor->name);
    }
    return QD_OK;
}
