#include "layer_kinds.h"

#include "arithmetic.h"
#include "experts.h"
#include "names.h"

#include <inttypes.h>
#include <string.h>

#define FUSED "layer_norm_"

/* Transformer Engine fuses a norm into the matrix after it, if there is just one. */
static const struct {
    const char *norm, *matrix;
} fusions[] = {{".input_layernorm.", ".self_attention.linear_qkv."},
               {".pre_mlp_layernorm.", ".mlp.linear_fc1."},
               {".self_attention.q_layernorm.", ".self_attention.linear_q_up_proj."},
               {".self_attention.kv_layernorm.", ".self_attention.linear_kv_up_proj."}};

qd_layer_kind qd_layer_kind_of(const qd_model *model, const qd_model_config *config) {
    const char *given = qd_config_text(config, "", "transformer_impl");
    if (given) return strcmp(given, "local") == 0 ? QD_LOCAL_LAYERS : QD_ENGINE_LAYERS;
    for (size_t i = 0; i < model->tensors.count; i++)
        if (strstr(model->tensors.items[i].name, "." FUSED)) return QD_ENGINE_LAYERS;
    return QD_LOCAL_LAYERS;
}

qd_expert_kind qd_expert_kind_of(const qd_model *model) {
    for (size_t i = 0; i < model->tensors.count; i++) {
        const char *name = model->tensors.items[i].name;
        if (qd_expert_of(name).start)
            return strstr(name, QD_SEQUENTIAL_EXPERTS) ? QD_IN_SEQUENCE : QD_IN_GROUPS;
    }
    return QD_ANY_EXPERTS;
}

/* *respelled stays NULL unless the name is that of such a norm, in either spelling. */
static qd_status spell_norm(qd_arena *arena, const qd_names *names, const char *name, qd_layer_kind kind,
                            const char **respelled) {
    for (size_t i = 0; i < QD_COUNT(fusions); i++) {
        const char *norm = strstr(name, fusions[i].norm), *matrix = strstr(name, fusions[i].matrix);
        if (!norm && !(matrix && qd_starts_with(matrix + strlen(fusions[i].matrix), FUSED))) continue;
        const char *leaf =
            norm ? norm + strlen(fusions[i].norm) : matrix + strlen(fusions[i].matrix) + strlen(FUSED);
        int n_before = (int)((norm ? norm : matrix) - name);
        const char *host = qd_arena_format(arena, "%.*s%sweight", n_before, name, fusions[i].matrix);
        QD_NEED(host);
        bool fuses = kind == QD_ENGINE_LAYERS && qd_names_find(names, host);
        QD_NEED(*respelled =
                    qd_arena_format(arena, "%.*s%s%s%s", n_before, name,
                                    fuses ? fusions[i].matrix : fusions[i].norm, fuses ? FUSED : "", leaf));
        return QD_OK;
    }
    return QD_OK;
}

/* A distributed checkpoint may hold a norm under both names. */
static qd_status respell_norms(qd_model *model, const qd_names *names, qd_layer_kind kind) {
    const char **respelled;
    bool *is_twin;
    QD_NEW(&model->arena, respelled, model->tensors.count);
    QD_NEW(&model->arena, is_twin, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++) {
        const qd_tensor *tensor = &model->tensors.items[i];
        QD_TRY(spell_norm(&model->arena, names, tensor->name, kind, &respelled[i]));
        const qd_tensor *holder = respelled[i] ? qd_names_find(names, respelled[i]) : NULL;
        is_twin[i] = holder && holder != tensor;
    }
    for (size_t i = 0; i < model->tensors.count; i++)
        if (respelled[i]) model->tensors.items[i].name = respelled[i];
    return qd_model_drop(model, is_twin);
}

qd_status qd_respell_norms(qd_model *model, qd_layer_kind kind) {
    qd_names names = {0};
    qd_status status = qd_names_index(model, &names);
    if (status == QD_OK) status = respell_norms(model, &names, kind);
    qd_names_free(&names);
    return status;
}

qd_status qd_respell_experts(qd_model *model, qd_expert_kind kind) {
    for (qd_tensor *t = model->tensors.items; t < model->tensors.items + model->tensors.count; t++) {
        const char *name = t->name, *sequential = strstr(name, ".experts" QD_SEQUENTIAL_EXPERTS);
        const char *grouped = strstr(name, QD_GROUPED_EXPERTS);
        qd_expert_digits number = qd_expert_of(name);
        if (number.start && sequential && kind == QD_IN_GROUPS) {
            QD_NEED(t->name = qd_arena_format(&model->arena, "%.*s.experts%s%" PRIu64,
                                              (int)(sequential - name), name, number.end, number.value));
        } else if (number.start && grouped && kind == QD_IN_SEQUENCE) {
            const char *module = grouped + strlen(".experts");
            QD_NEED(t->name = qd_arena_format(&model->arena, "%.*s" QD_SEQUENTIAL_EXPERTS "%" PRIu64 "%.*s",
                                              (int)(module - name), name, number.value,
                                              (int)(number.start - module), module));
        }
    }
    return QD_OK;
}
